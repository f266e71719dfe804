//! Drives killed rings through steps 2 to 5 of their teardown, which `ring/destroy.rs` defines. A
//! connection without a ring is only halted, drained and destroyed.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::rail::{ConnId, LaneId, Reaper, SharedBuffer};
use crate::ring::{Halted, Killed, QueuePair};
use crate::util::mailbox::{MailboxSender, mailbox};
use crate::util::timers::earliest;

/// How often a grace period is polled.
const GRACE_POLL: Duration = Duration::from_micros(500);
/// How long to wait for a halted QP's completions. The drain is first checked every [`GRACE_POLL`].
/// The interval then grows with the wait, up to [`DRAIN_POLL`].
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long to wait before retrying a destroy that failed.
const RETRY: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_mins(1);

/// A ring or connection that a reaper has destroyed.
pub(crate) enum Reaped {
    /// A ring, with the buffers that were still mapped.
    Ring(LaneId, Vec<SharedBuffer>),
    Connection(ConnId),
}

/// A teardown that has succeeded.
pub(crate) struct Finished {
    pub reaped: Reaped,
    /// False if the QP was destroyed before all of its completions had been polled.
    pub was_drained: bool,
}

/// A halted ring or connection that waits to be drained, or waits for a reaper.
enum ToDestroy<C> {
    Ring(LaneId, Halted<C, SharedBuffer>),
    Connection(ConnId, C),
}

/// What a reaper sends back. After a failure, the ring or connection comes back for a retry.
type ReaperOutcome<C> = Result<Finished, (ToDestroy<C>, io::Error)>;

impl<C: QueuePair> ToDestroy<C> {
    fn is_drained(&self) -> bool {
        match self {
            Self::Ring(_, ring) => ring.is_drained(),
            Self::Connection(_, connection) => connection.is_drained(true),
        }
    }

    /// Steps 4 and 5: destroys the QP, and unmaps a ring's remaining slots. This may block.
    fn destroy(self) -> Result<Reaped, (Self, io::Error)> {
        match self {
            Self::Ring(lane, ring) => match ring.destroy() {
                Ok(destroyed) => Ok(Reaped::Ring(lane, destroyed.unmap())),
                Err((ring, error)) => Err((Self::Ring(lane, ring), error)),
            },
            Self::Connection(id, connection) => match connection.destroy() {
                Ok(()) => Ok(Reaped::Connection(id)),
                Err((connection, error)) => Err((Self::Connection(id, connection), error)),
            },
        }
    }
}

/// All teardowns that are in progress on one rail.
pub(crate) struct Teardown<C> {
    /// Killed rings whose grace period has not ended.
    in_grace: Vec<(LaneId, Killed<C, SharedBuffer>)>,
    /// Halted QPs that are not drained yet, oldest first, each with the time of its halt.
    draining: Vec<(Instant, ToDestroy<C>)>,
    next_drain_poll: Option<Instant>,
    /// QPs whose destroy failed, each with the time of the next attempt.
    retries: VecDeque<(Instant, ToDestroy<C>)>,
    warned: Option<Instant>,
    reaper: Box<dyn Reaper>,
    outcome_sender: MailboxSender<ReaperOutcome<C>>,
    outcomes: mpsc::Receiver<ReaperOutcome<C>>,
}

impl<C: QueuePair + Send + 'static> Teardown<C> {
    pub(crate) fn new(reaper: Box<dyn Reaper>, waker: Waker) -> Self {
        let (outcome_sender, outcomes) = mailbox(waker);
        Self {
            in_grace: Vec::new(),
            draining: Vec::new(),
            next_drain_poll: None,
            retries: VecDeque::new(),
            warned: None,
            reaper,
            outcome_sender,
            outcomes,
        }
    }

    /// Takes over a killed ring, and halts it if its grace period has ended (steps 2 and 3).
    pub(crate) fn ring(&mut self, lane: LaneId, killed: Killed<C, SharedBuffer>, now: Instant) {
        match killed.halt() {
            Ok(ring) => self.drain(ToDestroy::Ring(lane, ring), now),
            Err(killed) => self.in_grace.push((lane, killed)),
        }
    }

    /// Takes over a connection that has no ring. No worker may post to it any more.
    pub(crate) fn connection(&mut self, id: ConnId, mut connection: C, now: Instant) {
        connection.halt();
        self.drain(ToDestroy::Connection(id, connection), now);
    }

    fn drain(&mut self, halted: ToDestroy<C>, now: Instant) {
        if halted.is_drained() {
            return self.reap(halted);
        }
        self.draining.push((now, halted));
        let soon = now + GRACE_POLL;
        self.next_drain_poll = Some(self.next_drain_poll.map_or(soon, |at| at.min(soon)));
    }

    fn reap(&mut self, halted: ToDestroy<C>) {
        let outcome_sender = self.outcome_sender.clone();
        self.reaper.submit(Box::new(move || {
            let was_drained = halted.is_drained();
            outcome_sender.send(halted.destroy().map(|reaped| Finished { reaped, was_drained }));
        }));
    }

    /// Polls the grace periods and the drains, and retries the failed destroys that are due.
    pub(crate) fn advance(&mut self, now: Instant) {
        for (lane, killed) in std::mem::take(&mut self.in_grace) {
            self.ring(lane, killed, now);
        }
        if self.next_drain_poll.is_some_and(|at| at <= now) {
            self.reap_drained(now);
        }
        while self.retries.front().is_some_and(|(at, _)| *at <= now)
            && let Some((_, halted)) = self.retries.pop_front()
        {
            self.reap(halted);
        }
    }

    fn reap_drained(&mut self, now: Instant) {
        let is_done = |(since, halted): &mut (Instant, ToDestroy<C>)| {
            halted.is_drained() || now - *since >= DRAIN_TIMEOUT
        };
        for (_, halted) in self.draining.extract_if(.., is_done).collect::<Vec<_>>() {
            self.reap(halted);
        }
        self.draining.shrink_to(4 * self.draining.len());
        let waited = self.draining.last().map(|(youngest, _)| now - *youngest);
        self.next_drain_poll = waited.map(|waited| now + waited.clamp(GRACE_POLL, DRAIN_POLL));
    }

    /// The next teardown that a reaper has finished. Failed teardowns are scheduled for a retry.
    pub(crate) fn next_finished(&mut self, now: Instant) -> Option<Finished> {
        loop {
            let outcome = self.outcomes.try_recv().ok()?;
            match outcome {
                Ok(finished) => return Some(finished),
                Err((halted, error)) => {
                    if self.warned.is_none_or(|then| now - then >= WARN_EVERY) {
                        self.warned = Some(now);
                        tracing::warn!("cannot destroy a queue pair, and will try again: {error}");
                    }
                    self.retries.push_back((now + RETRY, halted));
                }
            }
        }
    }

    /// Whether any killed ring has not been halted yet.
    pub(crate) fn is_halting(&self) -> bool {
        !self.in_grace.is_empty()
    }

    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let retry = self.retries.front().map(|(at, _)| *at);
        earliest([self.is_halting().then(|| now + GRACE_POLL), self.next_drain_poll, retry])
    }
}
