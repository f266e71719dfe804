//! Writes frames into a ring, and batches small frames into one message.
//!
//! A frame is appended to the newest message only while that message is not posted yet, so nothing
//! ever waits for a batch to fill.

use super::sparse_flows::Held;
use crate::pool::{Buffer, Pool};
use crate::ring::Live;
use crate::wire::{MESSAGE_HEADER, SEAL, TRAILER, Tag};

/// A frame up to this size is copied into the previous message, which is cheaper than a send of its
/// own.
pub const SMALL_FRAME: usize = 2048;
/// The largest batch. With its trailer and its seal, it fills a whole number of RDMA packets.
pub const BATCH_BYTES: usize = (64 << 10) - TRAILER - SEAL;

/// A live ring, with what is needed to put frames into it.
pub struct RingWriter<'g, C> {
    ring: Live<'g, C, Buffer>,
    /// The tag at the start of each message.
    tag: Tag,
    /// How many busy rings are left out when this ring's quota of the pool is calculated.
    ignored_rings: usize,
}

impl<'g, C> RingWriter<'g, C> {
    #[inline]
    pub fn new(ring: Live<'g, C, Buffer>, tag: Tag, ignored_rings: usize) -> Self {
        Self { ring, tag, ignored_rings }
    }

    /// Takes the single frame in `message`. A small frame is copied into the newest message if
    /// possible. Otherwise the buffer itself goes into the ring, and `message` gets a free buffer
    /// in exchange. Returns false if the ring has no room.
    #[inline]
    pub fn take(&mut self, message: &mut Buffer, pool: &mut Pool) -> bool {
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        if frame.len() <= SMALL_FRAME && self.append(frame) {
            return true;
        }
        let Some(free) = self.spare_buffer(pool) else { return false };
        self.map(std::mem::replace(message, free), pool)
    }

    /// Copies in a frame that has been waiting. Returns false if the ring has no room.
    pub fn copy(&mut self, frame: &[u8], pool: &mut Pool) -> bool {
        if self.append(frame) {
            return true;
        }
        self.start(frame, pool)
    }

    /// Starts a new message with a copy of `body`. Returns false if the ring has no room.
    pub fn start(&mut self, body: &[u8], pool: &mut Pool) -> bool {
        let Some(mut message) = self.spare_buffer(pool) else { return false };
        start_message(&mut message, body);
        self.map(message, pool)
    }

    /// Starts a new message with a copy of `frame`, and inserts it ahead of the held message at
    /// `generation`. The ring's quota of the pool does not apply. Returns false if there is no
    /// room.
    pub fn start_at(&mut self, generation: u64, frame: &[u8], pool: &mut Pool) -> bool {
        let Some(mut message) = (!pool.is_low()).then(|| pool.take()).flatten() else {
            return false;
        };
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(frame);
        self.ring.insert(generation, message).map_err(|message| pool.put(message)).is_ok()
    }

    /// Appends a frame to a held message. Returns false if the message would then exceed `most`
    /// bytes.
    pub fn append_to(&mut self, generation: u64, frame: &[u8], most: usize) -> bool {
        match self.ring.unposted_mut(generation) {
            Some(message) if message.len() + frame.len() <= most => {
                message.extend(frame);
                true
            }
            _ => false,
        }
    }

    #[inline]
    pub fn held(&self) -> Held {
        self.ring.unposted()
    }

    /// Whether no more than an eighth of the slots are vacant.
    pub fn is_nearly_full(&self) -> bool {
        7 * self.ring.vacancies() <= self.ring.fill()
    }

    /// Appends a frame to the newest message. Returns false if that message is posted or has no
    /// room.
    #[inline]
    pub fn append(&mut self, frame: &[u8]) -> bool {
        match self.ring.newest_unposted() {
            Some(message) if message.len() + frame.len() <= BATCH_BYTES => {
                message.extend(frame);
                true
            }
            _ => false,
        }
    }

    /// Takes a free buffer, if the ring has a vacant slot and has not used up its quota of the
    /// pool.
    #[inline]
    fn spare_buffer(&self, pool: &mut Pool) -> Option<Buffer> {
        let busy_rings = self.ring.busy_rings().saturating_sub(self.ignored_rings);
        if self.ring.is_full() || !pool.can_spare(self.ring.fill(), busy_rings) {
            return None;
        }
        pool.take()
    }

    #[inline]
    fn map(&mut self, mut message: Buffer, pool: &mut Pool) -> bool {
        if let Some(header) = message.first_chunk_mut() {
            *header = self.tag.emit();
        }
        match self.ring.map(message) {
            Ok(_) => true,
            Err(message) => {
                pool.put(message);
                false
            }
        }
    }
}

/// Fills a buffer with a message of one frame, leaving room for the tag.
pub fn start_message(message: &mut Buffer, frame: &[u8]) {
    message.set_len(MESSAGE_HEADER);
    message.extend(frame);
}
