//! Paces connection attempts, so that dead peers cannot crowd out live ones.
//!
//! The fabric carries out attempts one after another, and each may take it milliseconds. So only a
//! window of attempts is given to the fabric at a time, and the others wait here in order of
//! priority. An answer frees its place in the window at once, so live peers are connected as fast
//! as the fabric can go.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::rail::{ConnId, LaneId};
use crate::util::timers::Deadlines;
use crate::util::timers::Throttle;

/// The number of attempts that the window holds.
pub const WINDOW: usize = 32;
/// Additional places in the window, which only [`Priority::Working`] may take.
pub const RESERVED: usize = 16;
/// An unanswered attempt leaves the window after this time, by when the fabric has finished with
/// it.
pub const WINDOW_TIME: Duration = Duration::from_millis(100);

/// The priority of an attempt, from the highest to the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The lane's last attempt worked, or the lane has not failed and its peer was recently heard
    /// from.
    Working,
    /// Nothing is known about the peer.
    First,
    /// The lane has failed, but its peer was recently heard from, and may be restarting.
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

/// A serial number that records when a lane began to wait. The lane keeps its ticket until it has
/// had an attempt, even if its packets are dropped in the meantime.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

/// A lane's position in the pacer's queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Priority,
    rank: u64,
}

#[derive(Default)]
pub struct Pacer {
    queue: BTreeMap<QueuePosition, LaneId>,
    last_ticket: u64,
    /// When a lane last joined the queue.
    last_joined: Option<Instant>,
    window: Deadlines<ConnId>,
    /// The rate limit that all retries share.
    retries: Throttle<256, 10>,
}

impl Pacer {
    /// Whether an attempt may start without being queued. If so, the caller must start it, because
    /// it has been counted against the rate limit.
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
    ) -> QueuePosition {
        // Retries go oldest first. Other attempts go newest first, so that a packet for one peer
        // does not wait behind a broadcast to thousands of peers that may be silent. The oldest
        // lane still gets its turn, since a lane that fails becomes a retry.
        let rank = if priority.is_retry() { ticket.0 } else { u64::MAX - ticket.0 };
        let place = QueuePosition { priority, rank };
        self.queue.insert(place, lane);
        self.last_joined = Some(now);
        place
    }

    pub fn dequeue(&mut self, place: QueuePosition) {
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

    /// The fabric has reported an event for this connection, so the attempt has left the fabric's
    /// queue.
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
