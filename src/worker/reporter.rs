//! How a worker tells the control thread what has happened: by reports, and by counters.

use std::sync::Arc;

use super::counters::{Counters, Loss, Traffic};
use super::orders::Report;
use crate::rail::Queue;
use crate::util::mailbox::Post;

pub(super) struct Reporter<Q: Queue> {
    worker: usize,
    reports: Post<(usize, Report<Q>)>,
    counters: Arc<Counters>,
}

impl<Q: Queue> Reporter<Q> {
    pub(super) fn new(worker: usize, reports: Post<(usize, Report<Q>)>) -> Self {
        Self { worker, reports, counters: Arc::default() }
    }

    pub(super) fn send(&self, report: Report<Q>) {
        self.reports.send((self.worker, report));
    }

    #[inline]
    pub(super) fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// Counts dropped packets for the link, and for their peer if that is known.
    pub(super) fn count_drops(&self, reason: Loss, packets: u64, peer: Option<&Traffic>) {
        self.counters.count_drops(reason, packets);
        if let Some(peer) = peer {
            peer.drops.add(packets);
        }
    }
}
