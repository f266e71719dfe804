//! The frames that wait for a lane's sender: those in its backlog, and the broadcasts that it
//! has not read.

use std::time::Instant;

use super::Lane;
use super::ring_full::WhenFull;
use crate::rail::Queue;
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::orders::Copies;
use crate::worker::tx::backlog::ByteBudget;
use crate::worker::tx::broadcast::BroadcastLog;
use crate::worker::tx::send_pool::SendPool;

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
        self.has_backlog() || broadcasts.has_unread(self.cursor)
    }

    /// Keeps a frame until the sender can take it. Returns false if the backlog has no room.
    pub fn enqueue(&mut self, frame: &[u8], budget: &mut ByteBudget) -> bool {
        self.backlog.push(frame, budget)
    }

    /// Ends the sender and empties the backlog. It calls `unsent` with each frame that has never been sent,
    /// oldest first.
    pub fn take_unsent<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        budget: &mut ByteBudget,
        reporter: &Reporter<Q>,
        mut unsent: impl FnMut(&[u8]),
    ) {
        if let Some(sender) = self.sender.take() {
            self.sequence = sender.sequence();
            sender.give_up(pool, reporter, &mut unsent);
        }
        self.stop_connecting();
        while let Some(frame) = self.backlog.front() {
            unsent(frame);
            self.backlog.pop(budget);
        }
    }

    /// Gives the sender as much of the backlog as fits. Returns whether it took any frame.
    pub fn send_backlog(
        &mut self,
        pool: &mut SendPool,
        budget: &mut ByteBudget,
        now: Instant,
    ) -> bool {
        let before = budget.used();
        while let Some(frame) = self.backlog.front()
            && self.sender.as_mut().is_some_and(|it| it.copy(frame, pool, now))
        {
            self.traffic.count_sent(frame.len());
            self.backlog.pop(budget);
        }
        budget.used() != before
    }

    /// Gives the sender as many unread broadcasts as fit. Returns whether the lane advanced in the log.
    pub fn send_broadcasts<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        broadcasts: &mut BroadcastLog,
        round: &Round<'_, Q>,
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
                && self.sender.as_mut().is_some_and(|it| it.copy(frame, pool, round.now));
            if is_copied {
                self.traffic.count_sent(frame.len());
            }
            is_copied
        });
        round.reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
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

    /// Drops all waiting frames, because no ring will come. It calls `dropped` with each frame that
    /// has never been sent.
    pub fn give_up<Q: Queue>(
        &mut self,
        reason: Loss,
        pool: &mut SendPool,
        budget: &mut ByteBudget,
        broadcasts: &mut BroadcastLog,
        reporter: &Reporter<Q>,
        mut dropped: impl FnMut(&[u8]),
    ) {
        let mut count = 0;
        self.take_unsent(pool, budget, reporter, |frame| {
            count += 1;
            dropped(frame);
        });
        self.when_full = WhenFull::Drop;
        reporter.count_drops(reason, count, Some(&self.traffic));
        let missed = broadcasts.skip_to_end(&mut self.cursor);
        reporter.count_drops(Loss::Multicast, missed, Some(&self.traffic));
    }
}
