//! The queueing discipline of a ring. It keeps bulk traffic on a saturated path from delaying
//! heartbeats and pings.
//!
//! Messages beyond the [`Flight`] limit are *held* in the ring. A small packet of a sparse flow
//! overtakes them, in an *express* message. Such a packet must first be read from the device. So
//! when a ring is constantly full, the worker does not pause, but reads on and drops what does not
//! fit.

use std::time::{Duration, Instant};

use super::batching::{BATCH_BYTES, RingWriter, SMALL_FRAME};
use super::flight::Flight;
use super::sparse_flows::{FlowPositions, Position};
use crate::packet::{FlowHash, Mode};
use crate::pool::{Buffer, Pool};
use crate::ring::Progress;
use crate::wire::{FRAME_HEADER, MESSAGE_HEADER};

/// A queue that has lasted this long is not a burst, and its senders need a packet loss to slow
/// them down.
const STANDING: Duration = Duration::from_millis(100);
/// The largest express message. A flow that sends more than this while the message is held is not
/// sparse.
const EXPRESS_BYTES: usize = 4 * SMALL_FRAME;

#[derive(Clone, Copy, PartialEq, Eq)]
enum QueueAge {
    /// The limit holds no message back.
    Empty,
    /// Messages have been held without a break since this time.
    Since(Instant),
    /// Messages have been held without a break for at least [`STANDING`].
    Standing,
}

pub struct Queueing {
    mode: Mode,
    flight: Flight,
    flows: FlowPositions,
    queue: QueueAge,
}

/// Counts the messages that one post releases from the ring, and enforces the [`Flight`] limit.
pub struct Release {
    tail: u64,
    /// How many messages are in flight.
    depth: u32,
    /// How many more the limit allows.
    room: u32,
    has_released: bool,
    has_held: bool,
}

impl Release {
    pub fn lift_limit(&mut self) {
        self.room = u32::MAX;
    }

    /// Returns whether the next message may be posted. If the limit allows it, `seal` is called and
    /// may still refuse.
    #[inline]
    pub fn next(&mut self, seal: impl FnOnce() -> bool) -> bool {
        self.has_held = self.room == 0;
        let goes = !self.has_held && seal();
        if goes {
            self.room -= 1;
            self.depth += 1;
            self.has_released = true;
        }
        goes
    }
}

impl Queueing {
    pub fn new(mode: Mode, ring: Progress, path_delay: Option<Duration>) -> Self {
        let (flight, flows) = (Flight::new(path_delay), FlowPositions::new(ring.head));
        Self { mode, flight, flows, queue: QueueAge::Empty }
    }

    /// Puts the single frame in `message` into the ring, as [`RingWriter::take`] does. Returns
    /// false if there is no room.
    #[inline]
    pub fn take<C>(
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

    /// Copies in a frame that has been waiting, as [`RingWriter::copy`] does. Returns false if
    /// there is no room.
    pub fn copy<C>(&mut self, ring: &mut RingWriter<'_, C>, frame: &[u8], pool: &mut Pool) -> bool {
        let hash = self.hash_of(frame);
        self.put_in_queue(ring, frame, hash, pool).unwrap_or_else(|| {
            let is_copied = ring.copy(frame, pool);
            self.note_last(ring, hash, is_copied)
        })
    }

    /// Applies the rules for a ring that holds messages, and returns whether the frame found room.
    /// Returns `None` if the frame is simply to go at the end of the ring.
    #[inline]
    fn put_in_queue<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        frame: &[u8],
        hash: FlowHash,
        pool: &mut Pool,
    ) -> Option<bool> {
        if self.queue == QueueAge::Empty {
            return None;
        }
        if frame.len() <= SMALL_FRAME && self.overtake(ring, frame, hash, pool) {
            return Some(true);
        }
        // In a standing queue, the last slots are reserved for express messages.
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

    /// Puts a small frame as far ahead as the order of its flow allows. Returns false if it must go
    /// at the end.
    #[cold]
    fn overtake<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        frame: &[u8],
        hash: FlowHash,
        pool: &mut Pool,
    ) -> bool {
        match self.flows.position_for(hash, &ring.held()) {
            Position::NewExpress(generation) => {
                let has_overtaken = ring.start_at(generation, frame, pool);
                if has_overtaken {
                    self.flows.note_express(generation);
                }
                has_overtaken
            }
            Position::Express(generation) => ring.append_to(generation, frame, EXPRESS_BYTES),
            // At the end of the ring, this packet would keep the flow's next packet from overtaking
            // too, and the flow would never leave the queue.
            Position::Behind(generation) => ring.append_to(generation, frame, BATCH_BYTES),
            Position::Last => false,
        }
    }

    #[inline]
    fn hash_of(&self, frame: &[u8]) -> FlowHash {
        FlowHash::of(self.mode, frame.get(FRAME_HEADER..).unwrap_or_default())
    }

    #[inline]
    pub fn note_round(&mut self, round: Duration) {
        self.flight.note_round(round);
    }

    /// Begins a post. `held` is the generation of the ring's first held message.
    #[inline]
    pub fn release(&mut self, ring: Progress, held: u64, now: Instant) -> Release {
        self.flight.note_tail(ring.tail, now);
        let depth = u32::try_from(held - ring.tail).unwrap_or(u32::MAX);
        let room = self.flight.room(depth);
        Release { tail: ring.tail, depth, room, has_released: false, has_held: false }
    }

    /// Ends a post, and records whether the ring still holds messages.
    #[inline]
    pub fn note_post(&mut self, release: &Release, now: Instant) {
        if release.has_released {
            self.flight.note_post(release.tail, release.depth, now);
        }
        self.queue = match self.queue {
            _ if !release.has_held => QueueAge::Empty,
            QueueAge::Empty => QueueAge::Since(now),
            QueueAge::Since(since) if now - since >= STANDING => QueueAge::Standing,
            lasting => lasting,
        };
    }

    #[inline]
    pub fn is_standing(&self) -> bool {
        self.queue == QueueAge::Standing
    }

    /// Whether the ring must be posted again after its next completion.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.queue != QueueAge::Empty || self.flight.is_timing()
    }
}
