//! Own receive queues: how many of a worker's buffers each connection gets.
//!
//! A posted buffer cannot be taken back, so a connection's window grows only when its sender has
//! run out of credits, and shrinks only as messages arrive. Every connection is guaranteed a small
//! window. Beyond that it borrows from a surplus, and holds at most twice what is left of the
//! surplus. So busy connections converge on equal shares, and a connection that stops cannot block
//! any other.

use crate::pool::Buffer;
use crate::rail::OwnLimits;
use crate::wire::IDLE_CREDITS;
use crate::worker::counters::RailCounters;

/// One connection's receive queue.
pub struct Window {
    /// How many buffers the window should have.
    size: u16,
    /// How many buffers it has.
    posted: u16,
    /// How many posted buffers the sender has not been given a credit for. It starts at -1, because
    /// the first message needs no credit.
    unannounced: i32,
}

impl Window {
    pub fn new() -> Self {
        Self { size: IDLE_CREDITS, posted: 0, unannounced: -1 }
    }

    #[cfg(test)]
    pub fn size(&self) -> u16 {
        self.size
    }

    fn borrowed(&self) -> u16 {
        self.size - IDLE_CREDITS
    }

    pub fn is_empty(&self) -> bool {
        self.posted == 0
    }

    pub fn is_full(&self) -> bool {
        self.posted >= self.size
    }

    /// How many credits there are to give.
    pub fn credit(&self) -> u16 {
        self.unannounced.try_into().unwrap_or(0)
    }

    pub fn note_announced(&mut self) {
        self.unannounced -= i32::from(self.credit());
    }
}

/// What a message says about its sender's need for buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    /// The sender has run out of credits.
    More,
    /// The sender has packets, and enough credits.
    Steady,
    /// The message held only records. Its buffer is always replaced, so that the reply can carry a
    /// credit.
    Same,
    /// The message is empty, and was sent to give a buffer back.
    Less,
}

/// The buffers of all windows.
pub struct Windows {
    spare: Vec<Buffer>,
    /// How many buffers are in windows. They are counted separately from the spare buffers, so that
    /// the counters reveal a leak.
    posted: usize,
    largest: u16,
    /// How much of the surplus no window has borrowed.
    surplus: u16,
}

impl Windows {
    pub fn new(buffers: Vec<Buffer>, limits: OwnLimits) -> Self {
        let largest = limits.window.max(IDLE_CREDITS);
        Self { spare: buffers, posted: 0, largest, surplus: limits.surplus }
    }

    #[cfg(test)]
    pub fn surplus(&self) -> u16 {
        self.surplus
    }

    /// Takes a buffer for a window that is not full. There may be none for a moment, while a closed
    /// connection has yet to return its buffers.
    #[inline]
    pub fn take(&mut self, window: &mut Window) -> Option<Buffer> {
        let buffer = if window.is_full() { None } else { self.spare.pop() }?;
        window.posted += 1;
        self.posted += 1;
        window.unannounced = window.unannounced.saturating_add(1);
        Some(buffer)
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.spare.push(buffer);
    }

    /// Records that a message has used one of a window's buffers, and resizes the window.
    #[inline]
    pub fn note_message(&mut self, window: &mut Window, demand: Demand) {
        if window.posted > 0 {
            window.posted -= 1;
            self.posted -= 1;
        }
        let (borrowed, allowed) = (window.borrowed(), 2 * self.surplus);
        let shrinks = match demand {
            Demand::More | Demand::Steady => borrowed > allowed,
            Demand::Same => false,
            Demand::Less => borrowed > 0,
        };
        if shrinks {
            window.size -= 1;
            self.surplus += 1;
        } else if demand == Demand::More {
            let fair = (allowed - borrowed) / 3;
            let growth = window.size.min(self.largest - window.size).min(fair);
            window.size += growth;
            self.surplus -= growth;
        }
    }

    /// Releases the window of a closed connection. Its buffers come back separately, one by one.
    pub fn close(&mut self, window: &Window) {
        self.surplus += window.borrowed();
        self.posted -= usize::from(window.posted);
    }

    #[inline]
    pub fn publish(&self, counters: &RailCounters) {
        counters.rx_spare.set(self.spare.len() as u64);
        counters.rx_posted.set(self.posted as u64);
    }
}
