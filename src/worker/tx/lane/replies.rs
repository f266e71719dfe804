//! A lane's exchange with its receiver: the replies that come back, and the credits in them.

use super::Lane;
use super::liveness::Liveness;
use crate::pool::{Buffer, Pool};
use crate::rail::{Fault, Queue, RailId};
use crate::ring::RingId;
use crate::worker::context::Round;

/// The completion of a buffer in which a ring waited for a reply.
pub struct ReplyCompletion {
    pub ring: RingId,
    /// The rail to which the buffer belongs.
    pub rail: RailId,
    pub buffer: Buffer,
    /// It is false if the connection has ended, in which case the buffer holds no reply.
    pub is_ok: bool,
}

impl Lane {
    /// Handles a reply, or the end of the connection.
    pub fn take_reply<Q: Queue>(&mut self, reply: ReplyCompletion, round: &mut Round<'_, Q>) {
        let ReplyCompletion { mut buffer, is_ok, .. } = reply;
        let parsed = match &mut self.session {
            Some(session) if is_ok => session.handle_reply(&mut buffer).map_err(Fault::Goodbye),
            _ => {
                let ring = self.ring().and_then(|id| round.guard.ring(id));
                Err(ring.map_or(Fault::Closed, |mut ring| Q::cause_of_end(ring.queue())))
            }
        };
        if let Some(queue) = round.queues.get_mut(self.rail.index()) {
            queue.reply_buffers().push(buffer);
        }
        let listens = self.session.as_ref().is_some_and(|session| session.always_listens());
        let outcome = parsed.and_then(|()| if listens { self.await_reply(round) } else { Ok(()) });
        // A ring that has waited for credits may have had no completion for a long time. The reply
        // shows that it is not silent.
        self.liveness = Liveness::Idle;
        self.post_or_kill(outcome, round);
    }

    /// Posts a receive buffer for the ring's next reply.
    pub(super) fn await_reply<Q: Queue>(&self, round: &mut Round<'_, Q>) -> Result<(), Fault> {
        let id = self.ring().ok_or(Fault::Closed)?;
        let mut ring = round.guard.ring(id).ok_or(Fault::Closed)?;
        let queue = round.queues.get_mut(self.rail.index()).ok_or(Fault::Closed)?;
        let buffer = queue.reply_buffers().pop().ok_or(Fault::Limit)?;
        queue.await_reply(ring.queue(), id, buffer).map_err(Fault::during("post a receive"))
    }

    pub fn has_spare_credits(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_spare_credits())
    }

    /// Gives back the credits that the lane has not needed lately, by spending each on an empty
    /// message.
    pub fn return_credits<Q: Queue>(&mut self, pool: &mut Pool, round: &mut Round<'_, Q>) {
        let unused = self.session.as_mut().map_or(0, |session| session.take_unused_credits());
        // A held message has not spent its credit yet, so the credits are only unused if no message
        // is held.
        if let Some(mut ring) = self.ring_writer(0, round)
            && ring.held().is_empty()
        {
            for _ in 0..unused {
                ring.start(&[], pool);
            }
        }
    }
}
