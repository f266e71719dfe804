//! Frames that wait for a connection or a neighbour. They are copied, so they hold no pool buffer.

use crate::wire::first_frame;

/// The bytes that may wait for one peer or address on one queue.
const MAX_BYTES: usize = 256 << 10;

/// What several backlogs may hold between them.
pub(super) struct Budget {
    used: usize,
    limit: usize,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self { used: 0, limit }
    }

    #[inline]
    pub(super) fn used(&self) -> usize {
        self.used
    }

    /// Takes so many bytes, if they are there.
    pub(super) fn reserve(&mut self, bytes: usize) -> bool {
        let fits = self.used + bytes <= self.limit;
        self.used += if fits { bytes } else { 0 };
        fits
    }

    pub(super) fn release(&mut self, bytes: usize) {
        self.used -= bytes;
    }
}

/// Frames, oldest first.
#[derive(Default)]
pub(super) struct Backlog {
    bytes: Vec<u8>,
    /// How many of those bytes have left.
    taken: usize,
}

impl Backlog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a frame, if there is room. The budget's last quarter is for backlogs that are empty.
    pub(super) fn push(&mut self, frame: &[u8], budget: &mut Budget) -> bool {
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
    pub(super) fn front(&self) -> Option<&[u8]> {
        first_frame(self.bytes.get(self.taken..)?)
    }

    /// Removes the oldest frame. A backlog that has become empty gives its memory back.
    pub(super) fn pop(&mut self, budget: &mut Budget) {
        let len = self.front().map_or(0, <[u8]>::len);
        self.taken += len;
        budget.used -= len;
        if self.front().is_none() {
            *self = Self::default();
        }
    }
}
