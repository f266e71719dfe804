//! The messages that were still in a ring when it was halted.

use crate::wire::{self, MESSAGE_HEADER};

/// A copy of a message that was in a ring when that was halted.
#[derive(Debug)]
pub struct Unconfirmed {
    /// All of it, from its tag on.
    pub bytes: Vec<u8>,
    /// Whether it had been given its trailer, and so may have arrived.
    pub was_posted: bool,
}

impl Unconfirmed {
    pub(crate) fn packets(&self) -> u64 {
        let body = self.bytes.get(MESSAGE_HEADER..).unwrap_or_default();
        if self.was_posted { wire::count_packets(body) } else { wire::count_frames(body) }
    }
}
