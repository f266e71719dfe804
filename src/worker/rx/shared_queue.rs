//! The buffers of a shared receive queue. This reposts them, and detects when the device has lost
//! some.

use std::io;
use std::time::{Duration, Instant};

use crate::pool::Buffer;
use crate::rail::{Queue, RailId};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Counters;
use crate::worker::orders::Report;
use crate::worker::rail_queues::RailQueue;

/// How long no message must have arrived before closes of unauthenticated connections can cause a
/// rebuild. Any stranger can connect and close, and a message shows that buffers are left.
const SILENCE_BEFORE_REBUILD: Duration = Duration::from_secs(2);

/// What a connection was when it closed. That tells whether the device may have lost a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClosedConnection {
    /// It carried a peer's packets, and may have died in the middle of a message.
    Stream,
    /// Its handshake never succeeded. It may have died in the middle of a flight, or its flight may
    /// have found no buffer.
    Unauthenticated,
    /// It was never accepted, or it was a ping or a probe, whose flights have all arrived. A probe
    /// can lose one buffer, but the flights of the next probe reveal that.
    Harmless,
}

#[derive(Default)]
pub struct SharedBuffers {
    rail: RailId,
    /// The buffers that are waiting to be posted.
    free: Vec<Buffer>,
    total: usize,
    /// How many connections have closed since the last message. The device may have lost a buffer
    /// with each, and only a later message can reveal that.
    recently_closed: usize,
    /// When a connection first closed after the last message.
    first_close: Option<Instant>,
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
        if self.first_close.is_some() {
            self.first_close = None;
            self.recently_closed = 0;
            if let Some(queue) = round.queues.get(self.rail.index()) {
                self.look_for_lost(connections, 0, queue, round.reporter);
            }
        }
    }

    /// Records that a connection has closed. `connections` is the number that remain open.
    pub fn note_close<Q: Queue>(
        &mut self,
        closed: ClosedConnection,
        connections: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let silence = now - *self.first_close.get_or_insert(now);
        self.recently_closed += usize::from(closed != ClosedConnection::Harmless);
        let is_suspicious = closed == ClosedConnection::Stream
            || connections == 0
            || silence >= SILENCE_BEFORE_REBUILD;
        let unrevealed = if is_suspicious { self.recently_closed } else { 0 };
        self.look_for_lost(connections, unrevealed, queue, reporter);
    }

    /// Looks for buffers that a device kept when a connection died in the middle of a message.
    ///
    /// A rebuild interrupts every connection on the queue. So it is requested only if there is no
    /// connection, if half of the buffers are lost, or if all might be lost, so that no message
    /// could arrive to reveal it. `unrevealed` is how many may have been lost since the last message.
    fn look_for_lost<Q: Queue>(
        &mut self,
        connections: usize,
        unrevealed: usize,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let Some(overtaken) = queue.overtaken() else { return };
        // An overtaken buffer is not lost while an open connection is still filling it, and each
        // may be filling one.
        let lost = overtaken.saturating_sub(connections);
        reporter.counters().rail(self.rail).rx_lost.set(lost as u64);
        let costs_nothing = lost > 0 && connections == 0;
        let is_urgent = 2 * lost >= self.total || overtaken + unrevealed >= self.total;
        if (costs_nothing || is_urgent) && !self.has_reported_leak {
            self.has_reported_leak = true;
            reporter.send(Report::Leaking(self.rail));
        }
    }

    /// Replaces the receive queue, which recovers all of its buffers.
    pub fn rebuild(&mut self, queue: &mut impl Queue, counters: &Counters) -> io::Result<()> {
        queue.rebuild(&mut self.free)?;
        self.recently_closed = 0;
        self.first_close = None;
        self.has_reported_leak = false;
        counters.rail(self.rail).rx_lost.set(0);
        counters.rx_rebuilds.add(1);
        Ok(())
    }
}
