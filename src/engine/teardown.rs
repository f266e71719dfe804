//! Takes killed rings through the steps of `destroy`, and bare connections through theirs.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Reaper;
use super::messages::Destroyed;
use crate::control::PathId;
use crate::fabric::ConnId;
use crate::mail::{Post, mailbox};
use crate::pool::Buffer;
use crate::ring::{Halted, Killed, QueuePair};

/// How often a grace period is polled.
const GRACE_POLL: Duration = Duration::from_micros(500);
/// How long a halted ring's completions are waited for. They are polled as a grace period is at
/// first, and more slowly once they are late.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How often a destroy that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_mins(1);

/// What is halted, and waits for a reaper.
enum ToDestroy<C> {
    Ring(PathId, Halted<C, Buffer>),
    Connection(ConnId, C),
}

type Outcome<C> = Result<Destroyed, (ToDestroy<C>, io::Error)>;

impl<C: QueuePair> ToDestroy<C> {
    /// Steps 4 and 5.
    fn destroy(self) -> Outcome<C> {
        match self {
            Self::Ring(path, ring) => match ring.destroy() {
                Ok(destroyed) => Ok(Destroyed::Ring(path, destroyed.unmap())),
                Err((ring, error)) => Err((Self::Ring(path, ring), error)),
            },
            Self::Connection(id, connection) => match connection.destroy() {
                Ok(()) => Ok(Destroyed::Connection(id)),
                Err((connection, error)) => Err((Self::Connection(id, connection), error)),
            },
        }
    }
}

/// A halted ring whose completions have yet to be polled.
struct Draining<C> {
    path: PathId,
    ring: Halted<C, Buffer>,
    since: Instant,
}

pub(super) struct Teardown<C> {
    in_grace: Vec<(PathId, Killed<C, Buffer>)>,
    /// Oldest first, and when they are next looked at.
    draining: Vec<Draining<C>>,
    next_drain_poll: Option<Instant>,
    /// Those whose destroy failed, with the time of the next try.
    retries: VecDeque<(Instant, ToDestroy<C>)>,
    warned: Option<Instant>,
    reaper: Box<dyn Reaper>,
    post: Post<Outcome<C>>,
    outcomes: mpsc::Receiver<Outcome<C>>,
}

impl<C: QueuePair + Send + 'static> Teardown<C> {
    pub(super) fn new(reaper: Box<dyn Reaper>, waker: Waker) -> Self {
        let (post, outcomes) = mailbox(waker);
        Self {
            in_grace: Vec::new(),
            draining: Vec::new(),
            next_drain_poll: None,
            retries: VecDeque::new(),
            warned: None,
            reaper,
            post,
            outcomes,
        }
    }

    /// Takes over a ring after step 1.
    pub(super) fn ring(&mut self, path: PathId, killed: Killed<C, Buffer>, now: Instant) {
        match killed.halt() {
            Ok(ring) if ring.is_drained() => self.reap(ToDestroy::Ring(path, ring)),
            Ok(ring) => {
                self.draining.push(Draining { path, ring, since: now });
                let soon = now + GRACE_POLL;
                self.next_drain_poll = Some(self.next_drain_poll.map_or(soon, |at| at.min(soon)));
            }
            Err(killed) => self.in_grace.push((path, killed)),
        }
    }

    /// Takes over a connection that has sent nothing, or whose receives the worker has drained.
    pub(super) fn connection(&mut self, id: ConnId, mut connection: C) {
        connection.halt();
        self.reap(ToDestroy::Connection(id, connection));
    }

    fn reap(&mut self, halted: ToDestroy<C>) {
        let post = self.post.clone();
        self.reaper.submit(Box::new(move || post.send(halted.destroy())));
    }

    /// Polls the grace periods and the drains, and tries again what is due.
    pub(super) fn advance(&mut self, now: Instant) {
        for (path, killed) in std::mem::take(&mut self.in_grace) {
            self.ring(path, killed, now);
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
        let is_done =
            |it: &mut Draining<C>| it.ring.is_drained() || now - it.since >= DRAIN_TIMEOUT;
        for Draining { path, ring, .. } in self.draining.extract_if(.., is_done).collect::<Vec<_>>()
        {
            self.reap(ToDestroy::Ring(path, ring));
        }
        self.draining.shrink_to(4 * self.draining.len());
        let waited = self.draining.last().map(|youngest| now - youngest.since);
        self.next_drain_poll = waited.map(|waited| now + waited.clamp(GRACE_POLL, DRAIN_POLL));
    }

    /// The next thing that a reaper has finished with.
    pub(super) fn destroyed(&mut self, now: Instant) -> Option<Destroyed> {
        loop {
            let outcome = self.outcomes.try_recv().ok()?;
            match outcome {
                Ok(destroyed) => return Some(destroyed),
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

    /// Whether a killed ring has yet to be halted.
    pub(super) fn is_halting(&self) -> bool {
        !self.in_grace.is_empty()
    }

    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let retry = self.retries.front().map(|(at, _)| *at);
        let due = [self.is_halting().then(|| now + GRACE_POLL), self.next_drain_poll, retry];
        due.into_iter().flatten().min()
    }
}
