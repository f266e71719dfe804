//! What happens to a packet for which a lane has no room: the worker pauses, or the packet is
//! dropped as `ring_full` or `wait_full`.
//!
//! `tx/back_pressure.rs` limits how long a pause may last.

use super::Lane;
use crate::rail::Queue;
use crate::worker::context::Round;
use crate::worker::counters::Loss;

/// What became of a frame that was offered to a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendOutcome {
    /// The worker is to stop reading the device, and offer the same frame again later.
    Pause,
    /// The frame is in the lane's queue or its backlog, or it has been counted as dropped.
    Consumed,
}

/// A lane's policy for a packet that finds no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WhenFull {
    /// Back-pressure: the worker stops reading until there is room.
    Pause,
    /// The last pause did not help, or the lane has not had a ring yet. Packets are dropped until
    /// one finds room in the lane's queue.
    Drop,
}

impl Lane {
    /// Handles a packet that does not fit into the lane's queue. `may_pause` is false once the worker has
    /// paused for as long as it may.
    #[inline]
    pub fn handle_ring_full<Q: Queue>(
        &mut self,
        may_pause: bool,
        round: &Round<'_, Q>,
    ) -> SendOutcome {
        self.pause_or_drop(Loss::RingFull, may_pause, round)
    }

    /// Handles a packet that must wait for a ring, and does not fit into the backlog.
    pub fn handle_backlog_full<Q: Queue>(
        &mut self,
        may_pause: bool,
        round: &Round<'_, Q>,
    ) -> SendOutcome {
        self.pause_or_drop(Loss::WaitFull, may_pause, round)
    }

    /// Counts a frame that found room in the lane's queue. The queue is moving, so a pause is worth trying
    /// again when it is next full.
    #[inline]
    pub fn note_sent(&mut self, frame_len: usize) {
        self.traffic.count_sent(frame_len);
        self.when_full = WhenFull::Pause;
    }

    #[inline]
    fn pause_or_drop<Q: Queue>(
        &mut self,
        reason: Loss,
        may_pause: bool,
        round: &Round<'_, Q>,
    ) -> SendOutcome {
        if may_pause && self.pauses_when_full() {
            return SendOutcome::Pause;
        }
        round.reporter.count_drops(reason, 1, Some(&self.traffic));
        self.when_full = WhenFull::Drop;
        SendOutcome::Consumed
    }

    /// A lane with a standing queue does not pause. The queue would outlast the pause, and the
    /// pause would hold up the packets that could overtake the queue.
    #[inline]
    fn pauses_when_full(&self) -> bool {
        let is_standing = self.sender.as_ref().is_some_and(|sender| sender.has_standing_queue());
        self.when_full == WhenFull::Pause && !is_standing
    }
}
