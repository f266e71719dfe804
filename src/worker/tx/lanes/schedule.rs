//! Decides which lanes a round visits, and visits them: to post their rings, and on each tick of a
//! timer.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::Lanes;
use crate::rail::{PeerId, Queue};
use crate::worker::context::Round;
use crate::worker::orders::Report;
use crate::worker::tx::lane::{Lane, Need};

/// How often unused credits are given back, and paths are checked.
const TICK: Duration = Duration::from_millis(100);

/// The lanes that need ticks, and when the next tick is due.
#[derive(Default)]
pub(super) struct Ticks {
    lanes: FxHashSet<PeerId>,
    next: Option<Instant>,
}

impl Ticks {
    #[cold]
    pub(super) fn add(&mut self, id: PeerId, now: Instant) {
        self.lanes.insert(id);
        self.next.get_or_insert(now + TICK);
    }
}

/// The lanes that a round visits. A lane that waits for the control thread's answer is on none of
/// these lists, so thousands of dead peers cost a round nothing.
#[derive(Default)]
pub(super) struct Schedule {
    /// The lanes with slots to post, or with frames that wait for room in their ring.
    pub due: Vec<PeerId>,
    /// The lanes that are being visited. This list is swapped with `due`, so that a lane can become
    /// due during the visits.
    visiting: Vec<PeerId>,
    /// The lanes that become due when there is a broadcast.
    pub on_broadcast: BTreeSet<PeerId>,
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
    /// Moves waiting frames into the rings of the lanes that are due, and posts those rings.
    /// Returns whether any frame moved.
    #[inline]
    pub fn post<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        self.has_new_broadcasts = false;
        // The handshakes go first, so that busy lanes cannot take every buffer that becomes free.
        if self.handshakes.has_work() {
            let sequence_of = |id| self.by_id.get(&id).map(|lane| lane.sequence());
            self.handshakes.post(&mut self.pool, sequence_of, round);
        }
        if self.schedule.due.is_empty() {
            self.silent_rings = 0;
            return false;
        }
        self.post_due(round)
    }

    fn post_due<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        let Self { pool, by_id, schedule, ticks, budget, replay_budget, broadcasts, .. } = self;
        let mut has_moved = false;
        let mut silent_rings = 0;
        std::mem::swap(&mut schedule.due, &mut schedule.visiting);
        for &id in &schedule.visiting {
            let Some(lane) = by_id.get_mut(&id) else { continue };
            if lane.has_waiting_frames(broadcasts) {
                has_moved |= lane.send_replay(pool, replay_budget, round);
                let reporter = round.reporter;
                if let Some(mut ring) = lane.writer(self.silent_rings, round) {
                    has_moved |= lane.send_backlog(&mut ring, pool, budget);
                    has_moved |= lane.send_broadcasts(&mut ring, pool, broadcasts, reporter);
                }
            }
            lane.post(round);
            silent_rings += usize::from(lane.is_silent());
            if lane.wakes_watch() {
                ticks.add(id, round.now);
            }
            match lane.need(broadcasts) {
                Need::Nothing => _ = lane.set_scheduled(false),
                Need::NextRound => schedule.due.push(id),
                Need::LastProbe => {
                    has_moved |= lane.send_last_probe(pool, round);
                    schedule.due.push(id);
                }
                Need::Ring => {
                    ask_for_ring(id, lane, &mut schedule.on_broadcast, round);
                    lane.set_scheduled(false);
                }
            }
        }
        schedule.visiting.clear();
        self.silent_rings = silent_rings;
        has_moved
    }

    /// Tells the lanes that await a completion how long the last round took. The worker could not
    /// poll during that time.
    #[inline]
    pub fn note_round(&mut self, began: Instant, now: Instant) {
        for id in &self.schedule.due {
            if let Some(lane) = self.by_id.get_mut(id) {
                lane.note_round(now - began);
            }
        }
    }

    /// Does the periodic work of the lanes that have any, if a tick is due.
    #[inline]
    pub fn tick_if_due<Q: Queue>(&mut self, round: &mut Round<'_, Q>) {
        if self.ticks.next.is_none_or(|at| round.now < at) {
            return;
        }
        self.ticks.lanes.retain(|&id| {
            let Some(lane) = self.by_id.get_mut(&id) else { return false };
            self.schedule.add(id, lane);
            let is_watched = lane.check_path(id, &mut self.pool, round);
            let has_spare_credits = lane.has_spare_credits();
            if has_spare_credits {
                lane.return_credits(&mut self.pool, round);
            }
            let is_held_up = lane.waits_for_dead_ring(&mut self.replay_budget, round);
            lane.waits_for_last_echo() || is_held_up || is_watched || has_spare_credits
        });
        self.ticks.next = (!self.ticks.lanes.is_empty()).then(|| round.now + TICK);
    }

    #[inline]
    pub fn next_tick(&self) -> Option<Instant> {
        self.ticks.next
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
