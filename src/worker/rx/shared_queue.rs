//! The buffers of a shared receive queue. This reposts them, and detects when the device has lost
//! some.

use std::io;

use crate::pool::Buffer;
use crate::rail::{Queue, RailId};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Counters;
use crate::worker::orders::Report;
use crate::worker::rail_queues::RailQueue;

#[derive(Default)]
pub struct SharedBuffers {
    rail: RailId,
    /// The buffers that are waiting to be posted.
    free: Vec<Buffer>,
    total: usize,
    /// How many connections have closed since the last message. The device may have lost a buffer
    /// with each, and only a later message can reveal that.
    recently_closed: usize,
    has_reported_leak: bool,
}

impl SharedBuffers {
    pub fn new(rail: RailId, buffers: Vec<Buffer>) -> Self {
        Self { rail, total: buffers.len(), free: buffers, ..Self::default() }
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// Posts the free buffers. Returns false if some must be tried again later.
    #[inline]
    pub fn repost(&mut self, queue: &mut impl Queue, counters: &Counters) -> bool {
        if self.free.is_empty() {
            return true;
        }
        let is_posted = queue.post_receive(&mut self.free).is_ok();
        counters.rail(self.rail).rx_posted.set(queue.posted() as u64);
        is_posted
    }

    /// Records that a message has arrived. `connections` is the number of open connections.
    #[inline]
    pub fn note_message<Q: Queue>(&mut self, connections: usize, round: &Round<'_, Q>) {
        if std::mem::take(&mut self.recently_closed) > 0
            && let Some(queue) = round.queues.get(self.rail.index())
        {
            self.look_for_lost(connections, queue, round.reporter);
        }
    }

    /// Records that a connection has closed. `connections` is the number that remain open.
    pub fn note_close<Q: Queue>(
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
    /// A rebuild interrupts every connection on the queue. So it is requested only if there is no
    /// connection, if half of the buffers are lost, or if all might be lost, so that no message
    /// could arrive to reveal it.
    fn look_for_lost<Q: Queue>(
        &mut self,
        connections: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let Some(overtaken) = queue.overtaken() else { return };
        // An overtaken buffer is not lost while an open connection is still filling it, and each
        // may be filling one.
        let lost = overtaken.saturating_sub(connections);
        reporter.counters().rail(self.rail).rx_lost.set(lost as u64);
        let costs_nothing = lost > 0 && connections == 0;
        let is_urgent = 2 * lost >= self.total || overtaken + self.recently_closed >= self.total;
        if (costs_nothing || is_urgent) && !self.has_reported_leak {
            self.has_reported_leak = true;
            reporter.send(Report::Leaking(self.rail));
        }
    }

    /// Replaces the receive queue, which recovers all of its buffers.
    pub fn rebuild(&mut self, queue: &mut impl Queue, counters: &Counters) -> io::Result<()> {
        queue.rebuild(&mut self.free)?;
        self.recently_closed = 0;
        self.has_reported_leak = false;
        counters.rail(self.rail).rx_lost.set(0);
        counters.rx_rebuilds.add(1);
        Ok(())
    }
}
