//! Sends probes on a lane's ring, and reports a path that seems silent.

use super::Lane;
use super::watch::{Observation, PathVerdict};
use crate::pool::Pool;
use crate::rail::{PeerId, Queue};
use crate::worker::context::Round;
use crate::worker::orders::Report;
use crate::worker::rail_queues::RailQueue;
use crate::worker::tx::batching::RingWriter;

impl Lane {
    pub fn set_watched(&mut self, is_watched: bool) {
        self.watch = is_watched.then(Box::default);
    }

    /// Returns true if the lane must start getting ticks, for [`Self::check_path`].
    #[inline]
    pub fn wakes_watch(&mut self) -> bool {
        self.watch.as_mut().is_some_and(|watch| watch.wakes(self.sequence))
    }

    /// Reports the path if it seems silent, and otherwise probes it. Returns false if the check
    /// needs no more ticks.
    pub fn check_path<Q: Queue>(
        &mut self,
        id: PeerId,
        pool: &mut Pool,
        round: &mut Round<'_, Q>,
    ) -> bool {
        let ring = self.ring();
        let progress = ring.and_then(|ring| round.guard.ring(ring)).map(|ring| ring.progress());
        let (Some(ring), Some(progress), Some(watch), Some(session)) =
            (ring, progress, &mut self.watch, &mut self.session)
        else {
            return false;
        };
        let has_heard = session.take_answered();
        let awaits_answer = session.awaits_answer() || session.lacks_credit();
        match watch.tick(Observation {
            progress,
            sequence: self.sequence,
            has_heard,
            awaits_answer,
        }) {
            PathVerdict::Fine => _ = self.probe(pool, round),
            PathVerdict::Suspect => round.reporter.send(Report::Suspect(id, ring)),
            PathVerdict::Resting => return false,
        }
        true
    }

    /// Posts a probe, and returns whether it did. No frame may be appended to a probe, so it is
    /// sent only if the ring is empty and it can be posted at once.
    pub(super) fn probe<Q: Queue>(&mut self, pool: &mut Pool, round: &mut Round<'_, Q>) -> bool {
        let ring = self.ring().and_then(|id| round.guard.ring(id)).filter(|ring| ring.fill() == 0);
        let (Some(ring), Some(session)) = (ring, &mut self.session) else { return false };
        let always_listens = session.always_listens();
        let can_listen = always_listens
            || round.queues.get(self.rail.index()).is_some_and(RailQueue::has_buffer_for_probe);
        let probe = session.next_probe().filter(|_| can_listen);
        if !probe.is_some_and(|probe| RingWriter::new(ring, self.tag, 0).start(&probe, pool)) {
            return false;
        }
        session.note_probe();
        let outcome = if always_listens { Ok(()) } else { self.await_reply(round) };
        self.post_or_kill(outcome, round);
        true
    }
}
