//! Pings: handshakes that are made only to test an endpoint or a path, and introductions, which
//! are pings that exchange keys with a link that discovery has found.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use super::connection::{Connection, Established};
use super::pacing::{WINDOW, WINDOW_TIME};
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, Fault, PeerId, QpInfo, RailId};
use crate::ring::RingId;
use crate::util::timers::Deadlines;
use crate::wire::{Hello, PING_QUEUE};

/// The most introductions that may be unfinished. Anyone can cause one and then stall it, and
/// each holds a ring and a reply buffer.
const MAX_INTRODUCTIONS: usize = 64;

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
    /// Discovery, which has had an answer that it cannot authenticate.
    Discovery,
    /// The remote link, which sees for itself whether the ping arrives.
    Peer,
}

pub struct Ping {
    pub requester: PingRequester,
    /// The paths to try, starting from the last. The next is tried if nothing listens on one. For
    /// discovery, it is also tried if one is silent.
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

/// The result of a ping that discovery has asked for.
pub struct Introduction {
    pub endpoint: SocketAddr,
    pub result: Result<Established, PeerError>,
}

struct PendingPing {
    ping: Ping,
    connection: Connection,
    began: Instant,
}

#[derive(Default)]
pub struct Pings {
    handshakes: BTreeMap<ConnId, PendingPing>,
    deadlines: Deadlines<ConnId>,
    /// The pings that the fabric may still be busy with.
    window: Deadlines<ConnId>,
    /// The endpoints of the unfinished introductions.
    introducing: BTreeSet<SocketAddr>,
    outcomes: VecDeque<PingOutcome>,
    introductions: VecDeque<Introduction>,
}

impl Pings {
    pub fn len(&self) -> usize {
        self.handshakes.len()
    }

    pub fn contains(&self, id: ConnId) -> bool {
        self.handshakes.contains_key(&id)
    }

    /// Whether an introduction to this endpoint is unfinished.
    pub fn is_introducing(&self, endpoint: SocketAddr) -> bool {
        self.introducing.contains(&endpoint)
    }

    /// The first ping on a rail.
    pub fn first_on(&self, rail: RailId) -> Option<ConnId> {
        self.handshakes.range(ConnId::all_on(rail)).next().map(|(&id, _)| id)
    }

    /// When the fabric will have room for another ping, or `None` if it has room already.
    pub fn has_room_at(&self) -> Option<Instant> {
        self.window.next().filter(|_| self.window.len() >= WINDOW)
    }

    /// When the fabric will have room for another introduction, or `None` if it has room already.
    /// Introductions may take only half of the window, because anyone can cause them.
    pub fn has_room_for_introduction_at(&self) -> Option<Instant> {
        if self.introducing.len() >= MAX_INTRODUCTIONS {
            return self.deadlines.next();
        }
        self.window.next().filter(|_| self.window.len() >= WINDOW / 2)
    }

    /// Makes the ping that a peer has asked for, if the fabric has room for it.
    pub fn start_back(&mut self, path: Path, cx: &mut Context) {
        if self.has_room_at().is_none() {
            let deadline = cx.now + cx.config.peer_timeout;
            self.start(Ping { requester: PingRequester::Peer, paths: vec![path], deadline }, cx);
        }
    }

    pub fn start(&mut self, mut ping: Ping, cx: &mut Context) {
        let Some(path) = ping.paths.pop() else { return };
        let asks_back =
            matches!(ping.requester, PingRequester::Client(ClientPing { asks_back: true, .. }));
        let hello = Hello { asks_back, ..cx.hello(PING_QUEUE) };
        let connection = Connection::request(path, None, hello, cx.config.terms(0), cx);
        let id = connection.id;
        if let PingRequester::Discovery = ping.requester {
            self.introducing.insert(path.to);
        }
        self.deadlines.set(id, ping.deadline);
        self.window.set(id, cx.now + WINDOW_TIME);
        self.handshakes.insert(id, PendingPing { ping, connection, began: cx.now });
    }

    /// The endpoint has accepted, with this reply.
    pub fn accepted(&mut self, id: ConnId, reply: &[u8], qp: Option<QpInfo>, cx: &mut Context) {
        if let Some(pending) = self.handshakes.get_mut(&id)
            && let Err(error) = pending.connection.accepted(reply, qp, cx)
        {
            self.failed(id, error, cx);
        }
    }

    pub fn ring_opened(&mut self, id: ConnId, ring: RingId, cx: &mut Context) {
        if let Some(pending) = self.handshakes.get_mut(&id) {
            pending.connection.ring_opened(ring, cx);
        }
    }

    /// Handles a flight of a ping's handshake.
    pub fn receive(&mut self, id: ConnId, flight: &[u8], cx: &mut Context) {
        if let Some(pending) = self.handshakes.get_mut(&id)
            && let Some(result) = pending.connection.receive(flight, cx).transpose()
        {
            self.finish(id, result, cx);
        }
    }

    pub fn failed(&mut self, id: ConnId, error: PeerError, cx: &mut Context) {
        self.finish(id, Err(error), cx);
    }

    fn finish(&mut self, id: ConnId, result: Result<Established, PeerError>, cx: &mut Context) {
        let Some(PendingPing { ping, connection, began }) = self.handshakes.remove(&id) else {
            return;
        };
        let path = connection.path;
        if let PingRequester::Discovery = ping.requester {
            self.introducing.remove(&path.to);
        }
        self.deadlines.cancel(id);
        self.window.cancel(id);
        connection.close(cx);
        let is_up = |path: &Path| cx.rails.get(path.rail).is_some_and(|rail| rail.is_up());
        match (result, ping.requester) {
            (Err(PeerError::Fabric(Fault::NoListener)), _)
                if ping.paths.last().is_some_and(is_up) =>
            {
                self.start(ping, cx);
            }
            (Err(error), PingRequester::Discovery)
                if error.is_silence() && ping.paths.last().is_some_and(is_up) =>
            {
                self.start(Ping { deadline: cx.now + cx.config.peer_timeout, ..ping }, cx);
            }
            (result, PingRequester::Client(ClientPing { ticket, .. })) => {
                cx.output.notify(Notice::Pinged(ticket, path.to, result.map(|it| it.welcome)));
            }
            (Err(PeerError::Abandoned), _) | (_, PingRequester::Peer) => {}
            (result, PingRequester::Failover(peer)) => {
                self.outcomes.push_back(PingOutcome { peer, path, began, error: result.err() });
            }
            (result, PingRequester::Discovery) => {
                self.introductions.push_back(Introduction { endpoint: path.to, result });
            }
        }
    }

    pub fn next_introduction(&mut self) -> Option<Introduction> {
        self.introductions.pop_front()
    }

    pub fn next_outcome(&mut self) -> Option<PingOutcome> {
        self.outcomes.pop_front()
    }

    /// Ends every ping on a rail with an error.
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
