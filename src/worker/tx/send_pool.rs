//! The send buffers of one worker, and how its lanes share them.

use super::backlog::ByteBudget;
use crate::pool::{Buffer, Pool};
use crate::rail::SharedBuffer;
use crate::wire::{BUFFER_SIZE, MESSAGE_HEADER};

/// How many buffers no new message may take. Without them, lanes that are stuck on a failed path would
/// leave none for the requests, handshakes and retransmissions that free them.
const RESERVE: usize = 4;

/// How a lane counts when the quotas are calculated.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Load {
    /// It holds no buffer.
    #[default]
    Idle,
    Busy,
    /// It holds buffers, and has no ring that answers.
    Silent,
}

pub struct SendPool {
    pool: Pool,
    total: usize,
    /// Empty handles, so that sharing a buffer allocates nothing.
    handles: Vec<SharedBuffer>,
    busy_lanes: usize,
    silent_lanes: usize,
    /// The limit for unacknowledged messages that have been copied out of their buffers. It is as
    /// much as all buffers hold.
    pub copies: ByteBudget,
}

impl SendPool {
    pub fn new(pool: Pool) -> Self {
        let total = pool.free();
        Self {
            pool,
            total,
            handles: std::iter::repeat_with(SharedBuffer::default).take(total).collect(),
            busy_lanes: 0,
            silent_lanes: 0,
            copies: ByteBudget::new(total * BUFFER_SIZE),
        }
    }

    #[inline]
    pub fn free(&self) -> usize {
        self.pool.free()
    }

    #[inline]
    pub fn is_low(&self) -> bool {
        self.pool.is_low()
    }

    #[inline]
    pub fn is_quarter_used(&self) -> bool {
        4 * self.free() <= 3 * self.total
    }

    #[inline]
    pub fn is_half_used(&self) -> bool {
        2 * self.free() <= self.total
    }

    pub fn is_three_quarters_used(&self) -> bool {
        4 * self.free() <= self.total
    }

    /// Takes a free buffer, whatever the quotas say.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.pool.take()
    }

    /// Takes a free buffer, and starts a message with this body in it.
    pub fn take_with(&mut self, body: &[u8]) -> Option<Buffer> {
        let mut message = self.take()?;
        start_message(&mut message, body);
        Some(message)
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.pool.put(buffer);
    }

    #[inline]
    pub fn share(&mut self, buffer: Buffer) -> SharedBuffer {
        self.handles.pop().unwrap_or_default().refill(buffer)
    }

    /// Gives up one share of a buffer. The buffer is free once the last share has been given up.
    #[inline]
    pub fn release(&mut self, mut shared: SharedBuffer) {
        if let Some(buffer) = shared.take() {
            self.pool.put(buffer);
            self.handles.push(shared);
        }
    }

    /// Whether a lane that holds `held` buffers may take another.
    #[inline]
    pub fn can_spare(&self, held: usize, load: Load) -> bool {
        // Silent lanes cannot use a quota each, so for a healthy lane they all count as one.
        let silent =
            if load == Load::Silent { self.silent_lanes } else { self.silent_lanes.min(1) };
        self.free() > RESERVE.min(self.total / 8)
            && self.pool.can_spare(held, self.busy_lanes + silent)
    }

    /// Changes how a lane is counted.
    #[inline]
    pub fn set_load(&mut self, load: &mut Load, new: Load) {
        if *load == new {
            return;
        }
        self.busy_lanes += usize::from(new == Load::Busy);
        self.silent_lanes += usize::from(new == Load::Silent);
        self.busy_lanes -= usize::from(*load == Load::Busy);
        self.silent_lanes -= usize::from(*load == Load::Silent);
        *load = new;
    }
}

/// Fills a buffer with the body of a message, leaving room for the tag.
pub fn start_message(message: &mut Buffer, body: &[u8]) {
    message.set_len(MESSAGE_HEADER);
    message.extend(body);
}
