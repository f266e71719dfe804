//! Frames that wait. They are copied, so that they hold no pool buffer.

use crate::wire::first_frame;

/// The bytes that may wait for one peer or address on one queue.
const EACH: usize = 256 << 10;

/// Frames, oldest first.
#[derive(Default)]
pub(super) struct Waiting {
    bytes: Vec<u8>,
    /// How many of them have left.
    taken: usize,
}

/// What several [`Waiting`] hold between them, of at most `LIMIT` bytes.
#[derive(Default)]
pub(super) struct Budget<const LIMIT: usize>(pub(super) usize);

impl Waiting {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a frame, if the budgets allow. The last quarter is for those that have none waiting.
    pub(super) fn push<const N: usize>(&mut self, frame: &[u8], all: &mut Budget<N>) -> bool {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        let limit = if self.is_empty() { N } else { N - N / 4 };
        let fits = self.bytes.len() + frame.len() <= EACH && all.0 + frame.len() <= limit;
        if fits {
            self.bytes.extend_from_slice(frame);
            all.0 += frame.len();
        }
        fits
    }

    /// Offers frames to `take`, in order, until it declines one.
    pub(super) fn drain<const N: usize>(
        &mut self,
        all: &mut Budget<N>,
        mut take: impl FnMut(&[u8]) -> bool,
    ) {
        while let Some(frame) = self.bytes.get(self.taken..).and_then(first_frame) {
            if !take(frame) {
                return;
            }
            self.taken += frame.len();
            all.0 -= frame.len();
        }
        *self = Self::default();
    }
}
