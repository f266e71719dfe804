//! A mirror of the kernel's routes through one device.
//!
//! A notification is only a cue to read them all again. The kernel does not announce every
//! deletion, and drops notifications when they come too fast; neither matters this way.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteNextHopFlags, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::{Monitor, Netlink};
use crate::mail::Post;
use crate::routes::{Route, Routes, Way};

/// The most routes that are mirrored.
const MAX_ROUTES: usize = 1 << 21;
/// After each reading the thread rests this many times as long, in case routes never stop changing.
const REST: u32 = 4;

/// The sockets of a mirror that has yet to start.
pub struct Mirror(Netlink, Monitor);

impl Mirror {
    /// Opens one in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self(Netlink::open()?, Monitor::routes()?))
    }

    /// Starts a thread that posts the routes through this device now, and after each change. It
    /// lasts as long as the process. A large table takes too long to read on the control thread.
    pub fn start(self, index: u32, post: Post<Arc<Routes>>) -> io::Result<()> {
        let Self(netlink, monitor) = self;
        let follow = move || {
            let mut last = Arc::default();
            loop {
                // The old table is freed here, once the workers have had time to let go of it.
                let (began, old) = (Instant::now(), Arc::clone(&last));
                match read(&netlink, index).map(Routes::new).map(Arc::new) {
                    Ok(routes) if routes == last => {}
                    Ok(routes) => {
                        last = Arc::clone(&routes);
                        post.send(routes);
                    }
                    // The device is gone, and the daemon is about to end.
                    Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return,
                    Err(error) => {
                        tracing::warn!("cannot read the routes, and will try again: {error}");
                        std::thread::sleep(Duration::from_secs(1));
                        continue;
                    }
                }
                std::thread::sleep(began.elapsed() * REST);
                drop(old);
                monitor.wait();
            }
        };
        std::thread::Builder::new().name("ibtun-routes".into()).spawn(follow).map(drop)
    }
}

fn read(netlink: &Netlink, index: u32) -> io::Result<Vec<Route>> {
    let mut routes = Vec::new();
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = RouteMessage::default();
        request.header.address_family = family;
        request.attributes.push(RouteAttribute::Oif(index));
        netlink.dump(RouteNetlinkMessage::GetRoute(request), |payload| {
            let message = RouteMessage::parse(payload).ok();
            let message = message.filter(|it| it.header.address_family == family);
            routes.extend(message.and_then(|message| route(&message, index)));
            routes.truncate(MAX_ROUTES);
        })?;
    }
    if routes.len() == MAX_ROUTES {
        tracing::warn!("only the first {MAX_ROUTES} routes through the link are followed");
    }
    Ok(routes)
}

fn address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(v4) => Some(v4.into()),
        RouteAddress::Inet6(v6) => Some(v6.into()),
        _ => None,
    }
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(gateway) => address(gateway),
        RouteAttribute::Via(RouteVia::Inet6(gateway)) => Some((*gateway).into()),
        _ => None,
    })
}

fn route(RouteMessage { header, attributes, .. }: &RouteMessage, index: u32) -> Option<Route> {
    let mut destination = match header.address_family {
        AddressFamily::Inet => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    let (mut table, mut metric, mut hops) = (header.table.into(), 0, Vec::new());
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(prefix) => destination = address(prefix)?,
            RouteAttribute::Table(id) => table = *id,
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(device) if *device == index => hops.push((gateway(attributes), 1)),
            RouteAttribute::MultiPath(paths) => {
                let ours = paths.iter().filter(|path| {
                    path.interface_index == index && !path.flags.contains(RouteNextHopFlags::Dead)
                });
                hops.extend(ours.map(|path| (gateway(&path.attributes), u16::from(path.hops) + 1)));
            }
            _ => {}
        }
    }
    let way = match header.kind {
        _ if hops.is_empty() => return None,
        RouteType::Unicast => Way::Hops(hops),
        RouteType::Broadcast => Way::Broadcast,
        RouteType::Local => Way::Local,
        _ => return None,
    };
    let is_for_all = table == u32::from(RouteHeader::RT_TABLE_MAIN)
        && (header.source_prefix_length, header.tos) == (0, 0);
    let prefix = IpNet::new(destination, header.destination_prefix_length).ok()?;
    Some(Route { prefix, policy: (!is_for_all).then_some(table), metric, way })
}
