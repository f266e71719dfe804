//! Noticing that a ring has fallen silent.

use std::time::{Duration, Instant};

use crate::ring::Progress;

/// After this long without a completion a ring is silent, and nothing more is posted until there
/// is one. A device sends all that is posted again and again to a peer that has no buffer for it.
/// Only much later does the control thread's watchdog call the ring stalled, and kill it.
const SILENCE: Duration = Duration::from_millis(100);

/// Whether a ring's sends complete, as of its last post.
#[derive(Clone, Copy)]
pub(super) enum Liveness {
    /// No send was outstanding.
    Idle,
    /// The slot at `tail` has been waited for since then.
    Awaiting { tail: u64, since: Instant },
    /// It has been waited for longer than [`SILENCE`].
    Silent { tail: u64 },
}

impl Liveness {
    #[inline]
    pub(super) fn update(&mut self, progress: Progress, now: Instant) {
        match *self {
            Self::Awaiting { tail, since } if tail == progress.tail => {
                if now - since > SILENCE {
                    *self = Self::Silent { tail };
                }
            }
            Self::Silent { tail } if tail == progress.tail => {}
            _ if progress.fill() == 0 => *self = Self::Idle,
            _ => *self = Self::Awaiting { tail: progress.tail, since: now },
        }
    }
}
