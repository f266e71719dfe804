//! A worker that receives messages: their order across connections, merging and segmentation.

use super::rig::Rig;
use crate::packet::{Checksum, Offload, Offloads, Protocol, Segments};
use crate::wire::{Tag, frame_header};
use crate::worker::{BusyPoll, Loss, Order, Tuning};

#[test]
fn an_old_connection_delivers_only_until_its_successor_has() {
    let mut rig = Rig::new(2);
    let (old, new, frame) = (Tag(1), Tag(2), super_packet(20, 100, 100));
    rig.admit(old);
    rig.admit(new);
    let writes = [old, new, old, new].map(|tag| rig.receive(tag, &frame));
    assert_eq!(writes, [1, 1, 0, 1], "a packet arrived after a later one");
    assert_eq!(rig.dropped(Loss::Superseded), 1);
}

/// A frame with a TCP super-packet whose IP header claims to be `header` bytes long.
fn super_packet(header: u16, payload: usize, segment: u16) -> Vec<u8> {
    let mut packet = Vec::new();
    let headers = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 1, 0, 1], 64);
    headers.tcp(1, 2, 0, 0).write(&mut packet, &vec![0; payload]).unwrap();
    packet.splice(20..20, vec![0; usize::from(header) - 20]);
    let size = segment.try_into().unwrap();
    let offload = Offload {
        checksum: Some(Checksum { start: header, offset: 16 }),
        segments: Some(Segments { protocol: Protocol::Tcp4, ecn: false, size, tunnel: None }),
    };
    [&frame_header(packet.len(), offload)[..], &packet].concat()
}

/// Makes a worker receive two messages with these frames. Returns the number of writes for each
/// message, and how many of its frames were dropped as `bad_offload`.
fn receive_twice(offloads: Offloads, frames: &[u8]) -> (usize, u64) {
    let mut rig = Rig::new(2);
    rig.admit(Tag(7));
    let tuning = Tuning {
        offloads,
        merges: offloads,
        mtu: u16::MAX,
        busy_poll: BusyPoll::Auto,
        underlay: Vec::new(),
        source_check: true,
    };
    rig.order(Order::Configure(tuning));
    let written = rig.receive(Tag(7), frames);
    assert_eq!(rig.receive(Tag(7), frames), written, "each message has a limit of its own");
    (written, rig.dropped(Loss::BadOffload) / 2)
}

#[test]
fn a_run_takes_one_write_and_the_frames_around_it_are_still_delivered() {
    let datagram = |id| {
        let mut ip = etherparse::Ipv4Header::new(0, 64, 17.into(), [1; 4], [2; 4]).unwrap();
        ip.identification = id;
        let ip = etherparse::IpHeaders::Ipv4(ip, etherparse::Ipv4Extensions::default());
        let mut frame = frame_header(32, Offload::default()).to_vec();
        etherparse::PacketBuilder::ip(ip).udp(1, 2).write(&mut frame, b"data").unwrap();
        frame
    };
    let frames = [9, 1, 2, 3, 9, 4, 5].map(datagram).concat();
    assert_eq!(receive_twice(Offloads::ALL, &frames), (4, 0));
    assert_eq!(receive_twice(Offloads::NONE, &frames), (7, 0));
}

#[test]
fn the_smallest_segments_that_linux_sends_all_arrive() {
    assert_eq!(receive_twice(Offloads::NONE, &super_packet(20, 65_488, 8)), (8186, 0));
    assert_eq!(receive_twice(Offloads::NONE, &super_packet(20, 64, 8).repeat(512)), (4096, 0));
}

#[test]
fn a_message_cannot_ask_for_unbounded_segmentation() {
    for offloads in [Offloads::NONE, Offloads::TCP] {
        let outcome = receive_twice(offloads, &super_packet(20, 65_000, 1));
        assert_eq!(outcome, (0, 1), "segments of one byte, with {offloads:?}");
    }
    // The limit applies to the whole message, and a small frame after the dropped ones still
    // arrives.
    let frames = [super_packet(20, 2000, 1).repeat(30), super_packet(20, 100, 50)].concat();
    assert_eq!(receive_twice(Offloads::NONE, &frames), (8002, 26));
    // These segments are few enough, but each would have a copy of an enormous header.
    assert_eq!(receive_twice(Offloads::NONE, &super_packet(60_000, 5000, 1)), (0, 1));
}
