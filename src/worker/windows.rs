//! Own receive queues: how many of a worker's buffers each connection gets.
//!
//! A posted buffer cannot be taken back, so a connection's window grows only when its sender has run
//! out of credits, and shrinks only as messages arrive. Every connection is sure of a small window.
//! Beyond that it borrows from a surplus, and holds at most twice what is left of that. So busy
//! connections come to equal shares, and one that stops can keep no other from working.

use super::counters::RailCounters;
use crate::pool::Buffer;
use crate::rail::OwnLimits;
use crate::wire::IDLE_CREDITS;

/// One connection's receive queue.
pub(super) struct Window {
    /// How many buffers it is to have, and how many it has.
    size: u16,
    posted: u16,
    /// How many of those its sender has not been given a credit for. The first message needs none.
    unannounced: i32,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { size: IDLE_CREDITS, posted: 0, unannounced: -1 }
    }

    fn borrowed(&self) -> u16 {
        self.size - IDLE_CREDITS
    }

    pub(super) fn is_empty(&self) -> bool {
        self.posted == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.posted >= self.size
    }

    /// How many credits there are to give.
    pub(super) fn credit(&self) -> u16 {
        self.unannounced.try_into().unwrap_or(0)
    }

    /// Whether they are worth a reply. A sender that has none left always finds them so.
    pub(super) fn has_enough_credit(&self) -> bool {
        self.credit() >= self.posted.div_ceil(4)
    }

    pub(super) fn note_announced(&mut self) {
        self.unannounced -= i32::from(self.credit());
    }
}

/// What a message says about its sender's need for buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Demand {
    /// It has run out.
    More,
    /// It has packets.
    Steady,
    /// It has sent records alone. Their buffer is always replaced, so that a reply has a credit.
    Same,
    /// The message is empty, and was sent to give a buffer back.
    Less,
}

/// The buffers of all windows.
pub(super) struct Windows {
    spare: Vec<Buffer>,
    /// How many are in windows. It is counted apart from the spare ones, so that a lost one shows.
    posted: usize,
    largest: u16,
    /// How much of the surplus no window has borrowed.
    surplus: u16,
}

impl Windows {
    pub(super) fn new(buffers: Vec<Buffer>, limits: OwnLimits) -> Self {
        let largest = limits.window.max(IDLE_CREDITS);
        Self { spare: buffers, posted: 0, largest, surplus: limits.surplus }
    }

    /// A buffer for a window that is not full. There may be none for a moment, while a closed
    /// connection has yet to return its own.
    #[inline]
    pub(super) fn take(&mut self, window: &mut Window) -> Option<Buffer> {
        let buffer = if window.is_full() { None } else { self.spare.pop() }?;
        window.posted += 1;
        self.posted += 1;
        window.unannounced = window.unannounced.saturating_add(1);
        Some(buffer)
    }

    #[inline]
    pub(super) fn put(&mut self, buffer: Buffer) {
        self.spare.push(buffer);
    }

    /// A message has used one of a window's buffers.
    #[inline]
    pub(super) fn note_message(&mut self, window: &mut Window, demand: Demand) {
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

    /// A connection has closed. Its buffers come back one by one.
    pub(super) fn close(&mut self, window: &Window) {
        self.surplus += window.borrowed();
        self.posted -= usize::from(window.posted);
    }

    #[inline]
    pub(super) fn publish(&self, counters: &RailCounters) {
        counters.rx_spare.set(self.spare.len() as u64);
        counters.rx_posted.set(self.posted as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Region;

    /// Has each window in turn receive so many messages, and gives their sizes.
    fn run<const N: usize>(
        pool: &mut Windows,
        windows: &mut [Window; N],
        demands: [Demand; N],
    ) -> [u16; N] {
        for _ in 0..200 {
            for (window, demand) in windows.iter_mut().zip(demands) {
                while let Some(buffer) = pool.take(window) {
                    pool.put(buffer);
                }
                pool.note_message(window, demand);
            }
        }
        windows.each_ref().map(|window| window.size)
    }

    #[test]
    fn a_window_grows_only_for_a_sender_that_runs_out_and_busy_ones_come_to_equal_shares() {
        use Demand::{Less, More, Same, Steady};
        let limits = OwnLimits { connections: 320, surplus: 112, window: 64 };
        let mut pool = Windows::new(Region::carve(1, 1).unwrap().1, limits);
        let mut windows = [(); 3].map(|()| Window::new());
        assert_eq!(run(&mut pool, &mut windows, [More, Steady, Less]), [64, 2, 2]);
        // The first has stopped with its window full.
        assert_eq!(run(&mut pool, &mut windows, [Same, More, Steady]), [64, 35, 2]);
        let shares = run(&mut pool, &mut windows, [More; 3]);
        assert!(shares.iter().all(|share| (30..=38).contains(share)), "{shares:?}");
        assert_eq!(run(&mut pool, &mut windows, [Less; 3]), [2; 3]);
        assert_eq!(pool.surplus, 112);
    }
}
