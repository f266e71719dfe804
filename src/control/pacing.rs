//! The pacing of connection attempts, so that dead peers cannot crowd out live ones.
//!
//! The fabric carries attempts out one after another, and each may cost it milliseconds. Only a
//! window of them is therefore given to it at a time, and the others wait here, by priority. An
//! answer frees its place in the window at once, so live peers are connected as fast as the fabric
//! can go.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::rail::ConnId;
use crate::rail::LaneId;
use crate::util::deadlines::Deadlines;
use crate::util::throttle::Throttle;

/// How many attempts may be in the window when a further one starts.
pub const WINDOW: usize = 32;
/// The further places that only [`Priority::Working`] may take.
pub const RESERVED: usize = 16;
/// An attempt that has no answer leaves the window after this, as the fabric is done with it.
pub const WINDOW_TIME: Duration = Duration::from_millis(100);

/// The highest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The lane's last attempt worked, or it has not failed and its peer was lately heard from.
    Working,
    /// Nothing is known of the peer.
    First,
    /// The lane has failed, but its peer was lately heard from, and may be restarting.
    Recovering,
    /// The lane has failed.
    Retry,
}

impl Priority {
    fn is_retry(self) -> bool {
        self >= Self::Recovering
    }

    fn window(self) -> usize {
        if self == Self::Working { WINDOW + RESERVED } else { WINDOW }
    }
}

/// Says when a lane began to wait. A lane keeps it until it has had an attempt, even if its packets
/// are given up meanwhile.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

/// A place in the queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    priority: Priority,
    rank: u64,
}

#[derive(Default)]
pub struct Pacer {
    queue: BTreeMap<Place, LaneId>,
    last_ticket: u64,
    /// When a lane last joined the queue.
    last_joined: Option<Instant>,
    window: Deadlines<ConnId>,
    /// The rate that all retries share.
    retries: Throttle<256, 10>,
}

impl Pacer {
    /// Whether an attempt may start without being queued. If so, it must.
    pub fn admits(&mut self, priority: Priority, now: Instant) -> bool {
        let is_first = self.queue.keys().next().is_none_or(|first| priority < first.priority);
        is_first && self.take_turn(priority, now)
    }

    fn take_turn(&mut self, priority: Priority, now: Instant) -> bool {
        while self.window.pop_due(now).is_some() {}
        self.window.len() < priority.window() && (!priority.is_retry() || self.retries.allows(now))
    }

    pub fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    pub fn enqueue(
        &mut self,
        lane: LaneId,
        priority: Priority,
        ticket: Ticket,
        now: Instant,
    ) -> Place {
        // Retries take turns. Of the others the newest goes first, so that a packet for one peer
        // need not wait behind a broadcast to thousands that may be silent. The oldest still gets
        // its turn, since a lane that fails becomes a retry.
        let rank = if priority.is_retry() { ticket.0 } else { u64::MAX - ticket.0 };
        let place = Place { priority, rank };
        self.queue.insert(place, lane);
        self.last_joined = Some(now);
        place
    }

    pub fn dequeue(&mut self, place: Place) {
        self.queue.remove(&place);
    }

    /// Takes the first lane from the queue, if its attempt may start now.
    pub fn next_turn(&mut self, now: Instant) -> Option<LaneId> {
        let first = *self.queue.keys().next()?;
        if self.take_turn(first.priority, now) { self.queue.remove(&first) } else { None }
    }

    pub fn attempt_started(&mut self, id: ConnId, now: Instant) {
        self.window.set(id, now + WINDOW_TIME);
    }

    /// The fabric has given news of a connection, so it is no longer in the fabric's queue.
    pub fn attempt_answered(&mut self, id: ConnId) {
        self.window.cancel(id);
    }

    /// When the first lane in the queue may have its turn.
    pub fn deadline(&self) -> Option<Instant> {
        let priority = self.queue.keys().next()?.priority;
        let has_room = self.window.next().filter(|_| self.window.len() >= priority.window());
        let has_rate = self.retries.next_allowed().filter(|_| priority.is_retry());
        self.last_joined.max(has_room).max(has_rate)
    }
}
