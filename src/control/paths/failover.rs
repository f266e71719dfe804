//! Keeps each lane to a peer on the path that it should have: off one that has failed, and back on
//! one that has returned.
//!
//! Whatever concerns a peer's paths has the peer *reviewed*. A review goes by how things stand and
//! not by what has happened, so one is enough for any number of events.

use std::collections::{BTreeMap, BTreeSet};

use super::choice::{Candidate, Path};
use super::health::{RAIL_DOWN, Standing};
use super::inquiry::Inquiry;
use crate::control::connect::{
    LaneControl, OutboundTable, Ping, PingOutcome, PingRequester, Pings,
};
use crate::control::context::Context;
use crate::control::peer::{Peer, PeerError};
use crate::rail::{FabricKind, Fault, LaneId, PeerId, RailId};
use crate::worker::Order;

/// The failover work that is under way. Most peers have none.
#[derive(Default)]
pub struct Failover {
    suspects: BTreeMap<PeerId, Vec<Path>>,
    inquiries: BTreeMap<PeerId, Inquiry>,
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
    /// A worker has found this path silent.
    pub fn suspect(&mut self, peer: PeerId, path: Path, cx: &mut Context) {
        let suspects = self.suspects.entry(peer).or_default();
        suspects.extend(Some(path).filter(|path| !suspects.contains(path)));
        cx.review_by(peer, cx.now);
    }

    /// A rail is lost on which a peer may be sending to us.
    pub fn announce(&mut self, peer: PeerId, cx: &mut Context) {
        self.announcements.insert(peer);
        cx.review_by(peer, cx.now);
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.suspects.remove(&peer);
        self.inquiries.remove(&peer);
        self.announcements.remove(&peer);
    }

    /// One of its pings has ended.
    pub fn pinged(&mut self, outcome: &PingOutcome, review: Review<'_>) {
        let Review { peer, outbound, cx, .. } = review;
        let now = cx.now;
        let &PingOutcome { path, began, ref error, .. } = outcome;
        let is_stale =
            peer.paths().health(path).is_some_and(|it| it.overrules(error.is_none(), began));
        let is_in_doubt = peer.paths().standing(path) != Standing::Good;
        match error {
            _ if is_stale => {}
            // Silence alone may be the peer's, and a path that works is left to the inquiry.
            Some(PeerError::Fabric(Fault::Timeout)) if !is_in_doubt => {}
            Some(error) if error.is_of_path(true) => peer.fail_path(path, error.code(), cx),
            Some(_) => {}
            None => {
                peer.record_path_success(path, cx);
                outbound.repeat_slow_attempts(peer, path, cx);
            }
        }
        if matches!(error, None | Some(PeerError::Refused(_)))
            && let Some(inquiry) = self.inquiries.get_mut(&peer.id())
        {
            inquiry.answered(path, began, now);
        }
        cx.review_by(peer.id(), now);
    }

    pub fn review(&mut self, mut review: Review<'_>) {
        let id = review.peer.id();
        let candidates = review.peer.prune_paths(&review.cx.rails);
        review.cx.output.count_paths(candidates.len());
        let is_watched = candidates.iter().filter(|it| it.end.is_some()).count() > 1;
        if review.peer.set_watched(is_watched) {
            review.cx.output.order_all(|| Order::Watch(id, is_watched));
        }
        if !review.cx.up {
            return self.forget(id);
        }
        self.test_suspect_paths(&mut review, &candidates);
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

    /// Ends the peer's inquiry if its time is up, and begins one if a path is suspect.
    fn test_suspect_paths(&mut self, review: &mut Review<'_>, candidates: &[Candidate]) {
        let (id, now) = (review.peer.id(), review.cx.now);
        if let Some(inquiry) = self.inquiries.get_mut(&id).filter(|it| it.ends() > now) {
            // Without a ring the peer is most likely down, and its attempts take turns anyway.
            if review.peer.has_ring() && inquiry.next_round().is_some_and(|at| at <= now) {
                review.ask(inquiry, candidates);
            }
            return review.follow(inquiry);
        }
        let mut suspects = self.suspects.remove(&id).unwrap_or_default();
        let verdict = self.inquiries.remove(&id).map(Inquiry::verdict).unwrap_or_default();
        let standing = |path| review.peer.paths().standing(path);
        // If a port has gone silent, so have its other paths, and a lane may be about to take one.
        let is_beside = |path| {
            verdict.iter().any(|&it| standing(it) == Standing::Good && it.shares_an_end(path))
        };
        let beside = candidates.iter().map(|it| it.path);
        let beside = beside.filter(|&it| standing(it) != Standing::Failed && is_beside(it));
        suspects.extend(beside.filter(|it| !suspects.contains(it)).collect::<Vec<_>>());
        suspects.retain(|path| !verdict.contains(path));
        for &path in &verdict {
            review.peer.fail_path(path, "silent", review.cx);
        }
        for &path in &verdict {
            review.outbound.leave_path(review.peer, path, review.cx);
        }
        for attempt in review.peer.attempts() {
            if attempt.slow_at.take_if(|at| *at <= now).is_some()
                && !suspects.contains(&attempt.path)
            {
                suspects.push(attempt.path);
            }
            if let Some(at) = attempt.slow_at {
                review.cx.review_by(id, at);
            }
        }
        let mut others: Vec<_> = candidates.iter().filter(|it| it.rail.is_up()).collect();
        suspects.retain(|&path| others.iter().any(|it| it.path == path));
        if suspects.is_empty() || others.len() < 2 {
            return;
        }
        others.retain(|it| !suspects.contains(&it.path));
        // One that shares neither end with a suspect is the likeliest to answer.
        let overlap = |path| suspects.iter().any(|suspect| suspect.shares_an_end(path));
        others.sort_by_key(|it| {
            (it.end.is_none(), review.peer.paths().standing(it.path), overlap(it.path))
        });
        let others = others.iter().map(|it| it.path).collect();
        let mut inquiry = Inquiry::new(suspects, others, now + review.cx.config.peer_timeout, now);
        review.ask(&mut inquiry, candidates);
        review.follow(&inquiry);
        self.inquiries.insert(id, inquiry);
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

    /// Makes the next round of an inquiry.
    fn ask(&mut self, inquiry: &mut Inquiry, candidates: &[Candidate]) {
        let is_up = |path: &Path| candidates.iter().any(|it| it.path == *path && it.rail.is_up());
        for &path in inquiry.round(is_up, self.cx.now) {
            self.ping(path);
        }
    }

    /// Has the peer reviewed when an inquiry next needs that.
    fn follow(&mut self, inquiry: &Inquiry) {
        let next_round = inquiry.next_round().filter(|_| self.peer.has_ring());
        self.cx.review_by(self.peer.id(), next_round.unwrap_or(inquiry.ends()));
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
        if self.peer.lane(lane).is_some_and(|lane| lane.ring().is_some()) {
            OutboundTable::replace_ring(self.peer, lane, self.cx);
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

    /// Moves the attempts whose path is gone, and those that have had to make do with a failed one
    /// if there is now another.
    fn move_attempts(&mut self, candidates: &[Candidate]) {
        for id in self.peer.lane_ids() {
            let attempt = self.peer.lane(id).and_then(LaneControl::attempt_mut);
            let Some(path) = attempt.map(|attempt| attempt.path) else { continue };
            let has_failed = self.peer.paths().standing(path) == Standing::Failed;
            if candidates.iter().all(|it| it.path != path)
                || (has_failed && self.peer.has_usable_path(id, &self.cx.rails))
            {
                self.outbound.reconnect_now(self.peer, id, self.cx);
            }
        }
    }

    /// Has each ring that is not on its lane's path replaced, once that path is known to work.
    fn move_lanes(&mut self, candidates: &[Candidate]) {
        let mut stays_on_tcp = false;
        for id in self.peer.lane_ids() {
            let Some(current) = self.peer.working_path(id) else { continue };
            let Some(target) = self.peer.choose_path(id, candidates) else { continue };
            if target.path == current || target.end.is_none() {
                stays_on_tcp |=
                    self.cx.rails.get(current.rail).is_some_and(|it| it.fabric == FabricKind::Tcp);
                continue;
            }
            let [from, to] = [current, target.path].map(|path| self.peer.paths().standing(path));
            match (from, to) {
                (_, Standing::Good)
                | (Standing::Failed, Standing::Untested | Standing::Recovering) => {
                    OutboundTable::replace_ring(self.peer, id, self.cx);
                }
                (_, Standing::Untested) => self.test(target.path),
                _ => {}
            }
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
