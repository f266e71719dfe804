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

/// Where a route leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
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
    /// Its scope. `None` stands for the main table and every packet.
    pub policy: Option<Scope>,
    /// Its metric.
    pub metric: u32,
    /// Where it leads.
    pub way: Way,
}

impl Route {
    pub(super) fn scope(&self) -> Scope {
        self.policy.unwrap_or(Scope { table: MAIN_TABLE, source: None, tos: 0 })
    }

    /// Whether it leads to single neighbours on the link. Older kernels list the route for IPv6
    /// multicast as a unicast route.
    pub(super) fn is_unicast_on_link(&self) -> bool {
        matches!(self.way, Way::Hops(_)) && !self.prefix.addr().is_multicast()
    }
}

impl Way {
    /// The neighbour that takes a packet, or `None` for every member. Among several gateways, the
    /// two addresses decide.
    #[inline]
    pub fn next_hop(&self, source: IpAddr, destination: IpAddr) -> Option<IpAddr> {
        match self.hops() {
            [(gateway, _)] => Some(gateway.unwrap_or(destination)),
            _ if matches!(self, Self::Broadcast) => None,
            hops => Some(draw(hops.iter().copied(), source, destination).unwrap_or(destination)),
        }
    }

    /// The same among the gateways that are usable, for when the first choice is not.
    pub fn detour(
        &self,
        source: IpAddr,
        destination: IpAddr,
        is_usable: impl Fn(IpAddr) -> bool,
    ) -> Option<IpAddr> {
        let hops = self.hops().iter().copied();
        let usable = hops.filter(|(gateway, _)| gateway.is_some_and(&is_usable));
        // The other way round, as all of these have had a like lot in the first draw.
        draw(usable, destination, source)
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

/// One of the gateways, by weight. It is always the same for two addresses.
#[inline(never)]
fn draw(
    mut hops: impl Iterator<Item = (Option<IpAddr>, u16)> + Clone,
    one: IpAddr,
    other: IpAddr,
) -> Option<IpAddr> {
    let total = hops.clone().map(|(_, weight)| u64::from(weight)).sum::<u64>();
    // The hash alone is too regular for addresses that are close together.
    let mut random = fastrand::Rng::with_seed(FxBuildHasher.hash_one((one, other)));
    let mut lot = random.u64(..total.max(1));
    hops.find(|&(_, weight)| lot.checked_sub(weight.into()).map(|rest| lot = rest).is_none())?.0
}
