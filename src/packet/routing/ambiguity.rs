//! Finds routing rules that leave the gateway of some packets unknown, for `doctor`. It builds an
//! example packet for each selector and destination, and looks each one up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::policy::{Conflict, Policy};
use super::prefixes::bits;
use super::route::Flow;
use super::rule::{Ports, Selector};

/// The search stops after about this many evaluations of a rule.
const MAX_STEPS: usize = 20_000_000;

/// Rules that leave the gateway of some packets unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ambiguity {
    /// The one or two rules, as `ip rule` prints them.
    pub rules: Vec<String>,
    /// The destination of one such packet.
    pub destination: IpAddr,
    /// False if only unusual packets are affected, such as stray fragments or packets that NAT has
    /// rewritten.
    pub affects_ordinary_packets: bool,
}

/// Searches one family's rules. `own` holds the link's addresses, and `is_routed` says whether the
/// rules apply to a destination.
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
        let ordinary = policy.find_unchanged(&flow).err();
        let unusual = || policy.find(&Flow { ports: None, ..flow }).err();
        let Some(Conflict(one, other)) = ordinary.or_else(unusual) else { continue };
        let positions = BTreeSet::from([one, other]);
        let ambiguity = found.entry(positions).or_insert_with_key(|positions| {
            let texts = positions.iter().filter_map(|&it| Some(rules.get(it)?.text.clone()));
            Ambiguity {
                rules: texts.collect(),
                destination: flow.destination,
                affects_ordinary_packets: false,
            }
        });
        if ordinary.is_some() && !ambiguity.affects_ordinary_packets {
            ambiguity.destination = flow.destination;
            ambiguity.affects_ordinary_packets = true;
        }
    }
    found.into_values().collect()
}

/// An example address from each range that the routes and rules distinguish. Such a range begins at
/// the start of a prefix, or just after the end of one.
fn destinations(policy: &Policy) -> Vec<IpAddr> {
    let of_rules = policy.rules().filter_map(|rule| rule.selector.to);
    let prefixes: BTreeSet<IpNet> = policy.routes().map(|it| it.prefix).chain(of_rules).collect();
    // The first address of a subnet is not a host's, so it would be a confusing example.
    let inside = |net: &IpNet| {
        following(net.network()).filter(|it| net.contains(it)).unwrap_or(net.network())
    };
    let after = prefixes.iter().filter_map(|net| following(net.broadcast()));
    // Long prefixes come first, because the user is likelier to recognise their addresses.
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
