//! Takes back the unconfirmed messages of a lane's dead ring, and retransmits them on its next
//! ring. `replay.rs` stores them in between.

use std::time::{Duration, Instant};

use super::Lane;
use crate::pool::{Buffer, Pool};
use crate::rail::{Queue, Unconfirmed};
use crate::ring::RingId;
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::tx::backlog::ByteBudget;

/// If a message comes back from another dead ring more than this long after it first came back, the
/// retransmission is abandoned. The message may be what kills the rings, as on a path that drops
/// large packets.
const REPLAY_LIFE: Duration = Duration::from_secs(1);

/// The oldest message that came back from the lane's last dead ring.
#[derive(Clone, Copy)]
pub(super) struct ReturnedMessage {
    sequence: u64,
    /// When the message first came back, from that ring or from an earlier one.
    since: Instant,
}

impl Lane {
    /// Keeps the message of a failed send for retransmission. Returns false if the ring at `index`
    /// is not the lane's current ring.
    pub fn keep_failed(&mut self, index: u16, message: &Buffer) -> bool {
        let ring = self.ring().filter(|ring| ring.index() == index);
        let Some(ring) = ring else { return false };
        self.disconnect();
        let message = Unconfirmed { bytes: message.to_vec(), was_posted: true };
        self.replay.get_or_insert_default().keep_failed(ring, message);
        true
    }

    /// Keeps the messages that were in a ring when it was halted. Returns the number of packets
    /// that cannot be retransmitted.
    pub fn take_unconfirmed(
        &mut self,
        ring: RingId,
        messages: Vec<Unconfirmed>,
        budget: &mut ByteBudget,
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
        // A message that was never posted has no number yet, and would get the next.
        let oldest = replay.oldest().unwrap_or(self.sequence);
        let since = self
            .last_returned
            .filter(|last| last.sequence == oldest)
            .map_or(now, |last| last.since);
        let is_kept = now - since <= REPLAY_LIFE && budget.reserve(replay.bytes());
        self.last_returned = (is_kept && replay.has_messages())
            .then_some(ReturnedMessage { sequence: oldest, since });
        let lost = unreadable + if is_kept { 0 } else { replay.discard() };
        self.replay.take_if(|replay| replay.is_over());
        lost
    }

    /// Drops the messages that wait for retransmission. Those that a dead ring has yet to give back
    /// are dropped when they arrive.
    pub fn discard_replay<Q: Queue>(&mut self, budget: &mut ByteBudget, reporter: &Reporter<Q>) {
        self.last_returned = None;
        if let Some(mut replay) = self.replay.take() {
            budget.release(replay.bytes());
            reporter.count_drops(Loss::Teardown, replay.discard(), Some(&self.traffic));
        }
    }

    /// Whether the lane has a new ring that is waiting for the messages of a dead ring.
    pub fn awaits_dead_ring(&self) -> bool {
        self.ring().is_some() && self.replay.as_ref().is_some_and(|replay| replay.awaits_any())
    }

    /// Counts one tick of that wait, and returns whether the wait continues.
    pub fn waits_for_dead_ring<Q: Queue>(
        &mut self,
        budget: &mut ByteBudget,
        round: &Round<'_, Q>,
    ) -> bool {
        if self.awaits_dead_ring() && self.replay.as_mut().is_some_and(|it| it.has_waited_in_vain())
        {
            self.discard_replay(budget, round.reporter);
        }
        self.awaits_dead_ring()
    }

    /// Copies as many retransmissions into the ring as fit. Returns whether it copied any.
    pub fn send_replay<Q: Queue>(
        &mut self,
        pool: &mut Pool,
        budget: &mut ByteBudget,
        round: &mut Round<'_, Q>,
    ) -> bool {
        self.replay.take_if(|replay| replay.is_over());
        if self.replay.is_some()
            && let Some(mut ring) = self.ring_writer(0, round)
            && let Some(replay) = &mut self.replay
        {
            let bytes = replay.send(&mut ring, pool);
            budget.release(bytes);
            return bytes > 0;
        }
        false
    }
}
