//! Decides which lanes a round visits, and visits them: to post their rings, and when their
//! timers expire.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Instant;

use super::Lanes;
use crate::rail::{PeerId, Queue};
use crate::worker::context::Round;
use crate::worker::orders::Report;
use crate::worker::tx::lane::{Lane, Need};

/// The lanes that a round visits. A lane that waits for the control thread's answer is on none of
/// these lists, so thousands of dead peers cost a round nothing.
#[derive(Default)]
pub(super) struct Schedule {
    /// The lanes with messages to post, or with frames that wait for room.
    pub due: Vec<PeerId>,
    /// The lanes that are being visited. This list is swapped with `due`, so that a lane can become
    /// due during the visits.
    visiting: Vec<PeerId>,
    /// The lanes that become due when there is a broadcast.
    pub on_broadcast: BTreeSet<PeerId>,
    /// The lanes that become due at some time. A timer is never cancelled, because a busy lane postpones
    /// its deadline with every message, and a needless visit costs less.
    timers: BinaryHeap<Reverse<(Instant, PeerId)>>,
}

impl Schedule {
    #[inline]
    pub(super) fn add(&mut self, id: PeerId, lane: &mut Lane) {
        if !lane.set_scheduled(true) {
            self.due.push(id);
        }
    }
}

impl Lanes {
    /// Moves waiting frames into the queues of the lanes that are due, and posts their messages.
    /// Returns whether any frame moved.
    #[inline]
    pub fn post<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        self.has_new_broadcasts = false;
        // The handshakes go first, so that busy lanes cannot take every buffer that becomes free.
        if self.handshakes.has_work() {
            let sequence_of = |id| self.by_id.get(&id).map(|lane| lane.sequence());
            self.handshakes.post(&mut self.pool, sequence_of, round);
        }
        !self.schedule.due.is_empty() && self.post_due(round)
    }

    fn post_due<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        let Self { pool, by_id, schedule, budget, broadcasts, .. } = self;
        let mut has_moved = false;
        std::mem::swap(&mut schedule.due, &mut schedule.visiting);
        for &id in &schedule.visiting {
            let Some(lane) = by_id.get_mut(&id) else { continue };
            if lane.has_waiting_frames(broadcasts) {
                // The backlog moves to the sender even if that has no ring, because its queue is far larger.
                has_moved |= lane.send_backlog(pool, budget, round.now);
                has_moved |= lane.has_ring() && lane.send_broadcasts(pool, broadcasts, round);
            }
            has_moved |= lane.post(pool, round);
            if let Some(at) = lane.new_timer() {
                schedule.timers.push(Reverse((at, id)));
            }
            match lane.need(broadcasts) {
                Need::Nothing => _ = lane.set_scheduled(false),
                Need::NextRound => schedule.due.push(id),
                Need::Ring => {
                    ask_for_ring(id, lane, &mut schedule.on_broadcast, round);
                    lane.set_scheduled(false);
                }
            }
        }
        schedule.visiting.clear();
        has_moved
    }

    /// Schedules the lanes whose timers have expired.
    #[inline]
    pub fn expire_timers(&mut self, now: Instant) {
        while let Some(&Reverse((at, id))) = self.schedule.timers.peek()
            && at <= now
        {
            self.schedule.timers.pop();
            if let Some(lane) = self.by_id.get_mut(&id)
                && lane.expire_timer(at)
            {
                self.schedule.add(id, lane);
            }
        }
    }

    #[inline]
    pub fn next_timer(&self) -> Option<Instant> {
        self.schedule.timers.peek().map(|&Reverse((at, _))| at)
    }

    #[cfg(test)]
    pub fn due_count(&self) -> usize {
        self.schedule.due.len()
    }
}

/// Asks the control thread for a ring, unless the lane has asked already. Broadcasts do not
/// schedule the lane until the answer comes.
pub(super) fn ask_for_ring<Q: Queue>(
    id: PeerId,
    lane: &mut Lane,
    on_broadcast: &mut BTreeSet<PeerId>,
    round: &Round<'_, Q>,
) {
    if lane.start_connecting() {
        on_broadcast.remove(&id);
        round.reporter.send(Report::RingWanted(id));
    }
}
