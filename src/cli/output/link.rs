//! The rows of `link show`. Each begins as `ip link` would print it, and continues with what only
//! ibtun knows.

use netlink_packet_route::link::{LinkFlags, Stats64};
use serde_json::{Value, json};

use super::{Row, optional, state_name};
use crate::api::{LinkStatus, RailAvailability, RailStatus};
use crate::cli::grammar::Options;
use crate::cli::target::Target;
use crate::config::Settings;
use crate::netdev::LinkInfo;
use crate::rail::Adapter;
use crate::util::open_files;

/// The names of the kernel's `IF_OPER_*` values, indexed by value.
const OPERSTATES: [&str; 7] =
    ["UNKNOWN", "NOTPRESENT", "DOWN", "LOWERLAYERDOWN", "TESTING", "DORMANT", "UP"];

/// The flags that a TUN or TAP device can have, in the order in which `ip` prints them.
const FLAGS: [(LinkFlags, &str); 12] = [
    (LinkFlags::Broadcast, "BROADCAST"),
    (LinkFlags::Pointopoint, "POINTOPOINT"),
    (LinkFlags::Multicast, "MULTICAST"),
    (LinkFlags::Noarp, "NOARP"),
    (LinkFlags::Allmulti, "ALLMULTI"),
    (LinkFlags::Promisc, "PROMISC"),
    (LinkFlags::Port, "SLAVE"),
    (LinkFlags::Dynamic, "DYNAMIC"),
    (LinkFlags::Notrailers, "NOTRAILERS"),
    (LinkFlags::Up, "UP"),
    (LinkFlags::LowerUp, "LOWER_UP"),
    (LinkFlags::Dormant, "DORMANT"),
];

/// The settings that `-d` leaves out of its text, because other lines already show them.
const SHOWN_ELSEWHERE: [&str; 5] = ["local", "standby", "port", "fabric", "mtu"];

/// The row for one link. `status` is `None` if the link has no daemon that answers.
pub(in crate::cli) fn row(
    target: &Target,
    settings: &Settings,
    status: Option<&LinkStatus>,
    options: &Options,
) -> Row {
    let Settings { fabric, port, mode, .. } = settings;
    let rails = rails(settings, status);
    let main_rail = rails.iter().find(|rail| rail.local.address().is_some() && !rail.standby);
    let local = main_rail.or(rails.first()).map(|rail| rail.local.to_string()).unwrap_or_default();
    let pid = status.map(|status| status.pid);
    let unresolved = status.map(|status| &status.unresolved);
    let missing_addresses = status.map(|status| &status.missing_addresses);

    let mut row = kernel_row(target, options.brief);
    row.keys(json!({
        "fabric": fabric,
        "local": local,
        "port": port,
        "pid": pid,
        "waiting_for": status.and_then(|status| status.waiting_for.as_ref()),
        "unresolved": unresolved.filter(|names| !names.is_empty()),
        "missing_addresses": missing_addresses.filter(|subnets| !subnets.is_empty()),
        "mode": mode,
        "rails": rails.iter().map(rail_json).collect::<Vec<_>>(),
        "out_of_descriptors": status.and_then(|status| status.out_of_descriptors),
        "certificate": status.and_then(|status| status.certificate.as_ref()),
        "credential_warning": status.and_then(|status| status.credential_warning.as_ref()),
        "config_warning": status.and_then(|status| status.config_warning.as_ref()),
    }));
    if options.brief {
        return row;
    }

    let daemon = pid.map_or("no daemon".into(), |pid| format!("pid {pid}"));
    let kind = target.info().mac.map_or("none".into(), |mac| format!("ether {mac}"));
    row.line(format!("link/{kind} fabric {fabric} local {local} port {port} {daemon}"));
    if rails.len() > 1 {
        for rail in &rails {
            row.line(rail_line(rail));
        }
    }
    if let Some(status) = status {
        if let Some(certificate) = &status.certificate {
            row.certificate(certificate);
            row.addresses("    addresses", &certificate.addresses);
        }
        add_problems(&mut row, status);
    }
    if options.details {
        add_details(&mut row, target, settings, status);
    }
    if options.statistics {
        add_kernel_statistics(&mut row, &target.info().stats);
        for (group, values) in status.iter().flat_map(|status| &status.counters) {
            row.counters(&format!("{group}:"), values);
            row.keys(json!({ group: values }));
        }
    }
    row
}

/// The first line and the JSON keys that `ip link` would print.
fn kernel_row(target: &Target, is_brief: bool) -> Row {
    let info = target.info();
    let LinkInfo { index, name, mtu, qdisc, txqlen, .. } = info;
    let flags = flag_names(info);
    let state = OPERSTATES.get(usize::from(info.operstate)).unwrap_or(&"UNKNOWN");
    let mode = if info.mode == 0 { "DEFAULT" } else { "DORMANT" };
    let group = if info.group == 0 { "default".into() } else { info.group.to_string() };

    let flag_list = flags.join(",");
    let netns = optional(" netns ", target.netns());
    let mut row = Row::new(if is_brief {
        format!("{name:<16} {state:<14} <{flag_list}>{netns}")
    } else {
        format!(
            "{index}: {name}: <{flag_list}> mtu {mtu} qdisc {qdisc} state {state} mode {mode} \
             group {group} qlen {txqlen}{netns}"
        )
    });
    row.keys(json!({
        "ifindex": index, "ifname": name, "flags": flags, "mtu": mtu, "qdisc": qdisc,
        "operstate": state, "linkmode": mode, "group": group, "txqlen": txqlen,
        "link_type": info.mac.map_or("none", |_| "ether"), "address": info.mac,
        "netns": target.netns(),
        "altnames": Some(&info.alternative_names).filter(|names| !names.is_empty()),
    }));
    row
}

fn flag_names(info: &LinkInfo) -> Vec<&'static str> {
    let mut names = Vec::new();
    if info.is_up() && !info.flags.contains(LinkFlags::Running) {
        names.push("NO-CARRIER");
    }
    for (flag, name) in FLAGS {
        if info.flags.contains(flag) {
            names.push(name);
        }
    }
    names
}

/// The rails that the daemon reports. If there are none, or if there is no daemon, these are the
/// rails that the settings ask for.
fn rails(settings: &Settings, status: Option<&LinkStatus>) -> Vec<RailStatus> {
    let state = match status {
        Some(status) if !status.rails.is_empty() => return status.rails.clone(),
        Some(status) if status.waiting_for.is_some() => RailAvailability::Waiting,
        Some(_) => RailAvailability::Up,
        None => RailAvailability::Down,
    };
    let mut rails = Vec::new();
    for local in settings.locals() {
        for &fabric in settings.fabric.kinds() {
            rails.push(RailStatus {
                local: local.clone(),
                fabric,
                state,
                standby: !settings.local.contains(local),
                port: None,
                speed: None,
                waiting_for: status.and_then(|status| status.waiting_for.clone()),
                adapter: None,
            });
        }
    }
    rails
}

/// The JSON of a rail. Members that are null are left out.
fn rail_json(rail: &RailStatus) -> Value {
    let RailStatus { local, fabric, state, standby, port, speed, waiting_for, adapter } = rail;
    let mut object = json!({
        "local": local, "fabric": fabric, "state": state, "standby": standby, "dev": port,
        "speed": speed, "waiting_for": waiting_for,
        "rdma_device": adapter.as_ref().map(|adapter| &adapter.device),
        "receive": adapter.as_ref().map(|adapter| adapter.receive),
    });
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    object
}

fn rail_line(rail: &RailStatus) -> String {
    let RailStatus { local, fabric, state, standby, port, speed, waiting_for, adapter } = rail;
    format!(
        "rail {local} fabric {fabric}{}{}{}{} state {}{}",
        optional(" dev ", port.as_ref()),
        optional(" speed ", *speed),
        optional(" rdma_device ", adapter.as_ref().map(|adapter| &adapter.device)),
        if *standby { " standby" } else { "" },
        state_name(state),
        optional(": ", waiting_for.as_ref()),
    )
}

/// Adds a line for each thing that the daemon is waiting for, has run out of, or has refused.
fn add_problems(row: &mut Row, status: &LinkStatus) {
    if let Some(reason) = &status.waiting_for {
        row.line(format!("waiting: {reason}"));
    }
    if let Some(limit) = status.out_of_descriptors {
        row.line(open_files::shortage(limit));
    }
    for warning in status.credential_warning.iter().chain(&status.config_warning) {
        row.line(format!("warning: {warning}"));
    }
    for (name, reason) in &status.unresolved {
        row.line(format!("unresolved: {name}: {reason}"));
    }
    for missing in &status.missing_addresses {
        row.line(missing.to_string());
    }
}

/// Adds what `-d` shows.
fn add_details(row: &mut Row, target: &Target, settings: &Settings, status: Option<&LinkStatus>) {
    let mut phrases = Vec::new();
    for (name, value) in settings.words() {
        if !SHOWN_ELSEWHERE.contains(&name.as_str()) {
            phrases.push(format!("{name} {value}"));
        }
    }
    row.paragraph("", phrases);
    row.keys(json!({ "settings": settings }));

    if let Some(LinkStatus { rdma_device: Some(device), locked_bytes, .. }) = status {
        row.line(format!("rdma_device {device} locked {} KiB", locked_bytes.div_ceil(1024)));
        row.keys(json!({"rdma_device": device, "locked_bytes": locked_bytes}));
    }
    if let Some(adapter) = status.and_then(LinkStatus::adapter) {
        let Adapter { provider, transport, firmware, receive, reason, .. } = adapter;
        row.line(format!("provider {provider} transport {transport} firmware {firmware}"));
        row.line(format!("receive {receive}, as {reason}"));
        row.keys(json!({ "adapter": adapter }));
    }
    if let Some(config) = status.and_then(|status| status.config.as_ref()) {
        row.line(format!("config {}", config.display()));
        row.keys(json!({ "config": config }));
    }
    let log = target.files().log();
    if log.exists() {
        row.line(format!("log_file {}", log.display()));
        row.keys(json!({ "log_file": log.to_string_lossy() }));
    }
}

/// Adds the kernel's counters for the device, in the layout of `ip -s link`.
fn add_kernel_statistics(row: &mut Row, stats: &Stats64) {
    const RX_HEADINGS: [&str; 6] = ["bytes", "packets", "errors", "dropped", "missed", "mcast"];
    const TX_HEADINGS: [&str; 6] = ["bytes", "packets", "errors", "dropped", "carrier", "collsns"];
    const MIN_WIDTHS: [usize; 6] = [10, 7, 6, 7, 7, 7];

    let Stats64 { rx_bytes, rx_packets, rx_errors, rx_dropped, multicast, .. } = *stats;
    let Stats64 { tx_bytes, tx_packets, tx_errors, tx_dropped, collisions, .. } = *stats;
    let rx = [rx_bytes, rx_packets, rx_errors, rx_dropped, stats.rx_missed_errors, multicast];
    let tx = [tx_bytes, tx_packets, tx_errors, tx_dropped, stats.tx_carrier_errors, collisions];

    // The two tables share their column widths, so that they line up.
    let mut widths = MIN_WIDTHS;
    for values in [rx, tx] {
        for (width, value) in widths.iter_mut().zip(values) {
            *width = value.to_string().len().max(*width);
        }
    }
    let align = |cells: [String; 6]| {
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}"));
        cells.collect::<Vec<_>>().join(" ")
    };
    let mut add_table = |label: &str, headings: [&str; 6], values: [u64; 6]| {
        // The label overwrites the padding of the first heading.
        let headings = align(headings.map(String::from));
        row.line(format!("{label}{}", headings.get(label.len()..).unwrap_or_default()));
        row.line(align(values.map(|value| value.to_string())));
    };
    add_table("RX:", RX_HEADINGS, rx);
    add_table("TX:", TX_HEADINGS, tx);

    row.keys(json!({"stats64": {
        "rx": {
            "bytes": rx_bytes, "packets": rx_packets, "errors": rx_errors, "dropped": rx_dropped,
            "over_errors": stats.rx_over_errors, "multicast": multicast,
        },
        "tx": {
            "bytes": tx_bytes, "packets": tx_packets, "errors": tx_errors, "dropped": tx_dropped,
            "carrier_errors": stats.tx_carrier_errors, "collisions": collisions,
        },
    }}));
}
