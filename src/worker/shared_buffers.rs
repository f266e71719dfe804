//! The buffers of a shared receive queue: posts them again, and finds out when a device has lost some.

use std::io;

use super::attachment::RailQueue;
use super::counters::Counters;
use super::orders::Report;
use super::reporter::Reporter;
use crate::pool::Buffer;
use crate::rail::{Queue, RailId};

#[derive(Default)]
pub(super) struct SharedBuffers {
    rail: RailId,
    /// Those to post again.
    free: Vec<Buffer>,
    total: usize,
    /// Connections that have closed since the last message. Each may have taken a buffer with it,
    /// which only a later message can show.
    recently_closed: usize,
    has_reported_leak: bool,
}

impl SharedBuffers {
    pub(super) fn new(rail: RailId, buffers: Vec<Buffer>) -> Self {
        Self { rail, total: buffers.len(), free: buffers, ..Self::default() }
    }

    #[inline]
    pub(super) fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// Posts the free buffers. False if some are left for another try.
    #[inline]
    pub(super) fn repost(&mut self, queue: &mut impl Queue, counters: &Counters) -> bool {
        if self.free.is_empty() {
            return true;
        }
        let is_posted = queue.post_receive(&mut self.free).is_ok();
        counters.rail(self.rail).rx_posted.set(queue.posted() as u64);
        is_posted
    }

    /// A message has come, on one of so many open `connections`.
    #[inline]
    pub(super) fn note_message<Q: Queue>(
        &mut self,
        connections: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        if std::mem::take(&mut self.recently_closed) > 0 {
            self.look_for_lost(connections, queue, reporter);
        }
    }

    /// A connection has closed, and so many `connections` are left.
    pub(super) fn note_close<Q: Queue>(
        &mut self,
        connections: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        self.recently_closed += 1;
        self.look_for_lost(connections, queue, reporter);
    }

    /// Looks for buffers that a device kept when a connection died in the middle of a message.
    ///
    /// A rebuild interrupts every connection on the queue, so it is asked for only when there is
    /// none, when half of the buffers are gone, or when no message might ever show that they are.
    fn look_for_lost<Q: Queue>(
        &mut self,
        connections: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let Some(overtaken) = queue.overtaken() else { return };
        // Each open connection may be filling one.
        let lost = overtaken.saturating_sub(connections);
        reporter.counters().rail(self.rail).rx_lost.set(lost as u64);
        let costs_nothing = lost > 0 && connections == 0;
        let is_urgent = 2 * lost >= self.total || overtaken + self.recently_closed >= self.total;
        if (costs_nothing || is_urgent) && !self.has_reported_leak {
            self.has_reported_leak = true;
            reporter.send(Report::Leaking(self.rail));
        }
    }

    /// Replaces the receive queue, which gives every buffer back.
    pub(super) fn rebuild(
        &mut self,
        queue: &mut impl Queue,
        counters: &Counters,
    ) -> io::Result<()> {
        queue.rebuild(&mut self.free)?;
        self.recently_closed = 0;
        self.has_reported_leak = false;
        counters.rail(self.rail).rx_lost.set(0);
        counters.rx_rebuilds.add(1);
        Ok(())
    }
}
