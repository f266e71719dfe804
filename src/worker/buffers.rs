//! A worker's transmit buffers.

use std::io;
use std::sync::Arc;

use crate::pool::{Buffer, Pool, Region};
use crate::wire::BUFFER_SIZE;

/// All of them, before the worker starts.
pub struct SendBuffers {
    region: Arc<Region>,
    pool: Pool,
    read_buffer: Buffer,
}

impl SendBuffers {
    /// How many go with rings of `txring` slots: one to read into, and a pool of which a full ring
    /// takes a little over half. With the defaults, a queue then stays under 32 MiB.
    pub fn count(txring: u16) -> u16 {
        (txring.saturating_mul(2) - txring / 8).max(16).saturating_add(1)
    }

    /// Maps them.
    pub fn new(txring: u16) -> io::Result<Self> {
        let (region, mut buffers) = Region::carve(Self::count(txring).into(), BUFFER_SIZE)?;
        let read_buffer = buffers.pop().ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { region, pool: Pool::new(buffers), read_buffer })
    }

    /// What a fabric must register.
    pub fn region(&self) -> Arc<Region> {
        Arc::clone(&self.region)
    }

    /// The pool, and the buffer to read into.
    pub(super) fn split(self) -> (Pool, Buffer) {
        (self.pool, self.read_buffer)
    }
}
