//! The time budget for back-pressure: how long a full ring may stop a worker from reading the
//! device.

use std::time::{Duration, Instant};

use crate::rail::PeerId;

/// How long a worker may pause in total before it must empty the device's queue. That queue may
/// hold a packet for another peer, which the worker cannot see while it pauses.
pub const MAX_PAUSE: Duration = Duration::from_millis(100);
/// A peer counts as active for this long after a packet for it.
const RECENT: Duration = Duration::from_secs(1);
/// While several peers are active, pauses may take one part in this many of the worker's time.
pub const SHARE: u32 = 16;
/// While several peers are active, no single pause is longer than this.
pub const BURST: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct PauseBudget {
    last_peer: Option<PeerId>,
    /// When the destination last changed.
    last_switch: Option<Instant>,
    /// How long the worker may pause while several peers are active.
    credit: Duration,
    /// When `credit` was last brought up to date.
    credit_updated: Option<Instant>,
    /// The time spent paused since the device was last empty.
    paused_since_empty: Duration,
}

impl PauseBudget {
    /// Records the peer that a packet is for.
    #[inline]
    pub fn note_destination(&mut self, peer: PeerId, now: Instant) {
        if self.last_peer.replace(peer).is_some_and(|last| last != peer) {
            self.last_switch = Some(now);
        }
    }

    /// How long a pause that begins now may last.
    pub fn allowance(&mut self, now: Instant) -> Duration {
        let elapsed = self.credit_updated.replace(now).map_or(Duration::MAX, |then| now - then);
        self.credit = BURST.min(self.credit + elapsed / SHARE);
        let has_several_peers = self.last_switch.is_some_and(|then| now - then < RECENT);
        if has_several_peers {
            self.credit
        } else {
            self.credit.max(MAX_PAUSE.saturating_sub(self.paused_since_empty))
        }
    }

    /// Charges the budget for a pause that has ended. Time spent paused earns no credit.
    pub fn spend(&mut self, now: Instant) {
        if let Some(began) = self.credit_updated.replace(now) {
            self.credit = self.credit.saturating_sub(now - began);
            self.paused_since_empty += now - began;
        }
    }

    /// Records that the device's queue is empty.
    #[inline]
    pub fn note_device_empty(&mut self) {
        self.paused_since_empty = Duration::ZERO;
    }
}
