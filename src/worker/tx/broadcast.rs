//! The log of broadcast, multicast and flooded frames.
//!
//! Each frame is stored once, and every lane reads the log at its own pace. So a peer that has
//! stopped holds up no other peer, and costs no extra memory.

use crate::wire::first_frame;

/// How far the slowest reader may fall behind. Beyond that, the older half of the log is dropped.
pub const MAX_BYTES: usize = 4 << 20;

/// A position in the log, given as the total of all that was ever logged before it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Cursor {
    bytes: u64,
    frames: u64,
}

impl Cursor {
    /// The cursor of a lane that does not read the log. It lies beyond every frame, so nothing is
    /// unread.
    pub const NO_READER: Self = Self { bytes: u64::MAX, frames: u64::MAX };

    fn advance(&mut self, frame: &[u8]) {
        self.bytes += frame.len() as u64;
        self.frames += 1;
    }
}

/// The frames that some reader has yet to read. No method's cost depends on the number of readers.
#[derive(Default)]
pub struct BroadcastLog {
    frames: Vec<u8>,
    start: Cursor,
    end: Cursor,
    /// The end of the last flooded frame, which is a unicast frame for an unknown MAC address.
    after_flood: Cursor,
    readers: usize,
    /// How many readers have yet to reach the end. The log is emptied when all have reached it.
    readers_behind: usize,
}

impl BroadcastLog {
    /// Registers a reader, unless it is registered already. It gets only the frames that are added
    /// later.
    pub fn add_reader(&mut self, cursor: &mut Cursor) {
        if *cursor == Cursor::NO_READER {
            self.readers += 1;
            *cursor = self.end;
        }
    }

    /// Unregisters a reader, and skips the frames that it has not read.
    pub fn remove_reader(&mut self, cursor: &mut Cursor) {
        self.skip_to_end(cursor);
        self.readers -= usize::from(*cursor != Cursor::NO_READER);
        *cursor = Cursor::NO_READER;
    }

    /// Adds a frame. Returns false if the log has no readers.
    pub fn push(&mut self, frame: &[u8]) -> bool {
        if self.readers == 0 {
            return false;
        }
        self.frames.extend_from_slice(frame);
        self.end.advance(frame);
        self.readers_behind = self.readers;
        if self.frames.len() > MAX_BYTES {
            self.drop_older_half();
        }
        true
    }

    /// Marks the frame that was added last as flooded.
    pub fn mark_flood(&mut self) {
        self.after_flood = self.end;
    }

    #[inline]
    pub fn has_unread_flood(&self, cursor: Cursor) -> bool {
        cursor.frames < self.after_flood.frames
    }

    #[inline]
    pub fn has_unread(&self, cursor: Cursor) -> bool {
        cursor.frames < self.end.frames
    }

    /// Offers the frames after `cursor` to `take`, in order, until it declines one. Returns how
    /// many frames were dropped from the log before this reader reached them.
    pub fn read(&mut self, cursor: &mut Cursor, mut take: impl FnMut(&[u8]) -> bool) -> u64 {
        if !self.has_unread(*cursor) {
            return 0;
        }
        let missed = self.start.frames.saturating_sub(cursor.frames);
        if missed > 0 {
            *cursor = self.start;
        }
        while let Some(frame) = self.frame_at(*cursor)
            && take(frame)
        {
            cursor.advance(frame);
        }
        if !self.has_unread(*cursor) {
            self.reader_has_caught_up();
        }
        missed
    }

    /// Moves `cursor` to the end, and returns how many frames it skipped.
    pub fn skip_to_end(&mut self, cursor: &mut Cursor) -> u64 {
        let missed = self.end.frames.saturating_sub(cursor.frames);
        if missed > 0 {
            *cursor = self.end;
            self.reader_has_caught_up();
        }
        missed
    }

    pub fn bytes(&self) -> usize {
        self.frames.len()
    }

    fn frame_at(&self, cursor: Cursor) -> Option<&[u8]> {
        let offset = usize::try_from(cursor.bytes.checked_sub(self.start.bytes)?).ok()?;
        first_frame(self.frames.get(offset..)?)
    }

    fn reader_has_caught_up(&mut self) {
        self.readers_behind -= 1;
        if self.readers_behind == 0 {
            self.frames.clear();
            self.start = self.end;
        }
    }

    fn drop_older_half(&mut self) {
        let mut cut = self.start;
        let mut bytes = 0;
        while let Some(frame) = self.frame_at(cut)
            && bytes + frame.len() <= MAX_BYTES / 2
        {
            bytes += frame.len();
            cut.advance(frame);
        }
        self.frames.drain(..bytes);
        self.start = cut;
    }
}
