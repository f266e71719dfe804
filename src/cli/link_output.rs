//! `link show`: what `ip link` would say, and then what only ibtun knows.

use netlink_packet_route::link::{LinkFlags, Stats64};
use serde_json::json;

use super::options::Options;
use super::output::{Row, render};
use super::rail_output::{self, rail_keys, rail_line};
use super::target::Target;
use crate::api::{LinkStatus, Request};
use crate::config::Settings;
use crate::config::store;
use crate::netdev::LinkInfo;
use crate::rail::Adapter;
use crate::util::failure::Failure;
use crate::util::open_files;

const OPERSTATES: [&str; 7] =
    ["UNKNOWN", "NOTPRESENT", "DOWN", "LOWERLAYERDOWN", "TESTING", "DORMANT", "UP"];

/// Those that a TUN or TAP device can have, in the order of `ip`.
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

pub(super) fn show(targets: &[Target], options: &Options) -> Result<String, Failure> {
    let rows =
        targets.iter().filter_map(|target| target.tolerate(row(target, options)).transpose());
    Ok(render(rows.collect::<Result<_, _>>()?, options))
}

fn row(target: &Target, options: &Options) -> Result<Row, Failure> {
    let status: Option<LinkStatus> = target.survey(&Request::ShowLink)?;
    let settings = match &status {
        Some(status) => status.settings.clone(),
        None => store::load(target.files())?.settings,
    };
    let Settings { fabric, port, mode, .. } = &settings;
    let rails = rail_output::rails(&settings, status.as_ref());
    let first =
        rails.iter().find(|rail| rail.local.address().is_some() && !rail.standby).or(rails.first());
    let local = first.map(|rail| rail.local.to_string()).unwrap_or_default();
    let pid = status.as_ref().map(|status| status.pid);
    let waiting_for = status.as_ref().and_then(|status| status.waiting_for.as_ref());
    let out_of_descriptors = status.as_ref().and_then(|status| status.out_of_descriptors);

    let mut row = kernel_row(target, options.brief);
    row.keys(json!({
        "fabric": fabric, "local": local, "port": port, "pid": pid, "waiting_for": waiting_for,
        "unresolved": status.as_ref().map(|it| &it.unresolved).filter(|it| !it.is_empty()),
        "missing_addresses": status.as_ref().map(|it| &it.missing_addresses).filter(|it| !it.is_empty()),
        "mode": mode, "rails": rails.iter().map(rail_keys).collect::<Vec<_>>(),
        "out_of_descriptors": out_of_descriptors,
    }));
    if options.brief {
        return Ok(row);
    }
    let daemon = pid.map_or("no daemon".into(), |pid| format!("pid {pid}"));
    let kind = target.info().mac.map_or("none".into(), |mac| format!("ether {mac}"));
    row.line(format!("link/{kind} fabric {fabric} local {local} port {port} {daemon}"));
    if rails.len() > 1 {
        rails.iter().for_each(|rail| row.line(rail_line(rail)));
    }
    if let Some(absence) = waiting_for {
        row.line(format!("waiting: {absence}"));
    }
    if let Some(limit) = out_of_descriptors {
        row.line(open_files::shortage(limit));
    }
    for (name, why) in status.iter().flat_map(|status| &status.unresolved) {
        row.line(format!("unresolved: {name}: {why}"));
    }
    for missing in status.iter().flat_map(|status| &status.missing_addresses) {
        row.line(missing.to_string());
    }
    if options.details {
        details(&mut row, target, &settings, status.as_ref());
    }
    if options.statistics {
        kernel_statistics(&mut row, &target.info().stats);
        for (name, numbers) in status.iter().flat_map(|status| &status.counters) {
            row.counters(&format!("{name}:"), numbers);
            row.keys(json!({ name: numbers }));
        }
    }
    Ok(row)
}

fn kernel_row(target: &Target, brief: bool) -> Row {
    let info @ LinkInfo { index, name, mtu, qdisc, txqlen, .. } = target.info();
    let netns = target.netns().map(|netns| format!(" netns {netns}")).unwrap_or_default();
    let no_carrier = info.is_up() && !info.flags.contains(LinkFlags::Running);
    let flags = FLAGS.iter().filter(|(flag, _)| info.flags.contains(*flag)).map(|(_, name)| *name);
    let flags: Vec<_> = no_carrier.then_some("NO-CARRIER").into_iter().chain(flags).collect();
    let state = OPERSTATES.get(usize::from(info.operstate)).unwrap_or(&"UNKNOWN");
    let mode = if info.mode == 0 { "DEFAULT" } else { "DORMANT" };
    let group = if info.group == 0 { "default".into() } else { info.group.to_string() };

    let listed = flags.join(",");
    let mut row = Row::new(if brief {
        format!("{name:<16} {state:<14} <{listed}>{netns}")
    } else {
        format!(
            "{index}: {name}: <{listed}> mtu {mtu} qdisc {qdisc} state {state} mode {mode} \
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

fn details(row: &mut Row, target: &Target, settings: &Settings, status: Option<&LinkStatus>) {
    let shown = ["local", "standby", "port", "fabric", "mtu"];
    let words = settings.words().into_iter().filter(|(name, _)| !shown.contains(&name.as_str()));
    row.paragraph("", words.map(|(name, value)| format!("{name} {value}")));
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
    if let Some(log) = Some(target.files().log()).filter(|log| log.exists()) {
        row.line(format!("log_file {}", log.display()));
        row.keys(json!({ "log_file": log.to_string_lossy() }));
    }
}

fn kernel_statistics(row: &mut Row, s: &Stats64) {
    let rx = [s.rx_bytes, s.rx_packets, s.rx_errors, s.rx_dropped, s.rx_missed_errors, s.multicast];
    let tx =
        [s.tx_bytes, s.tx_packets, s.tx_errors, s.tx_dropped, s.tx_carrier_errors, s.collisions];
    let tables = [
        ("RX:", ["bytes", "packets", "errors", "dropped", "missed", "mcast"], rx),
        ("TX:", ["bytes", "packets", "errors", "dropped", "carrier", "collsns"], tx),
    ];
    let widths = [10, 7, 6, 7, 7, 7].into_iter().zip(rx.into_iter().zip(tx));
    let widths: Vec<_> =
        widths.map(|(least, (rx, tx))| rx.max(tx).to_string().len().max(least)).collect();
    let aligned = |cells: [String; 6]| {
        let cells = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}"));
        cells.collect::<Vec<_>>().join(" ")
    };
    for (label, headings, values) in tables {
        let headings = aligned(headings.map(String::from));
        row.line(format!("{label}{}", headings.get(label.len()..).unwrap_or_default()));
        row.line(aligned(values.map(|value| value.to_string())));
    }
    row.keys(json!({"stats64": {
        "rx": {
            "bytes": s.rx_bytes, "packets": s.rx_packets, "errors": s.rx_errors,
            "dropped": s.rx_dropped, "over_errors": s.rx_over_errors, "multicast": s.multicast,
        },
        "tx": {
            "bytes": s.tx_bytes, "packets": s.tx_packets, "errors": s.tx_errors,
            "dropped": s.tx_dropped, "carrier_errors": s.tx_carrier_errors,
            "collisions": s.collisions,
        },
    }}));
}
