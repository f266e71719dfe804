//! Tracks each sender's sequence numbers across its connections, so that no message is delivered
//! twice or out of order.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::rail::PeerId;
use crate::ring::counter::Counter;
use crate::worker::orders::StreamId;

/// The most streams that are tracked for one peer. A link has at most this many queues, and each
/// queue has one stream to a peer.
pub const MAX_PER_PEER: usize = 64;

/// No sender keeps this many messages for retransmission.
const LONGEST_RETRANSMISSION: u64 = 1 << 16;

/// What the sequence number of a message says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// The message is to be delivered. The `missed` messages just before it never arrived.
    New { missed: u64 },
    /// This message, or a later one, has already arrived.
    Repeated,
    /// The message is older than the tracker, so it may have been delivered before tracking began.
    Doubtful,
}

/// The receiver's position in one stream.
pub struct SequenceTracker {
    id: StreamId,
    /// The sequence number at which tracking began.
    first: Counter,
    /// The sequence number that is expected next.
    next: Counter,
}

impl SequenceTracker {
    #[inline]
    pub fn arrive(&self, number: u64) -> Arrival {
        let Some(missed) = number.checked_sub(self.next.get()) else {
            return self.arrive_late(number);
        };
        self.next.set(number + 1);
        Arrival::New { missed }
    }

    #[cold]
    fn arrive_late(&self, number: u64) -> Arrival {
        let first = self.first.get();
        if number >= first {
            return Arrival::Repeated;
        }
        if first - number <= LONGEST_RETRANSMISSION || self.next.get() != first {
            return Arrival::Doubtful;
        }
        // The first number came from a handshake's trailer, which is not authenticated. It was false,
        // and must not block the stream for good.
        self.first.set(number);
        self.next.set(number + 1);
        Arrival::New { missed: 0 }
    }
}

/// The trackers of all streams that reach one worker.
///
/// It is always safe to forget a tracker. Whatever its sender then retransmits is
/// [`Arrival::Doubtful`], and is dropped.
#[derive(Default)]
pub struct SequenceTrackers {
    /// Each peer's trackers, oldest first.
    by_peer: FxHashMap<PeerId, Vec<Arc<SequenceTracker>>>,
}

impl SequenceTrackers {
    /// Finds or creates the tracker of a stream. A new stream begins with the sequence number
    /// `next`.
    pub fn join(&mut self, peer: PeerId, id: StreamId, next: u64) -> Arc<SequenceTracker> {
        let trackers = self.by_peer.entry(peer).or_default();
        if let Some(known) = trackers.iter().find(|tracker| tracker.id == id) {
            return Arc::clone(known);
        }
        // A new stream replaces the previous stream of the same queue, or else the oldest if the
        // list is full.
        let same_queue = trackers.iter().position(|tracker| tracker.id.queue == id.queue);
        if let Some(old) = same_queue.or((trackers.len() >= MAX_PER_PEER).then_some(0)) {
            trackers.remove(old);
        }
        let tracker =
            Arc::new(SequenceTracker { id, first: Counter::default(), next: Counter::default() });
        tracker.first.set(next);
        tracker.next.set(next);
        trackers.reserve_exact(1);
        trackers.push(Arc::clone(&tracker));
        tracker
    }

    pub fn forget_peer(&mut self, peer: PeerId) {
        self.by_peer.remove(&peer);
    }

    #[cfg(test)]
    pub fn tracker_count(&self) -> usize {
        self.by_peer.values().flatten().count()
    }
}
