//! One fuzz target for each kind of input that ibtun reads from outside. Each check must hold for
//! any bytes.

mod handshake;

use std::path::Path;
use std::time::Instant;

use ibtun::api::Request;
use ibtun::config::{self, Settings};
use ibtun::control::{Action, Link, Membership};
use ibtun::packet::{self, IcmpReason, Offload, VIRTIO_HEADER};
use ibtun::rail::{ConnId, FabricEvent, FabricKind, RailId};
use ibtun::rail::{RailInfo, RailState};
use ibtun::wire::{self, Datagram, FRAME_HEADER, Hello, Reply, Tag};

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub examples: &'static [&'static [u8]],
}

pub const TARGETS: [Target; 13] = [
    Target {
        name: "sealed",
        check: handshake::sealed,
        examples: &[b"some ciphertext.an authenticator\0\0\0\0\0\x01\0\x80"],
    },
    Target {
        name: "request",
        check: request,
        examples: &[
            b"IBTN\x03\x03\x12\x93\0\0\0\0\0\0\xff\xf0\0\x01\0\0",
            b"IBTN\x03\0\0\0tag!\0\0\xff\xf0",
        ],
    },
    Target {
        name: "flights",
        check: handshake::flights,
        examples: &[
            b"\0\0\x01\0\x02\x10",
            b"\0\x01\x01\0\x05\x01\0\x14",
            b"\x01\0\0\x16\x03\x01\0\x04\x01\0\0\0",
            b"\x01\x01\x01\0\x02\x01",
            b"\x02\x02\x01\x01\0\x55",
            b"\x02\x03\x01\0\x20",
        ],
    },
    Target {
        name: "replies",
        check: handshake::replies,
        examples: &[b"\x03\0\x02\0\x01\x01\0\x06a part", b"\x02\0\x08a flight\x06\0\x02\x03\x14"],
    },
    Target {
        name: "credentials",
        check: handshake::credentials,
        examples: &[
            b"\0\x01\0\x60A",
            b"\x01\x01\0\x60A",
            b"\x02\x01\x01\0A",
            b"\x03\x01\0\x30A",
            b"\x02\0-----BEGIN CERTIFICATE-----\nMAMCAQE=\n-----END CERTIFICATE-----\n",
        ],
    },
    Target {
        name: "framing",
        check: framing,
        examples: &[b"tag!\0\0\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0one\
              \0\0\0\x03\x01\x01\0\x02\0\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0two"],
    },
    Target {
        name: "records",
        check: handshake::records,
        examples: &[
            b"\x02\0\x08a flight\x03\0\x02\0\x02",
            b"\x04\0\x0aa number..\x77\0\x01?\x05\0\x08a number\x06\0\x02\x02\0",
        ],
    },
    Target {
        name: "virtio",
        check: virtio,
        examples: &[b"\x01\x81\x28\0\xa8\x05\x14\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
              \x45\0\0\x14\0\0\0\0\x40\x06\0\0\x0a\0\0\x01\x0a\0\0\x02"],
    },
    Target {
        name: "segmentation",
        check: segmentation,
        examples: &[
            b"\x01\x01\0\0\x04\0\x14\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
              \x45\0\0\x32\0\0\0\0\x40\x06\0\0\x0a\0\0\x01\x0a\0\0\x02\
              \0\x01\0\x02seq!ack!\x50\x19\x01\0\0\0\0\0ten bytes!",
            b"\x01\x05\0\0\x04\0\x28\0\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
              \x60\0\0\0\0\x12\x11\x40source..address.destination.addr\
              \0\x01\0\x02\0\x12\0\0ten bytes!",
            b"\x09\x25\0\0\x04\0\x30\0\x06\0\0\0\0\0\0\0\0\0\0\0\x14\0\x1c\0\
              \x45\0\0\x42\0\0\0\0\x40\x11\0\0\x0a\0\0\x01\x0a\0\0\x02\0\x01\0\x02\0\x2e\0\0\
              \x45\0\0\x26\0\0\0\0\x40\x11\0\0\x0b\0\0\x01\x0b\0\0\x02\0\x01\0\x02\0\x12\0\0ten bytes!",
        ],
    },
    Target {
        name: "control",
        check: control,
        examples: &[
            br#"{"set_link":{"changes":[["local","::1"],["address","10.0.0.1/8"],["tos","0x1"]],"up":true}}"#,
            br#"{"add_neighbour":{"address":"10.9.0.2","endpoint":"192.0.2.2:9","replace":true}}"#,
            br#"{"local":"192.0.2.1","fabric":"tcp","mtu":1500,"offload":false,"address":["fd00::1/64"]}"#,
        ],
    },
    Target {
        name: "discovery",
        check: discovery,
        examples: &[
            b"IBTD\x01\x01\x02\x03\0\0\0\0\0\0\0\x01a stamp.a check.\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
            b"IBTD\x01\x02\x01\x03\0\0\0\0\0\0\0\x01a stamp.a check.\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0one address here",
        ],
    },
    Target {
        name: "icmp",
        check: icmp,
        examples: &[
            b"\x01\x01\0\0\x04\0\x14\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
              \x45\0\0\x32\0\0\x40\0\x40\x06\0\0\x0a\0\0\x01\x0a\0\0\x02\
              \0\x01\0\x02seq!ack!\x50\x19\x01\0\0\0\0\0ten bytes!",
            b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
              \x60\0\0\0\0\x08\x3a\x40source..address.destination.addr\x80\0\0\0ping",
        ],
    },
    Target {
        name: "config",
        check: config_file,
        examples: &[b"local = '192.0.2.1'\naddress = ['10.9.0.1/24']\nmtu = 9000\ndiscover = true\n\
            allow = '192.0.2.0/24'\n[neigh]\n'10.9.0.2' = '192.0.2.2'\n[route]\ndefault = '10.9.0.2'"],
    },
];

/// A link with one rail, which is up.
fn new_link(now: Instant) -> Link {
    let config = DEFAULTS.with(Settings::config);
    let (mut link, endpoint) = (Link::new(config, 0, now), config.local);
    let (subnet, fabric, state) = (endpoint.ip().into(), FabricKind::Tcp, RailState::Up);
    let rail = RailInfo { endpoint, subnet, fabric, is_standby: false, speed: 1, state };
    link.set_rail(RailId::default(), Some(rail), now);
    link
}

/// A request or a reply that parses survives a round trip, and a link accepts only a matching
/// request from its one neighbour.
fn request(bytes: &[u8]) {
    let hello = Hello::parse(bytes).inspect(|&hello| {
        assert_eq!(Hello::parse(&hello.emit()), Ok(hello));
    });
    if let Ok(reply) = Reply::parse(bytes) {
        assert_eq!(Reply::parse(&reply.emit()), Ok(reply));
    }
    let (now, peer) = (Instant::now(), [192, 0, 2, 2].into());
    let mut link = new_link(now);
    link.set_neighbour(
        [10, 9, 0, 2].into(),
        Some(std::net::SocketAddr::from((peer, 4755)).into()),
        now,
    )
    .unwrap();
    link.set_up(true, now);
    link.handle_event(FabricEvent::Request(ConnId::inbound(0), peer, bytes.into()), now);
    let accepted =
        std::iter::from_fn(|| link.next_action()).any(|it| matches!(it, Action::Accept(..)));
    let belongs = |it: Hello| {
        (it.port, it.network_id, it.mode) == (4755, 0, packet::Mode::Ip)
            && it.offers_our_version()
            && !it.uses_tls
    };
    assert_eq!(accepted, hello.is_ok_and(belongs));
}

thread_local!(static DEFAULTS: Settings = Settings::default());

/// Frames are contiguous within the message, and their packets come out unchanged.
fn framing(bytes: &[u8]) {
    let mut message = bytes.to_vec();
    let Ok((_, mut frames)) = Tag::parse(&mut message) else { return };
    let (whole, mut taken, mut at) = (wire::count_frames(frames), 0, wire::MESSAGE_HEADER);
    while let Ok(frame) = wire::take_frame(&mut frames) {
        let packet = &frame.into_virtio()[VIRTIO_HEADER..];
        assert!(!packet.is_empty() && bytes[at + FRAME_HEADER..].starts_with(packet));
        (taken, at) = (taken + 1, at + FRAME_HEADER + packet.len());
    }
    assert!(taken <= whole);
}

/// A virtio-net header has the same meaning after it has crossed the wire.
fn virtio(bytes: &[u8]) {
    let Some((header, packet)) = bytes.split_first_chunk() else { return };
    let (Ok(offload), Ok(_)) = (Offload::parse(*header), packet::addresses(packet)) else {
        return;
    };
    let mut sent = [&wire::frame_header(packet.len(), offload), packet].concat();
    let Ok(frame) = wire::take_frame(&mut &mut sent[..]) else {
        return assert!(packet.len() > wire::MAX_PACKET);
    };
    let (header, received) = frame.into_virtio().split_first_chunk().unwrap();
    assert_eq!((Offload::parse(*header), received), (Ok(offload), packet));
}

/// Segments are no larger than their packet, and together contain each payload byte once.
fn segmentation(bytes: &[u8]) {
    let Some((header, packet)) = bytes.split_first_chunk() else { return };
    let Ok(Offload { checksum: Some(checksum), segments }) = Offload::parse(*header) else {
        return;
    };
    let Some(segments) = segments else {
        let fits = usize::from(checksum.start) + usize::from(checksum.offset) + 2 <= packet.len();
        return assert_eq!(packet::finish_checksum(&mut packet.to_vec(), checksum).is_ok(), fits);
    };
    let mut lengths = Vec::new();
    let each = |segment: &[u8]| lengths.push(segment.len());
    let divided = packet::segment(packet, checksum, segments, &mut Vec::new(), each);
    assert!(lengths.iter().all(|&len| len <= packet.len()));
    if let (Ok(()), [first, _, ..]) = (divided, &lengths[..]) {
        let headers = first - usize::from(segments.size.get());
        assert_eq!(lengths.iter().map(|len| len - headers).sum::<usize>(), packet.len() - headers);
    }
}

/// A request or saved settings give either a one-line error, or settings that survive a round trip.
fn control(bytes: &[u8]) {
    let settings = match serde_json::from_slice(bytes) {
        Ok(Request::SetLink { changes, .. }) => DEFAULTS.with(|defaults| defaults.with(&changes)),
        Ok(request) => {
            let again = serde_json::from_value(serde_json::json!(request));
            return assert_eq!(again.ok(), Some(request));
        }
        Err(_) => match serde_json::from_slice(bytes) {
            Ok(saved) => Ok(saved),
            Err(_) => return,
        },
    };
    match settings.and_then(|settings| settings.changed(&Vec::new())) {
        Ok(settings) => {
            let again = serde_json::from_value(serde_json::json!(settings));
            assert_eq!(again.ok(), Some(settings));
        }
        Err(error) => assert!(!error.to_string().contains('\n')),
    }
}

/// A datagram that parses survives a round trip, and an unsolicited one creates no peer or
/// neighbour.
fn discovery(bytes: &[u8]) {
    let (now, from) = (Instant::now(), ([192, 0, 2, 2], 4755).into());
    if let Ok(datagram) = Datagram::parse(bytes) {
        assert_eq!(Datagram::parse(&datagram.emit(from, None)), Ok(datagram));
    }
    let mut link = new_link(now);
    let membership = Membership { discover: true, seeds: vec![from], ..Membership::default() };
    link.set_membership(membership, now);
    link.set_up(true, now);
    link.handle_datagram(from, DEFAULTS.with(Settings::endpoint), bytes, now);
    assert_eq!((link.peers().count(), link.neighbours(now).count()), (0, 0));
    assert!(std::iter::from_fn(|| link.next_datagram()).all(|datagram| datagram.to == Some(from)));
}

/// An ICMP error goes back to the packet's source, and never causes another ICMP error.
fn icmp(bytes: &[u8]) {
    let Some((header, packet)) = bytes.split_first_chunk() else { return };
    let too_big = packet::too_big(packet, Offload::parse(*header).unwrap_or_default(), 40);
    assert!(too_big.is_none() || packet.len() > 40);
    if let Some(error) =
        packet::build_icmp_error(packet, too_big.unwrap_or(IcmpReason::Unreachable))
    {
        assert_eq!(
            packet::addresses(&error),
            packet::addresses(packet).map(|(from, to)| (to, from))
        );
        assert_eq!(packet::build_icmp_error(&error, IcmpReason::Unreachable), None);
    }
}

/// A config file gives either a one-line error, or settings that survive a round trip.
fn config_file(bytes: &[u8]) {
    let read = |text: &str| config::file::parse(text, Path::new("/a.toml"));
    match read(&String::from_utf8_lossy(bytes)) {
        Ok(saved) => assert_eq!(read(&config::file::write(&saved).unwrap()), Ok(saved)),
        Err(failure) => assert!(!failure.message.contains('\n'), "{failure}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::TARGETS;

    proptest! {
        #![proptest_config(Config {
            cases: 1000,
            rng_seed: RngSeed::Fixed(4755),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn every_check_holds_for_damaged_examples(
            damage in prop::collection::vec((any::<Index>(), 0..=u8::MAX), 0..4),
            cut: Option<Index>,
        ) {
            for target in &TARGETS {
                for mut bytes in target.examples.iter().map(|example| example.to_vec()) {
                    for (place, byte) in &damage {
                        *place.get_mut(&mut bytes) = *byte;
                    }
                    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
                    (target.check)(&bytes);
                }
            }
        }
    }
}
