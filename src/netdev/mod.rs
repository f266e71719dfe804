//! The kernel's side of a link: the TUN device, netlink, namespaces and the view of the underlay.

mod address_probe;
mod assignment;
mod host_address;
mod inventory;
mod kernel;
mod local;
pub mod mark;
mod monitor;
mod namespace;
mod netlink;
pub mod rdma;
mod route_list;
mod route_mirror;
mod route_objects;
mod route_reader;
mod route_rules;
mod sockopt;
mod tun;
mod underlay;
mod underlay_watcher;

pub use address_probe::{AddressProbe, ProbeReply};
pub use assignment::{Item, Step, difference, is_in_use, present_items};
pub use host_address::HostAddress;
pub use inventory::Inventory;
pub use kernel::safe_to_merge;
pub use local::Local;
pub use monitor::{DeviceMonitor, DeviceNews};
pub use namespace::{Namespace, path_of_descriptor};
pub use netlink::{Address, LinkInfo, Netlink};
pub use route_mirror::RouteMirror;
pub use route_reader::RouteReader;
pub use sockopt::peer_credentials;
pub use tun::anchor::Anchor;
pub use tun::{Tun, TunKind, TunQueue};
pub use underlay::{Port, Underlay, Unusable, port_of};
pub use underlay_watcher::UnderlayWatcher;
