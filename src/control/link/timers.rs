//! The passing of time: when the link is next due, and the jobs that it then runs.

use std::time::Instant;

use super::Link;
use crate::control::paths::{Failover, Review};
use crate::util::timers::earliest;

impl Link {
    /// When [`Self::advance`] is next due. While a job has slices left, this time is in the past.
    pub fn deadline(&self) -> Option<Instant> {
        // A review may start pings, so it waits until the fabric has room for them.
        let room_for_pings = self.pings.has_room_at();
        let review =
            self.cx.reviews.next().map(|at| room_for_pings.map_or(at, |room| room.max(at)));
        earliest([
            self.peers.deadline(),
            self.neighbours.deadline(),
            self.outbound.deadline(),
            self.inbound.deadline(),
            self.pings.deadline(),
            review,
            self.discovery.deadline(),
            self.idle_check.deadline(),
            self.restored_deadline(),
            self.cx.lingering.deadline(),
            self.to_check.next(),
            self.expiries.next().filter(|_| self.cx.up),
            self.introductions_deadline(),
        ])
    }

    /// Does one slice of each job that is due, so that no job waits for another to finish.
    pub fn advance(&mut self, now: Instant) {
        self.cx.now = now;
        self.advance_changes();
        self.advance_restored();
        self.advance_checks();
        self.advance_expiries();
        self.cx.advance_lingering();
        self.neighbours.advance(&mut self.cx);
        self.outbound.advance(&mut self.peers, &mut self.cx);
        self.inbound.advance(&mut self.cx);
        self.start_handshakes();
        self.pings.advance(&mut self.cx);
        self.apply_ping_outcomes();
        self.review_paths();
        self.start_introductions();
        self.discovery.advance_resolver(&mut self.cx);
        // Discovery must not rely on members that a pending change is about to remove.
        if !self.peers.has_pending_changes() {
            self.advance_discovery_round();
        }
        self.check_connections();
    }

    /// Does one slice of the periodic discovery round, which also removes the peers that are
    /// unused.
    fn advance_discovery_round(&mut self) {
        self.discovery.advance_round(&mut self.neighbours, &mut self.cx);
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && let Some(id) = self.discovery.next_peer_in_round(&self.peers, self.cx.now)
        {
            self.remove_peer_if_unused(id);
            if let Some(peer) = self.peers.get(id) {
                self.discovery.ask_peer(peer, &mut self.cx);
            }
        }
    }

    /// Does one slice of the round that looks for idle connections and unused peers.
    fn check_connections(&mut self) {
        if self.idle_check.begin_round(self.cx.now) {
            self.inbound.begin_idle_round(self.cx.now);
        }
        let round_is_over = self.idle_check.is_in_round()
            && self.inbound.check_idle(&mut self.cx)
            && self.check_peers_that_lost_a_ring();
        if !round_is_over {
            return;
        }
        self.idle_check.end_round();
        if self.connections().total() > 0 {
            self.idle_check.schedule(self.cx.now);
        }
    }

    /// Removes the peers whose last ring was their only reason to exist. This waits for the
    /// round so that a peer survives while its ring is being replaced. Returns true once
    /// all such peers have been checked.
    fn check_peers_that_lost_a_ring(&mut self) -> bool {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice) {
            let Some(id) = self.outbound.next_peer_that_lost_a_ring() else { return true };
            self.remove_peer_if_unused(id);
        }
        false
    }

    /// Does one slice of the reviews that are due, as far as the fabric has room for their pings.
    fn review_paths(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && self.pings.has_room_at().is_none()
            && let Some(id) = self.cx.reviews.pop_due(self.cx.now)
        {
            self.apply_pending_changes(id);
            let Self { peers, outbound, pings, failover, cx, .. } = self;
            if let Some(peer) = peers.get_mut(id) {
                failover.review(Review { peer, outbound, pings, cx });
            }
        }
    }

    pub(super) fn apply_ping_outcomes(&mut self) {
        self.finish_introductions();
        while let Some(outcome) = self.pings.next_outcome() {
            self.apply_pending_changes(outcome.peer);
            let Self { peers, outbound, pings, cx, .. } = self;
            if let Some(peer) = peers.get_mut(outcome.peer) {
                Failover::pinged(&outcome, Review { peer, outbound, pings, cx });
            }
        }
    }
}
