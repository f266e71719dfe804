//! Keeps the state of a peer's paths up to date, and brings its lanes back to a path that has returned.
//!
//! Whatever concerns a peer's paths has the peer *reviewed*. A review goes by how things stand and
//! not by what has happened, so one is enough for any number of events.

use std::collections::BTreeSet;

use super::choice::{Candidate, Path, Rank};
use super::health::{RAIL_DOWN, Standing};
use crate::control::connect::{OutboundTable, Ping, PingOutcome, PingRequester, Pings};
use crate::control::context::Context;
use crate::control::peer::{Peer, PeerError};
use crate::rail::{FabricKind, Fault, LaneId, PeerId, RailId};
use crate::worker::Order;

/// The failover work that is under way. Most peers have none.
#[derive(Default)]
pub struct Failover {
    /// The peers that are owed a ping, for the sake of what its greeting says about this link.
    announcements: BTreeSet<PeerId>,
}

/// What a review works with.
pub struct Review<'a> {
    pub peer: &'a mut Peer,
    pub outbound: &'a mut OutboundTable,
    pub pings: &'a mut Pings,
    pub cx: &'a mut Context,
}

impl Failover {
    /// A rail is lost on which a peer may be sending to us.
    pub fn announce(&mut self, peer: PeerId, cx: &mut Context) {
        self.announcements.insert(peer);
        cx.review_by(peer, cx.now);
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.announcements.remove(&peer);
    }

    /// One of its pings has ended.
    pub fn pinged(outcome: &PingOutcome, review: Review<'_>) {
        let Review { peer, outbound, cx, .. } = review;
        let now = cx.now;
        let &PingOutcome { path, began, ref error, .. } = outcome;
        let is_stale =
            peer.paths().health(path).is_some_and(|it| it.overrules(error.is_none(), began));
        let is_in_doubt = peer.paths().standing(path) != Standing::Good;
        match error {
            _ if is_stale => {}
            // Silence alone may be the peer's.
            Some(PeerError::Fabric(Fault::Timeout)) if !is_in_doubt => {}
            Some(error) if error.is_of_path(true) => peer.fail_path(path, error.code(), cx),
            Some(_) => {}
            None => {
                peer.record_path_success(path, cx);
                outbound.repeat_stuck_connections(peer, path, cx);
            }
        }
        cx.review_by(peer.id(), now);
    }

    pub fn review(&mut self, mut review: Review<'_>) {
        let id = review.peer.id();
        let candidates = review.peer.prune_paths(&review.cx.rails);
        review.cx.output.count_paths(candidates.len());
        let has_several = candidates.len() > 1;
        if review.peer.set_several_paths(has_several) {
            review.cx.output.order_all(|| Order::SeveralPaths(id, has_several));
        }
        if !review.cx.up {
            return self.forget(id);
        }
        if self.announcements.remove(&id) {
            review.announce(&candidates);
        }
        if review.peer.is_owed_greeting() {
            review.greet_again();
        }
        review.move_attempts(&candidates);
        if review.peer.has_ring() {
            review.move_lanes(&candidates);
            review.test_failed_paths(&candidates);
        }
    }
}

impl Review<'_> {
    /// One of our rails can carry nothing any more.
    pub fn lose_rail(&mut self, rail: RailId) {
        for candidate in self.peer.candidates(&self.cx.rails) {
            if candidate.path.rail == rail {
                self.peer.fail_path(candidate.path, RAIL_DOWN, self.cx);
            }
        }
        self.outbound.leave_rail(self.peer, rail, self.cx);
    }

    /// Leaves the peer's ends at the places that it says are down.
    pub fn lose_ends(&mut self, is_down: impl Fn(u8) -> bool) {
        if !self.peer.paths().ends().iter().any(|end| is_down(end.place)) {
            return;
        }
        let candidates = self.peer.candidates(&self.cx.rails).into_iter();
        let lost: Vec<_> =
            candidates.filter(|it| it.end.is_some_and(|end| is_down(end.place))).collect();
        // All are marked first, so that no lane goes from one of them to the next.
        for candidate in &lost {
            self.peer.fail_path(candidate.path, "peer_rail_down", self.cx);
        }
        for candidate in &lost {
            self.outbound.leave_path(self.peer, candidate.path, self.cx);
        }
    }

    fn ping(&mut self, path: Path) {
        let (requester, deadline) =
            (PingRequester::Failover(self.peer.id()), self.cx.now + self.cx.config.peer_timeout);
        self.pings.start(Ping { requester, paths: vec![path], deadline }, self.cx);
        self.peer.note_test(path, deadline);
    }

    fn announce(&mut self, candidates: &[Candidate]) {
        let working = candidates.iter().filter(|it| it.end.is_some() && it.rail.is_up());
        if let Some(best) = working.min_by_key(|it| (self.peer.paths().standing(it.path), it.rank))
        {
            self.ping(best.path);
        }
    }

    /// Has the first lane connect anew, with or without packets. A peer that has not heard of a new
    /// rail would refuse it, perhaps when it is the only one left.
    fn greet_again(&mut self) {
        let lane = LaneId { peer: self.peer.id(), queue: 0 };
        if let Some(lane) = self.peer.lane(lane).filter(|lane| lane.has_ring()) {
            for connection in lane.connections_mut() {
                connection.replace_ring(self.cx);
            }
        } else {
            self.peer.set_owed_greeting(false);
            self.outbound.wanted(self.peer, lane, self.cx);
        }
    }

    /// Tests a path, unless that is too soon.
    fn test(&mut self, path: Path) {
        match self.peer.paths().health(path).and_then(|health| health.next_test(self.cx.now)) {
            Some(at) => self.cx.review_by(self.peer.id(), at),
            None => self.ping(path),
        }
    }

    /// Closes the attempts whose path is gone, and tries further paths beside those that are slow.
    fn move_attempts(&mut self, candidates: &[Candidate]) {
        for id in
            self.peer.connection_ids(|it| it.open_ring().is_none() && it.path.is_gone(candidates))
        {
            self.outbound.reconnect_now(self.peer, id, self.cx);
        }
        let paths = candidates.iter().filter(|it| it.rail.is_up()).count();
        for id in self.peer.lane_ids() {
            if let Some(at) = self.outbound.overtake_slow_attempts(self.peer, id, paths, self.cx) {
                self.cx.review_by(id.peer, at);
            }
        }
    }

    /// Replaces the rings whose path is gone or has changed its rank, and opens rings on better paths.
    fn move_lanes(&mut self, candidates: &[Candidate]) {
        for connection in self.peer.connections_mut() {
            let rank = Rank::number_of(connection.path, candidates);
            if connection.open_ring().is_some_and(|ring| ring.rank != rank) {
                connection.replace_ring(self.cx);
            }
        }
        let mut stays_on_tcp = false;
        for id in self.peer.lane_ids() {
            self.outbound.add_better_connection(self.peer, id, candidates, self.cx);
            let Some(lane) = self.peer.lane_ref(id).filter(|lane| lane.has_ring()) else {
                continue;
            };
            let is_tcp = |path: Path| {
                self.cx.rails.get(path.rail).is_some_and(|it| it.fabric == FabricKind::Tcp)
            };
            let mut hopeful = lane
                .connections()
                .iter()
                .filter(|it| it.open_ring().is_none_or(|it| !it.is_silent));
            stays_on_tcp |= hopeful.all(|connection| is_tcp(connection.path));
        }
        let has_verbs = self.cx.rails.iter().any(|(_, rail)| rail.fabric == FabricKind::Verbs);
        if self.peer.set_on_tcp(has_verbs && stays_on_tcp) {
            self.cx.errors.warn(
                self.peer.endpoint,
                "traffic to this peer goes over tcp, because no RDMA path to it works",
                self.cx.now,
            );
        }
    }

    fn test_failed_paths(&mut self, candidates: &[Candidate]) {
        for candidate in candidates.iter().filter(|it| it.end.is_some() && it.rail.is_up()) {
            if self.peer.paths().standing(candidate.path) >= Standing::Recovering {
                self.test(candidate.path);
            }
        }
    }
}
