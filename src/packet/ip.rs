//! Reading the addresses, the protocol and the flow of an IP packet.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};
use rustc_hash::FxBuildHasher;

use super::{Malformed, Mode};

/// A packet's source and destination, as numbers that are cheap to copy and to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressPair {
    /// The source and destination of an IPv4 packet.
    V4(u32, u32),
    /// The source and destination of an IPv6 packet.
    V6(u128, u128),
}

impl AddressPair {
    /// Reads the addresses from an IP header.
    #[inline]
    pub fn of(packet: &[u8]) -> Result<Self, Malformed> {
        if let Ok(header) = Ipv4HeaderSlice::from_slice(packet) {
            return Ok(Self::V4(header.source_addr().into(), header.destination_addr().into()));
        }
        let header = Ipv6HeaderSlice::from_slice(packet).map_err(|_| Malformed)?;
        Ok(Self::V6(header.source_addr().into(), header.destination_addr().into()))
    }

    /// The source, and the destination.
    #[inline]
    pub fn addresses(self) -> (IpAddr, IpAddr) {
        match self {
            Self::V4(from, to) => (Ipv4Addr::from(from).into(), Ipv4Addr::from(to).into()),
            Self::V6(from, to) => (Ipv6Addr::from(from).into(), Ipv6Addr::from(to).into()),
        }
    }
}

/// A packet's source and destination.
#[inline]
pub fn addresses(packet: &[u8]) -> Result<(IpAddr, IpAddr), Malformed> {
    AddressPair::of(packet).map(AddressPair::addresses)
}

/// Whether a TCP header directly follows the packet's IP header.
#[inline]
pub fn is_tcp(packet: &[u8]) -> bool {
    let protocol = match Ipv4HeaderSlice::from_slice(packet) {
        Ok(header) => Some(header.protocol()),
        Err(_) => Ipv6HeaderSlice::from_slice(packet).ok().map(|header| header.next_header()),
    };
    protocol == Some(IpNumber::TCP)
}

/// A packet's source, if that is link-local.
#[inline]
pub fn link_local_source(packet: &[u8]) -> Option<IpAddr> {
    let source = Ipv6HeaderSlice::from_slice(packet).ok()?.source_addr();
    source.is_unicast_link_local().then_some(source.into())
}

/// Whether this is a link-local address of IPv6.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// Whether this can be the address of one host.
#[inline]
pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}

/// Hashes that identify a flow, whose packets must stay in order. All frames that are not IP count
/// as one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowHash {
    /// The hash of the source and destination addresses.
    pub hosts: u64,
    /// The hash of the addresses, the protocol and the ports. It is `None` if the ports are in
    /// another fragment or behind an extension header. The packet may then belong to any flow
    /// between the two hosts.
    pub flow: Option<u64>,
}

impl FlowHash {
    /// Hashes a packet of a link in this mode.
    #[inline]
    pub fn of(mode: Mode, packet: &[u8]) -> Self {
        let packet = mode.split(packet).map(|(_, packet)| packet).unwrap_or_default();
        let (hosts, protocol, header_len) = if let Ok(ip) = Ipv4HeaderSlice::from_slice(packet) {
            let hosts = (ip.source_addr().to_bits(), ip.destination_addr().to_bits());
            let protocol = (!ip.is_fragmenting_payload()).then(|| ip.protocol());
            (FxBuildHasher.hash_one(hosts), protocol, ip.slice().len())
        } else if let Ok(ip) = Ipv6HeaderSlice::from_slice(packet) {
            let hosts = (ip.source_addr().to_bits(), ip.destination_addr().to_bits());
            let protocol = Some(ip.next_header()).filter(|it| !it.is_ipv6_ext_header_value());
            (FxBuildHasher.hash_one(hosts), protocol, ip.slice().len())
        } else {
            return Self { hosts: 0, flow: Some(0) };
        };
        let flow = protocol.and_then(|protocol| {
            let ports = match protocol {
                IpNumber::TCP | IpNumber::UDP => *packet.get(header_len..)?.first_chunk()?,
                _ => [0; 4],
            };
            Some(FxBuildHasher.hash_one((hosts, protocol.0, u32::from_ne_bytes(ports))))
        });
        Self { hosts, flow }
    }
}
