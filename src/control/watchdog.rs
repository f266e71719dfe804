//! The transmit watchdog, the idle timeouts, and the tick on which connections are checked for them.

use std::time::{Duration, Instant};

use crate::ring::Progress;

/// How often connections are checked while a ring has work.
const TICK: Duration = Duration::from_millis(500);
/// The same, while none has. A worker then reports when one gets some.
const QUIET_TICK: Duration = Duration::from_secs(30);
/// How long a ring may be unused.
const RING_IDLE_TIMEOUT: Duration = Duration::from_mins(2);
/// This is longer, so that it ends only those inbound connections whose sender is gone.
const INBOUND_IDLE_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RingHealth {
    Fine,
    /// It has slots mapped, and none has completed for too long.
    Stalled,
    /// It has been empty for too long.
    Idle,
}

/// Watches one ring's cursors.
pub struct Watchdog {
    seen: Progress,
    /// When they were first seen like that.
    since: Instant,
}

impl Watchdog {
    pub fn new(now: Instant) -> Self {
        Self { seen: Progress::default(), since: now }
    }

    pub fn check(&mut self, current: Progress, timeout: Duration, now: Instant) -> RingHealth {
        let has_work = current.fill() > 0;
        if current.tail != self.seen.tail || (has_work && !self.saw_work()) {
            self.seen = current;
            self.since = now;
            RingHealth::Fine
        } else if has_work && now - self.since >= timeout {
            RingHealth::Stalled
        } else if !has_work && now - self.since >= RING_IDLE_TIMEOUT {
            RingHealth::Idle
        } else {
            RingHealth::Fine
        }
    }

    /// Whether the ring had slots mapped at the last check.
    pub fn saw_work(&self) -> bool {
        self.seen.fill() > 0
    }
}

/// Watches the count of packets that an inbound connection's worker has had from its peer.
pub struct IdleTimer {
    seen: u64,
    /// When that count was first seen.
    since: Instant,
}

impl IdleTimer {
    pub fn new(now: Instant) -> Self {
        Self { seen: 0, since: now }
    }

    pub fn has_expired(&mut self, packets: u64, now: Instant) -> bool {
        if packets != self.seen {
            self.seen = packets;
            self.since = now;
        }
        now - self.since >= INBOUND_IDLE_TIMEOUT
    }
}

/// Says when to make a round of checks. A round may take many slices, and rounds do not overlap.
#[derive(Default)]
pub struct Ticker {
    next_round: Option<Instant>,
    /// When the round that is under way began.
    round: Option<Instant>,
}

impl Ticker {
    /// Has the next round begin soon.
    pub fn tick_soon(&mut self, now: Instant) {
        self.tick_by(now + TICK);
    }

    /// Has the next round begin in time for the idle timeouts.
    pub fn tick_later(&mut self, now: Instant) {
        self.tick_by(now + QUIET_TICK);
    }

    fn tick_by(&mut self, latest: Instant) {
        self.next_round = Some(self.next_round.map_or(latest, |at| at.min(latest)));
    }

    /// Begins a round and returns true, if one is due.
    pub fn begin_round(&mut self, now: Instant) -> bool {
        let begins = self.round.is_none() && self.next_round.take_if(|at| *at <= now).is_some();
        if begins {
            self.round = Some(now);
        }
        begins
    }

    pub fn is_in_round(&self) -> bool {
        self.round.is_some()
    }

    pub fn end_round(&mut self) {
        self.round = None;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.round.or(self.next_round)
    }
}
