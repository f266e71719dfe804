//! The encoding of the fields that handshakes, records and datagrams have in common.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::packet::Malformed;

/// Removes the next field of `N` bytes from `bytes`.
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
    *bytes = rest;
    Ok(*first)
}

/// An address on the wire. IPv4 is mapped into IPv6.
pub(super) fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// An endpoint on the wire: its address, and then its port.
pub(super) fn endpoint_bytes(endpoint: SocketAddr) -> Vec<u8> {
    [&address_bytes(endpoint.ip())[..], &endpoint.port().to_be_bytes()].concat()
}

/// The inverse of [`address_bytes`].
pub(super) fn parse_address(bytes: &[u8; 16]) -> IpAddr {
    Ipv6Addr::from(*bytes).to_canonical()
}

/// The inverse of [`endpoint_bytes`].
pub(super) fn parse_endpoint(bytes: &[u8; 18]) -> SocketAddr {
    let [address @ .., high, low] = bytes;
    SocketAddr::new(parse_address(address), u16::from_be_bytes([*high, *low]))
}
