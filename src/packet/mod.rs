//! IP packets and Ethernet frames, the offload work that may still be owed on them, and errors
//! about them.

mod ethernet;
mod flow;
mod icmp;
mod ip;
mod merge;
#[cfg(test)]
mod merge_tests;
mod mode;
mod offload;
mod prefixes;
pub mod routing;
#[cfg(test)]
mod samples;
mod segment;

pub use ethernet::{ETHERNET_HEADER, EthernetHeader, LONGEST_ETHERNET_HEADER, MacAddress};
pub use flow::FlowHash;
pub use icmp::{Complaint, IPV6_MIN_MTU, complain, too_big};
pub use ip::{
    AddressPair, Malformed, addresses, is_link_local, is_tcp, is_unicast, link_local_source,
};
pub use merge::{Merged, merge};
pub use mode::Mode;
pub use offload::{Checksum, Offload, OffloadFields, Offloads, Protocol, Segments, VIRTIO_HEADER};
pub use prefixes::PrefixSet;
pub use segment::{finish_checksum, segment};
