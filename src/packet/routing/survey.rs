//! A search for packets whose gateway is unknown, by trying examples of what the rules select.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::policy::{Conflict, Policy};
use super::prefixes::bits;
use super::route::Flow;
use super::rule::{Ports, Selector};

/// The search ends once it may have evaluated this many rules.
const MAX_STEPS: usize = 20_000_000;

/// Rules that leave the gateway of some packets unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ambiguity {
    /// One or two rules, in the words of `ip rule`.
    pub rules: Vec<String>,
    /// The destination of one such packet.
    pub destination: IpAddr,
    /// False if it takes an unusual packet, such as a stray fragment or one that NAT has rewritten.
    pub affects_ordinary_packets: bool,
}

/// `own` has the link's addresses, and `is_routed` says whether the rules apply to a destination.
pub(super) fn ambiguities(
    policy: &Policy,
    own: &BTreeSet<IpAddr>,
    is_routed: impl Fn(IpAddr) -> bool,
) -> Vec<Ambiguity> {
    let rules: Vec<_> = policy.rules().collect();
    let mut destinations = destinations(policy);
    destinations.retain(|&it| is_routed(it) && !it.is_multicast() && !own.contains(&it));
    let scopes: BTreeSet<_> =
        policy.routes().map(|route| (route.scope().source, route.scope().tos)).collect();
    let of_routes = scopes.iter().map(|&(from, tos)| Selector { from, tos, ..Selector::default() });
    let of_rules = rules.iter().map(|rule| Selector { to: None, ..rule.selector.clone() });
    let of_link = own.iter().map(|&it| Selector { from: Some(it.into()), ..Selector::default() });
    let mut selectors: Vec<_> = of_routes.chain(of_link).chain(of_rules).collect();
    selectors.dedup();
    let examples = selectors.iter().flat_map(|selector| {
        destinations.iter().filter_map(move |&destination| example(selector, destination))
    });

    let mut found = BTreeMap::new();
    for flow in examples.take(MAX_STEPS / rules.len().max(1)) {
        let ordinary = policy.find_as_shown(&flow).err();
        let unusual = || policy.find(&Flow { ports: None, ..flow }).err();
        let Some(Conflict(one, other)) = ordinary.or_else(unusual) else { continue };
        let places = BTreeSet::from([one, other]);
        let known = found.entry(places).or_insert((flow.destination, false));
        if ordinary.is_some() && !known.1 {
            *known = (flow.destination, true);
        }
    }
    let describe = |(places, (destination, affects_ordinary_packets)): (BTreeSet<usize>, _)| {
        let rules = places.iter().filter_map(|&place| Some(rules.get(place)?.text.clone()));
        Ambiguity { rules: rules.collect(), destination, affects_ordinary_packets }
    };
    found.into_iter().map(describe).collect()
}

/// Addresses from each range that the routes and rules distinguish. Such a range begins at the
/// start of a prefix, or just after the end of one.
fn destinations(policy: &Policy) -> Vec<IpAddr> {
    let of_rules = policy.rules().filter_map(|rule| rule.selector.to);
    let prefixes: BTreeSet<IpNet> = policy.routes().map(|it| it.prefix).chain(of_rules).collect();
    // The first address of a subnet is not a host's, so it would be a confusing example.
    let inside = |net: &IpNet| {
        following(net.network()).filter(|it| net.contains(it)).unwrap_or(net.network())
    };
    let after = prefixes.iter().filter_map(|net| following(net.broadcast()));
    // Long prefixes come first, because their addresses are examples that the user recognizes.
    let mut by_length: Vec<_> = prefixes.iter().collect();
    by_length.sort_by_key(|net| std::cmp::Reverse(net.prefix_len()));
    by_length.into_iter().map(inside).chain(after).collect()
}

fn following(address: IpAddr) -> Option<IpAddr> {
    let next = bits(address).checked_add(1)?;
    Some(match address {
        IpAddr::V4(_) => Ipv4Addr::from_bits(next.try_into().ok()?).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(next).into(),
    })
}

/// A packet for this destination that meets the other conditions of a selector.
fn example(selector: &Selector, destination: IpAddr) -> Option<Flow> {
    let port = |ports: &Option<Ports>| ports.as_ref().map_or(0, |it| *it.range.start());
    let source = selector.from.map_or(destination, |from| from.network());
    (source.is_ipv4() == destination.is_ipv4()).then(|| Flow {
        source,
        destination,
        tos: selector.tos,
        protocol: Some(selector.protocol.unwrap_or(0)),
        ports: Some((port(&selector.source_ports), port(&selector.destination_ports))),
    })
}
