//! What an inbound connection may do before and after its handshake, and what its close causes.

use std::time::Duration;

use super::rig::{PEERS, RECEIVE_BUFFERS, Rig, authenticated, connection, origin};
use crate::packet::Offload;
use crate::rail::PeerId;
use crate::wire::{
    Acknowledgement, Goodbye, RECORDS_FOLLOW, Record, SenderProtocol, Tag, Trailer, frame_header,
};
use crate::worker::{Answer, Authenticated, Loss, Order, Report};

fn frame() -> Vec<u8> {
    let mut frame = frame_header(28, Offload::default()).to_vec();
    let headers = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 1, 0, 1], 64);
    headers.udp(1, 2).write(&mut frame, &[]).unwrap();
    frame
}

fn request(sequence: u64) -> Trailer {
    Trailer { sequence, wants_reply: true, ..Trailer::default() }
}

#[test]
fn a_connection_delivers_nothing_before_it_is_authenticated() {
    let mut rig = Rig::new(2);
    rig.accept(Tag(1));
    assert_eq!((rig.receive(Tag(1), &frame()), rig.dropped(Loss::BadFrame)), (0, 1));
    assert!(matches!(rig.reports()[..], [Report::Ended(_, Some(Goodbye::Protocol))]));
}

#[test]
fn each_flight_is_reported_and_retransmissions_from_before_the_last_one_are_doubtful() {
    let (mut rig, tag) = (Rig::new(2), Tag(1));
    rig.accept(tag);
    let open = Answer::Open(Box::new(authenticated(PeerId(1), tag)));
    for (sequence, answer) in [(0, Answer::Flight(b"second".into())), (5, open)] {
        rig.land(origin(tag), tag, &SenderProtocol::flight_message(b"ours"), request(sequence));
        assert!(matches!(&rig.reports()[..], [Report::Flight(_, flight)] if flight == b"ours"));
        rig.order(Order::Answer(connection(tag), tag, answer));
        rig.run();
    }
    let again = |sequence| Trailer {
        sequence,
        is_oldest: true,
        is_retransmission: true,
        ..Trailer::default()
    };
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|it| rig.writes_of(tag, &frame(), again(it)).len()),
        [0, 0, 0, 0, 0, 1]
    );
    assert_eq!(rig.dropped(Loss::Doubtful), 5);
}

#[test]
fn a_connection_without_a_stream_answers_probes_and_delivers_no_frames() {
    let (mut rig, tag) = (Rig::new(2), Tag(1));
    rig.admit_as(tag, Authenticated { stream: None, ..authenticated(PeerId(1), tag) });
    assert_eq!((rig.receive(tag, &frame()), rig.dropped(Loss::BadFrame)), (0, 1));
    let mut probe = RECORDS_FOLLOW.to_vec();
    Record::Padding(9).emit(&mut probe);
    rig.land(origin(tag), tag, &probe, request(0));
    let both = Record::Acknowledgement(Acknowledgement { count: 2, ..Acknowledgement::default() });
    assert_eq!(Record::take(&mut &rig.mock.0.borrow().last_reply[..]), Ok(both));
}

#[test]
fn another_connections_tag_ends_only_the_connection_on_which_it_arrived() {
    let (mut rig, victim, forger) = (Rig::new(2), Tag(1), Tag(2));
    rig.admit(victim);
    rig.admit_from(PeerId(2), forger);
    rig.land(origin(forger), victim, &frame(), request(0));
    assert_eq!(rig.dropped(Loss::UnknownConnection), 1, "a forged tag was accepted");
    let reports = rig.reports();
    assert!(
        matches!(reports[..], [Report::Ended(id, Some(Goodbye::Forged))] if id == connection(forger))
    );
    assert_eq!([victim, forger].map(|tag| rig.receive(tag, &frame())), [1, 0]);
}

#[test]
fn connections_whose_replies_never_complete_are_ended_once_another_needs_a_buffer() {
    let mut rig = Rig::new(2);
    let ended_within_two_seconds = |rig: &mut Rig| {
        rig.wait(Duration::from_secs(2));
        rig.reports().iter().filter(|report| matches!(report, Report::Ended(..))).count()
    };
    rig.mock.0.borrow_mut().replies_to_lose = PEERS;
    for tag in 0..PEERS {
        rig.admit(Tag(tag.into()));
    }
    assert_eq!(ended_within_two_seconds(&mut rig), 0);
    rig.admit(Tag(PEERS.into()));
    assert_eq!(
        ended_within_two_seconds(&mut rig),
        usize::from(PEERS),
        "the reply buffers stay lost"
    );
}

/// Closes a connection, and returns whether the worker then asks for a rebuild.
fn close(rig: &mut Rig, tag: Tag) -> bool {
    rig.order(Order::Drain(connection(tag), tag));
    rig.run();
    rig.reports().iter().any(|report| matches!(report, Report::Leaking(_)))
}

#[test]
fn strangers_that_connect_and_close_cause_a_rebuild_only_if_no_message_arrives() {
    let mut rig = Rig::new(2);
    rig.admit(Tag(1));
    let stranger = |rig: &mut Rig| {
        rig.accept(Tag(2));
        close(rig, Tag(2))
    };
    for _ in 0..5 {
        rig.receive(Tag(1), &frame());
        rig.now += Duration::from_secs(1);
        assert!((0..2 * RECEIVE_BUFFERS).all(|_| !stranger(&mut rig)));
    }
    rig.now += Duration::from_secs(2);
    assert!(stranger(&mut rig));
}

#[test]
fn the_closes_of_streams_count_towards_a_rebuild_and_those_of_pings_do_not() {
    for is_ping in [true, false] {
        let mut rig = Rig::new(2);
        let tags: Vec<_> = (0..RECEIVE_BUFFERS).map(Tag).collect();
        for &tag in &tags {
            let mut opened = authenticated(PeerId(1), tag);
            opened.stream.take_if(|_| is_ping);
            rig.admit_as(tag, opened);
        }
        assert_eq!(tags.iter().any(|&tag| close(&mut rig, tag)), !is_ping);
    }
}
