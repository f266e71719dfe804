//! Checks of the addresses, routes and routing rules that lead packets into a link.

use std::fs;

use super::link::{CheckedLink, counter};
use super::report::{Report, Status};
use crate::api::{LinkStatus, MissingAddress};
use crate::cli::target::netlink;
use crate::netdev::{IpConfigItem, RouteReader, is_in_use, present_items};
use crate::packet::Mode;
use crate::packet::routing::Ambiguity;
use crate::util::error::Failure;
use crate::util::shell_quote::quoted;

/// The most addresses or routes that one finding names.
const MAX_NAMED: usize = 8;
/// The most findings about routing rules for one link.
const MAX_RULE_FINDINGS: usize = 8;

/// Checks a link that is up, and whose device is in this thread's namespace.
pub(super) fn check(
    report: &mut Report,
    link: &CheckedLink<'_>,
    status: &LinkStatus,
) -> Result<(), Failure> {
    for (name, why) in &status.unresolved {
        let problem = format!("{}: the name {name} has no address: {why}", link.dev);
        report.fault("name", format!("{problem}; check DNS and /etc/hosts"));
    }
    check_subnets(report, link, status);
    check_device(report, link)?;
    if status.settings.mode == Mode::Ip {
        check_rules(report, link, status)?;
    }
    Ok(())
}

/// Reports each `subnet` in which the link has not been able to derive an address.
fn check_subnets(report: &mut Report, link: &CheckedLink<'_>, status: &LinkStatus) {
    let settings = &status.settings;
    for MissingAddress { subnet, state, reason } in &status.missing_addresses {
        let message = format!("{} has no address in {subnet}: {reason}", link.dev);
        let fix = state.is_fault().then(|| {
            // Naming a setting replaces its whole list, so the fix repeats the values that stay.
            let addresses = settings.address.iter().map(|it| format!("address {it}"));
            let others = settings.subnet.iter().filter(|it| *it != subnet);
            let mut subnets: Vec<_> = others.map(|it| format!("subnet {it}")).collect();
            if subnets.is_empty() {
                subnets.push("subnet none".into());
            }
            let kept: Vec<_> = addresses.chain(subnets).collect();
            format!("{} address ADDRESS/LENGTH {}", link.command("set"), kept.join(" "))
        });
        report.add(Status::Fault, "address", message, fix);
    }
}

/// Compares the device's addresses and routes with those that the link was given.
fn check_device(report: &mut Report, link: &CheckedLink<'_>) -> Result<(), Failure> {
    let CheckedLink { dev, saved, settings, target, .. } = link;
    let (netlink, index) = (netlink()?, target.info().index);
    let cannot_list = Failure::cannot("list the addresses and routes");
    let set = link.command("set");
    let has_addresses = settings.networks().next().is_some();

    // An Ethernet link needs no address: it may serve a bridge, or macvlans in other namespaces.
    if settings.mode == Mode::Ip
        && !has_addresses
        && !is_in_use(&netlink, index).map_err(&cannot_list)?
    {
        let message = format!("{dev} has no address and no route, so nothing is sent through it");
        report.fault_with_fix("address", message, format!("{set} address ADDRESS/LENGTH"));
    }
    if has_addresses && let Some(bridge) = target.info().bridge {
        let bridge =
            netlink.link(bridge).map_err(&cannot_list)?.map(|it| it.name).unwrap_or_default();
        let message = format!(
            "{dev} is a port of the bridge {bridge}, which receives all of its frames, so the \
             addresses on {dev} do not work. Give them to {bridge} instead"
        );
        // The bridge gets the addresses first, so that the host is never without them.
        let add = |net| format!("ip address replace {net} dev {} && ", quoted(&bridge));
        let additions: String = settings.address.iter().chain(&saved.taken).map(add).collect();
        report.fault_with_fix(
            "address",
            message,
            format!("{additions}{set} address none subnet none"),
        );
    }

    let present = present_items(&netlink, index).map_err(&cannot_list)?;
    let missing = saved.items().into_iter().filter(|item| !present.contains(item));
    let (addresses, routes): (Vec<_>, Vec<_>) =
        missing.partition(|item| matches!(item, IpConfigItem::Address(_)));
    let mut address_words = Vec::new();
    for (name, value) in settings.words() {
        if name == "address" || name == "subnet" {
            address_words.push(format!("{name} {value}"));
        }
    }
    report_lost(report, "address", dev, &addresses, format!("{set} {}", address_words.join(" ")));
    report_lost(report, "route", dev, &routes, format!("{set} up"));
    Ok(())
}

/// Reports the addresses or routes that the device has lost, if there are any.
fn report_lost(
    report: &mut Report,
    check: &'static str,
    dev: &str,
    lost: &[IpConfigItem],
    mut fix: String,
) {
    if lost.is_empty() {
        return;
    }
    let named: Vec<_> = lost.iter().take(MAX_NAMED).map(IpConfigItem::to_string).collect();
    let mut message = format!("{dev} has lost its {}", named.join(", its "));
    if lost.len() > MAX_NAMED {
        message = format!("{message}, and {} more", lost.len() - MAX_NAMED);
    }
    let sysctl = format!("net/ipv6/conf/{dev}/disable_ipv6");
    if lost.iter().any(|item| item.needs_ipv6())
        && fs::read_to_string(format!("/proc/sys/{sysctl}")).is_ok_and(|value| value.trim() != "0")
    {
        message += "; IPv6 is off on the device";
        fix = format!("sysctl -w {} && {fix}", quoted(&format!("{sysctl}=0")));
    }
    report.fault_with_fix(check, message, fix);
}

/// Reports routing rules that keep a link in IP mode from finding a packet's gateway.
fn check_rules(
    report: &mut Report,
    link: &CheckedLink<'_>,
    status: &LinkStatus,
) -> Result<(), Failure> {
    let routes = RouteReader::open(link.target.info().index).and_then(|reader| reader.routes());
    let mut found = routes.map_err(Failure::cannot("list the routing rules"))?.ambiguities();
    // Almost any rule is ambiguous for some unusual packet. Such rules are reported only if packets
    // have been dropped and no other rule explains that.
    let has_dropped = counter(status, "drops", "no_gateway") > 0;
    if !has_dropped || found.iter().any(|it| it.affects_ordinary_packets) {
        found.retain(|it| it.affects_ordinary_packets);
    }
    for ambiguity in found.iter().take(MAX_RULE_FINDINGS) {
        let status = if ambiguity.affects_ordinary_packets { Status::Fault } else { Status::Note };
        report.add(status, "rule", describe_ambiguity(link.dev, ambiguity), None);
    }
    Ok(())
}

fn describe_ambiguity(dev: &str, ambiguity: &Ambiguity) -> String {
    let Ambiguity { rules, destination, affects_ordinary_packets } = ambiguity;
    let command = if destination.is_ipv4() { "ip rule" } else { "ip -6 rule" };
    let rules: Vec<_> = rules.iter().map(|rule| format!("`{}`", rule.escape_debug())).collect();
    let packets = if *affects_ordinary_packets {
        "packets"
    } else {
        "stray fragments, and packets whose headers were changed after routing (as by NAT),"
    };
    format!(
        "{dev} drops {packets} for addresses such as {destination}, and counts them as no_gateway. \
         Their gateway depends on {} in `{command}`, and a TUN device does not show which rule a \
         packet has matched. Use Ethernet mode (`mode ethernet` on every host), or give these \
         routing tables the same gateway",
        rules.join(" and ")
    )
}
