//! A lane: one worker's way to one peer. It has a [`Sender`] while it is in use, and keeps the frames
//! that wait for that sender.

mod ring_full;
mod waiting_frames;

use std::sync::Arc;
use std::time::Instant;

pub use self::ring_full::SendOutcome;
use self::ring_full::WhenFull;
use super::backlog::Backlog;
use super::broadcast::{BroadcastLog, Cursor};
use super::handshakes::EstablishedRing;
use super::send_pool::SendPool;
use super::sender::Sender;
use crate::packet::Mode;
use crate::pool::Buffer;
use crate::rail::{PeerId, Queue};
use crate::worker::context::Round;
use crate::worker::counters::Traffic;
use crate::worker::orders::{Copies, OpenedRing};

/// What a lane needs after its rings have been posted.
pub enum Need {
    /// It needs nothing until there is another frame, a reply or an order for it.
    Nothing,
    /// It must be visited in the next round too, because a completion may let it continue.
    NextRound,
    /// It needs a ring for the packets that are waiting.
    Ring,
}

pub struct Lane {
    sender: Option<Box<Sender>>,
    /// The number of the next sender's first message.
    sequence: u64,
    /// Whether the lane has asked for its first ring, and can do nothing until the control thread
    /// answers. This includes the time of the ring's handshake.
    is_connecting: bool,
    has_several_paths: bool,
    when_full: WhenFull,
    backlog: Backlog,
    /// How far the lane has read the broadcast log.
    cursor: Cursor,
    copies: Copies,
    traffic: Arc<Traffic>,
    /// Whether the lane is on the list of those that the next round visits.
    is_scheduled: bool,
    /// The earliest time for which the lane has a timer, and one later time for which it has another.
    timer: Option<Instant>,
    later_timer: Option<Instant>,
}

impl Lane {
    pub fn new(traffic: Arc<Traffic>) -> Self {
        Self {
            sender: None,
            sequence: 0,
            is_connecting: false,
            has_several_paths: false,
            when_full: WhenFull::Drop,
            backlog: Backlog::default(),
            cursor: Cursor::NO_READER,
            copies: Copies::None,
            traffic,
            is_scheduled: false,
            timer: None,
            later_timer: None,
        }
    }

    #[inline]
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    #[inline]
    pub fn sender(&mut self) -> Option<&mut Sender> {
        self.sender.as_deref_mut()
    }

    /// Whether the lane has a ring. Another thread may have killed it in the meantime.
    #[inline]
    pub fn has_ring(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.has_rings())
    }

    /// Sets whether the lane is scheduled, and returns whether it was before.
    #[inline]
    pub fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    /// Records that a ring is being requested. Returns false if the lane has a ring, or has already
    /// asked for one.
    pub fn start_connecting(&mut self) -> bool {
        !self.has_ring() && !std::mem::replace(&mut self.is_connecting, true)
    }

    /// Stops waiting for a ring, so that the lane can ask again.
    pub fn stop_connecting(&mut self) {
        self.is_connecting = false;
    }

    /// The sequence number of the next new message.
    pub fn sequence(&self) -> u64 {
        self.sender.as_ref().map_or(self.sequence, |sender| sender.sequence())
    }

    /// Starts to use a ring whose handshake has succeeded.
    pub fn add_ring<Q: Queue>(
        &mut self,
        peer: PeerId,
        mode: Mode,
        established: EstablishedRing,
        opened: OpenedRing,
        round: &mut Round<'_, Q>,
    ) {
        let new = || {
            Box::new(Sender::new(peer, Arc::clone(&self.traffic), mode, self.sequence, round.now))
        };
        self.sender.get_or_insert_with(new).add_ring(established, opened, round);
        self.set_several_paths(self.has_several_paths);
        self.when_full = WhenFull::Pause;
    }

    pub fn set_several_paths(&mut self, has_several: bool) {
        self.has_several_paths = has_several;
        if let Some(sender) = &mut self.sender {
            sender.set_several_paths(has_several);
        }
    }

    /// Gives the single frame in `message` to the sender. Returns false if it has no room, or if older
    /// frames are waiting in the backlog.
    #[inline]
    pub fn send(&mut self, message: &mut Buffer, pool: &mut SendPool, now: Instant) -> bool {
        !self.has_backlog() && self.sender().is_some_and(|sender| sender.take(message, pool, now))
    }

    /// Posts the lane's messages. Returns whether any left.
    #[inline]
    pub fn post<Q: Queue>(&mut self, pool: &mut SendPool, round: &mut Round<'_, Q>) -> bool {
        let Some(sender) = &mut self.sender else { return false };
        let has_sent = sender.post(pool, round);
        if !sender.has_rings() && !sender.has_messages() {
            self.sequence = sender.sequence();
            self.sender = None;
        }
        has_sent
    }

    /// Returns the time for a new timer, if the lane must be visited before its timers expire.
    #[inline]
    pub fn new_timer(&mut self) -> Option<Instant> {
        let at =
            self.sender.as_ref()?.deadline().filter(|&at| self.timer.is_none_or(|set| at < set))?;
        self.later_timer = self.later_timer.or(self.timer.replace(at));
        Some(at)
    }

    /// Records that a timer for this time has expired. Returns false if the lane had forgotten it.
    pub fn expire_timer(&mut self, at: Instant) -> bool {
        let is_awaited = self.timer == Some(at);
        if is_awaited {
            self.timer = self.later_timer.take();
        }
        is_awaited
    }

    #[inline]
    pub fn need(&self, broadcasts: &BroadcastLog) -> Need {
        let has_waiting_frames = self.has_waiting_frames(broadcasts);
        match &self.sender {
            Some(sender) if !sender.has_rings() => Need::Ring,
            Some(sender) if has_waiting_frames || sender.is_held_up() => Need::NextRound,
            None if has_waiting_frames => Need::Ring,
            _ => Need::Nothing,
        }
    }
}
