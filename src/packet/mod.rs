//! Parsing IP packets and Ethernet frames, their offloads, ICMP errors, and route lookups.
//!
//! The workers call most of this for every packet. It does no I/O.

mod ethernet;
mod icmp;
mod ip;
mod merge;
#[cfg(test)]
mod merge_tests;
mod offload;
pub mod routing;
#[cfg(test)]
mod samples;
mod segment;
mod tunnel;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use ethernet::{ETHERNET_HEADER, EthernetHeader, LONGEST_ETHERNET_HEADER, MacAddress};
pub use icmp::{IPV6_MIN_MTU, IcmpReason, build_icmp_error, quoted_by_icmp_error, too_big};
pub use ip::{
    AddressPair, FlowHash, addresses, is_link_local, is_tcp, is_unicast, link_local_source,
};
pub use merge::{Merged, merge};
pub use offload::{
    Checksum, Offload, OffloadFields, Offloads, Protocol, Segments, TCP_CHECKSUM, Tunnel,
    VIRTIO_HEADER, headers_len, set_header_len, set_tunnel_offsets,
};
pub use routing::prefixes::PrefixSet;
pub use segment::{finish_checksum, segment};
pub use tunnel::TunnelLayout;

/// The error for a packet, or an offload description, that cannot be parsed or contradicts itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// What a link carries, as the `mode` setting chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// IP packets, through a TUN device.
    #[default]
    Ip,
    /// Ethernet frames, through a TAP device.
    Ethernet,
}

impl Mode {
    /// Splits a packet into its link-layer header, which is empty in IP mode, and the IP packet.
    #[inline]
    pub fn split(self, packet: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
        let before = match self {
            Self::Ip => Some(0),
            Self::Ethernet => {
                Some(EthernetHeader::of(packet)?).filter(|it| it.is_ip).map(|it| it.len)
            }
        };
        before.and_then(|len| packet.split_at_checked(len)).ok_or(Malformed)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Ip => "ip",
            Self::Ethernet => "ethernet",
        })
    }
}
