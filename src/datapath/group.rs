//! Frames for every member. Each is kept once, and each peer reads on at its own pace, so one that
//! has stopped holds up no other and costs no more memory than the rest.

use crate::wire::{count_frames, first_frame};

/// How far the slowest peer may fall behind. Beyond that, the older half is dropped.
const MAX_BYTES: usize = 4 << 20;

/// A place in the stream of all frames that there have been.
pub(super) type Cursor = u64;

#[derive(Default)]
pub(super) struct Group {
    frames: Vec<u8>,
    start: Cursor,
}

impl Group {
    #[inline]
    pub(super) fn end(&self) -> Cursor {
        self.start + self.frames.len() as u64
    }

    pub(super) fn push(&mut self, frame: &[u8]) {
        self.frames.extend_from_slice(frame);
    }

    fn offset(&self, cursor: Cursor) -> usize {
        usize::try_from(cursor.saturating_sub(self.start)).unwrap_or(usize::MAX)
    }

    /// Offers the frames after `cursor` to `take`, in order, until it declines one.
    pub(super) fn read(&self, cursor: &mut Cursor, mut take: impl FnMut(&[u8]) -> bool) {
        let next = |cursor| self.frames.get(self.offset(cursor)..).and_then(first_frame);
        while let Some(frame) = next(*cursor).filter(|frame| take(frame)) {
            *cursor += frame.len() as u64;
        }
    }

    /// Moves `cursor` on to `to`, unless it is further, and says how many frames it has missed.
    pub(super) fn skip(&self, cursor: &mut Cursor, to: Cursor) -> u64 {
        let missed = self.frames.get(self.offset(*cursor)..self.offset(to));
        *cursor = to.max(*cursor);
        missed.map_or(0, count_frames)
    }

    /// If it is too long, the place that every cursor must reach before [`Self::forget`].
    pub(super) fn overflow(&self) -> Option<Cursor> {
        (self.frames.len() > MAX_BYTES).then(|| {
            let (mut cut, mut passed) = (self.start, 0);
            self.read(&mut cut, |frame| {
                passed += frame.len();
                passed <= MAX_BYTES / 2
            });
            cut
        })
    }

    /// Drops the frames before `cursor`.
    #[inline]
    pub(super) fn forget(&mut self, cursor: Cursor) {
        self.frames.drain(..self.offset(cursor).min(self.frames.len()));
        self.start = cursor;
    }

    pub(super) fn bytes(&self) -> usize {
        self.frames.len()
    }
}
