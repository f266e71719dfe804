//! The kernel's side of a link: its TUN device, its addresses and routes, and the ports under it.

mod address_probe;
mod ip_config;
mod namespace;
mod netlink;
mod routes;
mod sockopt;
mod tun;
mod underlay;

pub use address_probe::{AddressProbe, ProbeReply};
pub use ip_config::{
    IpConfigChange, IpConfigItem, StaticIpConfig, ip_config_changes, is_in_use, present_items,
};
pub use namespace::{Namespace, path_of_descriptor};
pub use netlink::{Address, DeviceEvent, DeviceMonitor, LinkInfo, Netlink, is_gsi_qp_in_error};
pub use routes::{RouteMirror, RouteReader};
pub use sockopt::peer_credentials;
pub use tun::{CarrierHolder, Tun, TunKind, TunQueue, owner_tag, safe_to_merge};
pub use underlay::{HostAddress, Local, Port, Underlay, UnderlayWatcher, Unusable, port_of};
