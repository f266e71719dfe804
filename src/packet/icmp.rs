//! The ICMP errors that a link returns to the sender of a packet that it cannot carry.

use arrayvec::ArrayVec;
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, Ipv4Extensions, Ipv4Header, Ipv4HeaderSlice,
    LaxIpPayloadSlice, LaxIpSlice, PacketBuilder, icmpv4, icmpv6,
};

use super::{Offload, addresses, headers_len, is_unicast};

/// The smallest MTU that IPv6 allows. No ICMP error is longer than this.
pub const IPV6_MIN_MTU: usize = 1280;
/// How many bytes of the packet an error quotes. An IPv4 error is at most 576 bytes long in all.
const QUOTE_V4: usize = 576 - 28;
const QUOTE_V6: usize = IPV6_MIN_MTU - 48;

/// The size of an ICMP error's header, which the quoted packet follows.
const ICMP_HEADER: usize = 8;

/// Destination unreachable, source quench, redirect, time exceeded and parameter problem.
const ICMPV4_ERRORS: [u8; 5] = [3, 4, 5, 11, 12];
/// All types below this one are errors.
const FIRST_ICMPV6_QUERY: u8 = 128;

/// Why a packet cannot be carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpReason {
    /// The next hop does not answer.
    Unreachable,
    /// The packet is longer than this MTU.
    TooBig(u16),
}

/// Checks whether a packet, or a segment of a super-packet, is too big for a device with this MTU.
///
/// An IPv4 packet that may be fragmented is never too big, and neither is a multicast or broadcast
/// packet. The device takes those whole.
#[inline]
pub fn too_big(packet: &[u8], offload: Offload, mtu: u16) -> Option<IcmpReason> {
    if packet.len() <= mtu.into() {
        return None;
    }
    let mtu = match Ipv4HeaderSlice::from_slice(packet) {
        Ok(header) if header.dont_fragment() => usize::from(mtu),
        Ok(_) => return None,
        Err(_) => IPV6_MIN_MTU.max(mtu.into()),
    };
    if longest_segment(packet, offload) <= mtu {
        return None;
    }
    let (_, destination) = addresses(packet).ok()?;
    is_unicast(destination).then(|| IcmpReason::TooBig(mtu.try_into().unwrap_or(u16::MAX)))
}

/// The length of a packet's longest segment, with its headers. A plain packet is its only segment.
#[inline]
fn longest_segment(packet: &[u8], offload: Offload) -> usize {
    let Some(segments) = offload.segments else { return packet.len() };
    packet.len().min(headers_len(packet, offload) + usize::from(segments.size.get()))
}

/// Whether the payload of an IP packet is a whole ICMP error.
fn is_error(payload: &LaxIpPayloadSlice<'_>) -> bool {
    match (payload.ip_number, payload.payload.first()) {
        _ if payload.fragmented => false,
        (IpNumber::ICMP, Some(kind)) => ICMPV4_ERRORS.contains(kind),
        (IpNumber::IPV6_ICMP, Some(&kind)) => kind < FIRST_ICMPV6_QUERY,
        _ => false,
    }
}

/// The start of the packet that an ICMP error is about, or `None` if this is no ICMP error.
pub fn quoted_by_icmp_error(packet: &[u8]) -> Option<&[u8]> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let icmp = if ip.ipv4().is_some() { IpNumber::ICMP } else { IpNumber::IPV6_ICMP };
    let payload = ip.payload();
    payload.payload.get(ICMP_HEADER..).filter(|_| payload.ip_number == icmp && is_error(payload))
}

/// Builds the ICMP error for a packet. Returns `None` if the packet must not get one, for example
/// because it is an ICMP error itself.
///
/// The error's source is the packet's destination, because the kernel drops an incoming packet
/// whose source is one of the host's own addresses.
pub fn build_icmp_error(packet: &[u8], cause: IcmpReason) -> Option<ArrayVec<u8, IPV6_MIN_MTU>> {
    let (source, destination) = addresses(packet).ok()?;
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    if is_error(ip.payload()) || !is_unicast(source) || !is_unicast(destination) {
        return None;
    }
    let quote = |most: usize| packet.get(..most).unwrap_or(packet);
    let mut error = ArrayVec::new();
    match &ip {
        LaxIpSlice::Ipv4(ip) if ip.header().fragments_offset().value() > 0 => return None,
        LaxIpSlice::Ipv4(ip) => {
            let reason = match cause {
                IcmpReason::Unreachable => icmpv4::DestUnreachableHeader::Host,
                IcmpReason::TooBig(next_hop_mtu) => {
                    icmpv4::DestUnreachableHeader::FragmentationNeeded { next_hop_mtu }
                }
            };
            // The error may be fragmented, because the path back to the sender may have a smaller
            // MTU.
            let header = Ipv4Header {
                source: ip.header().destination(),
                destination: ip.header().source(),
                time_to_live: 64,
                dont_fragment: false,
                ..Ipv4Header::default()
            };
            PacketBuilder::ip(IpHeaders::Ipv4(header, Ipv4Extensions::default()))
                .icmpv4(Icmpv4Type::DestinationUnreachable(reason))
                .write(&mut error, quote(QUOTE_V4))
        }
        LaxIpSlice::Ipv6(ip) => {
            let kind = match cause {
                IcmpReason::Unreachable => {
                    Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Address)
                }
                IcmpReason::TooBig(mtu) => Icmpv6Type::PacketTooBig { mtu: mtu.into() },
            };
            PacketBuilder::ipv6(ip.header().destination(), ip.header().source(), 64)
                .icmpv6(kind)
                .write(&mut error, quote(QUOTE_V6))
        }
    }
    .ok()?;
    Some(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(v6: bool, payload: usize) -> Vec<u8> {
        let builder = if v6 {
            PacketBuilder::ipv6([0xfd; 16], [0xfc; 16], 64)
        } else {
            PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64)
        };
        let mut packet = Vec::new();
        builder.tcp(1, 2, 3, 4).write(&mut packet, &vec![0; payload]).unwrap();
        packet
    }

    #[test]
    fn a_super_packet_is_too_big_only_if_its_segments_are() {
        let with = |size| Offload::from_fields(1, 1, [size, 20, 16]).unwrap();
        assert_eq!(too_big(&tcp(false, 9000), with(1460), 1500), None);
        assert_eq!(too_big(&tcp(false, 9000), with(1461), 1500), Some(IcmpReason::TooBig(1500)));
    }

    #[test]
    fn fragmentable_multicast_and_minimum_size_ipv6_packets_are_never_too_big() {
        let judge = |packet: &[u8]| too_big(packet, Offload::default(), 1000);
        assert_eq!(judge(&tcp(true, 1220)), None);
        assert_eq!(judge(&tcp(true, 1221)), Some(IcmpReason::TooBig(1280)));
        for (place, byte) in [(6, 0), (16, 224)] {
            let mut packet = tcp(false, 961);
            assert_eq!(judge(&packet), Some(IcmpReason::TooBig(1000)));
            packet[place] = byte;
            assert_eq!(judge(&packet), None);
        }
    }

    #[test]
    fn an_error_goes_back_quotes_the_packet_and_gets_no_error_itself() {
        for (v6, headers, len) in [(false, 28, 576), (true, 48, 1280)] {
            let packet = tcp(v6, 2000);
            let error = build_icmp_error(&packet, IcmpReason::TooBig(1400)).unwrap();
            assert_eq!(too_big(&error, Offload::default(), 68), None);
            let (source, destination) = addresses(&packet).unwrap();
            assert_eq!((addresses(&error), error.len()), (Ok((destination, source)), len));
            assert_eq!(error[headers - 2..headers], 1400_u16.to_be_bytes());
            assert!(packet.starts_with(&error[headers..]));
            assert_eq!(build_icmp_error(&error, IcmpReason::Unreachable), None);
        }
    }
}
