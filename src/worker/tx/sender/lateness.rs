//! Whether a ring's requests are answered in time.
//!
//! A ring that is late may only have a busy receiver, which would not take a retransmission any
//! sooner. So it is *abandoned* only once another ring has had an answer in the meantime. Its messages
//! are then retransmitted, but it stays open, and is used again after a rest if it answers.

use std::time::{Duration, Instant};

/// A ring that was abandoned rests for as long as it was silent, and twice as long each further time.
const LONGEST_REST: Duration = Duration::from_secs(16);
/// The earlier times are forgiven once a ring has been in use for this long after its rest.
const FORGIVEN_AFTER: Duration = Duration::from_secs(4);
/// An abandoned ring that has been late for this long is silent rather than slow.
const SILENCE: Duration = Duration::from_millis(500);
/// A ring stalls no sooner than this after it was seen to be late. If the worker itself has been
/// stopped, that gives it time to find the answer. Likewise a ring is silent no sooner than this after
/// it was abandoned, because a receiver that has been stopped answers its rings one after another.
const SECOND_LOOK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum State {
    /// No request is unanswered.
    Idle,
    Awaiting {
        late_at: Instant,
    },
    /// `abandon_at` is set once another ring has shown that the receiver is running.
    Late {
        seen: Instant,
        abandon_at: Option<Instant>,
    },
    /// `silent_at` is `None` once the ring is silent.
    Abandoned {
        seen: Instant,
        silent_at: Option<Instant>,
    },
}

/// What the passing of time has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Late,
    Abandoned,
    /// The abandoned ring has had no answer for [`SILENCE`].
    Silent,
    /// The ring has had no answer for `peer-timeout`, and must be destroyed.
    Stalled,
}

pub struct Lateness {
    state: State,
    /// Since when an answer has been awaited.
    since: Instant,
    timeout: Duration,
    is_resting: bool,
    rests_until: Instant,
    rests: u32,
}

impl Lateness {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self {
            state: State::Idle,
            since: now,
            timeout,
            is_resting: false,
            rests_until: now,
            rests: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    #[inline]
    pub fn is_timely(&self) -> bool {
        matches!(self.state, State::Idle | State::Awaiting { .. })
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        matches!(self.state, State::Abandoned { .. })
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.state, State::Abandoned { silent_at: None, .. })
    }

    #[inline]
    pub fn is_resting(&self) -> bool {
        self.is_resting
    }

    /// Whether it is late, and no other ring has shown yet that the receiver is running.
    #[inline]
    pub fn needs_witness(&self) -> bool {
        matches!(self.state, State::Late { abandon_at: None, .. })
    }

    /// Starts to wait for an answer.
    pub fn wait(&mut self, patience: Duration, now: Instant) {
        self.state = State::Awaiting { late_at: now + patience.min(self.timeout / 2) };
        self.since = now;
    }

    pub fn note_answer(&mut self, now: Instant) {
        if self.is_abandoned() {
            let is_forgiven = self.since > self.rests_until + FORGIVEN_AFTER;
            self.rests = if is_forgiven { 0 } else { self.rests.min(16) };
            self.rests_until = now + LONGEST_REST.min((now - self.since) * (1 << self.rests));
            self.rests += 1;
            self.is_resting = true;
        }
        self.state = State::Idle;
    }

    /// Another ring has had an answer to a request that it sent at `asked`. If this ring was late by
    /// then, it has until `last_chance`.
    pub fn note_witness(&mut self, asked: Instant, last_chance: Instant) {
        if let State::Late { seen, abandon_at } = &mut self.state
            && asked >= *seen
        {
            abandon_at.get_or_insert(last_chance);
        }
    }

    pub fn check(&mut self, now: Instant) -> Option<Change> {
        self.is_resting &= now < self.rests_until;
        let (state, change) = match self.state {
            State::Awaiting { late_at } if now >= late_at => {
                (State::Late { seen: now, abandon_at: None }, Change::Late)
            }
            State::Late { seen, .. } | State::Abandoned { seen, .. }
                if now >= self.stalls_at(seen) =>
            {
                return Some(Change::Stalled);
            }
            State::Late { seen, abandon_at: Some(at) } if now >= at => {
                let silent_at = Some((seen + SILENCE).max(now + SECOND_LOOK));
                (State::Abandoned { seen, silent_at }, Change::Abandoned)
            }
            State::Abandoned { seen, silent_at: Some(at) } if now >= at => {
                (State::Abandoned { seen, silent_at: None }, Change::Silent)
            }
            _ => return None,
        };
        self.state = state;
        Some(change)
    }

    fn stalls_at(&self, seen: Instant) -> Instant {
        (self.since + self.timeout).max(seen + SECOND_LOOK)
    }

    /// When [`Self::check`] must next be called.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let next = match self.state {
            State::Idle => return self.is_resting.then_some(self.rests_until),
            State::Awaiting { late_at } => late_at,
            State::Late { seen, abandon_at: Some(at) }
            | State::Abandoned { seen, silent_at: Some(at) } => at.min(self.stalls_at(seen)),
            State::Late { seen, .. } | State::Abandoned { seen, .. } => self.stalls_at(seen),
        };
        Some(if self.is_resting { next.min(self.rests_until) } else { next })
    }
}
