//! The kernel's side of a link: the TUN device, netlink and network namespaces.

mod monitor;
mod namespace;
mod netlink;
mod routes;
mod sockopt;
mod tun;

pub use monitor::Monitor;
pub use namespace::Namespace;
pub use netlink::{LinkInfo, Netlink};
pub use routes::Mirror;
pub use sockopt::peer_credentials;
pub use tun::{Tun, TunQueue};
