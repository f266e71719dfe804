//! Numbers, seals and posts the new messages in a lane's ring.

use std::time::{Duration, Instant};

use super::Lane;
use crate::pool::Buffer;
use crate::rail::{Fault, Queue};
use crate::ring::Live;
use crate::wire::{self, MESSAGE_HEADER};
use crate::worker::context::{Reporter, Round};
use crate::worker::rail_queues::RailQueue;

impl Lane {
    /// Posts the ring's new slots, unless the ring is silent. Kills a ring that has finished
    /// retiring.
    #[inline]
    pub fn post<Q: Queue>(&mut self, round: &mut Round<'_, Q>) {
        let Some(id) = self.ring() else { return };
        let Some(ring) = round.guard.ring(id) else { return self.disconnect() };
        if self.has_retired() && ring.fill() == 0 {
            return self.lose_ring(ring.kill(), None, round.reporter);
        }
        self.liveness.update(ring.progress(), round.now);
        if !self.is_silent() {
            self.post_slots(ring, round.queues, round.reporter, round.now);
        }
    }

    /// Posts the ring again, because its connection has room for the sends that it declined
    /// earlier.
    pub fn resume<Q: Queue>(&mut self, round: &mut Round<'_, Q>) {
        if let Some(ring) = self.ring().and_then(|id| round.guard.ring(id)) {
            self.post_slots(ring, round.queues, round.reporter, round.now);
        }
    }

    /// Posts the ring if the preceding step succeeded, and kills it if that step failed.
    pub(super) fn post_or_kill<Q: Queue>(
        &mut self,
        outcome: Result<(), Fault>,
        round: &mut Round<'_, Q>,
    ) {
        let Some(ring) = self.ring().and_then(|id| round.guard.ring(id)) else {
            return self.disconnect();
        };
        match outcome {
            Ok(()) => self.post_slots(ring, round.queues, round.reporter, round.now),
            Err(fault) => self.lose_ring(ring.kill(), Some(fault), round.reporter),
        }
    }

    /// Records how long the worker's last round took.
    #[inline]
    pub fn note_round(&mut self, round: Duration) {
        if let Some(queueing) = &mut self.queueing {
            queueing.note_round(round);
        }
    }

    /// Posts as many new slots as the in-flight limit and the credits allow. A failure kills the
    /// ring.
    ///
    /// `ring` borrows the round's guard, so the other parts of the round are passed separately.
    #[inline]
    fn post_slots<Q: Queue>(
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
        // No new frame enters the ring until every retransmission has been posted, so the limit
        // must not hold those back.
        if self.replay.is_some() {
            release.lift_limit();
        }
        let mut seal = |message: &mut Buffer| {
            let has_frames = wire::has_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
            let replay = self.replay.as_mut().filter(|_| has_frames);
            // A retransmitted message keeps its sequence number.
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
}
