//! Finds the inbound connections whose sender is gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::ring::counter::Counter;

/// How often the connections are checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How long an inbound connection may carry no message. A sender tests its idle rings far more often.
const INBOUND_IDLE_TIMEOUT: Duration = Duration::from_mins(5);

/// Watches the number of messages that have arrived on an inbound connection.
pub struct IdleTimer {
    messages: Arc<Counter>,
    seen: u64,
    /// When that count was first seen.
    since: Instant,
}

impl IdleTimer {
    pub fn new(messages: Arc<Counter>, now: Instant) -> Self {
        Self { messages, seen: 0, since: now }
    }

    pub fn has_expired(&mut self, now: Instant) -> bool {
        let messages = self.messages.get();
        if std::mem::replace(&mut self.seen, messages) != messages {
            self.since = now;
        }
        now - self.since >= INBOUND_IDLE_TIMEOUT
    }
}

/// Schedules the rounds in which every connection is checked. A round may take many slices, and
/// rounds do not overlap.
#[derive(Default)]
pub struct IdleCheck {
    next_round: Option<Instant>,
    /// When the round that is under way began.
    round: Option<Instant>,
}

impl IdleCheck {
    /// Makes sure that another round will come.
    pub fn schedule(&mut self, now: Instant) {
        self.next_round.get_or_insert(now + CHECK_INTERVAL);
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
