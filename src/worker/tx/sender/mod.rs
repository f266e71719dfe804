//! The sending end of a stream: the part of a lane that exists while it has rings or messages.
//!
//! A frame joins a message in `queue.rs`. `scheduler.rs` numbers the message and gives it to one of the
//! lane's rings, each of which is a `path_ring.rs`. It then stays in `unacknowledged.rs` until the peer
//! has it. If its ring dies, or `lateness.rs` abandons that ring, `recovery.rs` retransmits it on
//! another. `upkeep.rs` decides when the lane needs more rings or fewer.

mod estimate;
mod lateness;
mod path_ring;
pub mod queue;
mod recovery;
mod scheduler;
mod sparse_flows;
mod unacknowledged;
mod upkeep;

use std::sync::Arc;
use std::time::Instant;

use self::path_ring::PathRing;
use self::queue::{MessageQueue, Room};
use self::recovery::Recovery;
use self::scheduler::Scheduler;
use self::unacknowledged::{RingBit, Unacknowledged};
use self::upkeep::Upkeep;
use super::handshakes::EstablishedRing;
use super::rings::kill_ring;
use super::send_pool::{Load, SendPool};
use crate::packet::Mode;
use crate::pool::Buffer;
use crate::rail::{Fault, PeerId, Queue};
use crate::ring::RingId;
use crate::util::timers::earliest;
use crate::wire::{self, MESSAGE_HEADER};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Traffic;
use crate::worker::orders::OpenedRing;

/// The most rings that a lane can have.
pub const MAX_RINGS: usize = RingBit::BITS as usize;

pub struct Sender {
    peer: PeerId,
    traffic: Arc<Traffic>,
    /// The most messages that may be queued or unacknowledged. It is `txring`.
    capacity: usize,
    has_several_paths: bool,
    load: Load,
    queue: MessageQueue,
    unacknowledged: Unacknowledged,
    rings: Vec<PathRing>,
    scheduler: Scheduler,
    recovery: Recovery,
    upkeep: Upkeep,
    /// When the clocks of the rings and of the lane must next be checked.
    deadline: Option<Instant>,
}

impl Sender {
    /// A sender whose first message gets the number `next`.
    pub fn new(peer: PeerId, traffic: Arc<Traffic>, mode: Mode, next: u64, now: Instant) -> Self {
        Self {
            peer,
            traffic,
            capacity: 0,
            has_several_paths: false,
            load: Load::Idle,
            queue: MessageQueue::new(mode, now),
            unacknowledged: Unacknowledged::new(next),
            rings: Vec::new(),
            scheduler: Scheduler::new(),
            recovery: Recovery::default(),
            upkeep: Upkeep::new(now),
            deadline: None,
        }
    }

    /// The number of the next new message.
    pub fn sequence(&self) -> u64 {
        self.unacknowledged.next()
    }

    #[inline]
    pub fn has_rings(&self) -> bool {
        !self.rings.is_empty()
    }

    pub fn has_ring(&self, id: RingId) -> bool {
        self.index_of(id).is_some()
    }

    fn index_of(&self, id: RingId) -> Option<usize> {
        self.rings.iter().position(|ring| ring.id == id)
    }

    #[inline]
    pub fn has_messages(&self) -> bool {
        !self.queue.is_empty() || !self.unacknowledged.is_empty()
    }

    /// Whether a message is waiting for something that any round may bring, such as a free slot.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        !self.queue.is_empty() || self.recovery.has_work()
    }

    /// Whether the queue has not been empty for a long time, although its messages do leave.
    #[inline]
    pub fn has_standing_queue(&self) -> bool {
        self.queue.is_standing()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Starts to use a ring whose handshake has succeeded.
    pub fn add_ring<Q: Queue>(
        &mut self,
        established: EstablishedRing,
        opened: OpenedRing,
        round: &mut Round<'_, Q>,
    ) {
        let taken = self.rings.iter().fold(0, |bits, ring| bits | ring.bit);
        let Some(bit) = RingBit::checked_shl(1, taken.trailing_ones()) else {
            return kill_ring(opened.ring, Some(Fault::Limit), round);
        };
        let Some(ring) = round.guard.ring(opened.ring) else { return };
        self.capacity = ring.fill() + ring.vacancies();
        self.rings.reserve_exact(1);
        self.rings.push(PathRing::new(established, opened, bit, self.capacity, round.now));
        self.recovery.note_new_ring();
        self.upkeep.note_new_ring(round.now);
    }

    pub fn set_several_paths(&mut self, has_several: bool) {
        self.has_several_paths = has_several;
        for ring in &mut self.rings {
            ring.set_several_paths(has_several);
        }
    }

    /// Takes the single frame in `message`, as [`MessageQueue::take`] does.
    #[inline]
    pub fn take(&mut self, message: &mut Buffer, pool: &mut SendPool, now: Instant) -> bool {
        let is_taken = self.queue.take(message, self.room(pool), pool);
        self.note_offer(is_taken, pool, now)
    }

    /// Copies in a frame that has been waiting. Returns false if there is no room.
    pub fn copy(&mut self, frame: &[u8], pool: &mut SendPool, now: Instant) -> bool {
        let is_taken = self.queue.copy(frame, self.room(pool), pool);
        self.note_offer(is_taken, pool, now)
    }

    #[inline]
    fn room(&self, pool: &SendPool) -> Room {
        let vacancies = self.capacity.saturating_sub(self.queue.len() + self.unacknowledged.len());
        // In a standing queue, the last eighth is reserved for express messages.
        let reserved = if self.queue.is_standing() { self.capacity / 8 } else { 0 };
        Room {
            for_ordinary: vacancies > reserved && pool.can_spare(self.buffers(), self.load),
            for_express: vacancies > 0 && !pool.is_low(),
        }
    }

    #[inline]
    fn buffers(&self) -> usize {
        self.queue.len() + self.unacknowledged.buffers()
    }

    #[inline]
    fn note_offer(&mut self, is_taken: bool, pool: &mut SendPool, now: Instant) -> bool {
        if !is_taken {
            // Only an acknowledgement makes room.
            for ring in self.rings.iter_mut().filter(|ring| !ring.is_settled()) {
                ring.request_now(now);
            }
        } else if self.load == Load::Idle {
            pool.set_load(&mut self.load, Load::Busy);
        }
        is_taken
    }

    /// Gives the rings all that they have room for, and posts them. Returns whether any message left.
    #[inline]
    pub fn post<Q: Queue>(&mut self, pool: &mut SendPool, round: &mut Round<'_, Q>) -> bool {
        while let Some(index) = self.rings.iter().position(|it| round.guard.ring(it.id).is_none()) {
            self.lose_ring(index, None, pool, round);
        }
        if self.deadline.is_some_and(|at| at <= round.now) {
            self.check_rings(pool, round);
            self.review_rings(round);
        }
        let has_sent = self.retransmit(pool, round) | self.send_queue(pool, round);
        self.request_what_is_needed(round.now);
        self.watch_late_rings(round.now);
        let mut index = 0;
        while let Some(ring) = self.rings.get_mut(index) {
            match ring.post(self.unacknowledged.oldest(), pool, round) {
                Ok(()) if !(ring.is_retiring && ring.is_settled()) => index += 1,
                outcome => self.lose_ring(index, outcome.err(), pool, round),
            }
        }
        self.update_load(pool);
        let of_rings = self.rings.iter().filter_map(PathRing::deadline).min();
        let deadline = earliest([of_rings, self.recovery.deadline(), Some(self.upkeep.deadline())]);
        self.deadline = deadline.filter(|_| self.has_rings());
        has_sent
    }

    #[inline]
    fn update_load(&mut self, pool: &mut SendPool) {
        let load = match self.buffers() {
            0 => Load::Idle,
            _ if self.recovery.is_silent() => Load::Silent,
            _ => Load::Busy,
        };
        pool.set_load(&mut self.load, load);
    }

    /// Posts the ring at this index of the ring table again, because its connection has room.
    pub fn resume<Q: Queue>(&mut self, index: u16, round: &mut Round<'_, Q>) {
        if let Some(ring) = self.rings.iter().find(|ring| ring.id.index() == index)
            && let Err(fault) = ring.offer_slots(round)
        {
            kill_ring(ring.id, Some(fault), round);
        }
    }

    /// Lets a ring take no more messages. It is killed once those that it has have arrived.
    pub fn retire(&mut self, id: RingId, now: Instant) {
        if let Some(ring) = self.rings.iter_mut().find(|ring| ring.id == id) {
            ring.is_retiring = true;
            if !ring.is_settled() {
                ring.request_now(now);
            }
        }
    }

    /// Drops the numbered messages, and calls `unsent` with each frame that has never been sent. The control
    /// thread has killed the rings.
    pub fn give_up<Q: Queue>(
        mut self,
        pool: &mut SendPool,
        reporter: &Reporter<Q>,
        mut unsent: impl FnMut(&[u8]),
    ) {
        self.discard_unacknowledged(pool, reporter);
        pool.set_load(&mut self.load, Load::Idle);
        for message in self.queue.into_messages() {
            let mut frames = message.get(MESSAGE_HEADER..).unwrap_or_default();
            while let Some(frame) = wire::first_frame(frames) {
                unsent(frame);
                frames = frames.get(frame.len()..).unwrap_or_default();
            }
            pool.put(message);
        }
    }
}
