//! The liveness token.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::AtomicU64;

const ALIVE: u64 = 1;

/// The next life to begin, in any table. As no two rings of a process share a life, the id of one
/// table's ring matches nothing in another. This orders no memory, so loom need not watch it.
static NEXT_LIFE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(ALIVE);

/// One life of a ring index. It is the value of the token for as long as that life lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Life(u64);

/// A life number above an alive bit. Birth draws a new number and death adds one, so no value
/// comes twice.
pub(super) struct Token(AtomicU64);

impl Token {
    pub(super) fn dead() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Begins the next life. The caller owns the index, and the token is dead.
    pub(super) fn revive(&self) -> Life {
        let life = NEXT_LIFE.fetch_add(2, Relaxed);
        // Pairs with the load in `life`, and publishes the ring.
        self.0.store(life, Release);
        Life(life)
    }

    /// The current life, unless the token is dead.
    #[inline]
    pub(super) fn life(&self) -> Option<Life> {
        // Pairs with `revive`.
        let value = self.0.load(Acquire);
        (value & ALIVE == ALIVE).then_some(Life(value))
    }

    /// Ends `life`. True for exactly one caller, and never once a later life has begun.
    pub(super) fn kill(&self, life: Life) -> bool {
        // Acquire pairs with `revive`: the winner is going to take the ring.
        self.0.compare_exchange(life.0, life.0 + 1, AcqRel, Relaxed).is_ok()
    }
}
