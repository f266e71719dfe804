//! Pings: handshakes that are made only to see how they end.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use super::action::{Action, Notice};
use super::context::Context;
use super::deadlines::Deadlines;
use super::peer_error::PeerError;
use crate::fabric::{ConnId, Fault};
use crate::wire::{Hello, Nonce, Refusal, Welcome};

/// No worker has this number, so the peer replaces no connection with it.
const QUEUE: u16 = u16::MAX;

#[derive(Clone, Copy)]
pub struct Ping {
    /// What its asker knows it by.
    pub ticket: u64,
    pub endpoint: SocketAddr,
    pub deadline: Instant,
}

struct Handshake {
    ping: Ping,
    hello: Hello,
}

#[derive(Default)]
pub struct Pings {
    handshakes: BTreeMap<ConnId, Handshake>,
    deadlines: Deadlines<ConnId>,
}

impl Pings {
    pub fn len(&self) -> usize {
        self.handshakes.len()
    }

    pub fn contains(&self, id: ConnId) -> bool {
        self.handshakes.contains_key(&id)
    }

    pub fn start(&mut self, ping: Ping, cx: &mut Context, now: Instant) {
        self.connect(ping, None, cx, now);
    }

    fn connect(&mut self, ping: Ping, challenge: Option<Nonce>, cx: &mut Context, now: Instant) {
        let hello = cx.admission.hello(&cx.config, ping.endpoint, QUEUE, challenge, now);
        let id = cx.outbox.connect(ping.endpoint, &hello, cx.config.terms(0));
        self.handshakes.insert(id, Handshake { ping, hello });
        self.deadlines.set(id, ping.deadline);
    }

    /// The endpoint has accepted, with this reply.
    pub fn accepted(&mut self, id: ConnId, reply: &[u8], cx: &mut Context, now: Instant) {
        if let Some(handshake) = self.handshakes.get(&id) {
            let outcome = cx.admission.check_welcome(&handshake.hello, reply);
            self.finish(id, outcome.map(|(welcome, _)| welcome), cx, now);
        }
    }

    pub fn failed(&mut self, id: ConnId, error: PeerError, cx: &mut Context, now: Instant) {
        self.finish(id, Err(error), cx, now);
    }

    fn finish(
        &mut self,
        id: ConnId,
        outcome: Result<Welcome, PeerError>,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(Handshake { ping, hello }) = self.handshakes.remove(&id) else { return };
        self.deadlines.cancel(id);
        cx.outbox.act(Action::Destroy(id));
        match outcome {
            Err(PeerError::Refused(Refusal::Challenge(nonce))) if hello.awaits_challenge() => {
                self.connect(ping, Some(nonce), cx, now);
            }
            outcome => cx.outbox.notify(Notice::Pinged(ping.ticket, ping.endpoint, outcome)),
        }
    }

    /// Ends every ping with an error. There is at most one for each client of the daemon.
    pub fn abandon(&mut self, cx: &mut Context, now: Instant) {
        while let Some(&id) = self.handshakes.keys().next() {
            self.failed(id, PeerError::Abandoned, cx, now);
        }
    }

    /// Ends the pings whose time is up.
    pub fn advance(&mut self, cx: &mut Context, now: Instant) {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice)
            && let Some(id) = self.deadlines.pop_due(now)
        {
            self.failed(id, Fault::Timeout.into(), cx, now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }
}
