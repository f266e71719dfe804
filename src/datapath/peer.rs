//! One peer, as one worker sends to it: the state of its ring, and the frames that wait for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::backlog::{Backlog, Budget};
use super::batching::RingWriter;
use super::broadcast::{BroadcastLog, Cursor};
use super::counters::{Loss, Traffic};
use super::orders::Report;
use super::reporter::Reporter;
use crate::fabric::{Fault, Queue};
use crate::pool::{Buffer, Pool};
use crate::ring::{Guard, Killed, Live, Progress, RingId};
use crate::wire::{Introduction, MESSAGE_HEADER, Sending, Tag};

/// After this long without a completion a ring is silent, and nothing more is posted until there
/// is one. A device sends all that is posted again and again to a peer that has no buffer for it.
/// Only much later does the control thread's watchdog call the ring stalled, and kill it.
const SILENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum State {
    /// It has no ring, and none has been asked for.
    Unconnected,
    /// A ring has been asked for. Nothing can be done for it until the control thread answers.
    Connecting,
    Open {
        ring: RingId,
        tag: Tag,
        when_full: WhenFull,
    },
    /// The ring takes nothing new, and is killed once it is empty.
    Retiring(RingId),
}

/// What becomes of a packet for which the ring has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WhenFull {
    /// Back-pressure: the worker stops reading until there is room.
    Pause,
    /// A pause was in vain, so packets are dropped until one finds room.
    Drop,
}

/// Whether a ring's sends complete, as of its last post.
#[derive(Clone, Copy)]
enum Liveness {
    /// No send was outstanding.
    Idle,
    /// The slot at `tail` has been waited for since then.
    Awaiting { tail: u64, since: Instant },
    /// It has been waited for longer than [`SILENCE`].
    Silent { tail: u64 },
}

impl Liveness {
    #[inline]
    fn update(&mut self, progress: Progress, now: Instant) {
        match *self {
            Self::Awaiting { tail, since } if tail == progress.tail => {
                if now - since > SILENCE {
                    *self = Self::Silent { tail };
                }
            }
            Self::Silent { tail } if tail == progress.tail => {}
            _ if progress.fill() == 0 => *self = Self::Idle,
            _ => *self = Self::Awaiting { tail: progress.tail, since: now },
        }
    }
}

/// What a peer needs after its ring has been posted.
pub(super) enum Need {
    /// Nothing, until there is another frame or an order for it.
    Nothing,
    /// To be looked at in the next round too, as a completion may let it go on.
    NextRound,
    /// A ring, for the frames that wait.
    Ring,
}

pub(super) struct Peer {
    state: State,
    liveness: Liveness,
    /// Its ring's greeting and credits, unless that speaks version 1.
    session: Option<Box<Sending>>,
    /// The number of its next message, on whichever ring.
    sequence: u64,
    backlog: Backlog,
    /// How far it has read the broadcast log.
    cursor: Cursor,
    traffic: Arc<Traffic>,
    /// Whether it is on the list of peers that the next round looks at.
    is_scheduled: bool,
}

impl Peer {
    pub(super) fn new(traffic: Arc<Traffic>, cursor: Cursor) -> Self {
        Self {
            state: State::Unconnected,
            liveness: Liveness::Idle,
            session: None,
            sequence: 0,
            backlog: Backlog::default(),
            cursor,
            traffic,
            is_scheduled: false,
        }
    }

    #[inline]
    pub(super) fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// Its ring, which may have been killed since.
    #[inline]
    pub(super) fn ring(&self) -> Option<RingId> {
        match self.state {
            State::Open { ring, .. } | State::Retiring(ring) => Some(ring),
            State::Unconnected | State::Connecting => None,
        }
    }

    #[inline]
    pub(super) fn is_silent(&self) -> bool {
        matches!(self.liveness, Liveness::Silent { .. })
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub(super) fn has_waiting_frames(&self, broadcasts: &BroadcastLog) -> bool {
        self.has_backlog() || broadcasts.has_unread(self.cursor)
    }

    /// Notes whether it is scheduled, and says whether it was.
    #[inline]
    pub(super) fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    #[inline]
    pub(super) fn pauses_when_full(&self) -> bool {
        matches!(self.state, State::Open { when_full: WhenFull::Pause, .. })
    }

    #[inline]
    pub(super) fn set_when_full(&mut self, policy: WhenFull) {
        if let State::Open { when_full, .. } = &mut self.state {
            *when_full = policy;
        }
    }

    /// Notes that a ring is asked for. False if it has one, or one has been asked for already.
    pub(super) fn start_connecting(&mut self) -> bool {
        let is_unconnected = matches!(self.state, State::Unconnected);
        if is_unconnected {
            self.state = State::Connecting;
        }
        is_unconnected
    }

    /// Takes a ring that speaks version 1.
    pub(super) fn open(&mut self, ring: RingId, tag: Tag) {
        self.state = State::Open { ring, tag, when_full: WhenFull::Pause };
        self.liveness = Liveness::Idle;
        self.session = None;
    }

    /// Has its new ring speak version 2, and posts the greeting. Frames can follow that into the
    /// ring at once, where they wait for the reply as they would for any credit.
    pub(super) fn greet<Q: Queue>(
        &mut self,
        introduction: Box<Introduction>,
        (pool, reply_buffers): (&mut Pool, &mut Vec<Buffer>),
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let (session, greeting) = Sending::new(introduction);
        self.session = Some(Box::new(session));
        let Some(mut ring) = self.writer(guard, 0) else { return };
        let outcome = if ring.start(&greeting, pool) {
            self.await_reply(reply_buffers, guard, queue)
        } else {
            Err(Fault::Limit)
        };
        self.go_on(outcome, guard, queue, reporter);
    }

    /// Takes a reply to its ring, or learns that none can come.
    pub(super) fn take_reply<Q: Queue>(
        &mut self,
        (reply, is_ok): (Buffer, bool),
        reply_buffers: &mut Vec<Buffer>,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let heard = match &mut self.session {
            Some(session) if is_ok => session.hear(&reply).map_err(Fault::Goodbye),
            _ => Err(Fault::Closed),
        };
        reply_buffers.push(reply);
        let outcome = match heard {
            Ok(true) => self.await_reply(reply_buffers, guard, queue),
            other => other.map(drop),
        };
        // A ring that has waited for credits may have had no completion for a long time.
        self.liveness = Liveness::Idle;
        self.go_on(outcome, guard, queue, reporter);
    }

    fn await_reply<Q: Queue>(
        &self,
        reply_buffers: &mut Vec<Buffer>,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
    ) -> Result<(), Fault> {
        let id = self.ring().ok_or(Fault::Closed)?;
        let mut ring = guard.ring(id).ok_or(Fault::Closed)?;
        let buffer = reply_buffers.pop().ok_or(Fault::Limit)?;
        queue.await_reply(ring.queue(), id, buffer).map_err(Fault::during("post a receive"))
    }

    /// Posts its ring after a step that went well, and kills it after one that did not.
    fn go_on<Q: Queue>(
        &mut self,
        outcome: Result<(), Fault>,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        match (self.ring().and_then(|id| guard.ring(id)), outcome) {
            (Some(ring), Ok(())) => self.post_ring(ring, queue, reporter),
            (Some(ring), Err(fault)) => self.lose_ring(ring.kill(), Some(fault), reporter),
            (None, _) => self.disconnect(),
        }
    }

    /// Its connection has room again for what it left untaken.
    pub(super) fn resume<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        if let Some(ring) = self.ring().and_then(|id| guard.ring(id)) {
            self.post_ring(ring, queue, reporter);
        }
    }

    /// Whether its ring speaks version 2, and has had the receiver's greeting.
    pub(super) fn is_greeted(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_greeted())
    }

    pub(super) fn has_spare_credits(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_spare_credits())
    }

    /// Puts an empty message into its ring for each credit that it has had no use for lately.
    pub(super) fn return_credits<C>(&mut self, guard: &mut Guard<'_, C, Buffer>, pool: &mut Pool) {
        let unused = self.session.as_mut().map_or(0, |session| session.take_unused_credits());
        // A slot that is not posted yet has still to spend its credit.
        if let Some(mut ring) = self.writer(guard, 0)
            && !ring.has_unposted()
        {
            for _ in 0..unused {
                ring.start(&[], pool);
            }
        }
    }

    pub(super) fn retire(&mut self, ring: RingId) {
        if self.ring() == Some(ring) {
            self.state = State::Retiring(ring);
        }
    }

    fn disconnect(&mut self) {
        self.state = State::Unconnected;
        self.liveness = Liveness::Idle;
        self.session = None;
    }

    /// Its ring, if that is alive and takes frames. The worker has so many `silent_rings`.
    #[inline]
    pub(super) fn writer<'g, C>(
        &mut self,
        guard: &'g mut Guard<'_, C, Buffer>,
        silent_rings: usize,
    ) -> Option<RingWriter<'g, C>> {
        let State::Open { ring, tag, .. } = self.state else { return None };
        let Some(ring) = guard.ring(ring) else {
            self.disconnect();
            return None;
        };
        // Silent rings could not use a share of the pool each, so to the others they count as one.
        let ignored_rings = if self.is_silent() { 0 } else { silent_rings.saturating_sub(1) };
        Some(RingWriter::new(ring, tag, ignored_rings))
    }

    /// Keeps a frame until the ring can take it. False if there is no room to wait either.
    pub(super) fn enqueue(&mut self, frame: &[u8], budget: &mut Budget) -> bool {
        self.backlog.push(frame, budget)
    }

    /// Copies as much of its backlog into its ring as fits. True if that is anything.
    pub(super) fn send_backlog<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        pool: &mut Pool,
        budget: &mut Budget,
    ) -> bool {
        let before = budget.used();
        while let Some(frame) = self.backlog.front()
            && ring.copy(frame, pool)
        {
            self.traffic.count_sent(frame.len());
            self.backlog.pop(budget);
        }
        budget.used() != before
    }

    /// The same for the broadcasts that it has not had.
    pub(super) fn send_broadcasts<Q: Queue>(
        &mut self,
        ring: &mut RingWriter<'_, Q::Connection>,
        pool: &mut Pool,
        broadcasts: &mut BroadcastLog,
        reporter: &Reporter<Q>,
    ) -> bool {
        let before = self.cursor;
        let missed = broadcasts.read(&mut self.cursor, |frame| {
            // One frame for a thousand peers must leave buffers for the packets behind it.
            let is_copied = !pool.is_low() && ring.copy(frame, pool);
            if is_copied {
                self.traffic.count_sent(frame.len());
            }
            is_copied
        });
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
        self.cursor != before
    }

    /// Posts its ring's new slots, unless the ring is silent. Kills one that has finished retiring.
    #[inline]
    pub(super) fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(id) = self.ring() else { return };
        let Some(ring) = guard.ring(id) else { return self.disconnect() };
        if matches!(self.state, State::Retiring(_)) && ring.fill() == 0 {
            return self.lose_ring(ring.kill(), None, reporter);
        }
        self.liveness.update(ring.progress(), now);
        if !self.is_silent() {
            self.post_ring(ring, queue, reporter);
        }
    }

    /// Posts the new slots that there are credits for. A failure kills the ring.
    #[inline]
    fn post_ring<Q: Queue>(
        &mut self,
        ring: Live<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let seal = |message: &mut Buffer| {
            let Some(session) = &mut self.session else { return true };
            let is_empty = message.len() == MESSAGE_HEADER;
            let Some(trailer) = session.trailer(self.sequence, is_empty) else { return false };
            self.sequence += 1;
            message.extend(&trailer.emit());
            true
        };
        let posted =
            ring.seal_and_post(seal, |connection, chain| queue.post_send(connection, &chain));
        if let Err((error, killed)) = posted {
            self.lose_ring(killed, Some(Fault::during("post a send")(error)), reporter);
        }
    }

    /// Hands a ring's teardown to the control thread, unless that has killed it first.
    #[cold]
    fn lose_ring<Q: Queue>(
        &mut self,
        killed: Option<Killed<Q::Connection, Buffer>>,
        fault: Option<Fault>,
        reporter: &Reporter<Q>,
    ) {
        if let Some(killed) = killed {
            reporter.send(Report::Killed(killed, fault));
        }
        self.disconnect();
    }

    #[inline]
    pub(super) fn need(&self, broadcasts: &BroadcastLog) -> Need {
        let has_waiting_frames = self.has_waiting_frames(broadcasts);
        match self.state {
            State::Unconnected if has_waiting_frames => Need::Ring,
            State::Open { .. } if has_waiting_frames || self.is_silent() => Need::NextRound,
            State::Retiring(_) => Need::NextRound,
            State::Unconnected | State::Connecting | State::Open { .. } => Need::Nothing,
        }
    }

    /// No ring will come: drops all that waits, and shows each frame of its backlog to `dropped`.
    pub(super) fn give_up<Q: Queue>(
        &mut self,
        reason: Loss,
        budget: &mut Budget,
        broadcasts: &mut BroadcastLog,
        reporter: &Reporter<Q>,
        mut dropped: impl FnMut(&[u8]),
    ) {
        self.disconnect();
        while let Some(frame) = self.backlog.front() {
            reporter.count_drops(reason, 1, Some(&self.traffic));
            dropped(frame);
            self.backlog.pop(budget);
        }
        let missed = broadcasts.skip_to_end(&mut self.cursor);
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
    }
}
