//! Pings: handshakes that are made only to see how they end.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::action::{Action, Notice};
use super::context::Context;
use super::pacing::{WINDOW, WINDOW_TIME};
use super::paths::Path;
use super::peer_error::PeerError;
use crate::rail::PeerId;
use crate::rail::{ConnId, Fault, RailId};
use crate::util::deadlines::Deadlines;
use crate::wire::{Hello, Nonce, PING_QUEUE, Refusal, Welcome};

#[derive(Clone, Copy)]
pub enum Asker {
    /// A client, which knows the ping by this ticket, and may want one in return.
    Client {
        ticket: u64,
        asks_back: bool,
    },
    Failover(PeerId),
    /// The other end, which sees for itself whether the ping arrives.
    Peer,
}

pub struct Ping {
    pub asker: Asker,
    /// They are tried from the last, for as long as nothing listens.
    pub paths: Vec<Path>,
    pub deadline: Instant,
}

/// How a ping has ended that no client has asked for.
pub struct Outcome {
    pub peer: PeerId,
    pub path: Path,
    pub began: Instant,
    pub error: Option<PeerError>,
}

struct Handshake {
    ping: Ping,
    path: Path,
    hello: Hello,
    began: Instant,
}

#[derive(Default)]
pub struct Pings {
    handshakes: BTreeMap<ConnId, Handshake>,
    deadlines: Deadlines<ConnId>,
    /// Those that the fabric may still be busy with.
    window: Deadlines<ConnId>,
    outcomes: VecDeque<Outcome>,
}

impl Pings {
    pub fn len(&self) -> usize {
        self.handshakes.len()
    }

    pub fn contains(&self, id: ConnId) -> bool {
        self.handshakes.contains_key(&id)
    }

    /// The first on a rail.
    pub fn first_on(&self, rail: RailId) -> Option<ConnId> {
        self.handshakes.range(ConnId::all_on(rail)).next().map(|(&id, _)| id)
    }

    /// When the fabric has room for more, unless it has now.
    pub fn has_room_at(&self) -> Option<Instant> {
        self.window.next().filter(|_| self.window.len() >= WINDOW)
    }

    /// Makes the ping that a peer has asked for, if the fabric has room for it.
    pub fn start_back(&mut self, path: Path, cx: &mut Context, now: Instant) {
        if self.has_room_at().is_none() {
            let deadline = now + cx.config.peer_timeout;
            self.start(Ping { asker: Asker::Peer, paths: vec![path], deadline }, cx, now);
        }
    }

    pub fn start(&mut self, mut ping: Ping, cx: &mut Context, now: Instant) {
        if let Some(path) = ping.paths.pop() {
            self.connect((ping, path, now), None, cx, now);
        }
    }

    fn connect(
        &mut self,
        (ping, path, began): (Ping, Path, Instant),
        challenge: Option<Nonce>,
        cx: &mut Context,
        now: Instant,
    ) {
        let mut hello = cx.hello(path, PING_QUEUE, challenge, now);
        hello.additions.asks_back = matches!(ping.asker, Asker::Client { asks_back: true, .. });
        let id = cx.outbox.connect(path, &hello, cx.config.terms(0));
        self.deadlines.set(id, ping.deadline);
        self.window.set(id, now + WINDOW_TIME);
        self.handshakes.insert(id, Handshake { ping, path, hello, began });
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
        let Some(Handshake { ping, path, hello, began }) = self.handshakes.remove(&id) else {
            return;
        };
        self.deadlines.cancel(id);
        self.window.cancel(id);
        cx.outbox.act(Action::Destroy(id));
        let is_up = |path: &Path| cx.rails.get(path.rail).is_some_and(|rail| rail.is_up());
        match (outcome, ping.asker) {
            (Err(PeerError::Refused(Refusal::Challenge(nonce))), _)
                if hello.awaits_challenge() && is_up(&path) =>
            {
                self.connect((ping, path, began), Some(nonce), cx, now);
            }
            (Err(PeerError::Fabric(Fault::NoListener)), _)
                if ping.paths.last().is_some_and(is_up) =>
            {
                self.start(ping, cx, now);
            }
            (outcome, Asker::Client { ticket, .. }) => {
                cx.outbox.notify(Notice::Pinged(ticket, path.to, outcome));
            }
            (Err(PeerError::Abandoned), Asker::Failover(_)) | (_, Asker::Peer) => {}
            (outcome, Asker::Failover(peer)) => {
                self.outcomes.push_back(Outcome { peer, path, began, error: outcome.err() });
            }
        }
    }

    pub fn next_outcome(&mut self) -> Option<Outcome> {
        self.outcomes.pop_front()
    }

    /// Ends every ping on a rail with an error. The window keeps their number small.
    pub fn abandon(&mut self, rail: RailId, cx: &mut Context, now: Instant) {
        while let Some(id) = self.first_on(rail) {
            self.failed(id, PeerError::Abandoned, cx, now);
        }
    }

    /// Ends the pings whose time is up.
    pub fn advance(&mut self, cx: &mut Context, now: Instant) {
        while self.window.pop_due(now).is_some() {}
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
