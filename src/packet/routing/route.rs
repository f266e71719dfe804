//! One route, and the choice among its gateways.

use std::hash::BuildHasher;
use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxBuildHasher;

/// The number of the main routing table.
pub const MAIN_TABLE: u32 = 254;

/// The fields of a packet that rules and routes can select.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The source address.
    pub source: IpAddr,
    /// The destination address.
    pub destination: IpAddr,
    /// The type of service or traffic class, without the ECN bits.
    pub tos: u8,
    /// The transport protocol, unless it is in another fragment.
    pub protocol: Option<u8>,
    /// The source and destination ports, unless they are in another fragment. They are zero for a
    /// protocol that has no ports.
    pub ports: Option<(u16, u16)>,
}

impl Flow {
    /// The flow of the packets that answer this flow's packets.
    #[must_use]
    pub fn reversed(self) -> Self {
        let ports = self.ports.map(|(source, destination)| (destination, source));
        Self { source: self.destination, destination: self.source, ports, ..self }
    }
}

/// Where a route leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteTarget {
    /// To these gateways on the link, each with its weight. `None` is the destination itself.
    Hops(Vec<(Option<IpAddr>, u16)>),
    /// To every member.
    Broadcast,
    /// To this host, by an address of the link.
    Local,
    /// To another device.
    Elsewhere,
    /// Nowhere: the kernel discards the packet.
    Reject,
    /// To the next rule, as if the table had no route.
    Throw,
}

/// The table that a route is in, and the packets that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    /// The table's number.
    pub table: u32,
    /// The sources of a source-specific IPv6 route.
    pub source: Option<IpNet>,
    /// The type of service of an IPv4 route, or zero for any.
    pub tos: u8,
}

/// One route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its destinations.
    pub prefix: IpNet,
    /// The route's scope. `None` means the main table and every packet.
    pub policy: Option<Scope>,
    /// Its metric.
    pub metric: u32,
    /// Where it leads.
    pub way: RouteTarget,
}

impl Route {
    pub(super) fn scope(&self) -> Scope {
        self.policy.unwrap_or(Scope { table: MAIN_TABLE, source: None, tos: 0 })
    }

    /// Whether the route leads to individual neighbours on the link. The prefix is checked because
    /// older kernels list the route for IPv6 multicast as a unicast route.
    pub(super) fn is_unicast_on_link(&self) -> bool {
        matches!(self.way, RouteTarget::Hops(_)) && !self.prefix.addr().is_multicast()
    }
}

impl RouteTarget {
    /// The neighbour to send a packet to, or `None` if it goes to every member. If there are
    /// several gateways, a hash of the two addresses chooses one.
    #[inline]
    pub fn next_hop(&self, source: IpAddr, destination: IpAddr) -> Option<IpAddr> {
        match self.hops() {
            [(gateway, _)] => Some(gateway.unwrap_or(destination)),
            _ if matches!(self, Self::Broadcast) => None,
            hops => Some(
                weighted_choice(hops.iter().copied(), source, destination).unwrap_or(destination),
            ),
        }
    }

    /// Whether `is_chosen` holds for any neighbour that may get the packets for this destination.
    pub fn any_next_hop(&self, destination: IpAddr, is_chosen: impl Fn(IpAddr) -> bool) -> bool {
        match self {
            Self::Hops(hops) if hops.is_empty() => is_chosen(destination),
            _ => self.hops().iter().any(|(gateway, _)| is_chosen(gateway.unwrap_or(destination))),
        }
    }

    /// Chooses among the usable gateways, for when the one from [`Self::next_hop`] is not usable.
    pub fn fallback_next_hop(
        &self,
        source: IpAddr,
        destination: IpAddr,
        is_usable: impl Fn(IpAddr) -> bool,
    ) -> Option<IpAddr> {
        let hops = self.hops().iter().copied();
        let usable = hops.filter(|(gateway, _)| gateway.is_some_and(&is_usable));
        // The addresses are swapped to get a different hash. All flows of the unusable gateway had
        // similar hash values, so with the same hash they would not spread evenly.
        weighted_choice(usable, destination, source)
    }

    /// Whether both lead to the same set of neighbours for this destination.
    pub(super) fn agrees_with(&self, other: &Self, destination: IpAddr) -> bool {
        let neighbour = |(gateway, _): &(Option<IpAddr>, u16)| gateway.unwrap_or(destination);
        let covers = |all: &Self, some: &Self| {
            let is_among_all = |hop| all.hops().iter().any(|it| neighbour(it) == neighbour(hop));
            some.hops().iter().all(is_among_all)
        };
        covers(self, other) && covers(other, self)
    }

    #[inline]
    fn hops(&self) -> &[(Option<IpAddr>, u16)] {
        if let Self::Hops(hops) = self { hops } else { &[] }
    }
}

/// Chooses a gateway, in proportion to the weights. The same two addresses always give the same
/// gateway.
#[inline(never)]
fn weighted_choice(
    mut hops: impl Iterator<Item = (Option<IpAddr>, u16)> + Clone,
    one: IpAddr,
    other: IpAddr,
) -> Option<IpAddr> {
    let total = hops.clone().map(|(_, weight)| u64::from(weight)).sum::<u64>();
    // The hash alone is too regular for addresses that are close together.
    let mut random = fastrand::Rng::with_seed(FxBuildHasher.hash_one((one, other)));
    let mut point = random.u64(..total.max(1));
    hops.find(|&(_, weight)| point.checked_sub(weight.into()).map(|rest| point = rest).is_none())?.0
}
