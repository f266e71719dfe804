//! IP packets, and the offload work that may still be owed on them.

mod offload;
mod segment;

use std::net::IpAddr;

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice};

pub use offload::{Checksum, Offload, Offloads, Protocol, Segments, VIRTIO_HEADER};
pub use segment::{finish_checksum, segment};

/// A packet, or its description, is not what it claims to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// Where a packet is going.
#[inline]
pub fn destination(packet: &[u8]) -> Result<IpAddr, Malformed> {
    match Ipv4HeaderSlice::from_slice(packet) {
        Ok(header) => Ok(header.destination_addr().into()),
        Err(_) => match Ipv6HeaderSlice::from_slice(packet) {
            Ok(header) => Ok(header.destination_addr().into()),
            Err(_) => Err(Malformed),
        },
    }
}
