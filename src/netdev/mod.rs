//! The kernel's side of a link: the TUN device, netlink and network namespaces.

mod namespace;
mod netlink;
mod tun;

pub use namespace::Namespace;
pub use netlink::{LinkInfo, Monitor, Netlink};
pub use tun::{Tun, TunQueue};
