//! IP packets, the offload work that may still be owed on them, and errors about them.

mod icmp;
mod offload;
mod segment;

use std::net::{IpAddr, Ipv4Addr};

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice};

pub use icmp::{Complaint, IPV6_MIN_MTU, complain, too_big};
pub use offload::{Checksum, Offload, Offloads, Protocol, Segments, VIRTIO_HEADER};
pub use segment::{finish_checksum, segment};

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
