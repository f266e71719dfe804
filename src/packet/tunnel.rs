//! Finds the headers of a super-packet that is inside a UDP tunnel.

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, LaxIpSlice, UdpHeader};

use super::{Checksum, Malformed, Protocol, Segments};

/// Where the headers of a tunnel's packet begin, counted from the outer IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelLayout {
    /// The offset of the outer UDP header.
    pub outer_udp: usize,
    /// The offset of the inner IP header.
    pub inner_ip: usize,
}

impl TunnelLayout {
    /// Finds the headers, and checks that they agree with the packet's offloads. The kernel checks little of
    /// that, and the packet may come from any peer.
    pub fn of(packet: &[u8], checksum: Checksum, segments: Segments) -> Result<Self, Malformed> {
        let tunnel = segments.tunnel.ok_or(Malformed)?;
        let (outer, _) = LaxIpSlice::from_slice(packet).map_err(|_| Malformed)?;
        let udp = outer.payload();
        let outer_udp = udp.payload.as_ptr().addr().wrapping_sub(packet.as_ptr().addr());
        let inner_ip = outer_udp.saturating_add(tunnel.header_len.into());
        let inner = packet.get(inner_ip..checksum.start.into()).ok_or(Malformed)?;
        let is_inner_ipv4 = || Ipv4HeaderSlice::from_slice(inner).is_ok();
        let is_inner_ipv6 = || Ipv6HeaderSlice::from_slice(inner).is_ok();
        let is_consistent = udp.ip_number == IpNumber::UDP
            && !udp.fragmented
            && outer.ipv6().is_some() == tunnel.is_ipv6
            && usize::from(tunnel.header_len) >= UdpHeader::LEN
            && match segments.protocol {
                Protocol::Tcp4 => is_inner_ipv4(),
                Protocol::Tcp6 => is_inner_ipv6(),
                Protocol::Udp => is_inner_ipv4() || is_inner_ipv6(),
            };
        is_consistent.then_some(Self { outer_udp, inner_ip }).ok_or(Malformed)
    }
}
