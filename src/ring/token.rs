//! The liveness token, which says whether the ring at an index is alive, and which ring it is.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::AtomicU64;

const ALIVE: u64 = 1;

/// The next [`Life`], for all tables of the process. No two rings share a life, so the id of one
/// table's ring matches nothing in another table. This counter orders no memory, so it does not
/// need to be one of loom's atomics.
static NEXT_LIFE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(ALIVE);

/// Distinguishes one ring from all others that have had the same index. It is the value of the
/// token while that ring is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Life(u64);

/// A ring's unique number, with an alive bit as the lowest bit.
///
/// Opening a ring stores a new odd number, and killing the ring adds one to it. So no value ever
/// occurs twice.
pub(super) struct Token(AtomicU64);

impl Token {
    pub(super) fn dead() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Marks a new ring as alive. The caller must own the index, and the token must be dead.
    pub(super) fn revive(&self) -> Life {
        let life = NEXT_LIFE.fetch_add(2, Relaxed);
        // Pairs with the load in `life` and the exchange in `kill`, and publishes the ring.
        self.0.store(life, Release);
        Life(life)
    }

    /// The current life, unless the token is dead.
    #[inline]
    pub(super) fn life(&self) -> Option<Life> {
        // Pairs with the store in `revive`.
        let value = self.0.load(Acquire);
        (value & ALIVE == ALIVE).then_some(Life(value))
    }

    /// Ends `life`. Returns true for exactly one caller, and never affects a later ring.
    pub(super) fn kill(&self, life: Life) -> bool {
        // Acquire pairs with the store in `revive`, because the winner will take the ring.
        self.0.compare_exchange(life.0, life.0 + 1, AcqRel, Relaxed).is_ok()
    }
}
