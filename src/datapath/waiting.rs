//! Frames that wait for a connection. They are copied, so that they hold no pool buffer.

use crate::wire::{count_frames, first_frame};

/// The bytes that may wait for one peer on one queue,
const PER_PEER: usize = 256 << 10;
/// and for all peers on one queue.
const PER_WORKER: usize = 8 << 20;

/// One peer's frames, oldest first. `total` is the worker's sum over all peers.
#[derive(Default)]
pub(super) struct Waiting(Vec<u8>);

impl Waiting {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a frame, if the budgets allow.
    pub(super) fn push(&mut self, frame: &[u8], total: &mut usize) -> bool {
        let fits = self.0.len() + frame.len() <= PER_PEER && *total + frame.len() <= PER_WORKER;
        if fits {
            self.0.extend_from_slice(frame);
            *total += frame.len();
        }
        fits
    }

    /// Offers frames to `take`, in order, until it declines one.
    pub(super) fn drain(&mut self, total: &mut usize, mut take: impl FnMut(&[u8]) -> bool) {
        let mut taken = 0;
        while let Some(frame) = self.0.get(taken..).and_then(first_frame).filter(|f| take(f)) {
            taken += frame.len();
        }
        *total -= taken;
        self.0.drain(..taken);
        if self.0.is_empty() {
            self.0 = Vec::new();
        }
    }

    /// Drops every frame, and says how many.
    pub(super) fn clear(&mut self, total: &mut usize) -> u64 {
        *total -= self.0.len();
        count_frames(&std::mem::take(&mut self.0))
    }
}
