//! The back-off between a lane's attempts to connect or reconnect, and how long each may take.

use std::time::{Duration, Instant};

use super::peer_error::PeerError;
use crate::rail::Fault;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// A request to a peer that is away is not sent again for seconds, so it is a fresh one that
/// notices its return. After its silence, this many short attempts therefore share `peer-timeout`.
const SHORT_ATTEMPTS: u32 = 3;

#[derive(Default)]
pub struct Backoff {
    /// How many failures there have been since the peer last showed that it is there.
    failures: u32,
    not_before: Option<Instant>,
    /// Whether the last failure was the peer's silence.
    after_silence: bool,
}

impl Backoff {
    pub fn record_failure(&mut self, error: &PeerError, random: &mut fastrand::Rng, now: Instant) {
        let timed_out = matches!(error, PeerError::Fabric(Fault::Timeout));
        // Waiting for the timeout was back-off enough.
        let longest = if timed_out { FIRST_BACKOFF } else { LONGEST_BACKOFF };
        let doubled = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failures));
        let jitter = 0.5 + random.f64() / 2.0;
        self.not_before = Some(now + doubled.min(longest).mul_f64(jitter));
        self.failures = self.failures.saturating_add(1);
        self.after_silence = error.is_silence();
    }

    /// An attempt has been answered after its timeout, so the peer is slow and not away.
    pub fn record_late_answer(&mut self) {
        self.after_silence = false;
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// When the next attempt may start, if that is later than now.
    pub fn ends(&self, now: Instant) -> Option<Instant> {
        self.not_before.filter(|&at| at > now)
    }

    pub fn attempts_are_short(&self) -> bool {
        self.after_silence
    }

    /// How long the next attempt may take. The time for which it was queued counts against it, as
    /// its packets have been waiting too.
    pub fn connect_timeout(&self, peer_timeout: Duration, queued_for: Duration) -> Duration {
        let short = peer_timeout / SHORT_ATTEMPTS;
        if self.after_silence { short } else { peer_timeout.saturating_sub(queued_for).max(short) }
    }
}
