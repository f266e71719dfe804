//! A sealed message, whose buffer a ring and its lane hold together.

use std::ops::Deref;
use std::sync::Arc;

use crate::pool::Buffer;

/// A buffer that is no longer written, and that several owners may read.
///
/// The ring holds it until the send completes, and the lane until the peer acknowledges it. So the
/// lane can retransmit the message, whatever becomes of the ring.
#[derive(Clone, Debug, Default)]
pub struct SharedBuffer(Arc<Option<Buffer>>);

impl SharedBuffer {
    /// Shares a buffer.
    pub fn new(buffer: Buffer) -> Self {
        Self(Arc::new(Some(buffer)))
    }

    /// Shares a buffer without allocating, by reusing a handle that [`Self::take`] has emptied.
    #[inline]
    #[must_use]
    pub fn refill(mut self, buffer: Buffer) -> Self {
        let Some(slot) = Arc::get_mut(&mut self.0) else { return Self::new(buffer) };
        *slot = Some(buffer);
        self
    }

    /// The buffer, unless it has been taken out.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        (*self.0).as_ref()
    }

    /// Takes the buffer out, if this is its last owner.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        Arc::get_mut(&mut self.0)?.take()
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer().map_or(&[], |buffer| buffer)
    }
}
