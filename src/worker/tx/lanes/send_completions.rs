//! Handles what comes back from the lanes' rings: send completions and replies.

use super::Lanes;
use crate::rail::{Fault, Queue};
use crate::ring::{Handled, WrId};
use crate::worker::context::Round;
use crate::worker::orders::Report;
use crate::worker::tx::rings::ReplyCompletion;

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
            round.guard.handle_tx_wc(wr_id, outcome.is_ok(), |buffer| self.pool.release(buffer));
        let Handled::Failed(message, killed) = handled else { return };
        self.pool.release(message);
        if let Some(killed) = killed {
            round.reporter.send(Report::Killed(killed, outcome.err().map(Fault::Send)));
        }
        if let Some(&id) = self.by_ring_index.get(&wr_id.index()) {
            self.visit(id);
        }
    }

    /// Posts the ring at `index` again, because its connection has room.
    pub fn resume<Q: Queue>(&mut self, index: u16, round: &mut Round<'_, Q>) {
        if self.handshakes.resume(index, round) {
            return;
        }
        let Some(&id) = self.by_ring_index.get(&index) else { return };
        if let Some(sender) = self.by_id.get_mut(&id).and_then(|lane| lane.sender()) {
            sender.resume(index, round);
        }
        self.visit(id);
    }

    /// Passes a reply to the lane that has its ring, or else to the table of handshakes.
    pub fn take_reply<Q: Queue>(&mut self, reply: ReplyCompletion, round: &mut Round<'_, Q>) {
        let id = self.by_ring_index.get(&reply.ring.index()).copied();
        let sender = id.and_then(|id| self.by_id.get_mut(&id)?.sender());
        let Some((id, sender)) = id.zip(sender.filter(|sender| sender.has_ring(reply.ring))) else {
            return self.handshakes.take_reply(reply, round);
        };
        sender.take_reply(reply, &mut self.pool, round);
        self.visit(id);
    }
}
