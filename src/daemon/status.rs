//! Gathering the status of the link and its peers.

use std::time::Instant;

use super::running::RunningLink;
use super::steps::Steps;
use crate::api::{FdbEntry, Inbound, LastError, LinkStatus, Numbers, Outbound, PeerStatus};
use crate::control::{Peer, PeerState};
use crate::ring::Ledger;
use crate::ring::counter::Counter;
use crate::util::open_files;
use crate::worker::{Counters, Loss, SendBuffers, Station, Traffic};

fn numbers<'a>(pairs: impl IntoIterator<Item = (&'a str, u64)>) -> Numbers {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn rdma_device(running: &RunningLink) -> Option<String> {
    running.engine().rails().find_map(|(_, rail)| Some(rail.adapter()?.device.clone()))
}

pub(super) fn link(running: &RunningLink, steps: &Steps, now: Instant) -> LinkStatus {
    let books: Vec<_> = running.engine().workers().books().collect();
    let slots = |read: fn(&Ledger) -> u64| books.iter().map(|(ledger, _)| read(ledger)).sum();
    let sum = |read: fn(&Counters) -> &Counter| books.iter().map(|(_, it)| read(it).get()).sum();
    let of_rails = |read| books.iter().map(|(_, counters)| counters.of_rails(read)).sum();
    let dropped = |reason| books.iter().map(|(_, counters)| counters.dropped(reason)).sum();
    let tx_total =
        books.len() as u64 * u64::from(SendBuffers::count(running.applied().settings.txring));
    let closing = running.engine().closing();
    let (outbound, inbound) = running.link().connections();

    let tx_slots = numbers([
        ("posted", slots(|it| it.posted)),
        ("completed", slots(|it| it.completed)),
        ("failed", slots(|it| it.failed)),
        ("reclaimed", slots(|it| it.reclaimed)),
        ("in_flight", slots(|it| it.in_flight)),
    ]);
    let stale_completions = numbers([
        ("dead_ring", slots(|it| it.dead_ring)),
        ("old_generation", slots(|it| it.old_generation)),
        ("invalid", slots(|it| it.invalid)),
    ]);
    let buffers = numbers([
        ("tx_total", tx_total),
        ("tx_free", sum(|it| &it.tx_free)),
        ("rx_total", of_rails(|it| &it.rx_total)),
        ("rx_posted", of_rails(|it| &it.rx_posted)),
        ("rx_spare", of_rails(|it| &it.rx_spare)),
        ("rx_lost", of_rails(|it| &it.rx_lost)),
        ("rx_rebuilds", sum(|it| &it.rx_rebuilds)),
        ("replies_total", of_rails(|it| &it.replies_total)),
        ("replies_free", of_rails(|it| &it.replies_free)),
        ("waiting_bytes", sum(|it| &it.waiting)),
    ]);
    let messages = numbers([
        ("replayed", sum(|it| &it.replayed)),
        ("repeated", sum(|it| &it.repeated)),
        ("missed", sum(|it| &it.missed)),
    ]);
    let connections = numbers([
        ("outbound", outbound as u64),
        ("inbound", inbound as u64),
        ("closing", closing as u64),
    ]);
    let tables = numbers([
        ("neighbours", running.link().neighbour_count() as u64),
        ("peers", running.link().peer_count() as u64),
        ("routes", running.link().routes() as u64),
        ("fdb", fdb(running, now).count() as u64),
    ]);
    let frames =
        numbers([("flooded", sum(|it| &it.flooded)), ("unlearnt", sum(|it| &it.unlearnt))]);
    let mut control = numbers([("steps", steps.count())]);
    control.insert("longest_step_seconds".into(), steps.longest().as_secs_f64().into());
    let refusals = serde_json::json!(running.link().refusals()).as_object().cloned();
    let counters = [
        ("tx_slots", tx_slots),
        ("stale_completions", stale_completions),
        ("buffers", buffers),
        ("connections", connections),
        ("tables", tables),
        ("refusals", refusals.unwrap_or_default()),
        ("drops", numbers(Loss::ALL.iter().map(|&(reason, name)| (name, dropped(reason))))),
        ("messages", messages),
        ("frames", frames),
        (
            "drains",
            numbers([(
                "timed_out",
                running.engine().rails().map(|(_, rail)| rail.undrained()).sum(),
            )]),
        ),
        ("control", control),
    ];
    let rails = running.rails();
    LinkStatus {
        pid: std::process::id(),
        settings: running.applied().settings.clone(),
        config: running.applied().config.clone(),
        rdma_device: rdma_device(running),
        locked_bytes: rails.iter().flat_map(|rail| &rail.adapter).map(|it| it.locked_bytes).sum(),
        rails,
        waiting_for: running.waiting_for(),
        seeds: running.applied().seeds.clone(),
        unresolved: running.applied().unresolved.clone(),
        missing_addresses: running.applied().derived.missing.clone(),
        // The client that asks has one descriptor, which a connection could have after it.
        out_of_descriptors: (!open_files::has_room_for(open_files::RESERVE))
            .then(open_files::limit),
        key_changes: running.key_changes(),
        counters: counters.map(|(name, group)| (name.into(), group)).into(),
    }
}

/// The learnt MAC addresses, but for those of peers that have gone.
pub(super) fn fdb(running: &RunningLink, now: Instant) -> impl Iterator<Item = FdbEntry> {
    let entries = running.fdb().into_iter().flat_map(move |fdb| fdb.entries(now));
    entries.filter_map(|(Station { vlan, mac }, peer, age)| {
        Some(FdbEntry { mac, vlan, endpoint: running.link().peer(peer)?.endpoint, age })
    })
}

pub(super) fn peers(running: &RunningLink, now: Instant) -> Vec<PeerStatus> {
    let outsiders = running.link().outsiders(now).map(|(endpoint, (fault, at))| PeerStatus {
        endpoint,
        listed: false,
        node: None,
        paths: Vec::new(),
        pings: None,
        encrypted: None,
        state: PeerState::Refused,
        age: None,
        fill: (0, 0),
        mtu: None,
        version: None,
        last_error: Some(LastError::new(fault, now - *at)),
        counters: Numbers::new(),
        rdma_device: None,
        outbound: Vec::new(),
        inbound: Vec::new(),
    });
    running.link().peers().map(|peer| describe(running, peer, now)).chain(outsiders).collect()
}

fn describe(running: &RunningLink, peer: &Peer, now: Instant) -> PeerStatus {
    let sum = |read: fn(&Traffic) -> &Counter| peer.traffic.iter().map(|it| read(it).get()).sum();
    let device_of = |rail| Some(running.engine().rail(rail)?.adapter()?.device.clone());
    let outbound = peer.rings().filter_map(|view| {
        let progress = running.engine().workers().progress(view.queue, view.ring)?;
        let (generation, fill) = (progress.head, progress.fill());
        let (queue, ring, circuit) = (view.queue, view.ring.index(), view.circuit);
        Some(Outbound { queue, ring, generation, fill, rdma_device: device_of(view.rail), circuit })
    });
    let outbound: Vec<_> = outbound.collect();
    let slots = outbound.len() as u64 * u64::from(running.applied().settings.txring);
    PeerStatus {
        endpoint: peer.endpoint,
        listed: running.link().is_listed(peer),
        node: peer.node().map(|node| format!("{node:032x}")),
        paths: running.link().paths_of(peer),
        pings: Some(peer.pings),
        encrypted: running.link().is_encrypted(peer),
        state: peer.state(),
        age: peer.rings().map(|view| (now - view.opened).as_secs()).max(),
        fill: (outbound.iter().map(|ring| ring.fill).sum(), slots),
        mtu: peer.terms.map(|(_, mtu)| mtu),
        version: peer.terms.map(|(version, _)| version),
        last_error: peer.last_error.as_ref().map(|(fault, at)| LastError::new(fault, now - *at)),
        counters: numbers([
            ("rx_bytes", sum(|it| &it.rx_bytes)),
            ("rx_packets", sum(|it| &it.rx_packets)),
            ("tx_bytes", sum(|it| &it.tx_bytes)),
            ("tx_packets", sum(|it| &it.tx_packets)),
            ("drops", sum(|it| &it.drops)),
            ("reconnects", peer.reconnects),
        ]),
        rdma_device: rdma_device(running),
        outbound,
        inbound: running
            .link()
            .inbound_of(peer)
            .map(|((rail, queue), circuit)| Inbound {
                queue,
                rdma_device: device_of(rail),
                circuit,
            })
            .collect(),
    }
}
