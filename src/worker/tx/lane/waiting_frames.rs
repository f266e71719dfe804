//! The frames that wait to enter a lane's ring: those in its backlog, and the broadcasts that it
//! has not read.

use super::Lane;
use super::ring_full::WhenFull;
use crate::pool::Pool;
use crate::rail::Queue;
use crate::worker::context::Reporter;
use crate::worker::counters::Loss;
use crate::worker::orders::Copies;
use crate::worker::tx::backlog::{Backlog, ByteBudget};
use crate::worker::tx::batching::RingWriter;
use crate::worker::tx::broadcast::BroadcastLog;

impl Lane {
    pub fn set_copies(&mut self, copies: Copies, broadcasts: &mut BroadcastLog) {
        self.copies = copies;
        match copies {
            Copies::None => broadcasts.remove_reader(&mut self.cursor),
            Copies::Held | Copies::Sent => broadcasts.add_reader(&mut self.cursor),
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub fn has_waiting_frames(&self, broadcasts: &BroadcastLog) -> bool {
        self.has_backlog() || self.replay.is_some() || broadcasts.has_unread(self.cursor)
    }

    /// Whether the lane has packets to send. Messages that a dead ring has yet to give back do not
    /// count.
    pub(super) fn has_packets(&self, broadcasts: &BroadcastLog) -> bool {
        self.has_backlog()
            || broadcasts.has_unread(self.cursor)
            || self.replay.as_ref().is_some_and(|replay| replay.has_messages())
    }

    /// Keeps a frame until the ring can take it. Returns false if the backlog has no room.
    pub fn enqueue(&mut self, frame: &[u8], budget: &mut ByteBudget) -> bool {
        self.backlog.push(frame, budget)
    }

    /// Removes the backlog. Its bytes stay charged to the budget until its frames are popped.
    pub fn take_backlog(&mut self) -> Backlog {
        std::mem::take(&mut self.backlog)
    }

    /// Copies as much of the backlog into the ring as fits. Returns whether it copied any frame.
    pub fn send_backlog<C>(
        &mut self,
        ring: &mut RingWriter<'_, C>,
        pool: &mut Pool,
        budget: &mut ByteBudget,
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

    /// Copies as many unread broadcasts into the ring as fit. Returns whether the lane advanced in
    /// the log.
    pub fn send_broadcasts<Q: Queue>(
        &mut self,
        ring: &mut RingWriter<'_, Q::Connection>,
        pool: &mut Pool,
        broadcasts: &mut BroadcastLog,
        reporter: &Reporter<Q>,
    ) -> bool {
        // A flooded frame must not overtake the backlog, which may hold an older frame of the same
        // flow.
        if self.copies != Copies::Sent || self.has_backlog() {
            return false;
        }
        let before = self.cursor;
        let missed = broadcasts.read(&mut self.cursor, |frame| {
            // One frame for a thousand peers must not take all buffers from the packets behind it.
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
    pub fn has_unread_flood(&self, broadcasts: &BroadcastLog) -> bool {
        broadcasts.has_unread_flood(self.cursor)
    }

    /// Moves the unread broadcasts to the backlog, and drops those that do not fit.
    pub fn enqueue_broadcasts<Q: Queue>(
        &mut self,
        broadcasts: &mut BroadcastLog,
        budget: &mut ByteBudget,
        reporter: &Reporter<Q>,
    ) {
        let missed = broadcasts.read(&mut self.cursor, |frame| self.backlog.push(frame, budget))
            + broadcasts.skip_to_end(&mut self.cursor);
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
    }

    /// Drops all waiting frames, because no ring will come. It calls `dropped` with each frame of
    /// the backlog.
    pub fn give_up<Q: Queue>(
        &mut self,
        reason: Loss,
        budget: &mut ByteBudget,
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
