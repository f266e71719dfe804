//! What a daemon tells about its link and its peers. The names are the JSON keys.
#![expect(missing_docs, reason = "the command reference has them")]

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Settings;
use super::run::Daemon;
use crate::control::{Peer, PeerError, PeerState};
use crate::counter::Counter;
use crate::datapath::{Buffers, Counters, Loss, Traffic};
use crate::fabric::{Circuit, System};
use crate::ring::Ledger;
use crate::wire::{Refusal, Welcome};

/// Named numbers, in the order in which they are shown.
pub type Numbers = Map<String, Value>;

#[derive(Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    pub pid: u32,
    pub settings: Settings,
    pub config: Option<PathBuf>,
    pub rdma_device: Option<String>,
    pub locked_bytes: u64,
    /// Why the link has no carrier.
    pub waiting_for: Option<String>,
    /// Groups of counters, by name.
    pub counters: Vec<(String, Numbers)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub endpoint: SocketAddr,
    pub state: PeerState,
    /// For how many seconds its oldest ring has been open.
    pub age: Option<u64>,
    /// The slots of its rings: how many are in use, and how many there are.
    pub fill: (u64, u64),
    pub mtu: Option<u32>,
    pub version: Option<u8>,
    pub last_error: Option<LastError>,
    pub counters: Numbers,
    pub rdma_device: Option<String>,
    pub outbound: Vec<Outbound>,
    pub inbound: Vec<Inbound>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LastError {
    pub code: String,
    pub message: String,
    /// In seconds since 1970.
    pub time: u64,
}

impl LastError {
    fn new(fault: &PeerError, age: Duration) -> Self {
        let time = SystemTime::now().checked_sub(age).map_or(0, unix_seconds);
        Self { code: fault.code().into(), message: fault.to_string(), time }
    }
}

/// How a trial handshake has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pong {
    pub endpoint: SocketAddr,
    /// The version and the peer's MTU.
    pub outcome: Result<(u8, u32), LastError>,
    /// The peer's network, if that was its reason to refuse.
    pub network_id: Option<u32>,
}

impl Pong {
    pub(super) fn new(endpoint: SocketAddr, outcome: Result<Welcome, PeerError>) -> Self {
        let network_id = match outcome {
            Err(PeerError::Refused(Refusal::NetworkId(theirs))) => Some(theirs),
            _ => None,
        };
        let outcome = outcome.map(|welcome| (welcome.version, welcome.mtu));
        let outcome = outcome.map_err(|fault| LastError::new(&fault, Duration::ZERO));
        Self { endpoint, outcome, network_id }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outbound {
    pub queue: usize,
    pub ring: u16,
    pub generation: u64,
    pub fill: u64,
    #[serde(flatten)]
    pub circuit: Option<Circuit>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inbound {
    pub queue: usize,
    #[serde(flatten)]
    pub circuit: Option<Circuit>,
}

fn numbers<'a>(pairs: impl IntoIterator<Item = (&'a str, u64)>) -> Numbers {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// A time in seconds since 1970.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl<F: System> Daemon<F> {
    pub(super) fn rdma_device(&self) -> Option<String> {
        self.running.as_ref()?.engine.fabric.device().map(String::from)
    }

    pub(super) fn link_status(&self, now: Instant) -> LinkStatus {
        let books: Vec<_> =
            self.running.iter().flat_map(|running| running.engine.books()).collect();
        let slots = |read: fn(&Ledger) -> u64| books.iter().map(|(ledger, _)| read(ledger)).sum();
        let sum =
            |read: fn(&Counters) -> &Counter| books.iter().map(|(_, it)| read(it).get()).sum();
        let dropped = |reason| books.iter().map(|(_, counters)| counters.dropped(reason)).sum();
        let tx_total = books.len() as u64 * u64::from(Buffers::sends(self.saved.settings.txring));
        let rx_total = books.len() as u64 * u64::from(self.saved.settings.rxring);
        let closing = self.running.as_ref().map_or(0, |running| running.engine.closing());
        let (outbound, inbound) = self.link.connections();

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
            ("rx_total", rx_total),
            ("rx_posted", sum(|it| &it.rx_posted)),
            ("rx_lost", sum(|it| &it.rx_lost)),
            ("rx_rebuilds", sum(|it| &it.rx_rebuilds)),
            ("waiting_bytes", sum(|it| &it.waiting)),
        ]);
        let connections = numbers([
            ("outbound", outbound as u64),
            ("inbound", inbound as u64),
            ("closing", closing as u64),
        ]);
        let tables = numbers([
            (
                "neighbours",
                self.link.neighbours(now).filter(|it| it.lladdr.is_some()).count() as u64,
            ),
            ("peers", self.link.peers().count() as u64),
            ("routes", self.link.routes() as u64),
        ]);
        let refusals = serde_json::json!(self.link.refusals).as_object().cloned();
        let counters = [
            ("tx_slots", tx_slots),
            ("stale_completions", stale_completions),
            ("buffers", buffers),
            ("connections", connections),
            ("tables", tables),
            ("refusals", refusals.unwrap_or_default()),
            ("drops", numbers(Loss::ALL.iter().map(|&(reason, name)| (name, dropped(reason))))),
        ];
        let rdma_device = self.rdma_device();
        let locked = if rdma_device.is_some() { self.saved.settings.buffer_bytes() } else { 0 };
        LinkStatus {
            pid: std::process::id(),
            settings: self.saved.settings.clone(),
            config: self.saved.config.clone(),
            rdma_device,
            locked_bytes: locked,
            waiting_for: self.waiting_for(),
            counters: counters.map(|(name, group)| (name.into(), group)).into(),
        }
    }

    pub(super) fn peer_status(&self, now: Instant) -> Vec<PeerStatus> {
        let outsiders = self.link.outsiders(now).map(|(endpoint, (fault, at))| PeerStatus {
            endpoint,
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
        self.link.peers().map(|peer| self.describe(peer, now)).chain(outsiders).collect()
    }

    fn describe(&self, peer: &Peer, now: Instant) -> PeerStatus {
        let sum =
            |read: fn(&Traffic) -> &Counter| peer.traffic.iter().map(|it| read(it).get()).sum();
        let outbound = peer.rings().filter_map(|view| {
            let progress = self.running.as_ref()?.engine.progress(view.queue, view.ring)?;
            let (generation, fill) = (progress.head, progress.fill());
            let (queue, ring, circuit) = (view.queue, view.ring.index(), view.circuit);
            Some(Outbound { queue, ring, generation, fill, circuit })
        });
        let outbound: Vec<_> = outbound.collect();
        let slots = outbound.len() as u64 * u64::from(self.saved.settings.txring);
        PeerStatus {
            endpoint: peer.endpoint,
            state: peer.state(),
            age: peer.rings().map(|view| (now - view.opened).as_secs()).max(),
            fill: (outbound.iter().map(|ring| ring.fill).sum(), slots),
            mtu: peer.terms.map(|(_, mtu)| mtu),
            version: peer.terms.map(|(version, _)| version),
            last_error: peer
                .last_error
                .as_ref()
                .map(|(fault, at)| LastError::new(fault, now - *at)),
            counters: numbers([
                ("rx_bytes", sum(|it| &it.rx_bytes)),
                ("rx_packets", sum(|it| &it.rx_packets)),
                ("tx_bytes", sum(|it| &it.tx_bytes)),
                ("tx_packets", sum(|it| &it.tx_packets)),
                ("drops", sum(|it| &it.drops)),
                ("reconnects", peer.reconnects),
            ]),
            rdma_device: self.rdma_device(),
            outbound,
            inbound: self
                .link
                .inbound_of(peer)
                .map(|(queue, circuit)| Inbound { queue, circuit })
                .collect(),
        }
    }
}
