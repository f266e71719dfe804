//! Challenges. Nothing is kept for one until it is answered with a key, so strangers cannot crowd
//! out a member's.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::wire::{Key, Nonce};

/// How long a nonce is good for.
const LIFETIME: Duration = Duration::from_secs(30);
/// The most handshakes with a key in that time.
const MAX_SPENT: usize = 1 << 18;
/// How many expired nonces are forgotten for each that is spent. All may expire at once.
const EXPIRED_PER_SPEND: usize = 16;

pub struct Nonces {
    /// Known to this life of this link alone.
    secret: Key,
    /// A stamp is the nanoseconds since the first.
    epoch: Option<Instant>,
    last: u64,
    spent: BTreeSet<u64>,
}

impl Nonces {
    pub fn new(seed: u128) -> Self {
        Self { secret: Key::new(&seed.to_be_bytes()), epoch: None, last: 0, spent: BTreeSet::new() }
    }

    /// The nonce that has this stamp.
    pub fn at(&self, stamp: u64) -> Nonce {
        let mac = self.secret.sign(&[&stamp.to_be_bytes()]);
        Nonce { stamp, check: mac.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)) }
    }

    /// A new one. Its stamp is not zero, and greater than any before.
    pub fn issue(&mut self, now: Instant) -> Nonce {
        let elapsed = (now - *self.epoch.get_or_insert(now)).as_nanos();
        self.last = u64::try_from(elapsed).unwrap_or(0).max(self.last + 1);
        self.at(self.last)
    }

    /// Whether this link has issued it lately.
    pub fn is_fresh(&self, nonce: Nonce, now: Instant) -> bool {
        self.is_recent(nonce.stamp, now) && self.at(nonce.stamp) == nonce
    }

    fn is_recent(&self, stamp: u64, now: Instant) -> bool {
        let is_young = |epoch| now - epoch < Duration::from_nanos(stamp) + LIFETIME;
        (1..=self.last).contains(&stamp) && self.epoch.is_some_and(is_young)
    }

    /// Whether a handshake may still answer the nonce with this stamp.
    pub fn is_unspent(&self, stamp: u64, now: Instant) -> bool {
        self.is_recent(stamp, now) && !self.spent.contains(&stamp)
    }

    /// Uses a nonce up. False if there is no room to remember that.
    pub fn spend(&mut self, stamp: u64, now: Instant) -> bool {
        for _ in 0..EXPIRED_PER_SPEND {
            if self.spent.first().is_some_and(|&oldest| !self.is_recent(oldest, now)) {
                self.spent.pop_first();
            }
        }
        self.spent.len() < MAX_SPENT && self.spent.insert(stamp)
    }
}
