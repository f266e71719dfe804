//! The transmit watchdog, the idle timeouts, and the timer that schedules their checks.

use std::time::{Duration, Instant};

use super::outbound::OutboundTable;
use crate::control::context::Context;
use crate::control::peer::{Peer, PeerError, PeerTable};
use crate::rail::{LaneId, PeerId};
use crate::ring::{Progress, RingId};
use crate::worker::Order;

/// How often connections are checked while some ring has sends outstanding.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How often they are checked otherwise. A worker then reports the first send on any ring.
const QUIET_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How long a ring may be unused before it is closed.
const RING_IDLE_TIMEOUT: Duration = Duration::from_mins(2);
/// How long an inbound connection may be unused. This is longer than a ring's idle timeout, so it
/// closes only the connections whose sender is gone.
const INBOUND_IDLE_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RingHealth {
    Fine,
    /// The ring has slots mapped, and none has completed for too long.
    Stalled,
    /// The ring has been empty for too long.
    Idle,
}

/// Watches one ring's cursors.
pub struct RingWatchdog {
    seen: Progress,
    /// When the cursors were first seen with these values.
    since: Instant,
}

impl RingWatchdog {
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

impl OutboundTable {
    pub fn begin_watchdog_round(&mut self, now: Instant) {
        self.saw_work = false;
        self.watchdog.start(now);
    }

    /// Checks one slice of the rings for a stall and for the idle timeout. Returns true if the
    /// round is over.
    pub fn check_rings(
        &mut self,
        peers: &mut PeerTable,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
        cx: &mut Context,
    ) -> bool {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            let first_in = |range| self.connections.range(range).next().map(|(&key, _)| key);
            let Some(connection) = self.watchdog.next(first_in) else { return true };
            if let Some(id) = self.lane_of(connection)
                && let Some(peer) = peers.get_mut(id.peer)
            {
                self.check_ring(peer, id, &progress, cx);
            }
        }
        false
    }

    fn check_ring(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
        cx: &mut Context,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        let Some(timeout) = lane.connection().map(|connection| connection.timeout) else { return };
        let Some(open) = lane.open_ring_mut() else { return };
        // If the ring is dead, its worker's report of that is on the way.
        let Some(current) = progress(id.queue, open.view.ring) else { return };
        let health = open.watchdog.check(current, timeout, cx.now);
        self.saw_work |= open.watchdog.saw_work();
        match health {
            RingHealth::Fine => {}
            // The worker retires the ring, because only it can know that no packet has come since
            // this check.
            RingHealth::Idle => {
                cx.output.order(id.queue, Order::Retire(id.peer, open.view.ring));
            }
            RingHealth::Stalled => {
                self.failed(peer, id, PeerError::Stalled, cx);
            }
        }
    }

    /// Whether the watchdog's last round met a ring with slots mapped.
    pub fn saw_work(&self) -> bool {
        self.saw_work
    }

    pub fn next_peer_that_lost_a_ring(&mut self) -> Option<PeerId> {
        self.lost_a_ring.pop_first()
    }
}

/// Watches the number of packets that an inbound connection's worker has received from its peer.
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

/// Schedules the rounds in which every connection is checked. A round may take many slices, and
/// rounds do not overlap.
#[derive(Default)]
pub struct WatchdogTimer {
    next_round: Option<Instant>,
    /// When the round that is under way began.
    round: Option<Instant>,
}

impl WatchdogTimer {
    /// Schedules the next round soon enough to detect a stall.
    pub fn schedule_soon(&mut self, now: Instant) {
        self.schedule_by(now + CHECK_INTERVAL);
    }

    /// Schedules the next round soon enough for the idle timeouts.
    pub fn schedule_later(&mut self, now: Instant) {
        self.schedule_by(now + QUIET_CHECK_INTERVAL);
    }

    fn schedule_by(&mut self, latest: Instant) {
        self.next_round = Some(self.next_round.map_or(latest, |at| at.min(latest)));
    }

    /// Begins a round if one is due, and returns whether it did.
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
