//! Gathers what `link show`, `peer show` and `fdb show` report about the running link.

use std::net::SocketAddr;
use std::time::Instant;

use super::control_thread::StepStatistics;
use super::control_thread::running_link::RunningLink;
use crate::api::{
    CounterValues, FdbEntry, InboundStatus, LastError, LinkStatus, OutboundStatus, PeerStatus,
};
use crate::control::ConnectionCounts;
use crate::control::InboundView;
use crate::control::RecordedError;
use crate::control::{Peer, PeerState};
use crate::rail::RailId;
use crate::util::open_files;
use crate::wire::Credentials;
use crate::worker::SendBuffers;
use crate::worker::counters::{LinkSources, PeerSources};

/// The answer to `link show`.
pub(super) fn link(running: &RunningLink, steps: &StepStatistics, now: Instant) -> LinkStatus {
    let applied = running.applied();
    let rails = running.rails();
    let adapters = rails.iter().flat_map(|rail| &rail.adapter);
    let locked_bytes = adapters.map(|adapter| adapter.locked_bytes).sum();
    // A connection needs one descriptor beyond the reserve. It can have the descriptor of the
    // client that is asking, once that client has gone, so only the reserve is checked.
    let is_out_of_descriptors = !open_files::has_room_for(open_files::RESERVE);
    let certificate = applied.credentials.as_ref().ok().and_then(Credentials::certificate);
    LinkStatus {
        pid: std::process::id(),
        settings: applied.settings.clone(),
        config: applied.config.clone(),
        rdma_device: first_rdma_device(running),
        rails,
        locked_bytes,
        waiting_for: running.waiting_for(),
        unresolved: applied.unresolved.clone(),
        missing_addresses: applied.derived.missing.clone(),
        seeds: applied.seeds.clone(),
        out_of_descriptors: is_out_of_descriptors.then(open_files::limit),
        key_changes: running.key_changes(),
        program: Some(env!("CARGO_PKG_VERSION").into()),
        certificate: certificate.map(|certificate| certificate.as_ref().into()),
        credential_warning: applied.credential_warning.clone(),
        config_warning: applied.config_warning.clone(),
        counters: LinkStatus::read_counters(&counter_sources(running, steps, now)),
    }
}

/// Collects what the table in `worker/counters.rs` reads its values from.
fn counter_sources<'a>(
    running: &'a RunningLink,
    steps: &StepStatistics,
    now: Instant,
) -> LinkSources<'a> {
    let (ledgers, workers): (Vec<_>, Vec<_>) = running.engine().workers().accounting().unzip();
    let ConnectionCounts { outbound: outbound_connections, inbound: inbound_connections } =
        running.link().connections();
    let buffers_per_worker = SendBuffers::count(running.applied().settings.txring);
    LinkSources {
        send_buffers: workers.len() as u64 * u64::from(buffers_per_worker),
        workers,
        ledgers,
        refusals: running.link().refusals(),
        outbound_connections,
        inbound_connections,
        closing_connections: running.engine().closing(),
        neighbours: running.link().neighbour_count(),
        peers: running.link().peer_count(),
        routes: running.link().route_count(),
        fdb_entries: fdb(running, now).count(),
        drain_timeouts: running.engine().rails().map(|(_, rail)| rail.undrained()).sum(),
        control_steps: steps.count(),
        longest_step_seconds: steps.longest().as_secs_f64(),
    }
}

/// The learned MAC addresses. An entry is skipped if its peer has been removed.
pub(super) fn fdb(running: &RunningLink, now: Instant) -> impl Iterator<Item = FdbEntry> {
    let entries = running.fdb().into_iter().flat_map(move |fdb| fdb.entries(now));
    entries.filter_map(|(address, peer, age)| {
        let endpoint = running.link().peer(peer)?.endpoint;
        Some(FdbEntry { mac: address.mac, vlan: address.vlan, endpoint, age })
    })
}

/// The answer to `peer show`: every peer, and then every endpoint that was refused recently.
pub(super) fn peers(running: &RunningLink, now: Instant) -> Vec<PeerStatus> {
    let mut statuses = Vec::new();
    for peer in running.link().peers() {
        statuses.push(peer_status(running, peer, now));
    }
    for (endpoint, RecordedError { error: fault, at }) in running.link().refused_endpoints(now) {
        statuses.push(refused_endpoint(endpoint, LastError::new(fault, now - *at)));
    }
    statuses
}

fn peer_status(running: &RunningLink, peer: &Peer, now: Instant) -> PeerStatus {
    let outbound = outbound_connections(running, peer);
    let used_slots = outbound.iter().map(|ring| ring.fill).sum();
    let slots = outbound.len() as u64 * u64::from(running.applied().settings.txring);
    let sources = PeerSources { workers: &peer.traffic, reconnects: peer.reconnects };
    PeerStatus {
        endpoint: peer.endpoint,
        listed: running.link().is_listed(peer),
        node: peer.node().map(|node| format!("{node:032x}")),
        addresses: running.link().addresses_of(peer),
        program: peer.terms.as_ref().map(|terms| terms.program.to_string()),
        certificate: peer.certificate().map(Into::into),
        paths: running.link().paths_of(peer),
        pings: Some(peer.pings),
        encrypted: running.link().is_encrypted(peer),
        state: peer.state(),
        age: peer.rings().map(|view| (now - view.opened).as_secs()).max(),
        fill: (used_slots, slots),
        mtu: peer.terms.as_ref().map(|terms| terms.mtu),
        version: peer.terms.as_ref().map(|terms| terms.version),
        last_error: peer.last_error.as_ref().map(|last| LastError::new(&last.error, now - last.at)),
        counters: PeerStatus::read_counters(&sources),
        rdma_device: first_rdma_device(running),
        outbound,
        inbound: inbound_connections(running, peer),
    }
}

/// The row for an endpoint that is not a peer, because one end refused the other.
fn refused_endpoint(endpoint: SocketAddr, error: LastError) -> PeerStatus {
    PeerStatus {
        endpoint,
        listed: false,
        node: None,
        addresses: Vec::new(),
        program: None,
        certificate: None,
        paths: Vec::new(),
        pings: None,
        encrypted: None,
        state: PeerState::Refused,
        age: None,
        fill: (0, 0),
        mtu: None,
        version: None,
        last_error: Some(error),
        counters: CounterValues::new(),
        rdma_device: None,
        outbound: Vec::new(),
        inbound: Vec::new(),
    }
}

fn outbound_connections(running: &RunningLink, peer: &Peer) -> Vec<OutboundStatus> {
    let mut connections = Vec::new();
    for view in peer.rings() {
        // A worker may have killed the ring, and not yet have reported that.
        let Some(progress) = running.engine().workers().progress(view.queue, view.ring) else {
            continue;
        };
        connections.push(OutboundStatus {
            queue: view.queue,
            ring: view.ring.index(),
            generation: progress.head,
            fill: progress.fill(),
            rdma_device: rdma_device(running, view.rail),
            circuit: view.circuit,
        });
    }
    connections
}

fn inbound_connections(running: &RunningLink, peer: &Peer) -> Vec<InboundStatus> {
    let mut connections = Vec::new();
    for InboundView { rail, queue, circuit } in running.link().inbound_of(peer) {
        connections.push(InboundStatus { queue, rdma_device: rdma_device(running, rail), circuit });
    }
    connections
}

fn rdma_device(running: &RunningLink, rail: RailId) -> Option<String> {
    Some(running.engine().rail(rail)?.adapter()?.device.clone())
}

fn first_rdma_device(running: &RunningLink) -> Option<String> {
    running.engine().rails().find_map(|(_, rail)| Some(rail.adapter()?.device.clone()))
}
