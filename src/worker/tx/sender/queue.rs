//! The messages of a lane that have no number yet, because no ring has had room for them.
//!
//! A small frame is appended to the newest message, so nothing ever waits for a batch to fill. A
//! small packet of a sparse flow overtakes the queue in an *express* message, so that bulk traffic
//! does not delay heartbeats and pings. Such a packet must first be read from the device. So when
//! the queue never empties, the worker does not pause, but reads on and drops what does not fit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::sparse_flows::{FlowPositions, Held, Position};
use crate::packet::{FlowHash, Mode};
use crate::pool::Buffer;
use crate::wire::{FRAME_HEADER, MESSAGE_HEADER, SEAL, TRAILER};
use crate::worker::tx::send_pool::SendPool;

/// A frame up to this size is copied into the previous message, which is cheaper than a send of its
/// own.
pub const SMALL_FRAME: usize = 2048;
/// The largest batch. With its trailer and its seal, it fills a whole number of RDMA packets.
const BATCH_BYTES: usize = (64 << 10) - TRAILER - SEAL;
/// The largest express message. A flow that sends more than this while the message waits is not
/// sparse.
const EXPRESS_BYTES: usize = 4 * SMALL_FRAME;
/// A queue that has lasted this long is not a burst, and its senders need a packet loss to slow
/// them down.
const STANDING: Duration = Duration::from_millis(100);
/// A message that has waited this long behind others is dropped.
pub const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// A longer gap between two departures is an outage, and counts as only this much waiting. So an outage
/// loses nothing.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// Which kinds of new message the lane has room for.
#[derive(Clone, Copy)]
pub struct Room {
    pub for_ordinary: bool,
    pub for_express: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// The last post left no message behind.
    Empty,
    /// Messages have been left behind without a break since this time.
    Since(Instant),
    /// That has lasted for at least [`STANDING`].
    Standing,
}

pub struct MessageQueue {
    mode: Mode,
    /// Each message with the reading of `clock` when it was started, oldest first.
    messages: VecDeque<(Buffer, Duration)>,
    /// The sum of the gaps between departures.
    clock: Duration,
    last_departure: Instant,
    /// Whether the newest frame is a small one.
    is_batching: bool,
    /// How many messages have left the queue. That is the position of its first message.
    taken: u64,
    bytes: usize,
    flows: FlowPositions,
    age: Age,
}

impl MessageQueue {
    pub fn new(mode: Mode, now: Instant) -> Self {
        let flows = FlowPositions::new();
        Self {
            mode,
            messages: VecDeque::new(),
            clock: Duration::ZERO,
            last_departure: now,
            is_batching: false,
            taken: 0,
            bytes: 0,
            flows,
            age: Age::Empty,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_standing(&self) -> bool {
        self.age == Age::Standing
    }

    /// Takes the single frame in `message`. A small frame is copied if possible. Otherwise the buffer
    /// itself joins the queue, and `message` gets a free buffer in exchange. Returns false if there is
    /// no room.
    #[inline]
    pub fn take(&mut self, message: &mut Buffer, room: Room, pool: &mut SendPool) -> bool {
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        let hash = self.hash_of(frame);
        self.is_batching = frame.len() <= SMALL_FRAME;
        if self.is_batching && self.add_small(frame, hash, room, pool) {
            return true;
        }
        let Some(free) = room.for_ordinary.then(|| pool.take()).flatten() else { return false };
        self.push(std::mem::replace(message, free), hash);
        true
    }

    /// Copies in a frame that has been waiting. Returns false if there is no room.
    pub fn copy(&mut self, frame: &[u8], room: Room, pool: &mut SendPool) -> bool {
        let hash = self.hash_of(frame);
        self.is_batching = frame.len() <= SMALL_FRAME;
        let is_added = if self.is_batching {
            self.add_small(frame, hash, room, pool)
        } else {
            self.append(frame, hash)
        };
        is_added
            || room.for_ordinary && pool.take_with(frame).map(|it| self.push(it, hash)).is_some()
    }

    #[inline]
    fn hash_of(&self, frame: &[u8]) -> FlowHash {
        FlowHash::of(self.mode, frame.get(FRAME_HEADER..).unwrap_or_default())
    }

    #[inline]
    fn held(&self) -> Held {
        self.taken..self.taken + self.messages.len() as u64
    }

    #[inline]
    fn push(&mut self, message: Buffer, hash: FlowHash) {
        self.bytes += message.len();
        self.messages.push_back((message, self.clock));
        self.flows.note_last(hash, &self.held());
    }

    /// Adds a small frame without starting an ordinary message. Returns false if it needs one.
    #[inline]
    fn add_small(&mut self, frame: &[u8], hash: FlowHash, room: Room, pool: &mut SendPool) -> bool {
        self.age != Age::Empty && self.overtake(frame, hash, room, pool) || self.append(frame, hash)
    }

    /// Appends a frame to the newest message, if it fits.
    #[inline]
    fn append(&mut self, frame: &[u8], hash: FlowHash) -> bool {
        let held = self.held();
        let fits = !held.is_empty() && self.append_to(held.end - 1, frame, BATCH_BYTES);
        if fits {
            self.flows.note_last(hash, &held);
        }
        fits
    }

    /// Appends a frame to the message at `position`, unless that would make it longer than `most`.
    #[inline]
    fn append_to(&mut self, position: u64, frame: &[u8], most: usize) -> bool {
        let index = self.index_of(position);
        let message = self.messages.get_mut(index).filter(|(it, _)| it.len() + frame.len() <= most);
        let Some((message, _)) = message else { return false };
        message.extend(frame);
        self.bytes += frame.len();
        true
    }

    #[inline]
    fn index_of(&self, position: u64) -> usize {
        usize::try_from(position - self.taken).unwrap_or(usize::MAX).min(self.messages.len())
    }

    /// Puts a small frame as far ahead as the order of its flow allows. Returns false if it must go
    /// at the end.
    #[cold]
    fn overtake(&mut self, frame: &[u8], hash: FlowHash, room: Room, pool: &mut SendPool) -> bool {
        match self.flows.position_for(hash, &self.held()) {
            Position::NewExpress(position) => {
                let message = room.for_express.then(|| pool.take_with(frame)).flatten();
                let Some(message) = message else { return false };
                self.bytes += message.len();
                self.messages.insert(self.index_of(position), (message, self.clock));
                self.flows.note_express(position);
                true
            }
            Position::Express(position) => self.append_to(position, frame, EXPRESS_BYTES),
            // At the end of the queue, this packet would keep the flow's next packet from overtaking
            // too, and the flow would never leave the queue.
            Position::Behind(position) => self.append_to(position, frame, BATCH_BYTES),
            Position::Last => false,
        }
    }

    /// The length of the first message.
    #[inline]
    pub fn front(&self) -> Option<usize> {
        self.messages.front().map(|(message, _)| message.len())
    }

    /// Whether it has only one message, to which more small frames are likely to be added.
    #[inline]
    pub fn has_only_an_open_batch(&self) -> bool {
        self.is_batching && self.len() == 1 && self.bytes + SMALL_FRAME <= BATCH_BYTES
    }

    /// Removes the first message, and returns it with whether it has waited too long.
    #[inline]
    pub fn pop(&mut self, now: Instant) -> Option<(Buffer, bool)> {
        let (message, since) = self.messages.pop_front()?;
        self.taken += 1;
        self.bytes -= message.len();
        if now != self.last_departure {
            self.clock += LONGEST_GAP.min(now - std::mem::replace(&mut self.last_departure, now));
        }
        Some((message, self.clock >= since + LONGEST_WAIT))
    }

    pub fn into_messages(self) -> impl Iterator<Item = Buffer> {
        self.messages.into_iter().map(|(message, _)| message)
    }

    /// Records that the rings have taken all that they have room for. The time of an outage does not make
    /// a queue standing, because the queue may drain as soon as the outage is over.
    #[inline]
    pub fn note_post(&mut self, is_outage: bool, now: Instant) {
        self.age = match self.age {
            _ if self.is_empty() => Age::Empty,
            _ if is_outage => Age::Since(now),
            Age::Empty => Age::Since(now),
            Age::Since(since) if now - since >= STANDING => Age::Standing,
            lasting => lasting,
        };
    }
}
