//! The queue in a ring whose path is full: it stays out of the way of heartbeats and pings.
//!
//! Messages beyond the [`Flight`] limit are held in the ring. A small packet of a sparse flow goes
//! ahead of them, in an *express* message. That must be read from the device first, so a ring that
//! is always full has the worker drop what does not fit, and not pause.

use std::time::{Duration, Instant};

use super::batching::{BATCH_BYTES, RingWriter, SMALL_FRAME};
use super::flight::Flight;
use super::flows::{Flows, Place};
use crate::packet::{FlowHash, Mode};
use crate::pool::{Buffer, Pool};
use crate::ring::Progress;
use crate::wire::{FRAME_HEADER, MESSAGE_HEADER};

/// A queue that has lasted this long is no burst, and its senders need a loss to slow them.
const STANDING: Duration = Duration::from_millis(100);
/// The most bytes of an express message. A flow that sends more meanwhile is not sparse.
const EXPRESS_BYTES: usize = 4 * SMALL_FRAME;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    /// The limit holds nothing back.
    Empty,
    Since(Instant),
    Standing,
}

pub(super) struct Queueing {
    mode: Mode,
    flight: Flight,
    flows: Flows,
    queue: Queue,
}

/// Counts the messages that one post lets out of the ring.
pub(super) struct Release {
    tail: u64,
    /// How many are below the ring, and how many more may be.
    depth: u32,
    room: u32,
    has_released: bool,
    has_held: bool,
}

impl Release {
    pub(super) fn lift_limit(&mut self) {
        self.room = u32::MAX;
    }

    /// Whether one more may go. If so, `seal` has the last word.
    #[inline]
    pub(super) fn next(&mut self, seal: impl FnOnce() -> bool) -> bool {
        self.has_held = self.room == 0;
        let goes = !self.has_held && seal();
        if goes {
            (self.room, self.depth, self.has_released) = (self.room - 1, self.depth + 1, true);
        }
        goes
    }
}

impl Queueing {
    pub(super) fn new(mode: Mode, ring: Progress) -> Self {
        let (flight, flows) = (Flight::new(), Flows::new(ring.head));
        Self { mode, flight, flows, queue: Queue::Empty }
    }

    /// Puts the one frame of `message` into the ring, as [`RingWriter::take`] does.
    #[inline]
    pub(super) fn take<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        message: &mut Buffer,
        pool: &mut Pool,
    ) -> bool {
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        let hash = self.hash_of(frame);
        self.put_in_queue(ring, frame, hash, pool).unwrap_or_else(|| {
            let is_taken = ring.take(message, pool);
            self.note_last(ring, hash, is_taken)
        })
    }

    /// The same as [`RingWriter::copy`], for a frame that has waited.
    pub(super) fn copy<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        frame: &[u8],
        pool: &mut Pool,
    ) -> bool {
        let hash = self.hash_of(frame);
        self.put_in_queue(ring, frame, hash, pool).unwrap_or_else(|| {
            let is_copied = ring.copy(frame, pool);
            self.note_last(ring, hash, is_copied)
        })
    }

    /// Whether the frame has found room, unless it is simply to go at the end of the ring.
    #[inline]
    fn put_in_queue<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        frame: &[u8],
        hash: FlowHash,
        pool: &mut Pool,
    ) -> Option<bool> {
        if self.queue == Queue::Empty {
            return None;
        }
        if frame.len() <= SMALL_FRAME && self.pass(ring, frame, hash, pool) {
            return Some(true);
        }
        // The last slots are for express messages.
        (self.is_standing() && ring.is_nearly_full()).then(|| {
            let is_appended = frame.len() <= SMALL_FRAME && ring.append(frame);
            self.note_last(ring, hash, is_appended)
        })
    }

    #[inline]
    fn note_last<C>(&mut self, ring: &RingWriter<'_, C>, hash: FlowHash, is_in_ring: bool) -> bool {
        if is_in_ring {
            self.flows.note_last(hash, &ring.held());
        }
        is_in_ring
    }

    /// Puts a small frame as far ahead as its flow allows. False if that is at the end.
    #[cold]
    fn pass<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        frame: &[u8],
        hash: FlowHash,
        pool: &mut Pool,
    ) -> bool {
        match self.flows.place_for(hash, &ring.held()) {
            Place::NewExpress(generation) => {
                let has_passed = ring.start_at(generation, frame, pool);
                if has_passed {
                    self.flows.note_express(generation);
                }
                has_passed
            }
            Place::Express(generation) => ring.append_to(generation, frame, EXPRESS_BYTES),
            // At the end it would keep the next one from passing too, and so on for ever.
            Place::Behind(generation) => ring.append_to(generation, frame, BATCH_BYTES),
            Place::Last => false,
        }
    }

    #[inline]
    fn hash_of(&self, frame: &[u8]) -> FlowHash {
        FlowHash::of(self.mode, frame.get(FRAME_HEADER..).unwrap_or_default())
    }

    #[inline]
    pub(super) fn note_round(&mut self, round: Duration) {
        self.flight.note_round(round);
    }

    /// Begins a post of a ring whose first held message has the generation `held`.
    #[inline]
    pub(super) fn release(&mut self, ring: Progress, held: u64, now: Instant) -> Release {
        self.flight.note_tail(ring.tail, now);
        let depth = u32::try_from(held - ring.tail).unwrap_or(u32::MAX);
        let room = self.flight.room(depth);
        Release { tail: ring.tail, depth, room, has_released: false, has_held: false }
    }

    /// Ends it.
    #[inline]
    pub(super) fn note_post(&mut self, release: &Release, now: Instant) {
        if release.has_released {
            self.flight.note_post(release.tail, release.depth, now);
        }
        self.queue = match self.queue {
            _ if !release.has_held => Queue::Empty,
            Queue::Empty => Queue::Since(now),
            Queue::Since(since) if now - since >= STANDING => Queue::Standing,
            lasting => lasting,
        };
    }

    #[inline]
    pub(super) fn is_standing(&self) -> bool {
        self.queue == Queue::Standing
    }

    /// Whether the ring must be posted again after its next completion.
    #[inline]
    pub(super) fn awaits_completion(&self) -> bool {
        self.queue != Queue::Empty || self.flight.is_timing()
    }
}
