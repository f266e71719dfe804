//! The routes and rules of a link at one moment.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::ambiguity::{self, Ambiguity};
use super::policy::{Conflict, Policy};
use super::prefixes::PrefixMap;
use super::route::{Flow, Route, RouteTarget};
use super::rule::Rule;

/// The target for a packet that has no route: its next hop is its destination.
static ON_LINK: RouteTarget = RouteTarget::Hops(Vec::new());

/// The routes and rules that decide the next hops of a link's packets.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Routes {
    /// The routes that the destination alone selects.
    plain: PrefixMap<RouteTarget>,
    /// For IPv4 and for IPv6, the rules and tables, if the next hop can depend on them.
    policies: [Option<Policy>; 2],
    count: usize,
    /// The link's own addresses.
    pub own: BTreeSet<IpAddr>,
}

/// Whether the choice among the link's routes of one family depends on more than a packet's
/// destination.
///
/// It does not if the rules name only one table with routes through the link. Whatever the rules
/// say, a packet in the link must then have been routed by that table.
pub fn depends_on_rules(routes: &[Route], rules: &[Rule], is_ipv6: bool) -> bool {
    let named = named_tables(rules, is_ipv6);
    let ours = routes.iter().filter(|it| it.is_unicast_on_link() && is_of_family(it, is_ipv6));
    let mut first_table = None;
    ours.map(Route::scope).filter(|scope| named.contains(&scope.table)).any(|scope| {
        scope.source.is_some()
            || scope.tos != 0
            || *first_table.get_or_insert(scope.table) != scope.table
    })
}

fn named_tables(rules: &[Rule], is_ipv6: bool) -> BTreeSet<u32> {
    rules.iter().filter(|rule| rule.is_ipv6 == is_ipv6).filter_map(Rule::table).collect()
}

fn is_of_family(route: &Route, is_ipv6: bool) -> bool {
    route.prefix.addr().is_ipv6() == is_ipv6
}

impl Routes {
    /// The routes of a host that uses only the main table.
    pub fn new(routes: Vec<Route>) -> Self {
        Self::with_rules(routes, &[false, true].map(Rule::main))
    }

    /// Builds the lookup tables. If [`depends_on_rules`] is true, `routes` should also include the
    /// routes through other devices. Of two routes that are equally good, the first is preferred.
    pub fn with_rules(mut routes: Vec<Route>, rules: &[Rule]) -> Self {
        let own =
            routes.iter().filter(|route| route.way == RouteTarget::Local).map(|route| route.prefix);
        let own = own.filter(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr());
        let own = own.collect();
        let ours = routes
            .iter()
            .filter(|it| matches!(it.way, RouteTarget::Hops(_) | RouteTarget::Broadcast));
        let count = ours.map(|it| (it.prefix, it.policy)).collect::<BTreeSet<_>>().len();

        let mut plain = PrefixMap::default();
        for route in routes.extract_if(.., |route| route.way == RouteTarget::Broadcast) {
            plain.get_or_insert(route.prefix, || route.way);
        }
        let policies = [false, true].map(|is_ipv6| {
            let mut routes: Vec<_> =
                routes.extract_if(.., |route| is_of_family(route, is_ipv6)).collect();
            if depends_on_rules(&routes, rules, is_ipv6) {
                let rules: Vec<_> = rules.iter().filter(|rule| rule.is_ipv6 == is_ipv6).collect();
                return Some(Policy::new(&rules, routes));
            }
            let named = named_tables(rules, is_ipv6);
            routes.retain(|it| it.is_unicast_on_link() && named.contains(&it.scope().table));
            routes.sort_by_key(|route| route.metric);
            for route in routes {
                plain.get_or_insert(route.prefix, || route.way);
            }
            None
        });
        Self { plain, policies, count, own }
    }

    /// How many prefixes lead through the link, in all tables together.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether exactly this prefix has a route that the destination alone selects.
    pub fn has(&self, prefix: IpNet) -> bool {
        self.plain.has(prefix) || self.own.contains(&prefix.addr())
    }

    /// The target of every packet for this destination, or `None` if [`Self::by_rules`] must
    /// decide.
    #[inline]
    pub fn by_destination(&self, destination: IpAddr) -> Option<&RouteTarget> {
        let way = self.plain.matches(destination).next();
        way.or_else(|| self.policy(destination).is_none().then_some(&ON_LINK))
    }

    /// The target of one packet. Fails if the target depends on something that is not in the
    /// packet's headers.
    pub fn by_rules(&self, flow: &Flow) -> Result<&RouteTarget, Conflict> {
        let way = self.policy(flow.destination).map_or(Ok(None), |policy| policy.find(flow))?;
        Ok(way.unwrap_or(&ON_LINK))
    }

    /// Searches for rules that leave the gateway of some packets unknown. It may take a second.
    pub fn ambiguities(&self) -> Vec<Ambiguity> {
        let is_routed = |destination| self.by_destination(destination).is_none();
        let policies = self.policies.iter().flatten();
        policies.flat_map(|policy| ambiguity::ambiguities(policy, &self.own, is_routed)).collect()
    }

    #[inline]
    fn policy(&self, destination: IpAddr) -> Option<&Policy> {
        let [v4, v6] = &self.policies;
        if destination.is_ipv4() { v4.as_ref() } else { v6.as_ref() }
    }
}
