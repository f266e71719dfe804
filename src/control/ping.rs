//! A handshake that is made only to see how it ends.

use std::net::SocketAddr;
use std::time::Instant;

use super::PeerError;
use super::{Action, Link, NeighbourError, Notice};
use crate::fabric::{ConnId, Fault};
use crate::wire::{Hello, Nonce, Refusal, Welcome};

/// No worker has this number, so the peer replaces no connection with it.
const QUEUE: u16 = u16::MAX;

#[derive(Clone, Copy)]
pub(super) struct Ping {
    ticket: u64,
    endpoint: SocketAddr,
    pub(super) hello: Hello,
    pub(super) deadline: Instant,
}

impl Link {
    /// Tries the handshake with any endpoint. A [`Notice::Pinged`] with the ticket follows.
    pub fn ping(
        &mut self,
        endpoint: SocketAddr,
        ticket: u64,
        deadline: Instant,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.check_endpoint(endpoint)?;
        self.knock(ticket, endpoint, None, deadline, now);
        Ok(())
    }

    fn knock(
        &mut self,
        ticket: u64,
        endpoint: SocketAddr,
        nonce: Option<Nonce>,
        deadline: Instant,
        now: Instant,
    ) {
        self.serial += 1;
        let (id, hello) = (ConnId::outbound(self.serial), self.hello(endpoint, QUEUE, nonce, now));
        self.pings.insert(id, Ping { ticket, endpoint, hello, deadline });
        self.actions.push_back(Action::Connect(id, endpoint, hello.emit(), self.config.terms(0)));
        self.start_ticking(now);
    }

    pub(super) fn end_ping(
        &mut self,
        id: ConnId,
        outcome: Result<Welcome, PeerError>,
        now: Instant,
    ) {
        let Some(Ping { ticket, endpoint, hello, deadline }) = self.pings.remove(&id) else {
            return;
        };
        self.actions.push_back(Action::Destroy(id));
        match outcome {
            Err(PeerError::Refused(Refusal::Challenge(nonce))) if hello.awaits_challenge() => {
                self.knock(ticket, endpoint, Some(nonce), deadline, now);
            }
            outcome => self.notices.push_back(Notice::Pinged(ticket, endpoint, outcome)),
        }
    }

    pub(super) fn watch_pings(&mut self, now: Instant) {
        let late = self.pings.iter().filter(|(_, ping)| ping.deadline <= now).map(|(&id, _)| id);
        late.collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.end_ping(id, Err(Fault::Timeout.into()), now));
    }
}
