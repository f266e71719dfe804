//! The context of a round, and the worker's channel to the control thread.

use std::sync::Arc;
use std::time::Instant;

use super::counters::{Counters, Loss, Traffic};
use super::orders::Report;
use super::rail_queues::RailQueue;
use crate::rail::{Queue, SharedBuffer};
use crate::ring::Guard;
use crate::util::mailbox::MailboxSender;

/// What every step of the packet path needs during one round.
///
/// It owns the guard, so no ring can be destroyed while it exists, and code that has it must not
/// block. Orders and deferred work are handled outside the guard, and get only the [`Reporter`].
pub(super) struct Round<'a, Q: Queue> {
    /// The only access to the rings.
    pub guard: Guard<'a, Q::Connection, SharedBuffer>,
    /// The worker's queue on each rail, by the index of the rail.
    pub queues: &'a mut [RailQueue<Q>],
    pub reporter: &'a Reporter<Q>,
    /// When the round began. The packet path never reads the clock.
    pub now: Instant,
}

/// Tells the control thread what has happened, by reports and by counters.
pub(super) struct Reporter<Q: Queue> {
    worker: usize,
    reports: MailboxSender<(usize, Report<Q>)>,
    counters: Arc<Counters>,
}

impl<Q: Queue> Reporter<Q> {
    pub(super) fn new(worker: usize, reports: MailboxSender<(usize, Report<Q>)>) -> Self {
        Self { worker, reports, counters: Arc::default() }
    }

    pub(super) fn send(&self, report: Report<Q>) {
        self.reports.send((self.worker, report));
    }

    #[inline]
    pub(super) fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// Counts dropped packets for the link, and also for their peer if the peer is known.
    pub(super) fn count_drops(&self, reason: Loss, packets: u64, peer: Option<&Traffic>) {
        self.counters.count_drops(reason, packets);
        if let Some(peer) = peer {
            peer.drops.add(packets);
        }
    }
}
