//! One peer, as one worker sends to it: the state of its ring, and the frames that wait for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::backlog::{Backlog, Budget};
use super::batching::RingWriter;
use super::broadcast::{BroadcastLog, Cursor};
use super::counters::{Loss, Traffic};
use super::liveness::Liveness;
use super::orders::{Copies, Report};
use super::queueing::Queueing;
use super::replay::Replay;
use super::reporter::Reporter;
use super::watch::{Finding, Observation, Watch};
use crate::pool::{Buffer, Pool};
use crate::rail::PeerId;
use crate::rail::Unconfirmed;
use crate::rail::{Fault, Queue, RailId};
use crate::ring::{Guard, Killed, Live, RingId};
use crate::wire::{self, Greeted, Introduction, MESSAGE_HEADER, Sending, Tag};

/// A message that comes back from a second ring this long after the first is given up. It may be
/// what kills them, as on a path that drops large packets.
const REPLAY_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum State {
    /// It has no ring, and none has been asked for.
    Unconnected,
    /// A ring has been asked for. Nothing can be done for it until the control thread answers.
    Connecting,
    Open(RingId),
    /// The ring takes nothing new, and is killed once it is empty.
    Retiring(RingId, Ending),
}

/// What else a ring waits for before it is killed. On tcp and iWARP its last messages may still be
/// on the way when it is empty, and those of the next ring would put them out of order.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Empty,
    /// The echo of a probe that follows all of its messages, for so many more ticks.
    Echo {
        is_probed: bool,
        ticks: u8,
    },
}

impl Ending {
    pub(super) const ECHO: Self = Self::Echo { is_probed: false, ticks: 20 };
}

/// What becomes of a packet for which the ring has no room, or between two rings the backlog.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WhenFull {
    /// Back-pressure: the worker stops reading until there is room.
    Pause,
    /// A pause was in vain, or the peer has had no ring, so packets are dropped until one finds
    /// room in a ring.
    Drop,
}

/// What a peer needs after its ring has been posted.
pub(super) enum Need {
    /// Nothing, until there is another frame or an order for it.
    Nothing,
    /// To be looked at in the next round too, as a completion may let it go on.
    NextRound,
    /// The same, and to send the probe that its ring ends with.
    LastProbe,
    /// A ring, for the frames that wait.
    Ring,
}

pub(super) struct Peer {
    state: State,
    when_full: WhenFull,
    /// Those of its ring.
    rail: RailId,
    tag: Tag,
    liveness: Liveness,
    /// Its ring's greeting and credits, while it has a ring.
    session: Option<Box<Sending>>,
    /// While it has a ring.
    queueing: Option<Box<Queueing>>,
    /// While it has other paths than that of its ring.
    watch: Option<Box<Watch>>,
    /// The number of its next message, on whichever ring.
    sequence: u64,
    /// What must be sent before any new frame.
    replay: Option<Box<Replay>>,
    /// The oldest message that a ring has last given back, and when that first came back.
    last_returned: Option<(u64, Instant)>,
    backlog: Backlog,
    /// How far it has read the broadcast log.
    cursor: Cursor,
    copies: Copies,
    traffic: Arc<Traffic>,
    /// Whether it is on the list of peers that the next round looks at.
    is_scheduled: bool,
}

impl Peer {
    pub(super) fn new(traffic: Arc<Traffic>) -> Self {
        Self {
            state: State::Unconnected,
            when_full: WhenFull::Drop,
            rail: RailId::default(),
            tag: Tag(0),
            liveness: Liveness::Idle,
            session: None,
            queueing: None,
            watch: None,
            sequence: 0,
            replay: None,
            last_returned: None,
            backlog: Backlog::default(),
            cursor: Cursor::NO_READER,
            copies: Copies::None,
            traffic,
            is_scheduled: false,
        }
    }

    #[inline]
    pub(super) fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub(super) fn set_copies(&mut self, copies: Copies, broadcasts: &mut BroadcastLog) {
        self.copies = copies;
        match copies {
            Copies::None => broadcasts.remove_reader(&mut self.cursor),
            Copies::Held | Copies::Sent => broadcasts.add_reader(&mut self.cursor),
        }
    }

    /// Its ring, which may have been killed since.
    #[inline]
    pub(super) fn ring(&self) -> Option<RingId> {
        match self.state {
            State::Open(ring) | State::Retiring(ring, _) => Some(ring),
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
        self.has_backlog() || self.replay.is_some() || broadcasts.has_unread(self.cursor)
    }

    /// Notes whether it is scheduled, and says whether it was.
    #[inline]
    pub(super) fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    /// A pause would not outlast a standing queue, and would hold up the packets that can pass it.
    /// None can while the ring is silent or on its way out.
    #[inline]
    pub(super) fn pauses_when_full(&self) -> bool {
        let is_moving = matches!(self.state, State::Open(_)) && !self.is_silent();
        let is_standing = is_moving && self.queueing.as_ref().is_some_and(|it| it.is_standing());
        self.when_full == WhenFull::Pause && !is_standing
    }

    #[inline]
    pub(super) fn set_when_full(&mut self, policy: WhenFull) {
        self.when_full = policy;
    }

    /// Notes that a ring is asked for. False if it has one, or one has been asked for already.
    pub(super) fn start_connecting(&mut self) -> bool {
        let is_unconnected = matches!(self.state, State::Unconnected);
        if is_unconnected {
            self.state = State::Connecting;
        }
        is_unconnected
    }

    /// Takes a new ring. [`Self::greet`] must follow at once.
    pub(super) fn open(
        &mut self,
        ring: RingId,
        rail: RailId,
        tag: Tag,
        queueing: Option<Box<Queueing>>,
    ) {
        self.disconnect();
        self.queueing = queueing;
        self.rail = rail;
        self.set_watched(self.watch.is_some());
        self.tag = tag;
        self.state = State::Open(ring);
        self.when_full = WhenFull::Pause;
    }

    /// Posts the greeting on its new ring. Frames can follow that into the ring at once, where they
    /// wait for the reply as they would for any credit.
    pub(super) fn greet<Q: Queue>(
        &mut self,
        introduction: Box<Introduction>,
        pool: &mut Pool,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let (session, greeting) = Sending::new(introduction);
        self.session = Some(Box::new(session));
        let Some(mut ring) = self.ring_writer(guard, 0) else { return };
        let outcome = if ring.start(&greeting, pool) {
            self.await_reply(guard, queues)
        } else {
            Err(Fault::Limit)
        };
        self.go_on(outcome, guard, queues, reporter, now);
    }

    /// Takes a reply to its ring, or learns that none can come. A greeting is returned.
    pub(super) fn take_reply<Q: Queue>(
        &mut self,
        (mut reply, is_ok): (Buffer, bool),
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> Option<Greeted> {
        let heard = match &mut self.session {
            Some(session) if is_ok => session.hear(&mut reply).map_err(Fault::Goodbye),
            _ => {
                let ring = self.ring().and_then(|id| guard.ring(id));
                Err(ring.map_or(Fault::Closed, |mut ring| Q::cause_of_end(ring.queue())))
            }
        };
        if let Some(queue) = queues.get_mut(self.rail.index()) {
            queue.reply_buffers().push(reply);
        }
        let listens = self.session.as_ref().is_some_and(|session| session.always_listens());
        let (greeted, outcome) = match heard {
            Ok(greeted) if listens => (greeted, self.await_reply(guard, queues)),
            Ok(greeted) => (greeted, Ok(())),
            Err(fault) => (None, Err(fault)),
        };
        // A ring that has waited for credits may have had no completion for a long time.
        self.liveness = Liveness::Idle;
        self.go_on(outcome, guard, queues, reporter, now);
        greeted.filter(|_| self.session.is_some())
    }

    fn await_reply<Q: Queue>(
        &self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
    ) -> Result<(), Fault> {
        let id = self.ring().ok_or(Fault::Closed)?;
        let mut ring = guard.ring(id).ok_or(Fault::Closed)?;
        let queue = queues.get_mut(self.rail.index()).ok_or(Fault::Closed)?;
        let buffer = queue.reply_buffers().pop().ok_or(Fault::Limit)?;
        queue.await_reply(ring.queue(), id, buffer).map_err(Fault::during("post a receive"))
    }

    /// Posts its ring after a step that went well, and kills it after one that did not.
    fn go_on<Q: Queue>(
        &mut self,
        outcome: Result<(), Fault>,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        match (self.ring().and_then(|id| guard.ring(id)), outcome) {
            (Some(ring), Ok(())) => self.post_ring(ring, queues, reporter, now),
            (Some(ring), Err(fault)) => self.lose_ring(ring.kill(), Some(fault), reporter),
            (None, _) => self.disconnect(),
        }
    }

    /// Its connection has room again for what it left untaken.
    pub(super) fn resume<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        if let Some(ring) = self.ring().and_then(|id| guard.ring(id)) {
            self.post_ring(ring, queues, reporter, now);
        }
    }

    pub(super) fn has_spare_credits(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_spare_credits())
    }

    /// Puts an empty message into its ring for each credit that it has had no use for lately.
    pub(super) fn return_credits<C>(&mut self, guard: &mut Guard<'_, C, Buffer>, pool: &mut Pool) {
        let unused = self.session.as_mut().map_or(0, |session| session.take_unused_credits());
        // A slot that is not posted yet has still to spend its credit.
        if let Some(mut ring) = self.ring_writer(guard, 0)
            && ring.held().is_empty()
        {
            for _ in 0..unused {
                ring.start(&[], pool);
            }
        }
    }

    pub(super) fn set_watched(&mut self, is_watched: bool) {
        self.watch = is_watched.then(Box::default);
    }

    /// Says whether it is to have ticks from now on, for [`Self::check_path`].
    #[inline]
    pub(super) fn wakes_watch(&mut self) -> bool {
        self.watch.as_mut().is_some_and(|watch| watch.wakes(self.sequence))
    }

    /// Reports a path that seems silent, and probes one that does not. False if it needs no more ticks.
    pub(super) fn check_path<Q: Queue>(
        &mut self,
        id: PeerId,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        pool: &mut Pool,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let ring = self.ring();
        let progress = ring.and_then(|ring| guard.ring(ring)).map(|ring| ring.progress());
        let (Some(ring), Some(progress), Some(watch), Some(session)) =
            (ring, progress, &mut self.watch, &mut self.session)
        else {
            return false;
        };
        let (has_heard, awaits_answer) =
            (session.take_heard(), session.awaits_answer() || session.lacks_credit());
        match watch.tick(Observation {
            progress,
            sequence: self.sequence,
            has_heard,
            awaits_answer,
        }) {
            Finding::Fine => _ = self.probe(guard, pool, queues, reporter, now),
            Finding::Suspect => reporter.send(Report::Suspect(id, ring)),
            Finding::Resting => return false,
        }
        true
    }

    /// Posts a probe, if its ring is empty and that can be done at once. No frame may be added to it.
    fn probe<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        pool: &mut Pool,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let ring = self.ring().and_then(|id| guard.ring(id)).filter(|ring| ring.fill() == 0);
        let (Some(ring), Some(session)) = (ring, &mut self.session) else { return false };
        let always_listens = session.always_listens();
        let can_listen = always_listens
            || queues.get(self.rail.index()).is_some_and(RailQueue::has_buffer_for_probe);
        let probe = session.next_probe().filter(|_| can_listen);
        if !probe.is_some_and(|probe| RingWriter::new(ring, self.tag, 0).start(&probe, pool)) {
            return false;
        }
        session.note_probe();
        let outcome = if always_listens { Ok(()) } else { self.await_reply(guard, queues) };
        self.go_on(outcome, guard, queues, reporter, now);
        true
    }

    pub(super) fn retire(&mut self, id: RingId, ending: Ending) {
        if matches!(self.state, State::Open(ring) if ring == id) {
            self.state = State::Retiring(id, ending);
        }
    }

    /// True if it could.
    #[cold]
    pub(super) fn send_last_probe<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        pool: &mut Pool,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let is_sent = self.probe(guard, pool, queues, reporter, now);
        if let State::Retiring(_, Ending::Echo { is_probed, .. }) = &mut self.state {
            *is_probed = is_sent;
        }
        is_sent
    }

    /// Counts a tick of that wait, and says whether it goes on.
    pub(super) fn waits_for_last_echo(&mut self) -> bool {
        let State::Retiring(_, ending) = &mut self.state else { return false };
        match ending {
            Ending::Echo { ticks: ticks @ 1.., .. } => *ticks -= 1,
            _ => *ending = Ending::Empty,
        }
        matches!(ending, Ending::Echo { .. })
    }

    /// Whether its ring is to be killed once it is empty.
    #[inline]
    fn has_retired(&self) -> bool {
        match self.state {
            State::Retiring(_, Ending::Empty) => true,
            State::Retiring(_, Ending::Echo { is_probed: true, .. }) => {
                self.session.as_ref().is_none_or(|session| !session.awaits_answer())
            }
            _ => false,
        }
    }

    fn disconnect(&mut self) {
        if let Some((ring, session)) = self.ring().zip(self.session.take()) {
            self.replay.get_or_insert_default().await_ring(ring, session.into_ciphers());
        }
        self.state = State::Unconnected;
        self.queueing = None;
        self.liveness = Liveness::Idle;
    }

    /// Takes the message of a send that has failed on the ring at this index. Returns false if that
    /// is no longer its ring.
    pub(super) fn keep_failed(&mut self, index: u16, message: &Buffer) -> bool {
        let ring = self.ring().filter(|ring| ring.index() == index);
        let Some(ring) = ring else { return false };
        self.disconnect();
        let message = Unconfirmed { bytes: message.to_vec(), was_posted: true };
        self.replay.get_or_insert_default().keep_failed(ring, message);
        true
    }

    /// Takes what was in a ring when that was halted, and says how many packets of it are lost.
    pub(super) fn take_unconfirmed(
        &mut self,
        ring: RingId,
        messages: Vec<Unconfirmed>,
        budget: &mut Budget,
        now: Instant,
    ) -> u64 {
        if self.ring() == Some(ring) {
            self.disconnect();
        }
        let Some(replay) = self.replay.as_mut().filter(|replay| replay.awaits(ring)) else {
            return messages.iter().map(Unconfirmed::packets).sum();
        };
        budget.release(replay.bytes());
        let unreadable = replay.take(ring, messages);
        // One that has never been posted would get the next number.
        let oldest = replay.oldest().unwrap_or(self.sequence);
        let since = self.last_returned.filter(|&(last, _)| last == oldest).map_or(now, |it| it.1);
        let is_kept = now - since <= REPLAY_LIFE && budget.reserve(replay.bytes());
        self.last_returned = (is_kept && replay.has_messages()).then_some((oldest, since));
        let lost = unreadable + if is_kept { 0 } else { replay.discard() };
        self.replay.take_if(|replay| replay.is_over());
        lost
    }

    /// Drops what was to be sent again. What a dead ring has yet to give back is dropped as it comes.
    pub(super) fn discard_replay<Q: Queue>(&mut self, budget: &mut Budget, reporter: &Reporter<Q>) {
        self.last_returned = None;
        if let Some(mut replay) = self.replay.take() {
            budget.release(replay.bytes());
            reporter.count_drops(Loss::Teardown, replay.discard(), Some(&self.traffic));
        }
    }

    /// Whether it has a ring that waits for what a dead one has to give back.
    pub(super) fn awaits_dead_ring(&self) -> bool {
        self.ring().is_some() && self.replay.as_ref().is_some_and(|replay| replay.awaits_any())
    }

    /// Counts a tick of that wait, and says whether it goes on.
    pub(super) fn waits_for_dead_ring<Q: Queue>(
        &mut self,
        budget: &mut Budget,
        reporter: &Reporter<Q>,
    ) -> bool {
        if self.awaits_dead_ring() && self.replay.as_mut().is_some_and(|it| it.has_waited_in_vain())
        {
            self.discard_replay(budget, reporter);
        }
        self.awaits_dead_ring()
    }

    /// Copies as much of what is to be sent again into its ring as fits. True if that is anything.
    pub(super) fn send_replay<C>(
        &mut self,
        guard: &mut Guard<'_, C, Buffer>,
        pool: &mut Pool,
        budget: &mut Budget,
    ) -> bool {
        self.replay.take_if(|replay| replay.is_over());
        if self.replay.is_some()
            && let Some(mut ring) = self.ring_writer(guard, 0)
            && let Some(replay) = &mut self.replay
        {
            let bytes = replay.send(&mut ring, pool);
            budget.release(bytes);
            return bytes > 0;
        }
        false
    }

    /// Its ring, if that is alive and takes new frames. The worker has so many `silent_rings`.
    #[inline]
    pub(super) fn writer<'g, C>(
        &mut self,
        guard: &'g mut Guard<'_, C, Buffer>,
        silent_rings: usize,
    ) -> Option<RingWriter<'g, C>> {
        if self.replay.is_some() { None } else { self.ring_writer(guard, silent_rings) }
    }

    #[inline]
    fn ring_writer<'g, C>(
        &mut self,
        guard: &'g mut Guard<'_, C, Buffer>,
        silent_rings: usize,
    ) -> Option<RingWriter<'g, C>> {
        let State::Open(ring) = self.state else { return None };
        let Some(ring) = guard.ring(ring) else {
            self.disconnect();
            return None;
        };
        // Silent rings could not use a share of the pool each, so to the others they count as one.
        let ignored_rings = if self.is_silent() { 0 } else { silent_rings.saturating_sub(1) };
        Some(RingWriter::new(ring, self.tag, ignored_rings))
    }

    /// Puts the one frame of `message` into its ring. False if there is no room, or others wait.
    #[inline]
    pub(super) fn send<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        message: &mut Buffer,
        pool: &mut Pool,
    ) -> bool {
        !self.has_backlog() && self.queueing.as_mut().is_some_and(|it| it.take(ring, message, pool))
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
            && self.queueing.as_mut().is_some_and(|it| it.copy(ring, frame, pool))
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
        // A flooded frame may be of the same flow as one that waits.
        if self.copies != Copies::Sent || self.has_backlog() {
            return false;
        }
        let before = self.cursor;
        let missed = broadcasts.read(&mut self.cursor, |frame| {
            // One frame for a thousand peers must leave buffers for the packets behind it.
            let is_copied = !pool.is_low()
                && self.queueing.as_mut().is_some_and(|it| it.copy(ring, frame, pool));
            if is_copied {
                self.traffic.count_sent(frame.len());
            }
            is_copied
        });
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
        self.cursor != before
    }

    #[inline]
    pub(super) fn has_unread_flood(&self, broadcasts: &BroadcastLog) -> bool {
        broadcasts.has_unread_flood(self.cursor)
    }

    /// Moves the broadcasts that it has not had to its backlog, and drops those that find no room.
    pub(super) fn enqueue_broadcasts<Q: Queue>(
        &mut self,
        broadcasts: &mut BroadcastLog,
        budget: &mut Budget,
        reporter: &Reporter<Q>,
    ) {
        let missed = broadcasts.read(&mut self.cursor, |frame| self.backlog.push(frame, budget))
            + broadcasts.skip_to_end(&mut self.cursor);
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
    }

    /// Notes how long the worker's last round took.
    #[inline]
    pub(super) fn note_round(&mut self, round: Duration) {
        if let Some(queueing) = &mut self.queueing {
            queueing.note_round(round);
        }
    }

    /// Posts its ring's new slots, unless the ring is silent. Kills one that has finished retiring.
    #[inline]
    pub(super) fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(id) = self.ring() else { return };
        let Some(ring) = guard.ring(id) else { return self.disconnect() };
        if self.has_retired() && ring.fill() == 0 {
            return self.lose_ring(ring.kill(), None, reporter);
        }
        self.liveness.update(ring.progress(), now);
        if !self.is_silent() {
            self.post_ring(ring, queues, reporter, now);
        }
    }

    /// Posts the new slots that the path needs and that there are credits for. A failure kills the ring.
    #[inline]
    fn post_ring<Q: Queue>(
        &mut self,
        ring: Live<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(queue) = queues.get_mut(self.rail.index()) else { return };
        let (Some(queueing), Some(session)) = (&mut self.queueing, &mut self.session) else {
            return;
        };
        let mut release = queueing.release(ring.progress(), ring.unposted().start, now);
        // No new frame enters the ring until all that is sent again has been posted.
        if self.replay.is_some() {
            release.lift_limit();
        }
        let mut seal = |message: &mut Buffer| {
            let has_frames = wire::has_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
            let replay = self.replay.as_mut().filter(|_| has_frames);
            let repeated = replay.as_ref().and_then(|replay| replay.next_number());
            let number = repeated.unwrap_or(self.sequence);
            let Some(trailer) = session.trailer(number, !has_frames) else { return false };
            if let Some(replay) = replay {
                replay.note_posted();
                reporter.counters().replayed.add(repeated.is_some().into());
            }
            self.sequence += u64::from(has_frames && repeated.is_none());
            session.seal(message, trailer);
            true
        };
        let posted = ring.seal_and_post(
            |message| release.next(|| seal(message)),
            |connection, chain| queue.post_send(connection, &chain),
        );
        queueing.note_post(&release, now);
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
            State::Unconnected if has_waiting_frames && self.has_packets(broadcasts) => Need::Ring,
            State::Open(_)
                if has_waiting_frames
                    || self.is_silent()
                    || self.queueing.as_ref().is_some_and(|it| it.awaits_completion()) =>
            {
                Need::NextRound
            }
            State::Retiring(_, Ending::Echo { is_probed: false, .. }) => Need::LastProbe,
            State::Retiring(_, Ending::Echo { .. })
                if self.session.as_ref().is_some_and(|it| it.is_probe_stranded()) =>
            {
                Need::LastProbe
            }
            State::Retiring(..) => Need::NextRound,
            State::Unconnected | State::Connecting | State::Open(_) => Need::Nothing,
        }
    }

    /// Whether it has packets to send now, and does not merely wait to hear of some.
    fn has_packets(&self, broadcasts: &BroadcastLog) -> bool {
        self.has_backlog()
            || broadcasts.has_unread(self.cursor)
            || self.replay.as_ref().is_some_and(|replay| replay.has_messages())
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
        self.when_full = WhenFull::Drop;
        while let Some(frame) = self.backlog.front() {
            reporter.count_drops(reason, 1, Some(&self.traffic));
            dropped(frame);
            self.backlog.pop(budget);
        }
        let missed = broadcasts.skip_to_end(&mut self.cursor);
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
    }
}
