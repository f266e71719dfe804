//! Numbers the messages of a lane's queue, and gives each to the ring that should deliver it soonest.

use std::time::Duration;

use super::Sender;
use super::path_ring::{Numbering, PathRing};
use super::unacknowledged::{Content, Message, RingBit};
use crate::pool::Buffer;
use crate::rail::Queue;
use crate::wire::{self, BUFFER_SIZE, MESSAGE_HEADER};
use crate::worker::context::Round;
use crate::worker::counters::Loss;
use crate::worker::tx::send_pool::SendPool;

/// The lane moves to another ring only if that is faster by a third, and by this much more.
const WORTH_MOVING: Duration = Duration::from_micros(100);

pub struct Scheduler {
    /// The ring that gets every message for which it has room.
    preferred: RingBit,
    /// All messages from this number on have gone to this ring alone, so they arrive in order.
    run: (RingBit, u64),
    /// The receiver's window.
    window: usize,
}

impl Scheduler {
    pub fn new() -> Self {
        Self { preferred: 0, run: (0, 0), window: 16 * BUFFER_SIZE }
    }

    pub fn preferred(&self) -> RingBit {
        self.preferred
    }

    pub fn set_window(&mut self, window: u32) {
        self.window = window as usize;
    }

    /// Records that the next messages may overtake those before them.
    pub fn end_run(&mut self) {
        self.run.0 = 0;
    }
}

impl PathRing {
    /// Only the rings in the lowest tier get messages. A ring of a worse rank is used only while all
    /// better rings are abandoned.
    #[inline]
    fn tier(&self) -> impl Ord + Copy + use<> {
        let lateness = &self.lateness;
        (lateness.is_abandoned(), self.rank, lateness.is_resting(), !lateness.is_timely())
    }
}

impl Sender {
    /// Gives messages to the rings for as long as they have room. Returns whether any left the queue.
    #[inline]
    pub(super) fn send_queue<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> bool {
        let before = self.queue.len();
        // New messages would take the room that the retransmissions need.
        while !self.recovery.has_work()
            && let Some(len) = self.queue.front()
            && !self.lets_batch_grow()
            && let Some(index) = self.choose_ring(len, self.queue.bytes(), round)
            && self.fits_window(index, len)
            && let Some((message, is_overdue)) = self.queue.pop(round.now)
        {
            if is_overdue {
                let packets = wire::count_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
                round.reporter.count_drops(Loss::RingFull, packets, Some(&self.traffic));
                pool.put(message);
            } else {
                self.send_new(index, message, pool, round);
            }
        }
        self.queue.note_post(self.recovery.is_silent(), round.now);
        self.want_more_rings_if_busy(round);
        self.queue.len() != before
    }

    /// Whether the only message in the queue should wait for more frames. Small messages may take only
    /// half of the lane's capacity, so that the rest can hold the traffic of an outage.
    #[inline]
    fn lets_batch_grow(&self) -> bool {
        self.unacknowledged.len() >= self.capacity.div_ceil(2)
            && self.queue.has_only_an_open_batch()
    }

    /// Whether the receiver has room for a message that goes on the ring at `index`. It needs none for a
    /// message that cannot be early.
    #[inline]
    fn fits_window(&self, index: usize, len: usize) -> bool {
        let (bit, first) = self.scheduler.run;
        self.unacknowledged.is_empty()
            || self.unacknowledged.bytes() + len <= self.scheduler.window
            || first <= self.unacknowledged.oldest()
                && self.rings.get(index).is_some_and(|it| it.bit == bit)
    }

    /// The index of the ring for a message of `len` bytes, which is the first of `waiting` bytes. Returns
    /// `None` if the message is to wait.
    #[inline]
    pub(super) fn choose_ring<Q: Queue>(
        &mut self,
        len: usize,
        waiting: usize,
        round: &mut Round<'_, Q>,
    ) -> Option<usize> {
        if let [only] = self.rings.as_mut_slice() {
            self.scheduler.preferred = only.bit;
            return (!only.is_retiring && only.has_room(round)).then_some(0);
        }
        let first = self.update_preferred(len)?;
        let preferred = self.rings.get_mut(first)?;
        if preferred.has_room(round) {
            return Some(first);
        }
        // A slower ring would only hold the stream up, unless it beats the wait for the whole queue.
        let tier = preferred.tier();
        let mut best = (preferred.estimate.time_for(preferred.in_flight() + waiting as u64), None);
        for (index, ring) in self.rings.iter_mut().enumerate() {
            let time = ring.estimate.time_for(ring.in_flight() + len as u64);
            let is_sooner = time <= best.0
                || best.1.is_none() && ring.is_settled() && waiting > 4 * BUFFER_SIZE;
            if index != first
                && !ring.is_retiring
                && ring.tier() == tier
                && is_sooner
                && ring.has_room(round)
            {
                best = (time, Some(index));
            }
        }
        best.1
    }

    /// Prefers the ring that is fastest for a message of `len` bytes, and returns its index. While one ring
    /// is enough the lane stays on it, which keeps the messages in order.
    pub(super) fn update_preferred(&mut self, len: usize) -> Option<usize> {
        let cost = |ring: &PathRing| {
            let time = ring.estimate.time_for(len as u64) + ring.estimate.jitter();
            let is_preferred = ring.bit == self.scheduler.preferred;
            (ring.tier(), if is_preferred { time } else { time * 3 / 2 + WORTH_MOVING })
        };
        let open = self.rings.iter().enumerate().filter(|(_, ring)| !ring.is_retiring);
        let (index, ring) = open.min_by_key(|(_, ring)| cost(ring))?;
        self.scheduler.preferred = ring.bit;
        Some(index)
    }

    #[inline]
    fn send_new<Q: Queue>(
        &mut self,
        index: usize,
        message: Buffer,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) {
        let Some(ring) = self.rings.get_mut(index) else { return pool.put(message) };
        let numbering = Numbering {
            sequence: self.unacknowledged.next(),
            is_oldest: self.unacknowledged.is_empty(),
            is_retransmission: false,
            is_last: self.queue.is_empty(),
        };
        if self.scheduler.run.0 != ring.bit {
            self.scheduler.run = (ring.bit, numbering.sequence);
        }
        let (len, copy) = (message.len(), Content::copy_if_scarce(&message, pool));
        let (sealed, outcome) = ring.send(message, numbering, pool, round);
        let content = match copy {
            Some(copy) => {
                pool.release(sealed);
                copy
            }
            None => Content::Sealed(sealed, ring.bit),
        };
        let last_sent = (ring.bit, ring.session.count());
        self.unacknowledged.push(Message { content, len, carriers: ring.bit, last_sent });
        self.upkeep.note_message();
        if let Err(fault) = outcome {
            self.lose_ring(index, Some(fault), pool, round);
        }
    }
}
