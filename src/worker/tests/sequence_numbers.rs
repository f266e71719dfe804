//! The detection of duplicate and missing messages.

use crate::rail::PeerId;
use crate::worker::StreamId;
use crate::worker::rx::sequence_numbers::Arrival::{Doubtful, New, Repeated};
use crate::worker::rx::sequence_numbers::{MAX_PER_PEER, SequenceTrackers};

fn id(node: u128, stream: u64, queue: u16) -> StreamId {
    StreamId { node, stream, queue }
}

#[test]
fn a_tracker_outlasts_its_connection_and_messages_older_than_it_are_doubtful() {
    let (mut trackers, peer) = (SequenceTrackers::default(), PeerId(1));
    let first = trackers.join(peer, id(1, 7, 0), 5);
    let arrivals = [4, 5, 8].map(|number| first.arrive(number));
    assert_eq!(arrivals, [Doubtful, New { missed: 0 }, New { missed: 2 }]);
    let second = trackers.join(peer, id(1, 7, 0), 10);
    assert_eq!([8, 9].map(|number| second.arrive(number)), [Repeated, New { missed: 0 }]);
    assert_eq!(trackers.join(PeerId(2), id(2, 7, 0), 0).arrive(0), New { missed: 0 });
    assert_eq!(trackers.join(PeerId(3), id(1, 7, 0), 10).arrive(9), Doubtful, "another peer's");
    trackers.forget_peer(peer);
    assert_eq!(trackers.join(peer, id(1, 7, 0), 10).arrive(9), Doubtful);
}

#[test]
fn a_false_number_in_a_handshake_does_not_block_the_stream_for_good() {
    let tracker = SequenceTrackers::default().join(PeerId(1), id(1, 7, 0), 1 << 50);
    let arrivals = [5, 6, 5, 4].map(|number| tracker.arrive(number));
    assert_eq!(arrivals, [New { missed: 0 }, New { missed: 0 }, Repeated, Doubtful]);
}

#[test]
fn a_peer_cannot_have_more_streams_remembered_than_a_link_has_queues() {
    let mut trackers = SequenceTrackers::default();
    for n in 0..1000 {
        trackers.join(PeerId(1), id(1, n.into(), 0), 0);
        trackers.join(PeerId(2), id(2, 0, n), 0);
    }
    assert_eq!(trackers.tracker_count(), 1 + MAX_PER_PEER);
}
