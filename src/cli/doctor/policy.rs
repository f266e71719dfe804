//! Routing rules that leave a packet's gateway unknown to a link in IP mode.

use super::report::{Report, Status};
use crate::api::LinkStatus;
use crate::netdev::{LinkInfo, RouteReader};
use crate::packet::Mode;
use crate::packet::routing::Ambiguity;
use crate::util::failure::Failure;

/// The most findings for one link.
const MOST_FINDINGS: usize = 8;

/// Checks a link that is in this thread's namespace.
pub(super) fn rules(
    report: &mut Report,
    link: &LinkInfo,
    status: &LinkStatus,
) -> Result<(), Failure> {
    if status.settings.mode != Mode::Ip {
        return Ok(());
    }
    let routes = RouteReader::open(link.index).and_then(|reader| reader.routes());
    let mut found = routes.map_err(Failure::cannot("list the routing rules"))?.ambiguities();
    let mut counters = status.counters.iter().flat_map(|(_, group)| group);
    let has_dropped =
        counters.any(|(name, count)| name == "no_gateway" && count.as_u64() > Some(0));
    // Almost any rule is ambiguous for some unusual packet, so those are only a last explanation.
    if !has_dropped || found.iter().any(|it| it.affects_ordinary_packets) {
        found.retain(|it| it.affects_ordinary_packets);
    }
    for ambiguity in found.iter().take(MOST_FINDINGS) {
        let status = if ambiguity.affects_ordinary_packets { Status::Fault } else { Status::Note };
        report.add(status, "rule", describe(&link.name, ambiguity), None, None);
    }
    Ok(())
}

fn describe(dev: &str, ambiguity: &Ambiguity) -> String {
    let Ambiguity { rules, destination, affects_ordinary_packets } = ambiguity;
    let command = if destination.is_ipv4() { "ip rule" } else { "ip -6 rule" };
    let rules: Vec<_> = rules.iter().map(|rule| format!("`{}`", rule.escape_debug())).collect();
    let packets = if *affects_ordinary_packets {
        "packets"
    } else {
        "stray fragments, and packets that were not routed by the headers they show, as after NAT,"
    };
    format!(
        "{dev} drops {packets} for addresses such as {destination} as no_gateway. Their gateway \
         depends on {} in `{command}`, and a TUN device does not show which rule a packet has \
         matched. Use Ethernet mode (`mode ethernet` on every host), or give these tables the same \
         gateway",
        rules.join(" and ")
    )
}
