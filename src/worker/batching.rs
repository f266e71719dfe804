//! Puts frames into a ring. Batching copies a frame onto the newest message while that is unposted,
//! so nothing ever waits for a batch to fill.

use super::flows::Held;
use crate::pool::{Buffer, Pool};
use crate::ring::Live;
use crate::wire::{MESSAGE_HEADER, SEAL, TRAILER, Tag};

/// A frame up to this size is copied into the message before it, which is cheaper than a send.
pub(super) const SMALL_FRAME: usize = 2048;
/// Batches stop at a whole number of RDMA packets.
pub(super) const BATCH_BYTES: usize = (64 << 10) - TRAILER - SEAL;

/// A living ring that takes frames.
pub(super) struct RingWriter<'g, C> {
    ring: Live<'g, C, Buffer>,
    /// What each of its messages begins with.
    tag: Tag,
    /// How many busy rings it need not leave a share of the pool for.
    ignored_rings: usize,
}

impl<'g, C> RingWriter<'g, C> {
    #[inline]
    pub(super) fn new(ring: Live<'g, C, Buffer>, tag: Tag, ignored_rings: usize) -> Self {
        Self { ring, tag, ignored_rings }
    }

    /// Takes the one frame of `message`: a small one by copying it, and any other by exchanging
    /// the buffer for a free one. False if the ring has no room.
    #[inline]
    pub(super) fn take(&mut self, message: &mut Buffer, pool: &mut Pool) -> bool {
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        if frame.len() <= SMALL_FRAME && self.append(frame) {
            return true;
        }
        let Some(free) = self.spare_buffer(pool) else { return false };
        self.map(std::mem::replace(message, free), pool)
    }

    /// Copies a frame that has waited. False if the ring has no room.
    pub(super) fn copy(&mut self, frame: &[u8], pool: &mut Pool) -> bool {
        if self.append(frame) {
            return true;
        }
        self.start(frame, pool)
    }

    /// Copies bytes into a message of their own. False if the ring has no room.
    pub(super) fn start(&mut self, body: &[u8], pool: &mut Pool) -> bool {
        let Some(mut message) = self.spare_buffer(pool) else { return false };
        start_message(&mut message, body);
        self.map(message, pool)
    }

    /// Copies a frame into a message of its own, ahead of those that are held from this generation on.
    /// It needs no share of the pool.
    pub(super) fn start_at(&mut self, generation: u64, frame: &[u8], pool: &mut Pool) -> bool {
        let Some(mut message) = (!pool.is_low()).then(|| pool.take()).flatten() else {
            return false;
        };
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(frame);
        self.ring.insert(generation, message).map_err(|message| pool.put(message)).is_ok()
    }

    /// Adds a frame to a held message, unless that would then have more than `most` bytes.
    pub(super) fn append_to(&mut self, generation: u64, frame: &[u8], most: usize) -> bool {
        let message = self.ring.unposted_mut(generation);
        message.filter(|it| it.len() + frame.len() <= most).map(|it| it.extend(frame)).is_some()
    }

    #[inline]
    pub(super) fn held(&self) -> Held {
        self.ring.unposted()
    }

    /// Whether no more than an eighth of the slots are vacant.
    pub(super) fn is_nearly_full(&self) -> bool {
        7 * self.ring.vacancies() <= self.ring.fill()
    }

    /// Adds a frame to the newest message, if that is unposted and has room.
    #[inline]
    pub(super) fn append(&mut self, frame: &[u8]) -> bool {
        match self.ring.newest_unposted() {
            Some(message) if message.len() + frame.len() <= BATCH_BYTES => {
                message.extend(frame);
                true
            }
            _ => false,
        }
    }

    /// A free buffer, if the ring has a vacant slot and has not had its share of the pool.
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

/// Makes a buffer a message of this one frame, lacking only its tag.
pub(super) fn start_message(message: &mut Buffer, frame: &[u8]) {
    message.set_len(MESSAGE_HEADER);
    message.extend(frame);
}
