//! Statistics that one thread writes and any thread reads.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicU64;

/// A counter with a single writer, which therefore needs no atomic read-modify-write instruction.
///
/// It orders no other memory, so every access is relaxed.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds `n`. Only the owning thread may call this, or counts are lost.
    #[inline]
    pub fn add(&self, n: u64) {
        self.set(self.get().wrapping_add(n));
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, n: u64) {
        self.0.store(n, Relaxed);
    }

    /// A recent value. It may lag behind the writer.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
