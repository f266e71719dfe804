//! Handles what comes back from the lanes' rings: send completions, replies, and the messages of a
//! halted ring.

use std::time::Instant;

use super::Lanes;
use crate::pool::Buffer;
use crate::rail::{Fault, PeerId, Queue, Unconfirmed};
use crate::ring::{Handled, RingId, WrId};
use crate::wire::{self, MESSAGE_HEADER};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::orders::Report;
use crate::worker::tx::lane::ReplyCompletion;

impl Lanes {
    /// Handles a send completion. The ring checks the token and the generation before it unmaps any
    /// slot.
    #[inline]
    pub fn complete_send<Q: Queue>(
        &mut self,
        wr_id: WrId,
        outcome: Result<(), &'static str>,
        round: &mut Round<'_, Q>,
    ) {
        let handled =
            round.guard.handle_tx_wc(wr_id, outcome.is_ok(), |buffer| self.pool.put(buffer));
        let Handled::Failed(message, killed) = handled else { return };
        self.take_failed(wr_id.index(), &message, round);
        self.pool.put(message);
        if let Some(killed) = killed {
            round.reporter.send(Report::Killed(killed, outcome.err().map(Fault::Send)));
        }
    }

    /// Keeps the message of a failed send for retransmission, or counts its packets as dropped.
    #[cold]
    fn take_failed<Q: Queue>(&mut self, index: u16, message: &Buffer, round: &Round<'_, Q>) {
        let mut lane = self.by_ring_index.get(&index).and_then(|id| self.by_id.get_mut(id));
        if !lane.as_mut().is_some_and(|lane| lane.keep_failed(index, message)) {
            let packets = wire::count_packets(message.get(MESSAGE_HEADER..).unwrap_or_default());
            round.reporter.count_drops(Loss::Teardown, packets, lane.map(|lane| lane.traffic()));
        }
    }

    /// Posts the ring at `index` again, because its connection has room.
    pub fn resume<Q: Queue>(&mut self, index: u16, round: &mut Round<'_, Q>) {
        if self.handshakes.resume(index, round) {
            return;
        }
        let Some(&id) = self.by_ring_index.get(&index) else { return };
        let Some(lane) = self.by_id.get_mut(&id) else { return };
        lane.resume(round);
        self.schedule.add(id, lane);
    }

    /// Passes a reply to the lane that has its ring, or else to the table of handshakes.
    pub fn take_reply<Q: Queue>(&mut self, reply: ReplyCompletion, round: &mut Round<'_, Q>) {
        let ring = reply.ring;
        let id = self.by_ring_index.get(&ring.index()).copied();
        let lane = id.and_then(|id| self.by_id.get_mut(&id)).filter(|it| it.ring() == Some(ring));
        let Some((id, lane)) = id.zip(lane) else {
            return self.handshakes.take_reply(reply, round);
        };
        lane.take_reply(reply, round);
        self.schedule.add(id, lane);
        if lane.has_spare_credits() || lane.awaits_dead_ring() {
            self.ticks.add(id, round.now);
        }
    }

    /// Keeps the messages of a halted ring for retransmission, or counts their packets as dropped.
    pub fn take_unconfirmed<Q: Queue>(
        &mut self,
        id: PeerId,
        ring: RingId,
        messages: Vec<Unconfirmed>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(lane) = self.by_id.get_mut(&id) else {
            let packets = messages.iter().map(Unconfirmed::packets).sum();
            return reporter.count_drops(Loss::Teardown, packets, None);
        };
        let lost = lane.take_unconfirmed(ring, messages, &mut self.replay_budget, now);
        reporter.count_drops(Loss::Teardown, lost, Some(lane.traffic()));
        self.schedule.add(id, lane);
    }
}
