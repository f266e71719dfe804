//! The addresses and the protocol in an IP header.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};

/// A packet, or its description, is not what it claims to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// A packet's source and destination, as numbers that are cheap to copy and to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressPair {
    /// Of IPv4.
    V4(u32, u32),
    /// Of IPv6.
    V6(u128, u128),
}

impl AddressPair {
    /// Reads them.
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
