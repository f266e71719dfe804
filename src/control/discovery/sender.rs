//! Writes this link's questions and replies.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use crate::control::context::Context;
use crate::wire::{Datagram, Key, Nonce, Purpose, Say};

/// Whether the link takes part in discovery just now.
pub fn is_enabled(cx: &Context) -> bool {
    cx.up && cx.admission.membership().discover
}

/// What a reply needs to know of its question.
#[derive(Clone, Copy)]
pub struct Question {
    pub from: SocketAddr,
    pub purpose: Purpose,
    pub nonce: Nonce,
    /// The key that it was signed with, which signs the reply too.
    pub key: Option<Key>,
}

pub struct Sender {
    /// It changes whenever the link's own addresses do.
    edition: u32,
}

impl Sender {
    pub fn new(edition: u32) -> Self {
        Self { edition }
    }

    pub fn next_edition(&mut self) {
        self.edition = self.edition.wrapping_add(1);
    }

    /// Asks an endpoint whether it is there, or whether it has the address `target`.
    pub fn ask(
        &self,
        to: SocketAddr,
        purpose: Purpose,
        target: Option<IpAddr>,
        cx: &mut Context,
        now: Instant,
    ) {
        let question = self.question(purpose, target, cx, now);
        cx.outbox.send(Some(to), question);
    }

    /// Asks the same of the multicast group.
    pub fn ask_group(&self, target: Option<IpAddr>, cx: &mut Context, now: Instant) {
        let question = self.question(Purpose::Group, target, cx, now);
        cx.outbox.send(None, question);
    }

    fn question(
        &self,
        purpose: Purpose,
        target: Option<IpAddr>,
        cx: &mut Context,
        now: Instant,
    ) -> Vec<u8> {
        let question = Datagram {
            purpose,
            network_id: cx.config.network_id,
            edition: self.edition,
            nonce: cx.admission.issue_nonce(now),
            say: Say::Ask(target),
        };
        question.emit(cx.config.local, cx.admission.membership().keys.first())
    }

    pub fn reply(&self, question: &Question, say: Say, cx: &mut Context) {
        let reply = Datagram {
            purpose: question.purpose,
            network_id: cx.config.network_id,
            edition: self.edition,
            nonce: question.nonce,
            say,
        };
        cx.outbox.send(Some(question.from), reply.emit(cx.config.local, question.key.as_ref()));
    }
}
