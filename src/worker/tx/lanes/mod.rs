//! The table of a worker's lanes, and the buffers that they share.
//!
//! This file hands frames and orders to the right lane. `schedule.rs` visits the lanes that have
//! work, and `send_completions.rs` handles the completions of their rings.

mod schedule;
mod send_completions;

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use self::schedule::{Schedule, ask_for_ring};
use super::backlog::ByteBudget;
use super::broadcast::BroadcastLog;
use super::handshakes::Handshakes;
use super::lane::{Lane, SendOutcome};
use super::send_pool::SendPool;
use crate::packet::Mode;
use crate::pool::{Buffer, Pool};
use crate::rail::{PeerId, Queue, SharedBuffer};
use crate::ring::RingId;
use crate::wire::{self, MESSAGE_HEADER};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::{Loss, Traffic};
use crate::worker::orders::{Copies, OpenedRing};

/// The most bytes that may wait for connections in all lanes of one worker.
const MAX_BACKLOG: usize = 8 << 20;

pub struct Lanes {
    mode: Mode,
    pool: SendPool,
    by_id: FxHashMap<PeerId, Box<Lane>>,
    /// For each index of the ring table, the peer whose lane last had a ring there.
    by_ring_index: FxHashMap<u16, PeerId>,
    /// The rings that no lane has yet. They take their send buffers from the same pool.
    handshakes: Handshakes,
    schedule: Schedule,
    /// The limit for the backlogs of all lanes.
    budget: ByteBudget,
    broadcasts: BroadcastLog,
    /// Whether there has been a broadcast since the last post.
    has_new_broadcasts: bool,
}

impl Lanes {
    pub fn new(mode: Mode, pool: Pool) -> Self {
        Self {
            mode,
            pool: SendPool::new(pool),
            by_id: FxHashMap::default(),
            by_ring_index: FxHashMap::default(),
            handshakes: Handshakes::default(),
            schedule: Schedule::default(),
            budget: ByteBudget::new(MAX_BACKLOG),
            broadcasts: BroadcastLog::default(),
            has_new_broadcasts: false,
        }
    }

    /// Offers the single frame in `message` to a peer's lane. If the outcome is a pause, the frame
    /// is still in `message`.
    #[expect(clippy::inline_always, reason = "a call would add to the cost of every packet")]
    #[inline(always)]
    pub fn send<Q: Queue>(
        &mut self,
        id: PeerId,
        message: &mut Buffer,
        may_pause: bool,
        round: &mut Round<'_, Q>,
    ) -> SendOutcome {
        let Some(lane) = self.by_id.get_mut(&id) else {
            round.reporter.count_drops(Loss::NoNeighbour, 1, None);
            return SendOutcome::Consumed;
        };
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        let frame_len = frame.len();
        if !lane.has_ring() {
            return self.enqueue(id, frame, may_pause, round);
        }
        // The lane is scheduled even if it has no room, so that it asks for an acknowledgement.
        self.schedule.add(id, lane);
        if lane.send(message, &mut self.pool, round.now) {
            lane.note_sent(frame_len);
            return SendOutcome::Consumed;
        }
        lane.handle_ring_full(may_pause, round)
    }

    /// Puts a frame into a lane's backlog, and asks for a ring if the lane has none.
    pub fn enqueue<Q: Queue>(
        &mut self,
        id: PeerId,
        frame: &[u8],
        may_pause: bool,
        round: &Round<'_, Q>,
    ) -> SendOutcome {
        let Some(lane) = self.by_id.get_mut(&id) else {
            round.reporter.count_drops(Loss::NoNeighbour, 1, None);
            return SendOutcome::Consumed;
        };
        let outcome = if lane.enqueue(frame, &mut self.budget) {
            SendOutcome::Consumed
        } else {
            lane.handle_backlog_full(may_pause, round)
        };
        if lane.sender().is_some() {
            self.schedule.add(id, lane);
        } else {
            // The lane asks even if the frame was dropped. Otherwise a full budget would keep new
            // peers from ever connecting.
            ask_for_ring(id, lane, &mut self.schedule.on_broadcast, round);
        }
        outcome
    }

    pub fn contains(&self, id: PeerId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Asks for a ring to a peer that has failed, although no frame is waiting for it.
    #[cold]
    pub fn reconnect<Q: Queue>(&mut self, id: PeerId, round: &Round<'_, Q>) {
        if let Some(lane) = self.by_id.get_mut(&id) {
            ask_for_ring(id, lane, &mut self.schedule.on_broadcast, round);
        }
    }

    /// Adds a frame to the broadcast log, and schedules the lanes that can act on it.
    pub fn broadcast<Q: Queue>(&mut self, frame: &[u8], round: &Round<'_, Q>) {
        if !self.broadcasts.push(frame) {
            return round.reporter.count_drops(Loss::Multicast, 1, None);
        }
        if std::mem::replace(&mut self.has_new_broadcasts, true) {
            return;
        }
        for id in &self.schedule.on_broadcast {
            if let Some(lane) = self.by_id.get_mut(id)
                && !lane.set_scheduled(true)
            {
                self.schedule.due.push(*id);
            }
        }
    }

    /// Broadcasts a unicast frame whose destination MAC address has not been learned.
    pub fn flood<Q: Queue>(&mut self, frame: &mut [u8], round: &Round<'_, Q>) {
        round.reporter.counters().flooded.add(1);
        wire::mark_flooded(frame);
        self.broadcast(frame, round);
        self.broadcasts.mark_flood();
    }

    /// Moves a lane's unread flooded frames ahead of the next frame that is sent to it. They may
    /// belong to the same flow, and date from before its MAC address was learned.
    #[inline]
    pub fn finish_floods<Q: Queue>(&mut self, id: PeerId, round: &mut Round<'_, Q>) {
        let Self { pool, budget, broadcasts, .. } = self;
        let lane = self.by_id.get_mut(&id).filter(|lane| lane.has_unread_flood(broadcasts));
        let Some(lane) = lane else { return };
        if lane.has_ring() {
            lane.send_broadcasts(pool, broadcasts, round);
        }
        lane.enqueue_broadcasts(broadcasts, budget, round.reporter);
    }

    /// Puts the buffers of a destroyed ring back into the pool.
    pub fn refill_pool(&mut self, buffers: Vec<SharedBuffer>) {
        for buffer in buffers {
            self.pool.release(buffer);
        }
    }

    pub fn add(&mut self, id: PeerId, traffic: Arc<Traffic>) {
        self.by_id.insert(id, Box::new(Lane::new(traffic)));
        self.schedule.on_broadcast.insert(id);
    }

    pub fn set_copies(&mut self, id: PeerId, copies: Copies) {
        if let Some(lane) = self.by_id.get_mut(&id) {
            lane.set_copies(copies, &mut self.broadcasts);
        }
    }

    pub fn remove<Q: Queue>(&mut self, id: PeerId, reporter: &Reporter<Q>) {
        self.give_up(id, Loss::NoNeighbour, reporter, |_| ());
        self.set_copies(id, Copies::None);
        if self.by_id.remove(&id).is_some() {
            self.schedule.on_broadcast.remove(&id);
        }
    }

    pub fn handshakes(&mut self) -> &mut Handshakes {
        &mut self.handshakes
    }

    /// Gives a lane the ring whose handshake has succeeded. If that ring has died in the meantime,
    /// the lane asks for another.
    pub fn open_ring<Q: Queue>(
        &mut self,
        id: PeerId,
        opened: OpenedRing,
        round: &mut Round<'_, Q>,
    ) {
        let Some(lane) = self.by_id.get_mut(&id) else { return };
        lane.stop_connecting();
        if let Some(established) = self.handshakes.remove(opened.ring, round.queues) {
            self.by_ring_index.insert(opened.ring.index(), id);
            lane.add_ring(id, self.mode, established, opened, round);
        }
        self.schedule.on_broadcast.insert(id);
        self.schedule.add(id, lane);
    }

    /// Moves one lane's unsent frames to the end of another's backlog. The first lane stops waiting for a ring.
    pub fn move_backlog<Q: Queue>(&mut self, from: PeerId, to: PeerId, reporter: &Reporter<Q>) {
        let Some(lane) = self.by_id.get_mut(&from) else { return };
        // The frames leave the budget before they are added again, so that they are not charged twice.
        let mut frames = Vec::new();
        lane.take_unsent(&mut self.pool, &mut self.budget, reporter, |it| frames.push(it.to_vec()));
        self.schedule.on_broadcast.insert(from);
        let mut lane = self.by_id.get_mut(&to);
        for frame in frames {
            let Some(lane) = &mut lane else {
                reporter.count_drops(Loss::NoNeighbour, 1, None);
                continue;
            };
            if !lane.enqueue(&frame, &mut self.budget) {
                reporter.count_drops(Loss::WaitFull, 1, Some(lane.traffic()));
            }
            self.schedule.add(to, lane);
        }
    }

    pub fn retire(&mut self, id: PeerId, ring: RingId, now: Instant) {
        if let Some(sender) = self.by_id.get_mut(&id).and_then(|lane| lane.sender()) {
            sender.retire(ring, now);
        }
        self.visit(id);
    }

    pub fn set_several_paths(&mut self, id: PeerId, has_several: bool) {
        if let Some(lane) = self.by_id.get_mut(&id) {
            lane.set_several_paths(has_several);
        }
    }

    /// Makes the next post visit a lane.
    pub fn visit(&mut self, id: PeerId) {
        if let Some(lane) = self.by_id.get_mut(&id) {
            self.schedule.add(id, lane);
        }
    }

    /// Drops all that waits in a lane, and calls `dropped` with each frame that has never been sent.
    pub fn give_up<Q: Queue>(
        &mut self,
        id: PeerId,
        reason: Loss,
        reporter: &Reporter<Q>,
        dropped: impl FnMut(&[u8]),
    ) {
        let Some(lane) = self.by_id.get_mut(&id) else { return };
        lane.give_up(
            reason,
            &mut self.pool,
            &mut self.budget,
            &mut self.broadcasts,
            reporter,
            dropped,
        );
        self.schedule.on_broadcast.insert(id);
    }

    #[inline]
    pub fn free_buffers(&self) -> usize {
        self.pool.free()
    }

    #[inline]
    pub fn waiting_bytes(&self) -> usize {
        self.budget.used() + self.pool.copies.used() + self.broadcasts.bytes()
    }
}
