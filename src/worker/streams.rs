//! How far each sender's messages have come, across its connections, so that none is
//! delivered twice or after a later one.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::rail::PeerId;
use crate::ring::counter::Counter;

/// A link has no more queues than this, and each has one stream to a peer.
const MAX_PER_PEER: usize = 64;

/// The node and the stream that a sender's greeting names, and the sender's queue.
pub(super) type StreamId = ((u128, u64), u16);

/// What the number of a message says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    /// It is to be delivered. So many before it have never come.
    New { missed: u64 },
    /// It has come before, or a later one has.
    Repeated,
    /// It is from before this worker knew the stream, so it may have been delivered then.
    Doubtful,
}

/// The messages of one queue of one sender.
pub(super) struct Stream {
    first: u64,
    next: Counter,
}

impl Stream {
    #[inline]
    pub(super) fn arrive(&self, number: u64) -> Arrival {
        let Some(missed) = number.checked_sub(self.next.get()) else {
            return if number < self.first { Arrival::Doubtful } else { Arrival::Repeated };
        };
        self.next.set(number + 1);
        Arrival::New { missed }
    }
}

/// To forget a stream is always safe: what its sender then repeats is doubtful, and is dropped.
#[derive(Default)]
pub(super) struct Streams {
    /// Oldest first.
    by_peer: FxHashMap<PeerId, Vec<(StreamId, Arc<Stream>)>>,
    /// A link is two peers for a moment, if it comes from an endpoint that it has not yet named.
    by_id: FxHashMap<StreamId, Weak<Stream>>,
}

impl Streams {
    /// The stream that a peer has greeted with. If it is new, it begins with the number `next`.
    pub(super) fn join(&mut self, peer: PeerId, id: StreamId, next: u64) -> Arc<Stream> {
        let begun = self.by_peer.entry(peer).or_default();
        if let Some((_, known)) = begun.iter().find(|(its, _)| *its == id) {
            return Arc::clone(known);
        }
        let same_queue = begun.iter().position(|((_, queue), _)| *queue == id.1);
        if let Some(old) = same_queue.or((begun.len() >= MAX_PER_PEER).then_some(0)) {
            begun.remove(old);
        }
        if self.by_id.len() == self.by_id.capacity() {
            self.by_id.retain(|_, stream| stream.strong_count() > 0);
            self.by_id.reserve(self.by_id.len());
        }
        let stream = self.by_id.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let stream = Arc::new(Stream { first: next, next: Counter::default() });
            stream.next.set(next);
            self.by_id.insert(id, Arc::downgrade(&stream));
            stream
        });
        begun.reserve_exact(1);
        begun.push((id, Arc::clone(&stream)));
        stream
    }

    pub(super) fn forget_peer(&mut self, peer: PeerId) {
        self.by_peer.remove(&peer);
    }
}

#[cfg(test)]
mod tests {
    use super::Arrival::{Doubtful, New, Repeated};
    use super::*;

    #[test]
    fn a_stream_outlasts_its_connection_and_what_came_before_it_was_known_is_doubtful() {
        let (mut streams, peer) = (Streams::default(), PeerId(1));
        let first = streams.join(peer, ((1, 7), 0), 5);
        let arrivals = [4, 5, 8].map(|number| first.arrive(number));
        assert_eq!(arrivals, [Doubtful, New { missed: 0 }, New { missed: 2 }]);
        let second = streams.join(peer, ((1, 7), 0), 10);
        assert_eq!([8, 9].map(|number| second.arrive(number)), [Repeated, New { missed: 0 }]);
        assert_eq!(streams.join(PeerId(2), ((2, 7), 0), 0).arrive(0), New { missed: 0 });
        assert_eq!(streams.join(PeerId(3), ((1, 7), 0), 10).arrive(9), Repeated);
        drop((first, second));
        streams.forget_peer(PeerId(3));
        streams.forget_peer(peer);
        assert_eq!(streams.join(peer, ((1, 7), 0), 10).arrive(9), Doubtful);
    }

    #[test]
    fn a_peer_cannot_have_more_streams_remembered_than_a_link_has_queues() {
        let mut streams = Streams::default();
        for n in 0..1000 {
            streams.join(PeerId(1), ((1, n.into()), 0), 0);
            streams.join(PeerId(2), ((2, 0), n), 0);
        }
        assert_eq!(streams.by_peer.values().flatten().count(), 1 + MAX_PER_PEER);
        assert!(streams.by_id.len() <= 8 * MAX_PER_PEER);
    }
}
