//! Takes killed rings through the steps of `destroy`, and bare connections through theirs.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Reaper;
use crate::control::PathId;
use crate::fabric::ConnId;
use crate::mail::{Post, mailbox};
use crate::pool::Buffer;
use crate::ring::{Halted, Killed, QueuePair};

/// How often a grace period is polled, and a destroy that failed is tried again.
const GRACE_POLL: Duration = Duration::from_micros(500);
const RETRY: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_mins(1);

/// What is halted, and waits for a reaper.
enum Doomed<C> {
    Ring(PathId, Halted<C, Buffer>),
    Connection(ConnId, C),
}

/// What a reaper has finished with.
pub(super) enum Reaped {
    Ring(PathId, Vec<Buffer>),
    Connection(ConnId),
}

type Outcome<C> = Result<Reaped, (Doomed<C>, io::Error)>;

impl<C: QueuePair> Doomed<C> {
    /// Steps 4 and 5.
    fn destroy(self) -> Outcome<C> {
        match self {
            Self::Ring(path, ring) => match ring.destroy() {
                Ok(destroyed) => Ok(Reaped::Ring(path, destroyed.unmap())),
                Err((ring, error)) => Err((Self::Ring(path, ring), error)),
            },
            Self::Connection(id, connection) => match connection.destroy() {
                Ok(()) => Ok(Reaped::Connection(id)),
                Err((connection, error)) => Err((Self::Connection(id, connection), error)),
            },
        }
    }
}

pub(super) struct Teardown<C> {
    in_grace: Vec<(PathId, Killed<C, Buffer>)>,
    /// Those whose destroy failed, with the time of the next try.
    stuck: VecDeque<(Instant, Doomed<C>)>,
    warned: Option<Instant>,
    reaper: Box<dyn Reaper>,
    reaping: usize,
    post: Post<Outcome<C>>,
    outcomes: mpsc::Receiver<Outcome<C>>,
}

impl<C: QueuePair + Send + 'static> Teardown<C> {
    pub(super) fn new(reaper: Box<dyn Reaper>, waker: Waker) -> Self {
        let (post, outcomes) = mailbox(waker);
        Self {
            in_grace: Vec::new(),
            stuck: VecDeque::new(),
            warned: None,
            reaper,
            reaping: 0,
            post,
            outcomes,
        }
    }

    /// Takes over a ring after step 1.
    pub(super) fn ring(&mut self, path: PathId, killed: Killed<C, Buffer>) {
        match killed.halt() {
            Ok(halted) => self.reap(Doomed::Ring(path, halted)),
            Err(killed) => self.in_grace.push((path, killed)),
        }
    }

    pub(super) fn connection(&mut self, id: ConnId, mut connection: C) {
        connection.halt();
        self.reap(Doomed::Connection(id, connection));
    }

    fn reap(&mut self, doomed: Doomed<C>) {
        let post = self.post.clone();
        self.reaping += 1;
        self.reaper.submit(Box::new(move || post.send(doomed.destroy())));
    }

    /// Polls the grace periods, and tries again what is due.
    pub(super) fn advance(&mut self, now: Instant) {
        for (path, killed) in std::mem::take(&mut self.in_grace) {
            self.ring(path, killed);
        }
        while self.stuck.front().is_some_and(|(at, _)| *at <= now)
            && let Some((_, doomed)) = self.stuck.pop_front()
        {
            self.reap(doomed);
        }
    }

    /// The next thing that a reaper has finished with.
    pub(super) fn reaped(&mut self, now: Instant) -> Option<Reaped> {
        loop {
            let outcome = self.outcomes.try_recv().ok()?;
            self.reaping -= 1;
            match outcome {
                Ok(reaped) => return Some(reaped),
                Err((doomed, error)) => {
                    if self.warned.is_none_or(|then| now - then >= WARN_EVERY) {
                        self.warned = Some(now);
                        tracing::warn!("cannot destroy a queue pair, and will try again: {error}");
                    }
                    self.stuck.push_back((now + RETRY, doomed));
                }
            }
        }
    }

    /// Whether a killed ring has yet to be halted.
    pub(super) fn is_halting(&self) -> bool {
        !self.in_grace.is_empty()
    }

    /// How many rings and connections are on their way out.
    pub(super) fn len(&self) -> usize {
        self.in_grace.len() + self.reaping + self.stuck.len()
    }

    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        self.is_halting().then(|| now + GRACE_POLL).or(self.stuck.front().map(|(at, _)| *at))
    }
}
