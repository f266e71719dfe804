//! Gives a lane that has a connection another one, on another path.
//!
//! Nothing here closes a connection. So however slow a host is, its lanes end up with one connection on
//! each path at worst.

use std::time::{Duration, Instant};

use super::connection::SLOW_ANSWER;
use super::outbound::OutboundTable;
use crate::control::context::Context;
use crate::control::paths::{Candidate, Health, Path, Rank, Standing, width};
use crate::control::peer::Peer;
use crate::rail::LaneId;
use crate::worker::{MAX_RINGS, Shortage};

/// How long a lane waits before it retries a path that has failed.
const RETRY_GAP: Duration = Duration::from_millis(500);
/// A lane that has stayed late waits only this long, because its buffers would fill up within [`RETRY_GAP`].
const URGENT_RETRY_GAP: Duration = Duration::from_millis(50);
/// A lane whose attempts have been slow for this long tries every path.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl OutboundTable {
    /// Starts a further connection for a lane, if there is a path that may cure its shortage.
    pub fn add_connection(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        shortage: Shortage,
        cx: &mut Context,
    ) {
        let candidates = peer.candidates(&cx.rails);
        let Some(lane) = peer.lane_ref(id) else { return };
        let paths = peer.paths();
        let working = best_working_rank(peer, id, &candidates);
        let is_worth_trying = |it: &Candidate, gap: Duration| {
            let last_failure = paths.health(it.path).and_then(Health::last_failure);
            it.rail.is_up() && paths.standing(it.path) != Standing::Failed
                || last_failure.is_none_or(|at| cx.now - at >= gap)
        };
        let is_eligible = |it: &&Candidate| match shortage {
            Shortage::Busy => paths.is_usable(it) && it.end.is_some() && Some(it.rank) <= working,
            Shortage::Late if working.is_some_and(|rank| it.rank > rank) => false,
            Shortage::StillLate => is_worth_trying(it, URGENT_RETRY_GAP),
            Shortage::Late | Shortage::Silent => is_worth_trying(it, RETRY_GAP),
        };
        let eligible = candidates.iter().filter(is_eligible);
        let Some(chosen) = peer.choose_path(id, eligible.clone()) else { return };
        // Stop once every port has a connection of at least the chosen rank. Another would only share a port.
        let taken = eligible.clone().filter(|it| {
            it.rank <= chosen.rank && lane.connections().iter().any(|other| other.path == it.path)
        });
        if shortage == Shortage::Silent || taken.count() < width(eligible) {
            self.add_on(peer, id, &chosen, &candidates, cx);
        }
    }

    /// Starts a connection on a path of a better rank than those of a lane's rings, if one is usable. The
    /// worker moves to it, and then retires the others.
    pub fn add_better_connection(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        candidates: &[Candidate],
        cx: &mut Context,
    ) {
        let working = best_working_rank(peer, id, candidates);
        let is_better = |it: &&Candidate| {
            peer.paths().is_usable(it) && it.end.is_some() && Some(it.rank) < working
        };
        let chosen = peer.choose_path(id, candidates.iter().filter(is_better));
        if chosen.is_some_and(|chosen| !self.add_on(peer, id, &chosen, candidates, cx)) {
            cx.review_by(id.peer, cx.now + RETRY_GAP);
        }
    }

    /// Tries another path for a lane that has no ring, if its attempts are slow. Returns when to look again.
    pub fn overtake_slow_attempts(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        paths: usize,
        cx: &mut Context,
    ) -> Option<Instant> {
        let lane =
            peer.lane_ref(id).filter(|lane| (1..paths).contains(&lane.connections().len()))?;
        let is_long = cx.now - lane.wanted_since()? >= LONG_WAIT;
        let (shortage, gap) = if is_long {
            (Shortage::Silent, RETRY_GAP)
        } else {
            (Shortage::StillLate, URGENT_RETRY_GAP)
        };
        self.add_connection(peer, id, shortage, cx);
        let newest = peer.lane_ref(id)?.attempts().map(|attempt| attempt.waiting_since).max()?;
        Some(Some(newest + SLOW_ANSWER).filter(|&at| at > cx.now).unwrap_or(cx.now + gap))
    }

    /// Starts the connection, unless the back-off or the pacer forbids it, or an attempt that may yet succeed
    /// is under way on a path of at least the same rank. Returns whether it did.
    fn add_on(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        chosen: &Candidate,
        candidates: &[Candidate],
        cx: &mut Context,
    ) -> bool {
        let Some(lane) = peer.lane_ref(id) else { return false };
        let rank = |path| Rank::number_of(path, candidates);
        let is_worse = |path: Path| {
            peer.paths().standing(path) == Standing::Failed || rank(path) > rank(chosen.path)
        };
        let is_allowed = cx.up
            && lane.backoff().ends(cx.now).is_none()
            && (1..MAX_RINGS).contains(&lane.connections().len())
            && lane.attempts().all(|attempt| attempt.is_slow(cx.now) || is_worse(attempt.path))
            && self.pacer.admits(lane.priority(peer.is_alive(cx.now)), cx.now);
        if is_allowed {
            self.request(peer, id, chosen, cx);
        }
        is_allowed
    }
}

/// The best rank among the rings of a lane that are not silent.
fn best_working_rank(peer: &Peer, id: LaneId, candidates: &[Candidate]) -> Option<Rank> {
    let working = peer.lane_ref(id)?.rings().filter(|(_, ring)| !ring.is_silent);
    working.filter_map(|(path, _)| Some(candidates.iter().find(|it| it.path == path)?.rank)).min()
}
