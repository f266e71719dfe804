//! Reading the routes and rules that decide the next hops of a link's packets.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use netlink_packet_route::route::{RouteMessage, RouteType};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::dump::{KernelRoute, dump_routes, through_device};
use super::next_hop_objects::NextHopObjects;
use super::rules::{RuleList, dump_rules};
use crate::netdev::Netlink;
use crate::packet::routing::{Route, RouteTarget, Routes, Scope, depends_on_rules};

/// The most routes that are read. Routes through the link have priority over the others.
const MAX_ROUTES: usize = 1 << 21;

/// Reads the routes of the namespace in which it was opened.
pub struct RouteReader {
    netlink: Netlink,
    objects: Socket,
    index: u32,
}

/// The routes at one moment, and what they depend on. The kernel changes routes without a
/// notification when one of their devices, source addresses or next-hop objects changes.
#[derive(Default)]
pub(super) struct Reading {
    pub routes: Arc<Routes>,
    pub ipv6_routes: usize,
    /// The devices that the link's routes use. A multipath route may use other devices too.
    pub devices: BTreeSet<u32>,
    /// The preferred source addresses of the link's routes.
    pub sources: BTreeSet<IpAddr>,
    pub has_next_hop_objects: bool,
    /// Whether the routes of all devices were needed.
    pub has_all_routes: bool,
    pub has_rules_on_devices: bool,
}

impl RouteReader {
    /// Opens a reader in this thread's namespace, for the device with this index.
    pub fn open(index: u32) -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open()?, objects: Socket::new(NETLINK_ROUTE)?, index })
    }

    /// The routes and rules as they are now.
    pub fn routes(&self) -> io::Result<Arc<Routes>> {
        Ok(self.read(|_| Ok(()))?.routes)
    }

    /// Reads the routes and rules. Before the routes of other devices are read, `prepare` is called
    /// with whether they are needed.
    pub(super) fn read(&self, prepare: impl FnOnce(bool) -> io::Result<()>) -> io::Result<Reading> {
        let RuleList { rules, depends_on_devices } = dump_rules(&self.netlink, self.index)?;
        let mut reading =
            Reading { has_rules_on_devices: depends_on_devices, ..Reading::default() };
        let mut ours = Vec::new();
        self.dump(&through_device(self.index), |route| {
            reading.ipv6_routes += usize::from(route.prefix.addr().is_ipv6());
            reading.devices.extend(route.hops.iter().map(|hop| hop.device));
            reading.sources.extend(route.source);
            reading.has_next_hop_objects |= route.next_hop_object.is_some();
            if let Some(way) = self.target_through_link(route).filter(|_| ours.len() < MAX_ROUTES) {
                ours.push((route.preference, convert(route, way)));
            }
        })?;
        if ours.len() == MAX_ROUTES {
            tracing::warn!(
                "too many routes lead through the link; all after the first {MAX_ROUTES} are ignored"
            );
        }
        ours.sort_by_key(|(preference, _)| Reverse(*preference));
        let mut routes: Vec<_> = ours.into_iter().map(|(_, route)| route).collect();

        // If a rule would have routed a packet to another device, a packet in the link cannot have
        // matched that rule. The routes of other devices are needed to see that.
        reading.has_all_routes =
            [false, true].into_iter().any(|is_ipv6| depends_on_rules(&routes, &rules, is_ipv6));
        prepare(reading.has_all_routes)?;
        if reading.has_all_routes {
            self.dump(&RouteMessage::default(), |route| {
                reading.ipv6_routes += usize::from(route.prefix.addr().is_ipv6());
                if routes.len() < MAX_ROUTES && self.target_through_link(route).is_none() {
                    routes.extend(target_elsewhere(route).map(|way| convert(route, way)));
                }
            })?;
        }
        reading.routes = Arc::new(Routes::with_rules(routes, &rules));
        Ok(reading)
    }

    /// Lists routes, and fills in the next hops of those that only name a next-hop object.
    fn dump(&self, filter: &RouteMessage, mut each: impl FnMut(&KernelRoute)) -> io::Result<()> {
        let mut objects = None;
        dump_routes(&self.netlink, filter, |mut route| {
            if let Some(id) = route.next_hop_object.filter(|_| route.hops.is_empty())
                && let Ok(objects) =
                    objects.get_or_insert_with(|| NextHopObjects::dump(&self.objects))
            {
                route.hops = objects.hops(id);
            }
            each(&route);
        })?;
        objects.transpose().map(drop)
    }

    /// The target of a route, limited to the next hops on the link. `None` if it has none there.
    fn target_through_link(&self, route: &KernelRoute) -> Option<RouteTarget> {
        let hops = route.hops.iter().filter(|hop| hop.device == self.index && !hop.is_dead);
        let hops: Vec<_> = hops.map(|hop| (hop.gateway, hop.weight)).collect();
        match route.kind {
            _ if hops.is_empty() => None,
            RouteType::Unicast => Some(RouteTarget::Hops(hops)),
            RouteType::Broadcast => Some(RouteTarget::Broadcast),
            RouteType::Local => Some(RouteTarget::Local),
            _ => None,
        }
    }
}

/// The target of a route that does not lead through the link. `None` if the kernel skips the route.
fn target_elsewhere(route: &KernelRoute) -> Option<RouteTarget> {
    match route.kind {
        RouteType::Throw => Some(RouteTarget::Throw),
        RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => {
            Some(RouteTarget::Reject)
        }
        _ if route.is_dead || route.hops.iter().all(|hop| hop.is_dead) => None,
        _ => Some(RouteTarget::Elsewhere),
    }
}

fn convert(route: &KernelRoute, way: RouteTarget) -> Route {
    let policy = route.policy.map(|table| Scope { table, source: route.from, tos: route.tos });
    Route { prefix: route.prefix, policy, metric: route.metric, way }
}
