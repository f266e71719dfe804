//! Queues of frames that wait for a connection or a neighbour. The frames are copied, so they
//! occupy no buffer of the pool.

use crate::wire::first_frame;

/// The most bytes that one worker keeps waiting for one peer or address.
const MAX_BYTES: usize = 256 << 10;

/// A limit on the bytes that several queues may hold together.
pub struct ByteBudget {
    used: usize,
    limit: usize,
}

impl ByteBudget {
    pub fn new(limit: usize) -> Self {
        Self { used: 0, limit }
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.used
    }

    /// Reserves this many bytes. Returns false, and reserves nothing, if they do not fit.
    pub fn reserve(&mut self, bytes: usize) -> bool {
        let fits = self.used + bytes <= self.limit;
        self.used += if fits { bytes } else { 0 };
        fits
    }

    pub fn release(&mut self, bytes: usize) {
        self.used -= bytes;
    }
}

/// A queue of frames, oldest first.
#[derive(Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    /// How many bytes at the start of `bytes` belong to frames that have been removed.
    taken: usize,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a frame, or returns false if there is no room. The last quarter of the budget is
    /// reserved for empty backlogs, so that busy peers cannot crowd out the first packet for
    /// another.
    pub fn push(&mut self, frame: &[u8], budget: &mut ByteBudget) -> bool {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        let limit = if self.is_empty() { budget.limit } else { budget.limit - budget.limit / 4 };
        let fits =
            self.bytes.len() + frame.len() <= MAX_BYTES && budget.used + frame.len() <= limit;
        if fits {
            self.bytes.extend_from_slice(frame);
            budget.used += frame.len();
        }
        fits
    }

    /// The oldest frame.
    pub fn front(&self) -> Option<&[u8]> {
        first_frame(self.bytes.get(self.taken..)?)
    }

    /// Removes the oldest frame. A backlog that becomes empty frees its memory.
    pub fn pop(&mut self, budget: &mut ByteBudget) {
        let len = self.front().map_or(0, <[u8]>::len);
        self.taken += len;
        budget.used -= len;
        if self.front().is_none() {
            *self = Self::default();
        }
    }
}
