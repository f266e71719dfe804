//! A worker in Ethernet mode.

use std::sync::Arc;
use std::time::Instant;

use etherparse::{PacketBuilder, VlanId};

use super::rig::Rig;
use crate::packet::{EthernetHeader, Offload, Offloads};
use crate::rail::PeerId;
use crate::wire::{self, Tag};
use crate::worker::{BusyPoll, Fdb, Forwarding, Loss, Order, Tuning};

const OURS: [u8; 6] = [2, 0, 0, 0, 0, 1];
const THEIRS: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// A worker whose device has an MTU of 1500 and no offloads. Peers 1 and 2 have inbound
/// connections, with their numbers as tags.
fn rig(slots: u16) -> Rig {
    let mut rig = Rig::with(slots, Forwarding::new(Some(Arc::new(Fdb::new(7, Instant::now())))));
    let (offloads, busy_poll, underlay) = (Offloads::NONE, BusyPoll::Auto, Vec::new());
    rig.order(Order::Configure(Tuning {
        source_check: true,
        offloads,
        merges: offloads,
        mtu: 1500,
        busy_poll,
        underlay,
    }));
    for n in [1, 2] {
        rig.admit_from(PeerId(n.into()), Tag(n));
    }
    rig.run();
    rig
}

/// A frame that is not IP.
fn frame(to: [u8; 6], from: [u8; 6], payload: &[u8]) -> Vec<u8> {
    [&to[..], &from, b"\x88\xb5", payload].concat()
}

/// A datagram for us in VLAN 5, which may not be fragmented.
fn tagged(payload: usize) -> Vec<u8> {
    let headers = PacketBuilder::ethernet2(THEIRS, OURS).single_vlan(VlanId::try_new(5).unwrap());
    let (headers, mut frame) = (headers.ipv4([10, 0, 0, 2], [10, 0, 0, 1], 64), Vec::new());
    headers.udp(1, 2).write(&mut frame, &vec![0; payload]).unwrap();
    frame
}

/// What is written to the device when a peer sends this frame.
fn deliver(rig: &mut Rig, peer: u32, frame: &[u8], offload: Offload) -> Vec<Vec<u8>> {
    rig.writes_for(Tag(peer), &[&wire::frame_header(frame.len(), offload)[..], frame].concat())
}

fn learn_from(rig: &mut Rig, peer: u32) {
    assert_eq!(deliver(rig, peer, &frame(OURS, THEIRS, b"hello"), Offload::default()).len(), 1);
}

/// The frames that have been posted, each with its peer.
fn sent(rig: &Rig) -> Vec<(u32, Vec<u8>)> {
    let mut all = Vec::new();
    for mut message in rig.messages() {
        let (Tag(peer), mut frames) = Tag::parse(&mut message).unwrap();
        while let Ok(mut frame) = wire::take_frame(&mut frames) {
            all.push((peer, frame.packet().to_vec()));
        }
    }
    all
}

/// The peers that a frame from the device goes to.
fn recipients(rig: &mut Rig, to: [u8; 6], from: [u8; 6]) -> Vec<u32> {
    rig.offer_frame(frame(to, from, b"hello"));
    rig.run();
    rig.complete();
    sent(rig).into_iter().map(|(peer, _)| peer).collect()
}

#[test]
fn a_frame_goes_to_the_peer_that_last_sent_from_its_destination_or_is_flooded() {
    let mut rig = rig(128);
    let everyone = recipients(&mut rig, [0xff; 6], OURS);
    assert_eq!((everyone.len(), &recipients(&mut rig, THEIRS, OURS)), (17, &everyone));
    for peer in [1, 2] {
        learn_from(&mut rig, peer);
        assert_eq!(recipients(&mut rig, THEIRS, OURS), [peer]);
    }
    // The address moves to this host.
    recipients(&mut rig, [0xff; 6], THEIRS);
    assert_eq!(recipients(&mut rig, THEIRS, OURS), everyone);

    learn_from(&mut rig, 2);
    rig.order(Order::RemovePeer(PeerId(2), [192, 0, 2, 2].into()));
    assert_eq!(recipients(&mut rig, THEIRS, OURS).len(), 16);
}

#[test]
fn frames_for_a_learned_address_do_not_overtake_those_that_were_flooded() {
    let mut rig = rig(2);
    // Each frame needs a message of its own, so all but two stay in the broadcast log.
    let offer = |rig: &Rig, number| rig.offer_frame(frame(THEIRS, OURS, &vec![number; 40_000]));
    for number in 0..5 {
        offer(&rig, number);
    }
    rig.run();
    learn_from(&mut rig, 1);
    offer(&rig, 5);
    while rig.complete() > 0 {
        rig.run();
    }
    let to_first = |rig: &Rig| {
        let frames = sent(rig).into_iter().filter(|(peer, _)| *peer == 1);
        frames.map(|(_, frame)| frame[14]).collect::<Vec<_>>()
    };
    assert_eq!(to_first(&rig), [0, 1, 2, 3, 4, 5]);

    // The order also holds within one round, as when another worker learns the address between two
    // frames.
    rig.offer_frame(frame([2, 0, 0, 0, 0, 3], OURS, &[6]));
    rig.offer_frame(frame(THEIRS, OURS, &[7]));
    rig.run();
    while rig.complete() > 0 {
        rig.run();
    }
    assert_eq!(to_first(&rig), [6, 7]);
}

#[test]
fn a_frame_that_is_too_big_is_counted_and_if_it_is_ip_gets_an_error_in_its_own_vlan() {
    let mut rig = rig(128);
    let mut writes = |frame: &[u8]| deliver(&mut rig, 1, frame, Offload::default()).len();
    let taken = [frame(OURS, THEIRS, &[0; 1500]), frame([1; 6], THEIRS, &[0; 9000]), tagged(1472)];
    assert_eq!(taken.map(|frame| writes(&frame)), [1; 3]);
    let refused = [frame(OURS, THEIRS, &[0; 1501]), tagged(1473), vec![2; 13]];
    assert_eq!(refused.map(|frame| writes(&frame)), [0; 3]);
    assert_eq!([Loss::TooBig, Loss::BadFrame].map(|it| rig.dropped(it)), [2, 1]);

    let [(1, error)] = &sent(&rig)[..] else { panic!("one error, for the sender") };
    let header = EthernetHeader::of(error).unwrap();
    assert_eq!((header.destination.0, header.source.0, header.vlan), (THEIRS, OURS, 5));
    assert_eq!((&error[38..40], &error[44..46]), (&[3, 4][..], &1500_u16.to_be_bytes()[..]));
}

#[test]
fn a_tagged_super_packet_is_judged_and_divided_by_its_segments() {
    let (mut rig, whole) = (rig(128), tagged(3000));
    let of_size = |size| Offload::from_fields(1, 5, [size, 38, 6]).unwrap();
    let segments = deliver(&mut rig, 1, &whole, of_size(1472));
    assert_eq!(segments.iter().map(Vec::len).collect::<Vec<_>>(), [1518, 1518, 102]);
    assert_eq!(segments[0][..22], tagged(1472)[..22]);
    assert_eq!(
        (deliver(&mut rig, 1, &whole, of_size(1473)).len(), rig.dropped(Loss::TooBig)),
        (0, 1)
    );
}
