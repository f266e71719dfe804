//! Putting a stream's messages in order, and finding those that are repeated or missing.

use proptest::prelude::*;

use crate::rail::PeerId;
use crate::wire::Trailer;
use crate::worker::rx::streams::{Arrival, MAX_PER_PEER, MAX_STREAM_BYTES, StreamKey, Streams};
use crate::worker::{Counters, Loss, StreamId};

const PEER: PeerId = PeerId(1);

fn id(node: u128, stream: u64, queue: u16) -> StreamId {
    StreamId { node, stream, queue }
}

fn numbered(sequence: u64) -> Trailer {
    Trailer { sequence, ..Trailer::default() }
}

fn oldest(sequence: u64) -> Trailer {
    Trailer { is_oldest: true, ..numbered(sequence) }
}

fn again(sequence: u64) -> Trailer {
    Trailer { is_retransmission: true, ..oldest(sequence) }
}

#[derive(Default)]
struct Receiver {
    streams: Streams,
    counters: Counters,
    dropped: Vec<(u64, Loss)>,
}

impl Receiver {
    /// Takes messages whose frames are their numbers, and returns the numbers that are delivered.
    fn take(&mut self, key: StreamKey, trailers: &[Trailer]) -> Vec<u64> {
        let mut delivered = Vec::new();
        for &trailer in trailers {
            if trailer.is_oldest {
                self.streams.skip_to(key, trailer.sequence);
                self.take_due(key, &mut delivered);
            }
            match self.streams.arrive(key, trailer, &trailer.sequence.to_be_bytes()) {
                Arrival::Next { .. } => delivered.push(trailer.sequence),
                Arrival::Dropped(loss) => self.dropped.push((trailer.sequence, loss)),
                Arrival::Early | Arrival::Repeated | Arrival::NoRoom => {}
            }
            self.take_due(key, &mut delivered);
        }
        delivered
    }

    fn take_due(&mut self, key: StreamKey, delivered: &mut Vec<u64>) {
        while let Some(frames) = self.streams.pop_due(key, &self.counters) {
            delivered.extend(frames.first_chunk().copied().map(u64::from_be_bytes));
        }
    }
}

#[test]
fn a_stream_outlasts_its_connection_and_retransmissions_from_before_it_are_doubtful() {
    let mut receiver = Receiver::default();
    let key = receiver.streams.join(PEER, id(1, 7, 0), 5);
    assert_eq!(receiver.take(key, &[again(4), numbered(5)]), [5]);
    receiver.streams.leave(key);
    let key = receiver.streams.join(PEER, id(1, 7, 0), 10);
    assert_eq!(receiver.take(key, &[again(5), again(6)]), [6]);
    let another_peers = receiver.streams.join(PeerId(2), id(1, 7, 0), 10);
    assert!(receiver.take(another_peers, &[again(7)]).is_empty());
    receiver.streams.forget_peer(PEER);
    assert_eq!(receiver.take(key, &[again(7)]), [7], "it was forgotten while it had a connection");
    receiver.streams.leave(key);
    let key = receiver.streams.join(PEER, id(1, 7, 0), 10);
    assert!(receiver.take(key, &[again(8)]).is_empty());
    assert_eq!(receiver.dropped, [4, 7, 8].map(|number| (number, Loss::Doubtful)));
}

#[test]
fn a_false_number_in_a_handshake_costs_no_new_message() {
    let mut receiver = Receiver::default();
    let key = receiver.streams.join(PEER, id(1, 7, 0), 1 << 50);
    assert_eq!(receiver.take(key, &[oldest(5), again(6), again(5)]), [5, 6]);
}

#[test]
fn messages_that_the_sender_has_given_up_are_skipped_and_counted() {
    let mut receiver = Receiver::default();
    let key = receiver.streams.join(PEER, id(1, 7, 0), 0);
    assert_eq!(receiver.take(key, &[oldest(0), numbered(2), numbered(5), numbered(8)]), [0]);
    assert_eq!(receiver.take(key, &[oldest(7), numbered(1)]), [2, 5, 7, 8]);
    assert_eq!((receiver.counters.missed.get(), receiver.streams.early_bytes()), (4, 0));
}

#[test]
fn early_messages_narrow_the_window_are_bounded_and_go_with_the_last_connection() {
    let mut streams = Streams::default();
    let [key, _] = [(); 2].map(|()| streams.join(PEER, id(1, 7, 0), 0));
    let (frames, ample) = (vec![0; 1 << 16], streams.acknowledgement(key).window);
    let held = (1..).take_while(|&it| streams.arrive(key, numbered(it), &frames) == Arrival::Early);
    assert_eq!(held.count(), MAX_STREAM_BYTES / (frames.len() + 64));
    streams.leave(key);
    assert!((ample / 2..ample * 3 / 4).contains(&streams.acknowledgement(key).window));
    streams.leave(key);
    assert_eq!((streams.acknowledgement(key).window, streams.early_bytes()), (ample, 0));
}

#[test]
fn a_peer_cannot_have_more_streams_remembered_than_a_link_has_queues() {
    let mut streams = Streams::default();
    for n in 0..1000 {
        for key in
            [streams.join(PEER, id(1, n.into(), 0), 0), streams.join(PeerId(2), id(2, 0, n), 0)]
        {
            streams.leave(key);
        }
    }
    assert_eq!(streams.len(), 1 + MAX_PER_PEER);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn messages_in_any_order_and_with_any_repeats_are_delivered_once_and_in_order(
        arrivals in Just((0..20).chain(0..20).collect::<Vec<u64>>()).prop_shuffle(),
    ) {
        let mut receiver = Receiver::default();
        let key = receiver.streams.join(PEER, id(1, 7, 0), 0);
        let trailers: Vec<_> = arrivals.iter().map(|&it| if it == 0 { oldest(0) } else { numbered(it) }).collect();
        prop_assert_eq!(receiver.take(key, &trailers), (0..20).collect::<Vec<_>>());
        prop_assert_eq!(receiver.streams.acknowledgement(key).next, 20);
    }
}
