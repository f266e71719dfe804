//! The nonces of discovery requests. Nothing is stored for a nonce, because its check value proves
//! that this link issued it, and its stamp says when.

use std::time::{Duration, Instant};

use crate::wire::{Key, Nonce};

/// How long a nonce is valid.
const LIFETIME: Duration = Duration::from_secs(30);

pub struct Nonces {
    /// Only this daemon knows it.
    secret: Key,
    /// When the first nonce was issued. A stamp is the number of nanoseconds since then.
    epoch: Option<Instant>,
    last: u64,
}

impl Nonces {
    pub fn new(seed: u128) -> Self {
        Self { secret: Key::new(&seed.to_be_bytes()), epoch: None, last: 0 }
    }

    /// The nonce that has this stamp.
    pub fn at(&self, stamp: u64) -> Nonce {
        let mac = self.secret.sign(&[&stamp.to_be_bytes()]);
        Nonce { stamp, check: mac.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)) }
    }

    /// Issues a nonce. Its stamp is not zero, and is greater than any before.
    pub fn issue(&mut self, now: Instant) -> Nonce {
        let elapsed = (now - *self.epoch.get_or_insert(now)).as_nanos();
        self.last = u64::try_from(elapsed).unwrap_or(0).max(self.last + 1);
        self.at(self.last)
    }

    /// Whether this link has recently issued this nonce.
    pub fn is_fresh(&self, nonce: Nonce, now: Instant) -> bool {
        self.is_recent(nonce.stamp, now) && self.at(nonce.stamp) == nonce
    }

    fn is_recent(&self, stamp: u64, now: Instant) -> bool {
        let is_young = |epoch| now - epoch < Duration::from_nanos(stamp) + LIFETIME;
        (1..=self.last).contains(&stamp) && self.epoch.is_some_and(is_young)
    }
}
