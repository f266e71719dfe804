//! Routing cases that the end-to-end tests cannot cover on every kernel, or could cover only
//! slowly.

use std::net::IpAddr;

use super::*;

const OWN: [u8; 4] = [10, 9, 0, 1];

fn route(prefix: &str, table: u32, metric: u32, hops: &[(&str, u16)]) -> Route {
    let hops = hops.iter().map(|(gateway, weight)| (gateway.parse().ok(), *weight));
    let policy = Some(Scope { table, source: None, tos: 0 });
    Route {
        prefix: prefix.parse().unwrap(),
        policy,
        metric,
        way: RouteTarget::Hops(hops.collect()),
    }
}

fn rule(metadata: &[MetadataCondition], table: u32) -> Rule {
    let action = Action::Lookup(Lookup { table, ..Lookup::default() });
    Rule { metadata: metadata.into(), action, ..Rule::default() }
}

fn mark(value: u32, mask: u32) -> MetadataCondition {
    MetadataCondition::Mark { value, mask }
}

/// The last byte of the gateway that these rules choose, when the main rule follows them. Tables 2
/// and 3 lead to the gateways with those numbers, table 4 to another device, and the main table to
/// gateway 2.
fn gateway(rules: &[Rule]) -> Option<u8> {
    let routes = vec![
        route("0.0.0.0/0", MAIN_TABLE, 0, &[("10.9.0.2", 1)]),
        route("0.0.0.0/0", 2, 0, &[("10.9.0.2", 1)]),
        route("0.0.0.0/0", 3, 0, &[("10.9.0.3", 1)]),
        Route { way: RouteTarget::Elsewhere, ..route("0.0.0.0/0", 4, 0, &[]) },
    ];
    let routes = Routes::with_rules(routes, &[rules, &[Rule::main(false)]].concat());
    let (source, destination) = (OWN.into(), [10, 20, 0, 1].into());
    let flow = Flow { source, destination, tos: 0, protocol: Some(17), ports: Some((1, 2)) };
    let way = routes.by_destination(destination).or_else(|| routes.by_rules(&flow).ok());
    assert_eq!(way.is_none(), routes.ambiguities().iter().any(|it| it.affects_ordinary_packets));
    let IpAddr::V4(hop) = way?.next_hop(source, destination)? else { return None };
    Some(hop.octets()[3])
}

#[test]
fn the_longest_prefix_wins_then_the_lowest_metric_and_a_table_without_a_rule_is_ignored() {
    let routes = Routes::new(vec![
        route("10.0.0.0/8", MAIN_TABLE, 9, &[("10.9.0.2", 1)]),
        route("10.0.0.0/8", MAIN_TABLE, 5, &[("10.9.0.3", 1)]),
        route("10.9.0.0/24", MAIN_TABLE, 0, &[("", 1)]),
        route("10.1.0.0/16", 7, 0, &[("10.9.0.4", 1)]),
        route("0.0.0.0/0", 7, 1, &[("fe80::6", 1)]),
        Route { way: RouteTarget::Broadcast, ..route("10.9.0.255/32", 255, 0, &[]) },
        Route { way: RouteTarget::Local, ..route("10.9.0.1/32", 255, 0, &[]) },
    ]);
    for (destination, hop) in [
        ("10.1.0.1", "10.9.0.3"),
        ("10.9.0.7", "10.9.0.7"),
        ("192.0.2.1", "192.0.2.1"),
        ("fd00::1", "fd00::1"),
        ("10.9.0.255", "everyone"),
    ] {
        let destination = destination.parse().unwrap();
        let way = routes.by_destination(destination).unwrap();
        assert_eq!(way.next_hop(OWN.into(), destination), hop.parse().ok());
    }
    assert_eq!(routes.own, [IpAddr::from(OWN)].into());
}

#[test]
fn gateways_share_destinations_by_weight() {
    let way = route("0.0.0.0/0", MAIN_TABLE, 0, &[("::1", 1), ("::2", 3)]).way;
    let hop = |n: u32| way.next_hop(OWN.into(), n.to_be_bytes().into()).unwrap();
    let light = (0..4000).filter(|&n| hop(n).is_loopback()).count();
    assert!((900..1100).contains(&light), "{light}");
}

#[test]
fn a_rule_that_no_packet_can_reach_makes_no_conflict() {
    for (wide, narrow) in [
        (mark(1, 0xf), mark(0x11, 0xff)),
        (MetadataCondition::Uid(0..=9), MetadataCondition::Uid(3..=4)),
        (MetadataCondition::Vrf(7), MetadataCondition::Vrf(7)),
    ] {
        let (wide, narrow) = ([wide], [narrow]);
        assert_eq!(gateway(&[rule(&wide, 4), rule(&narrow, 3)]), Some(2));
        assert_eq!(gateway(&[rule(&narrow, 4), rule(&wide, 3)]).is_none(), wide != narrow);
    }
    assert_eq!(gateway(&[rule(&[mark(1, 1)], 3), rule(&[mark(0, 1)], 3)]), Some(3));
    assert_eq!(gateway(&[rule(&[mark(1, 3)], 3), rule(&[mark(0, 3)], 3)]), None);
}

#[test]
fn a_conflict_is_found_even_with_more_conditions_than_cases() {
    let mut rules: Vec<_> = (0..32).map(|bit| rule(&[mark(1 << bit, 1 << bit)], 2)).collect();
    rules.push(rule(&[MetadataCondition::Uid(7..=7)], 2));
    assert_eq!(gateway(&rules), Some(2));
    rules.push(rule(&[MetadataCondition::Uid(8..=8)], 3));
    assert_eq!(gateway(&rules), None);
}

#[test]
fn rules_for_tables_that_do_not_lead_into_the_link_are_not_evaluated() {
    let routes = vec![route("0.0.0.0/0", MAIN_TABLE, 0, &[("10.9.0.2", 1)])];
    let rules = [rule(&[mark(1, 1)], 52), Rule::main(false)];
    assert!(Routes::with_rules(routes, &rules).by_destination([10, 20, 0, 1].into()).is_some());
}

#[test]
fn a_port_mask_replaces_the_range() {
    for (mask, expected) in [(0x00ff, 3), (0xffff, 2)] {
        let destination_ports = Some(Ports { range: 0x102..=0x102, mask: Some(mask) });
        let selector = Selector { destination_ports, ..Selector::default() };
        assert_eq!(gateway(&[Rule { selector, ..rule(&[], 3) }]), Some(expected));
    }
}
