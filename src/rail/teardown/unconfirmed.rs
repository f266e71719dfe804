//! The messages that were still in a ring when it was halted.

use crate::wire::{self, MESSAGE_HEADER};

/// A copy of a message that was still in a ring when the ring was halted.
#[derive(Debug)]
pub struct Unconfirmed {
    /// The whole message, starting with its tag.
    pub bytes: Vec<u8>,
    /// Whether the message had been posted. If so, it has its trailer and may have arrived.
    pub was_posted: bool,
}

impl Unconfirmed {
    pub(crate) fn packets(&self) -> u64 {
        let body = self.bytes.get(MESSAGE_HEADER..).unwrap_or_default();
        if self.was_posted { wire::count_packets(body) } else { wire::count_frames(body) }
    }
}
