//! Tests that segmenting a merged packet gives back the original packets.

use proptest::prelude::*;

use super::samples::{build, unfinish};
use super::{Checksum, Mode, Offload, Offloads, finish_checksum, merge, segment};

const ETHERNET_WITH_VLAN: &[u8] = b"\x02\0\0\0\0\x01\x02\0\0\0\0\x02\x81\0\0\x07";

type Packet = (Vec<u8>, Offload);

#[derive(Clone, Copy, Debug)]
struct Kind {
    mode: Mode,
    v6: bool,
    udp: bool,
    is_unfinished: bool,
}

fn kinds() -> impl Strategy<Value = Kind> {
    any::<[bool; 4]>().prop_map(|[is_ip, v6, udp, is_unfinished]| Kind {
        mode: if is_ip { Mode::Ip } else { Mode::Ethernet },
        v6,
        udp,
        is_unfinished,
    })
}

/// Consecutive packets of one flow, with payloads of these sizes.
fn flow(Kind { mode, v6, udp, is_unfinished }: Kind, sizes: &[usize]) -> Vec<Packet> {
    let mut before = 0;
    let packet = |(index, &size)| {
        let payload: Vec<_> = (0..=250).cycle().skip(index).take(size).collect();
        // `build` sets CWR on packet 0, and a packet with CWR is never merged.
        let number = u16::try_from(index + 1).unwrap();
        let mut packet = build(v6, udp, number, before, index + 1 == sizes.len(), &payload);
        before += size;
        let mut checksum = is_unfinished.then(|| unfinish(&mut packet, v6, udp));
        if mode == Mode::Ethernet {
            let header = [ETHERNET_WITH_VLAN, if v6 { b"\x86\xdd" } else { b"\x08\0" }].concat();
            checksum = checksum.map(|it| Checksum { start: it.start + 18, ..it });
            packet.splice(..0, header);
        }
        (packet, Offload { checksum, segments: None })
    };
    sizes.iter().enumerate().map(packet).collect()
}

/// The writes to a device that these packets become, each with the number of packets in it.
fn writes(mode: Mode, offloads: Offloads, mut packets: &[Packet]) -> Vec<(Packet, usize)> {
    let mut writes = Vec::new();
    while let [first, following @ ..] = packets {
        let (views, mut run) = (following.iter().map(|it| (&it.0[..], it.1)), Vec::new());
        let merged = merge(mode, offloads, (&first.0, first.1), views, &mut run);
        let followers = merged.map_or(0, |merged| merged.followers.into());
        let bytes: usize = following[..followers].iter().map(|it| it.0.len()).sum();
        assert_eq!(merged.map_or(0, |merged| merged.follower_bytes), bytes);
        writes.push((merged.map_or(first.clone(), |it| (run, it.offload)), 1 + followers));
        packets = &following[followers..];
    }
    writes
}

fn runs(kind: Kind, offloads: Offloads, sizes: &[usize]) -> Vec<usize> {
    writes(kind.mode, offloads, &flow(kind, sizes)).into_iter().map(|it| it.1).collect()
}

/// The packets that a next hop gets.
fn on_the_wire(mode: Mode, packets: impl IntoIterator<Item = Packet>) -> Vec<Vec<u8>> {
    let mut wire = Vec::new();
    for (mut packet, offload) in packets {
        if let Some(segments) = offload.segments {
            let (header, whole) = mode.split(&packet).unwrap();
            let checksum = offload.after(header.len()).checksum.unwrap();
            let emit = |it: &[u8]| wire.push(it.to_vec());
            segment(whole, checksum, segments, &mut header.to_vec(), emit).unwrap();
        } else {
            if let Some(checksum) = offload.checksum {
                finish_checksum(&mut packet, checksum).unwrap();
            }
            wire.push(packet);
        }
    }
    wire
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..crate::seeded() })]

    #[test]
    fn whatever_differs_between_packets_the_next_hop_gets_each_as_it_was_sent(
        kind in kinds(),
        sizes in prop::collection::vec(prop_oneof![9 => Just(40usize), 1 => 0..80usize], 2..8),
        (victim, byte, bit) in any::<(prop::sample::Index, prop::sample::Index, u8)>(),
        repairs_checksums: bool,
    ) {
        let mut packets = flow(kind, &sizes);
        let victim = victim.index(packets.len());
        let packet = &mut packets[victim].0;
        let at = byte.index(packet.len());
        packet[at] ^= 1 << (bit % 8);
        // Without this, the bad checksum alone would prevent the merge after most changes to a
        // header.
        if repairs_checksums && !kind.v6 {
            let ip = &mut packet[if kind.mode == Mode::Ip { 0 } else { 18 }..][..20];
            ip[10..12].fill(0);
            finish_checksum(ip, Checksum { start: 0, offset: 10 }).unwrap();
        }

        let written = writes(kind.mode, Offloads::ALL, &packets).into_iter().map(|it| it.0);
        prop_assert_eq!(on_the_wire(kind.mode, written), on_the_wire(kind.mode, packets));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_run_ends_only_at_a_change_of_size_or_a_limit(kind in kinds()) {
        let runs = |sizes: &[usize]| runs(kind, Offloads::ALL, sizes);
        prop_assert_eq!(runs(&[100, 100, 60, 60, 60, 100, 0, 0]), [3, 2, 1, 1, 1]);
        prop_assert_eq!(runs(&[8; 130]), [64, 64, 2]);
        prop_assert_eq!(runs(&[7, 7]).len(), if kind.udp { 1 } else { 2 });
        prop_assert_eq!(runs(&[1400; 50]), [46, 4]);
    }

    #[test]
    fn a_device_is_given_only_the_runs_that_it_takes(kind in kinds()) {
        prop_assert_eq!(runs(kind, Offloads::NONE, &[9, 9]), [1, 1]);
        prop_assert_eq!(runs(kind, Offloads::TCP, &[9, 9]).len(), if kind.udp { 2 } else { 1 });
    }
}

#[test]
fn datagrams_that_have_no_checksum_are_not_given_one() {
    let kind = Kind { mode: Mode::Ip, v6: false, udp: true, is_unfinished: false };
    let mut packets = flow(kind, &[2, 2]);
    // Move the checksum into the payload. The checksum field is then zero, and the sum is still
    // right.
    for (packet, _) in &mut packets {
        packet[26..].fill(0);
        unfinish(packet, false, true);
        finish_checksum(packet, Checksum { start: 20, offset: 6 }).unwrap();
        packet[26..].rotate_left(2);
    }
    assert_eq!(writes(Mode::Ip, Offloads::ALL, &packets).len(), 2);
}

#[test]
fn multicast_is_not_merged() {
    let kind = Kind { mode: Mode::Ip, v6: true, udp: true, is_unfinished: false };
    for (first_byte, expected) in [(0xfc, 1), (0xff, 2)] {
        let mut packets = flow(kind, &[9, 9]);
        for (packet, offload) in &mut packets {
            packet[24] = first_byte;
            offload.checksum = Some(unfinish(packet, true, true));
        }
        assert_eq!(writes(Mode::Ip, Offloads::ALL, &packets).len(), expected);
    }
}
