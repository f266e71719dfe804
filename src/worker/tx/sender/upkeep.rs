//! Decides when a lane should have more rings or fewer, and checks that the idle ones still work.

use std::time::{Duration, Instant};

use super::Sender;
use crate::rail::Queue;
use crate::worker::context::Round;
use crate::worker::orders::{Report, Shortage};

/// How often the rings are reviewed. A ring that has had no reply in this time asks for one.
pub const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
/// A lane that sends this many messages between two reviews is busy. It then has a ring on each path,
/// so that it finds the fastest.
const BUSY_MESSAGES: u32 = 64;
/// How often a busy lane asks for another ring, in case a path has become usable.
const ASKING_INTERVAL: Duration = Duration::from_secs(1);
/// How long a lane's last ring may be unused before it is closed.
pub const IDLE_TIMEOUT: Duration = Duration::from_mins(2);

pub struct Upkeep {
    review_at: Instant,
    /// How many messages have been sent since the last review.
    messages: u32,
    asks_at: Instant,
}

impl Upkeep {
    pub fn new(now: Instant) -> Self {
        Self { review_at: now + REVIEW_INTERVAL, messages: 0, asks_at: now }
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.review_at
    }

    #[inline]
    pub fn note_message(&mut self) {
        self.messages = self.messages.saturating_add(1);
    }

    pub fn note_new_ring(&mut self, now: Instant) {
        self.asks_at = now;
    }
}

impl Sender {
    #[inline]
    fn is_busy(&self) -> bool {
        self.upkeep.messages >= BUSY_MESSAGES || self.has_standing_queue()
    }

    #[inline]
    pub(super) fn want_more_rings_if_busy<Q: Queue>(&mut self, round: &Round<'_, Q>) {
        if self.has_several_paths
            && round.now >= self.upkeep.asks_at
            && self.is_busy()
            && self.has_rings()
        {
            self.upkeep.asks_at = round.now + ASKING_INTERVAL;
            round.reporter.send(Report::MoreRingsWanted(self.peer, Shortage::Busy));
        }
    }

    /// Retires the rings that the lane does not need, and tests the others if they have been quiet.
    pub(super) fn review_rings<Q: Queue>(&mut self, round: &Round<'_, Q>) {
        let now = round.now;
        if now < self.upkeep.review_at {
            return;
        }
        let is_busy = self.is_busy();
        (self.upkeep.review_at, self.upkeep.messages) = (now + REVIEW_INTERVAL, 0);
        let preferred = self.update_preferred(0).and_then(|index| self.rings.get(index));
        let working_rank = preferred.filter(|it| it.lateness.is_timely()).map(|it| it.rank);
        let has_messages = self.has_messages();
        for ring in &mut self.rings {
            let unused_for = now - ring.last_used;
            let is_spare = ring.bit != self.scheduler.preferred()
                && !ring.lateness.is_resting()
                && unused_for >= REVIEW_INTERVAL / 2
                && working_rank.is_some_and(|rank| !is_busy || rank < ring.rank);
            if is_spare && ring.is_settled() || unused_for >= IDLE_TIMEOUT && !has_messages {
                ring.is_retiring = true;
            } else if ring.last_request().is_none_or(|at| now - at >= REVIEW_INTERVAL / 2) {
                ring.request_now(now);
            }
        }
    }
}
