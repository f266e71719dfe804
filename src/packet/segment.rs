//! Checksums and segmentation in software, for a device that lacks those offloads.

use etherparse::checksum::Sum16BitWords;
use etherparse::{Ipv4Header, Ipv6Header, TcpHeader, UdpHeader};

use super::offload::UDP_CHECKSUM;
use super::{Checksum, Malformed, Protocol, Segments, TunnelLayout};

/// Completes a checksum that so far covers only the pseudo-header.
pub fn finish_checksum(packet: &mut [u8], checksum: Checksum) -> Result<(), Malformed> {
    let covered = packet.get_mut(usize::from(checksum.start)..).ok_or(Malformed)?;
    let sum = Sum16BitWords::new().add_slice(covered).to_ones_complement_with_no_zero();
    put(covered, usize::from(checksum.offset), &sum.to_ne_bytes())
}

/// Divides a super-packet, and calls `emit` with each segment, complete with headers and checksums.
///
/// Each segment is built at the end of `scratch`. Whatever `scratch` holds on entry is passed to
/// `emit` as a prefix of every segment.
pub fn segment(
    packet: &[u8],
    checksum: Checksum,
    segments: Segments,
    scratch: &mut Vec<u8>,
    mut emit: impl FnMut(&[u8]),
) -> Result<(), Malformed> {
    let start = usize::from(checksum.start);
    let (network, rest) = packet.split_at_checked(start).ok_or(Malformed)?;
    let (transport, payload) = TransportHeader::parse(rest, segments.protocol)?;
    let headers = packet.get(..packet.len() - payload.len()).ok_or(Malformed)?;
    if network.is_empty() || payload.is_empty() {
        return Err(Malformed);
    }

    let tunnel = segments
        .tunnel
        .map(|it| TunnelLayout::of(packet, checksum, segments).map(|at| (it, at)))
        .transpose()?;

    let prefix = scratch.len();
    let size = usize::from(segments.size.get());
    for (number, chunk) in (0..=u16::MAX).zip(payload.chunks(size)) {
        scratch.truncate(prefix);
        scratch.extend_from_slice(headers);
        scratch.extend_from_slice(chunk);
        let out = scratch.get_mut(prefix..).ok_or(Malformed)?;
        rewrite_ip(out, number)?;
        let before = usize::from(number) * size;
        let last = before + chunk.len() == payload.len();
        transport.rewrite(out.get_mut(start..).ok_or(Malformed)?, rest.len(), before, last)?;
        if let Some((tunnel, layout)) = tunnel {
            rewrite_ip(out.get_mut(layout.inner_ip..).ok_or(Malformed)?, number)?;
            let whole = packet.len() - layout.outer_udp;
            rewrite_outer_udp(
                out,
                layout.outer_udp,
                whole,
                tunnel.has_checksum.then_some(checksum),
            )?;
        }
        finish_checksum(out, checksum)?;
        emit(scratch);
    }
    Ok(())
}

/// Updates the UDP header at `at`, which belongs to the tunnel around a segment. `whole` is the
/// super-packet's length from that header on. `inner` is the segment's own partial checksum, or `None` if the
/// tunnel has no checksums.
fn rewrite_outer_udp(
    segment: &mut [u8],
    at: usize,
    whole: usize,
    inner: Option<Checksum>,
) -> Result<(), Malformed> {
    let datagram = segment.get_mut(at..).ok_or(Malformed)?;
    let (header, _) = TransportHeader::parse(datagram, Protocol::Udp)?;
    header.rewrite(datagram, whole, 0, false)?;
    let Some(inner) = inner else { return put(datagram, UDP_CHECKSUM, &[0; 2]) };
    // The outer checksum covers the inner segment too. Once the inner checksum is complete, that segment
    // adds up to the complement of its partial checksum, so the payload need not be read for the outer one.
    let (headers, covered) = segment.split_at_checked(inner.start.into()).ok_or(Malformed)?;
    let partial =
        covered.get(inner.offset.into()..).and_then(<[u8]>::first_chunk).ok_or(Malformed)?;
    let headers = headers.get(at..).ok_or(Malformed)?;
    let rest = (!u16::from_ne_bytes(*partial)).to_ne_bytes();
    // A sum that begins at an odd offset counts with its bytes swapped.
    let rest = if headers.len() % 2 == 0 { rest } else { [rest[1], rest[0]] };
    let sum = Sum16BitWords::new().add_slice(headers).add_2bytes(rest);
    put(segment, at + UDP_CHECKSUM, &sum.to_ones_complement_with_no_zero().to_ne_bytes())
}

enum TransportHeader {
    Tcp(TcpHeader),
    Udp(UdpHeader),
}

impl TransportHeader {
    fn parse(bytes: &[u8], protocol: Protocol) -> Result<(Self, &[u8]), Malformed> {
        if protocol == Protocol::Udp {
            let (header, payload) = UdpHeader::from_slice(bytes).map_err(|_| Malformed)?;
            Ok((Self::Udp(header), payload))
        } else {
            let (header, payload) = TcpHeader::from_slice(bytes).map_err(|_| Malformed)?;
            Ok((Self::Tcp(header), payload))
        }
    }

    /// Writes the transport header of the segment in `out`. `before` is the number of payload bytes
    /// in earlier segments, and `whole` is the super-packet's length from its transport header on.
    fn rewrite(
        &self,
        out: &mut [u8],
        whole: usize,
        before: usize,
        last: bool,
    ) -> Result<(), Malformed> {
        let length = u16::try_from(out.len()).map_err(|_| Malformed)?;
        let whole = u16::try_from(whole).map_err(|_| Malformed)?;
        // The partial checksum is adjusted by replacing only the length. It cannot be computed
        // afresh from the IP header, because the pseudo-header's destination may come from a
        // routing header.
        let resized = |partial: u16| {
            let words = [partial, !whole, length].map(u16::to_be_bytes);
            !Sum16BitWords::new().add_slice(words.as_flattened()).ones_complement().to_be()
        };
        match self {
            Self::Udp(udp) => {
                let header = UdpHeader { length, checksum: resized(udp.checksum), ..*udp };
                put(out, 0, &header.to_bytes())
            }
            Self::Tcp(tcp) => {
                let before = u32::try_from(before).map_err(|_| Malformed)?;
                let header = TcpHeader {
                    sequence_number: tcp.sequence_number.wrapping_add(before),
                    cwr: tcp.cwr && before == 0,
                    fin: tcp.fin && last,
                    psh: tcp.psh && last,
                    checksum: resized(tcp.checksum),
                    ..tcp.clone()
                };
                put(out, 0, &header.to_bytes())
            }
        }
    }
}

/// Updates the length, id and checksum in the IP header that segment `number` has copied from the
/// super-packet.
fn rewrite_ip(packet: &mut [u8], number: u16) -> Result<(), Malformed> {
    if let Ok((mut header, rest)) = Ipv4Header::from_slice(packet) {
        header.set_payload_len(rest.len()).map_err(|_| Malformed)?;
        header.identification = header.identification.wrapping_add(number);
        header.header_checksum = header.calc_header_checksum();
        return put(packet, 0, &header.to_bytes());
    }
    let (mut header, rest) = Ipv6Header::from_slice(packet).map_err(|_| Malformed)?;
    header.set_payload_length(rest.len()).map_err(|_| Malformed)?;
    put(packet, 0, &header.to_bytes())
}

fn put(packet: &mut [u8], at: usize, bytes: &[u8]) -> Result<(), Malformed> {
    packet.get_mut(at..at + bytes.len()).ok_or(Malformed)?.copy_from_slice(bytes);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::packet::Tunnel;
    use crate::packet::samples::{build, encapsulate, unfinish};

    fn segments(v6: bool, udp: bool, size: u16) -> Segments {
        let tcp = if v6 { Protocol::Tcp6 } else { Protocol::Tcp4 };
        let protocol = if udp { Protocol::Udp } else { tcp };
        Segments { protocol, ecn: !udp, size: size.try_into().unwrap(), tunnel: None }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn segments_equal_the_packets_that_a_sender_would_have_built(
            v6: bool,
            udp: bool,
            size in 100..3000u16,
            payload in prop::collection::vec(any::<u8>(), 1..6000),
        ) {
            let mut packet = build(v6, udp, 0, 0, true, &payload);
            let checksum = unfinish(&mut packet, v6, udp);
            let mut got = Vec::new();
            let emit = |out: &[u8]| got.push(out.strip_prefix(b"head").unwrap().to_vec());
            segment(&packet, checksum, segments(v6, udp, size), &mut b"head".to_vec(), emit).unwrap();

            let expected = (0..).zip(payload.chunks(size.into())).map(|(number, chunk)| {
                let before = usize::from(number) * usize::from(size);
                build(v6, udp, number, before, before + chunk.len() == payload.len(), chunk)
            });
            prop_assert_eq!(got, expected.collect::<Vec<_>>());
        }

        #[test]
        fn segments_in_a_tunnel_equal_the_packets_that_a_sender_would_have_built(
            v6: bool, udp: bool, is_ipv6: bool, has_checksum: bool, has_vlan_tag: bool,
            header_len in 8..50u16,
            size in 100..3000u16,
            payload in prop::collection::vec(any::<u8>(), 1..6000),
        ) {
            let mut inner = build(v6, udp, 0, 0, true, &payload);
            let checksum = unfinish(&mut inner, v6, udp);
            let inner_ip_len = checksum.start + if has_vlan_tag { 4 } else { 0 };
            let tunnel = Tunnel { is_ipv6, has_checksum, inner_ip_len };
            let mut packet = encapsulate(&inner, tunnel, header_len, 0);
            let start = checksum.start + unfinish(&mut packet, is_ipv6, true).start + header_len;
            let segments = Segments { tunnel: Some(tunnel), ..segments(v6, udp, size) };
            let mut got = Vec::new();
            let emit = |out: &[u8]| got.push(out.to_vec());
            segment(&packet, Checksum { start, ..checksum }, segments, &mut Vec::new(), emit).unwrap();

            let expected = (0..).zip(payload.chunks(size.into())).map(|(number, chunk)| {
                let before = usize::from(number) * usize::from(size);
                let inner = build(v6, udp, number, before, before + chunk.len() == payload.len(), chunk);
                encapsulate(&inner, tunnel, header_len, number)
            });
            prop_assert_eq!(got, expected.collect::<Vec<_>>());
        }

        #[test]
        fn a_finished_checksum_is_the_full_one(v6: bool, udp: bool, payload: Vec<u8>) {
            let expected = build(v6, udp, 0, 0, true, &payload);
            let mut packet = expected.clone();
            let checksum = unfinish(&mut packet, v6, udp);
            finish_checksum(&mut packet, checksum).unwrap();
            prop_assert_eq!(packet, expected);
        }

        #[test]
        fn a_false_description_gives_an_error_or_segments_no_larger_than_the_packet(
            v6: bool, udp: bool, claims_udp: bool,
            (start, offset, size) in (0..200u16, 0..200u16, 1..200u16),
            keep in 0..200usize,
        ) {
            let mut packet = build(v6, udp, 0, 0, true, &[0x55; 100]);
            packet.truncate(keep);
            let emit = |out: &[u8]| assert!(out.len() <= packet.len());
            let claim = segments(v6, claims_udp, size);
            let result = segment(&packet, Checksum { start, offset }, claim, &mut Vec::new(), emit);
            prop_assert!(result.is_err() || usize::from(start + offset) + 2 <= packet.len());
        }
    }
}
