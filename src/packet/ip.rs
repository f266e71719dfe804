//! The addresses in an IP header.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice};

/// A packet, or its description, is not what it claims to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// A packet's source and destination.
#[inline]
pub fn addresses(packet: &[u8]) -> Result<(IpAddr, IpAddr), Malformed> {
    match Ipv4HeaderSlice::from_slice(packet) {
        Ok(header) => Ok((header.source_addr().into(), header.destination_addr().into())),
        Err(_) => match Ipv6HeaderSlice::from_slice(packet) {
            Ok(header) => Ok((header.source_addr().into(), header.destination_addr().into())),
            Err(_) => Err(Malformed),
        },
    }
}

/// Whether this can be the address of one host.
#[inline]
pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}
