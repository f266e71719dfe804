//! The budget for back-pressure: how long a full ring may keep a worker from reading.

use std::time::{Duration, Instant};

use crate::rail::PeerId;

/// How long a worker may pause in all before it has emptied the device's queue again. A packet for
/// another peer may be in there, unseen.
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// A peer that had a packet this recently counts as having traffic.
const RECENT: Duration = Duration::from_secs(1);
/// While several have, pauses take one part in this many of the worker's time,
const SHARE: u32 = 16;
/// and no more than this at once.
const BURST: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct PauseBudget {
    last_peer: Option<PeerId>,
    /// When the destination last changed.
    last_switch: Option<Instant>,
    /// How long it may pause while several peers have traffic, and when that was last worked out.
    credit: Duration,
    credit_updated: Option<Instant>,
    /// The time spent paused since the device was last empty.
    paused_since_empty: Duration,
}

impl PauseBudget {
    /// Notes the destination of a packet.
    #[inline]
    pub(super) fn saw(&mut self, peer: PeerId, now: Instant) {
        if self.last_peer.replace(peer).is_some_and(|last| last != peer) {
            self.last_switch = Some(now);
        }
    }

    /// How long a pause that begins now may last.
    pub(super) fn allowance(&mut self, now: Instant) -> Duration {
        let elapsed = self.credit_updated.replace(now).map_or(Duration::MAX, |then| now - then);
        self.credit = BURST.min(self.credit + elapsed / SHARE);
        let has_several_peers = self.last_switch.is_some_and(|then| now - then < RECENT);
        if has_several_peers {
            self.credit
        } else {
            self.credit.max(MAX_PAUSE.saturating_sub(self.paused_since_empty))
        }
    }

    /// Pays for a pause that has ended. Time spent paused earns nothing.
    pub(super) fn spend(&mut self, now: Instant) {
        if let Some(began) = self.credit_updated.replace(now) {
            self.credit = self.credit.saturating_sub(now - began);
            self.paused_since_empty += now - began;
        }
    }

    /// Notes that the device has no more packets.
    #[inline]
    pub(super) fn caught_up(&mut self) {
        self.paused_since_empty = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_on_its_own_may_pause_the_worker_only_so_long_before_it_looks_for_others() {
        let (mut budget, mut now) = (PauseBudget::default(), Instant::now());
        for tenths_left in (1..=10).rev() {
            budget.saw(PeerId(1), now);
            assert_eq!(budget.allowance(now), MAX_PAUSE * tenths_left / 10);
            now += MAX_PAUSE / 10;
            budget.spend(now);
        }
        assert_eq!(budget.allowance(now), Duration::ZERO);
        budget.caught_up();
        assert_eq!(budget.allowance(now), MAX_PAUSE);
    }

    #[test]
    fn with_another_peer_active_pauses_take_a_bounded_share() {
        let (mut budget, start) = (PauseBudget::default(), Instant::now());
        let (mut now, mut paused) = (start, Duration::ZERO);
        for _ in 0..10_000 {
            budget.saw(PeerId(1), now);
            budget.saw(PeerId(2), now);
            let pause = budget.allowance(now);
            paused += pause;
            now += pause;
            budget.spend(now);
            now += Duration::from_micros(100);
        }
        assert!(paused > BURST && paused <= BURST + (now - start) / SHARE, "{paused:?}");
    }
}
