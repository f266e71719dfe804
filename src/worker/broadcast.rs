//! Broadcast and multicast frames. Each is kept once, in a log that every peer reads at its own
//! pace, so a peer that has stopped holds up no other and costs no more memory than the rest.

use crate::wire::first_frame;

/// How far the slowest reader may fall behind. Beyond that, the older half of the log is dropped.
const MAX_BYTES: usize = 4 << 20;

/// A place in the stream of all frames that there have been, as what has come before it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    bytes: u64,
    frames: u64,
}

impl Cursor {
    /// That of a peer that is no reader. No frame is unread for it.
    pub(super) const NO_READER: Self = Self { bytes: u64::MAX, frames: u64::MAX };

    fn pass(&mut self, frame: &[u8]) {
        self.bytes += frame.len() as u64;
        self.frames += 1;
    }
}

/// No method's cost depends on the number of readers.
#[derive(Default)]
pub(super) struct BroadcastLog {
    frames: Vec<u8>,
    start: Cursor,
    end: Cursor,
    /// Where the last frame ends that was for one station.
    after_flood: Cursor,
    readers: usize,
    /// How many of them have yet to reach the end. The log is emptied when none has.
    readers_behind: usize,
}

impl BroadcastLog {
    /// Makes a cursor a reader's, unless it is. That gets only the frames that come from now on.
    pub(super) fn add_reader(&mut self, cursor: &mut Cursor) {
        if *cursor == Cursor::NO_READER {
            self.readers += 1;
            *cursor = self.end;
        }
    }

    /// The reverse. What it has not read is passed over.
    pub(super) fn remove_reader(&mut self, cursor: &mut Cursor) {
        self.skip_to_end(cursor);
        self.readers -= usize::from(*cursor != Cursor::NO_READER);
        *cursor = Cursor::NO_READER;
    }

    /// Adds a frame. False if there is nobody to read it.
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        if self.readers == 0 {
            return false;
        }
        self.frames.extend_from_slice(frame);
        self.end.pass(frame);
        self.readers_behind = self.readers;
        if self.frames.len() > MAX_BYTES {
            self.drop_older_half();
        }
        true
    }

    /// Notes that the last frame is for one station.
    pub(super) fn mark_flood(&mut self) {
        self.after_flood = self.end;
    }

    #[inline]
    pub(super) fn has_unread_flood(&self, cursor: Cursor) -> bool {
        cursor.frames < self.after_flood.frames
    }

    #[inline]
    pub(super) fn has_unread(&self, cursor: Cursor) -> bool {
        cursor.frames < self.end.frames
    }

    /// Offers the frames after `cursor` to `take`, in order, until it declines one. Says how many
    /// were dropped from the log before this reader came to them.
    pub(super) fn read(&mut self, cursor: &mut Cursor, mut take: impl FnMut(&[u8]) -> bool) -> u64 {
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
            cursor.pass(frame);
        }
        if !self.has_unread(*cursor) {
            self.reader_has_caught_up();
        }
        missed
    }

    /// Moves `cursor` to the end, and says how many frames it has missed.
    pub(super) fn skip_to_end(&mut self, cursor: &mut Cursor) -> u64 {
        let missed = self.end.frames.saturating_sub(cursor.frames);
        if missed > 0 {
            *cursor = self.end;
            self.reader_has_caught_up();
        }
        missed
    }

    pub(super) fn bytes(&self) -> usize {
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
            cut.pass(frame);
        }
        self.frames.drain(..bytes);
        self.start = cut;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::Offload;
    use crate::wire::frame_header;

    #[test]
    fn a_slow_reader_misses_the_oldest_frames_and_a_quick_one_none() {
        let frame = [&frame_header(60_000, Offload::default())[..], &vec![0; 60_000]].concat();
        let mut log = BroadcastLog::default();
        let [mut quick, mut slow, mut dead, mut outsider] = [Cursor::NO_READER; 4];
        for cursor in [&mut quick, &mut slow, &mut dead] {
            log.add_reader(cursor);
        }
        let read_all = |log: &mut BroadcastLog, cursor: &mut Cursor| {
            let mut read = 0;
            let missed = log.read(cursor, |_| {
                read += 1;
                true
            });
            (read, missed)
        };
        for _ in 0..100 {
            assert!(log.push(&frame) && log.bytes() <= MAX_BYTES);
            assert_eq!(read_all(&mut log, &mut quick), (1, 0));
        }
        assert_eq!(read_all(&mut log, &mut slow), (66, 34));
        assert_eq!(log.bytes(), 66 * frame.len());
        assert_eq!(
            (read_all(&mut log, &mut outsider), log.skip_to_end(&mut outsider)),
            ((0, 0), 0)
        );
        assert_eq!(log.skip_to_end(&mut dead), 100);
        assert_eq!(log.bytes(), 0);
    }
}
