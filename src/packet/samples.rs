//! Packets for the tests of segmentation and merging.

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, TcpHeader};

use super::{Checksum, Tunnel};

const SEQUENCE: u32 = u32::MAX - 1000;

/// Builds segment `number` of a flow, which follows `before` bytes of payload. etherparse computes
/// the checksums.
pub(super) fn build(
    v6: bool,
    udp: bool,
    number: u16,
    before: usize,
    last: bool,
    payload: &[u8],
) -> Vec<u8> {
    let builder = if v6 {
        PacketBuilder::ipv6([0xfd; 16], [0xfc; 16], 64)
    } else {
        let mut ip = Ipv4Header::new(0, 64, IpNumber::TCP, [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
        ip.identification = 0xfffe_u16.wrapping_add(number);
        PacketBuilder::ip(IpHeaders::Ipv4(ip, etherparse::Ipv4Extensions::default()))
    };
    let mut packet = Vec::new();
    if udp {
        builder.udp(1, 2).write(&mut packet, payload).unwrap();
    } else {
        let sequence = SEQUENCE.wrapping_add(before.try_into().unwrap());
        let mut tcp = TcpHeader::new(1, 2, sequence, 512);
        (tcp.cwr, tcp.fin, tcp.psh) = (number == 0, last, last);
        builder.tcp_header(tcp).write(&mut packet, payload).unwrap();
    }
    packet
}

/// Puts a packet into datagram `number` of a tunnel.
pub(super) fn encapsulate(inner: &[u8], tunnel: Tunnel, header_len: u16, number: u16) -> Vec<u8> {
    let header = vec![0x5a; usize::from(header_len) - 8];
    let mut packet = build(tunnel.is_ipv6, true, number, 0, true, &[&header, inner].concat());
    if !tunnel.has_checksum {
        packet[if tunnel.is_ipv6 { 46 } else { 26 }..][..2].fill(0);
    }
    packet
}

/// Leaves only the pseudo-header's sum in the checksum field, as the kernel does.
pub(super) fn unfinish(packet: &mut [u8], v6: bool, udp: bool) -> Checksum {
    let (addresses, start) = if v6 { (8..40, 40) } else { (12..20, 20) };
    let (protocol, offset) = if udp { (17, 6) } else { (6, 16) };
    let length = u16::try_from(packet.len()).unwrap() - start;
    let sum = Sum16BitWords::new().add_slice(&packet[addresses]).add_2bytes([0, protocol]);
    let sum = !sum.add_2bytes(length.to_be_bytes()).ones_complement();
    packet[usize::from(start + offset)..][..2].copy_from_slice(&sum.to_ne_bytes());
    Checksum { start, offset }
}
