//! Pings: handshakes that are made only to test whether an endpoint or a path works.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::pacing::{WINDOW, WINDOW_TIME};
use crate::control::context::Context;
use crate::control::output::{Action, Notice};
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, Fault, PeerId, RailId};
use crate::util::timers::Deadlines;
use crate::wire::{Hello, Nonce, PING_QUEUE, Refusal, Welcome};

/// A ping that a client of the control socket has asked for.
#[derive(Clone, Copy, Debug)]
pub struct ClientPing {
    /// Identifies the ping in the notification of its result.
    pub ticket: u64,
    /// Whether the remote link should try a handshake in the other direction too.
    pub asks_back: bool,
}

/// Who has asked for a ping.
#[derive(Clone, Copy)]
pub enum PingRequester {
    Client(ClientPing),
    Failover(PeerId),
    /// The remote link, which sees for itself whether the ping arrives.
    Peer,
}

pub struct Ping {
    pub requester: PingRequester,
    /// The paths to try, starting from the last. The next is tried only if nothing listens on one.
    pub paths: Vec<Path>,
    pub deadline: Instant,
}

/// The result of a ping that failover has asked for.
pub struct PingOutcome {
    pub peer: PeerId,
    pub path: Path,
    pub began: Instant,
    pub error: Option<PeerError>,
}

struct PendingPing {
    ping: Ping,
    path: Path,
    hello: Hello,
    began: Instant,
}

#[derive(Default)]
pub struct Pings {
    handshakes: BTreeMap<ConnId, PendingPing>,
    deadlines: Deadlines<ConnId>,
    /// The pings that the fabric may still be busy with.
    window: Deadlines<ConnId>,
    outcomes: VecDeque<PingOutcome>,
}

impl Pings {
    pub fn len(&self) -> usize {
        self.handshakes.len()
    }

    pub fn contains(&self, id: ConnId) -> bool {
        self.handshakes.contains_key(&id)
    }

    /// The first ping on a rail.
    pub fn first_on(&self, rail: RailId) -> Option<ConnId> {
        self.handshakes.range(ConnId::all_on(rail)).next().map(|(&id, _)| id)
    }

    /// When the fabric will have room for another ping, or `None` if it has room already.
    pub fn has_room_at(&self) -> Option<Instant> {
        self.window.next().filter(|_| self.window.len() >= WINDOW)
    }

    /// Makes the ping that a peer has asked for, if the fabric has room for it.
    pub fn start_back(&mut self, path: Path, cx: &mut Context) {
        if self.has_room_at().is_none() {
            let deadline = cx.now + cx.config.peer_timeout;
            self.start(Ping { requester: PingRequester::Peer, paths: vec![path], deadline }, cx);
        }
    }

    pub fn start(&mut self, mut ping: Ping, cx: &mut Context) {
        if let Some(path) = ping.paths.pop() {
            self.connect(ping, path, cx.now, None, cx);
        }
    }

    fn connect(
        &mut self,
        ping: Ping,
        path: Path,
        began: Instant,
        challenge: Option<Nonce>,
        cx: &mut Context,
    ) {
        let mut hello = cx.hello(path, PING_QUEUE, challenge);
        hello.additions.asks_back =
            matches!(ping.requester, PingRequester::Client(ClientPing { asks_back: true, .. }));
        let id = cx.output.connect(path, &hello, cx.config.terms(0));
        self.deadlines.set(id, ping.deadline);
        self.window.set(id, cx.now + WINDOW_TIME);
        self.handshakes.insert(id, PendingPing { ping, path, hello, began });
    }

    /// The endpoint has accepted, with this reply.
    pub fn accepted(&mut self, id: ConnId, reply: &[u8], cx: &mut Context) {
        if let Some(handshake) = self.handshakes.get(&id) {
            let outcome = cx.admission.check_welcome(&handshake.hello, reply);
            self.finish(id, outcome.map(|(welcome, _)| welcome), cx);
        }
    }

    pub fn failed(&mut self, id: ConnId, error: PeerError, cx: &mut Context) {
        self.finish(id, Err(error), cx);
    }

    fn finish(&mut self, id: ConnId, outcome: Result<Welcome, PeerError>, cx: &mut Context) {
        let Some(PendingPing { ping, path, hello, began }) = self.handshakes.remove(&id) else {
            return;
        };
        self.deadlines.cancel(id);
        self.window.cancel(id);
        cx.output.act(Action::Destroy(id));
        let is_up = |path: &Path| cx.rails.get(path.rail).is_some_and(|rail| rail.is_up());
        match (outcome, ping.requester) {
            (Err(PeerError::Refused(Refusal::Challenge(nonce))), _)
                if hello.awaits_challenge() && is_up(&path) =>
            {
                self.connect(ping, path, began, Some(nonce), cx);
            }
            (Err(PeerError::Fabric(Fault::NoListener)), _)
                if ping.paths.last().is_some_and(is_up) =>
            {
                self.start(ping, cx);
            }
            (outcome, PingRequester::Client(ClientPing { ticket, .. })) => {
                cx.output.notify(Notice::Pinged(ticket, path.to, outcome));
            }
            (Err(PeerError::Abandoned), PingRequester::Failover(_)) | (_, PingRequester::Peer) => {}
            (outcome, PingRequester::Failover(peer)) => {
                self.outcomes.push_back(PingOutcome { peer, path, began, error: outcome.err() });
            }
        }
    }

    pub fn next_outcome(&mut self) -> Option<PingOutcome> {
        self.outcomes.pop_front()
    }

    /// Ends every ping on a rail with an error. The window keeps their number small.
    pub fn abandon(&mut self, rail: RailId, cx: &mut Context) {
        while let Some(id) = self.first_on(rail) {
            self.failed(id, PeerError::Abandoned, cx);
        }
    }

    /// Ends the pings whose time is up.
    pub fn advance(&mut self, cx: &mut Context) {
        while self.window.pop_due(cx.now).is_some() {}
        let slice = cx.output.slice();
        while cx.output.may_visit(slice)
            && let Some(id) = self.deadlines.pop_due(cx.now)
        {
            self.failed(id, Fault::Timeout.into(), cx);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }
}
