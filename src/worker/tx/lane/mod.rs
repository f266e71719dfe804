//! A lane: one worker's way to one peer. It has a ring while it is in use, and keeps the frames
//! that wait for that ring.
//!
//! This file has the lane's state. Each of the other files adds the methods for one job.

mod liveness;
mod post;
mod probe;
mod replay;
mod replies;
mod retire;
mod retransmit;
mod ring_full;
mod waiting_frames;
mod watch;

use std::sync::Arc;

use self::liveness::Liveness;
use self::replay::Replay;
pub use self::replies::ReplyCompletion;
pub use self::retire::Retirement;
use self::retransmit::ReturnedMessage;
pub use self::ring_full::SendOutcome;
use self::ring_full::WhenFull;
use self::watch::Watch;
use super::backlog::Backlog;
use super::batching::RingWriter;
use super::broadcast::{BroadcastLog, Cursor};
use super::handshakes::EstablishedRing;
use super::queueing::Queueing;
use crate::packet::Mode;
use crate::pool::{Buffer, Pool};
use crate::rail::{Fault, Queue, RailId};
use crate::ring::{Killed, RingId};
use crate::wire::{Ciphers, SenderProtocol, Tag};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Traffic;
use crate::worker::orders::{Copies, Report};

#[derive(Clone, Copy)]
enum RingState {
    /// The lane has no ring, and has not asked for one.
    Unconnected,
    /// The lane has asked for a ring, and can do nothing until the control thread answers. This
    /// includes the time of the ring's handshake.
    Connecting,
    Open(RingId),
    /// The ring takes no new frames, and is killed once it is empty.
    Retiring(RingId, Retirement),
}

/// What a lane needs after its ring has been posted.
pub enum Need {
    /// It needs nothing until there is another frame or an order for it.
    Nothing,
    /// It must be visited in the next round too, because a completion may let it continue.
    NextRound,
    /// It must send the final probe of its retiring ring, and be visited in the next round.
    LastProbe,
    /// It needs a ring for the frames that are waiting.
    Ring,
}

pub struct Lane {
    state: RingState,
    when_full: WhenFull,
    /// The rail that the ring is on.
    rail: RailId,
    /// The tag at the start of the ring's messages.
    tag: Tag,
    liveness: Liveness,
    /// The keys and credits of the ring. It is `None` while there is no ring.
    session: Option<Box<SenderProtocol>>,
    /// The queueing discipline of the ring. It is `None` while there is no ring.
    queueing: Option<Box<Queueing>>,
    /// It is `None` unless the peer has other paths than the ring's.
    watch: Option<Box<Watch>>,
    /// The sequence number of the next message. The numbering continues from one ring to the next.
    sequence: u64,
    /// The messages that must be retransmitted before any new frame is sent.
    replay: Option<Box<Replay>>,
    last_returned: Option<ReturnedMessage>,
    backlog: Backlog,
    /// How far the lane has read the broadcast log.
    cursor: Cursor,
    copies: Copies,
    traffic: Arc<Traffic>,
    /// Whether the lane is on the list of those that the next round visits.
    is_scheduled: bool,
}

impl Lane {
    pub fn new(traffic: Arc<Traffic>) -> Self {
        Self {
            state: RingState::Unconnected,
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
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// The lane's ring. Another thread may have killed it in the meantime.
    #[inline]
    pub fn ring(&self) -> Option<RingId> {
        match self.state {
            RingState::Open(ring) | RingState::Retiring(ring, _) => Some(ring),
            RingState::Unconnected | RingState::Connecting => None,
        }
    }

    #[inline]
    pub fn is_silent(&self) -> bool {
        matches!(self.liveness, Liveness::Silent { .. })
    }

    /// Sets whether the lane is scheduled, and returns whether it was before.
    #[inline]
    pub fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    /// Records that a ring is being requested. Returns false if the lane has a ring, or has already
    /// asked for one.
    pub fn start_connecting(&mut self) -> bool {
        let is_unconnected = matches!(self.state, RingState::Unconnected);
        if is_unconnected {
            self.state = RingState::Connecting;
        }
        is_unconnected
    }

    /// Stops waiting for a ring, so that the lane can ask again.
    pub fn stop_connecting(&mut self) {
        if matches!(self.state, RingState::Connecting) {
            self.state = RingState::Unconnected;
        }
    }

    /// The sequence number of the next new message.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Starts to use a ring whose handshake has succeeded.
    pub fn open<Q: Queue>(
        &mut self,
        established: EstablishedRing,
        ciphers: Option<Box<Ciphers>>,
        mode: Mode,
        round: &mut Round<'_, Q>,
    ) {
        let EstablishedRing { ring, rail, tag, mut session, path_delay } = established;
        self.disconnect();
        self.queueing = round
            .guard
            .ring(ring)
            .map(|ring| Box::new(Queueing::new(mode, ring.progress(), path_delay)));
        self.rail = rail;
        // This resets the watch for the new ring.
        self.set_watched(self.watch.is_some());
        self.tag = tag;
        self.state = RingState::Open(ring);
        self.when_full = WhenFull::Pause;
        session.open(ciphers);
        let outcome = if session.always_listens() { self.await_reply(round) } else { Ok(()) };
        self.session = Some(session);
        self.post_or_kill(outcome, round);
    }

    /// Stops using the ring. Its unconfirmed messages come back later, and the replay waits for
    /// them.
    fn disconnect(&mut self) {
        if let Some((ring, session)) = self.ring().zip(self.session.take()) {
            self.replay.get_or_insert_default().await_ring(ring, session.into_ciphers());
        }
        self.state = RingState::Unconnected;
        self.queueing = None;
        self.liveness = Liveness::Idle;
    }

    /// Hands a killed ring to the control thread for teardown. `killed` is `None` if the control
    /// thread killed the ring first.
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

    /// The ring, if it is alive and takes new frames. `silent_rings` is the number of the worker's
    /// rings that are silent.
    #[inline]
    pub fn writer<'g, Q: Queue>(
        &mut self,
        silent_rings: usize,
        round: &'g mut Round<'_, Q>,
    ) -> Option<RingWriter<'g, Q::Connection>> {
        if self.replay.is_some() { None } else { self.ring_writer(silent_rings, round) }
    }

    /// Like [`Self::writer`], but it also returns the ring during a retransmission.
    #[inline]
    fn ring_writer<'g, Q: Queue>(
        &mut self,
        silent_rings: usize,
        round: &'g mut Round<'_, Q>,
    ) -> Option<RingWriter<'g, Q::Connection>> {
        let RingState::Open(ring) = self.state else { return None };
        let Some(ring) = round.guard.ring(ring) else {
            self.disconnect();
            return None;
        };
        // Silent rings cannot use a quota of the pool each. So when the quota of a healthy ring is
        // calculated, they all count as one ring.
        let ignored_rings = if self.is_silent() { 0 } else { silent_rings.saturating_sub(1) };
        Some(RingWriter::new(ring, self.tag, ignored_rings))
    }

    /// Puts the single frame in `message` into the ring. Returns false if the ring has no room, or
    /// if older frames are waiting in the backlog.
    #[inline]
    pub fn send<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        message: &mut Buffer,
        pool: &mut Pool,
    ) -> bool {
        !self.has_backlog() && self.queueing.as_mut().is_some_and(|it| it.take(ring, message, pool))
    }

    #[inline]
    pub fn need(&self, broadcasts: &BroadcastLog) -> Need {
        let has_waiting_frames = self.has_waiting_frames(broadcasts);
        match self.state {
            RingState::Unconnected if has_waiting_frames && self.has_packets(broadcasts) => {
                Need::Ring
            }
            RingState::Open(_)
                if has_waiting_frames
                    || self.is_silent()
                    || self.queueing.as_ref().is_some_and(|it| it.awaits_completion()) =>
            {
                Need::NextRound
            }
            RingState::Retiring(_, Retirement::Echo { is_probed: false, .. }) => Need::LastProbe,
            RingState::Retiring(_, Retirement::Echo { .. })
                if self.session.as_ref().is_some_and(|it| it.is_probe_stranded()) =>
            {
                Need::LastProbe
            }
            RingState::Retiring(..) => Need::NextRound,
            RingState::Unconnected | RingState::Connecting | RingState::Open(_) => Need::Nothing,
        }
    }
}
