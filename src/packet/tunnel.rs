//! Finds the headers of a super-packet that is inside a UDP tunnel.

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6Header, Ipv6HeaderSlice, LaxIpSlice, UdpHeader};

use super::{Checksum, Malformed, Protocol, Segments};

const VLAN_TAG: usize = 4;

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
        let start = usize::from(checksum.start);
        let is_inner_ip = |&at: &usize| {
            let header = packet.get(at..start).unwrap_or_default();
            let v4 = Ipv4HeaderSlice::from_slice(header)
                .ok()
                .filter(|_| segments.protocol != Protocol::Tcp6);
            let v6 = Ipv6HeaderSlice::from_slice(header)
                .ok()
                .filter(|_| segments.protocol != Protocol::Tcp4);
            let len = v4
                .map(|ip| usize::from(ip.total_len()))
                .or(v6.map(|ip| Ipv6Header::LEN + usize::from(ip.payload_length())));
            len.is_some_and(|len| at + len == packet.len())
        };
        let claimed = start.checked_sub(tunnel.inner_ip_len.into()).ok_or(Malformed)?;
        let inner_ip =
            [claimed, claimed + VLAN_TAG].into_iter().find(is_inner_ip).ok_or(Malformed)?;
        let is_consistent = udp.ip_number == IpNumber::UDP
            && !udp.fragmented
            && outer.ipv6().is_some() == tunnel.is_ipv6
            && inner_ip >= outer_udp.saturating_add(UdpHeader::LEN);
        is_consistent.then_some(Self { outer_udp, inner_ip }).ok_or(Malformed)
    }
}
