//! Tracks each sender's sequence numbers across its connections, so that no message is delivered
//! twice or out of order.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::rail::PeerId;
use crate::ring::counter::Counter;

/// The most streams that are tracked for one peer. A link has at most this many queues, and each
/// queue has one stream to a peer.
pub const MAX_PER_PEER: usize = 64;

/// Identifies a stream: the numbered messages from one queue of one sender.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId {
    /// The node id in the sender's greeting.
    pub node: u128,
    /// The stream number in the sender's greeting.
    pub stream: u64,
    /// The number of the sender's queue.
    pub queue: u16,
}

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
    first: u64,
    /// The sequence number that is expected next.
    next: Counter,
}

impl SequenceTracker {
    #[inline]
    pub fn arrive(&self, number: u64) -> Arrival {
        let Some(missed) = number.checked_sub(self.next.get()) else {
            return if number < self.first { Arrival::Doubtful } else { Arrival::Repeated };
        };
        self.next.set(number + 1);
        Arrival::New { missed }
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
    /// Lets two peers share a tracker. A link appears as two peers for a moment if it connects from
    /// an endpoint that it has not announced yet.
    by_id: FxHashMap<StreamId, Weak<SequenceTracker>>,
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
        if self.by_id.len() == self.by_id.capacity() {
            self.by_id.retain(|_, tracker| tracker.strong_count() > 0);
            self.by_id.reserve(self.by_id.len());
        }
        let tracker = self.by_id.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let tracker = Arc::new(SequenceTracker { id, first: next, next: Counter::default() });
            tracker.next.set(next);
            self.by_id.insert(id, Arc::downgrade(&tracker));
            tracker
        });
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

    #[cfg(test)]
    pub fn index_size(&self) -> usize {
        self.by_id.len()
    }
}
