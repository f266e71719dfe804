//! What a daemon reports about its link and its peers.
//!
//! These types are sent as JSON over the control socket. After an upgrade, the command and the
//! daemon may belong to different releases, so the field names must stay, and so must the tuples.
//! A new field must be an `Option`, or have a default.
#![expect(missing_docs, reason = "the command reference describes the fields")]

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::Settings;
use crate::control::{PathState, PathView, PeerError, PeerState};
use crate::netdev::Local;
use crate::packet::MacAddress;
use crate::rail::{Adapter, FabricKind, QpInfo};
use crate::wire::{Certificate, Welcome};
use crate::worker::counters::{LINK_COUNTERS, LinkSources, PEER_COUNTERS, PeerSources};

/// The values of counters by name, in the order in which they are shown.
pub type CounterValues = Map<String, Value>;

/// The answer to `link show`.
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    pub pid: u32,
    pub settings: Settings,
    pub config: Option<PathBuf>,
    pub rdma_device: Option<String>,
    pub rails: Vec<RailStatus>,
    pub locked_bytes: u64,
    /// Why the link has no carrier.
    pub waiting_for: Option<String>,
    /// The host names that do not resolve, each with the reason.
    pub unresolved: BTreeMap<String, String>,
    pub missing_addresses: Vec<MissingAddress>,
    /// The addresses that the `seed` settings resolve to.
    pub seeds: Vec<SocketAddr>,
    /// The limit on open files, while the daemon has reached it.
    pub out_of_descriptors: Option<u64>,
    /// How often this daemon's keys have changed. This shows a change without revealing a key.
    pub key_changes: u64,
    /// The version of the daemon's program.
    pub program: Option<String>,
    /// The certificate that the link presents.
    pub certificate: Option<CertificateStatus>,
    /// Why the daemon has not taken a replacement for one of its `tls-` files.
    pub credential_warning: Option<String>,
    /// Why the link does not match the files that its daemon watches.
    pub config_warning: Option<String>,
    /// The name of each group of counters, and the values in that group.
    pub counters: Vec<(String, CounterValues)>,
}

impl LinkStatus {
    /// Reads every declared counter of a link, for the field `counters`.
    pub fn read_counters(sources: &LinkSources<'_>) -> Vec<(String, CounterValues)> {
        let mut groups = Vec::new();
        for group in LINK_COUNTERS {
            let mut values = CounterValues::new();
            for counter in group.counters {
                values.insert(counter.name.into(), (counter.read)(sources));
            }
            groups.push((group.name.into(), values));
        }
        groups
    }

    /// The adapter of the first rail that has an adapter.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.rails.iter().find_map(|rail| rail.adapter.as_ref())
    }
}

/// What a link's or a peer's certificate says.
#[derive(Debug, Serialize, Deserialize)]
pub struct CertificateStatus {
    pub name: String,
    /// The addresses inside the link that its holder may own.
    pub addresses: Vec<IpAddr>,
    /// The earliest expiry in its chain, in seconds since 1970.
    pub expires: u64,
}

impl From<&Certificate> for CertificateStatus {
    fn from(certificate: &Certificate) -> Self {
        Self {
            name: certificate.name.to_string(),
            addresses: certificate.addresses.to_vec(),
            expires: unix_seconds(certificate.not_after),
        }
    }
}

/// A `subnet` in which the link has no address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingAddress {
    pub subnet: IpNet,
    pub state: MissingState,
    pub reason: String,
}

impl std::fmt::Display for MissingAddress {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "no address in {}: {}", self.subnet, self.reason)
    }
}

/// Why the link has no address in a `subnet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MissingState {
    /// A name lookup or the check for a duplicate address is in progress.
    Checking,
    /// The link needs an underlay address or carrier first.
    Waiting,
    /// Another host has the address.
    Duplicate,
    /// No address can be derived, or the kernel refuses it.
    Unavailable,
}

impl MissingState {
    /// Whether someone must act, because waiting will not help.
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Duplicate | Self::Unavailable)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RailAvailability {
    Up,
    /// The rail's port has no carrier.
    Down,
    /// The rail cannot start, for example because its address or its RDMA device is missing.
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailStatus {
    /// The rail's address. Until it has one, this is the device or subnet that was configured.
    pub local: Local,
    pub fabric: FabricKind,
    pub state: RailAvailability,
    pub standby: bool,
    /// The name of the underlay device.
    pub port: Option<String>,
    /// The speed of that device, in Mbit/s.
    pub speed: Option<u32>,
    /// Why the rail is not up.
    pub waiting_for: Option<String>,
    pub adapter: Option<Adapter>,
}

impl RailStatus {
    /// A sentence that says why the rail is not up, or `None` if it is up.
    pub fn warning(&self) -> Option<String> {
        let Self { local, fabric, waiting_for, .. } = self;
        waiting_for.as_ref().map(|why| format!("the rail at {local} on {fabric} is not up: {why}"))
    }
}

/// One row of `peer show`.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub endpoint: SocketAddr,
    /// Whether a permanent neighbour or the `peer` setting names this peer.
    pub listed: bool,
    pub node: Option<String>,
    /// The addresses of the neighbours that lead to this peer.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// The version of the peer's program.
    pub program: Option<String>,
    pub certificate: Option<CertificateStatus>,
    pub paths: Vec<PathView>,
    /// How many pings from the peer were accepted. It is `None` for a refused endpoint.
    pub pings: Option<u64>,
    /// Whether all connections with the peer are encrypted. It is `None` if there are none.
    pub encrypted: Option<bool>,
    pub state: PeerState,
    /// For how many seconds the oldest ring to the peer has been open.
    pub age: Option<u64>,
    /// How many slots of the rings to the peer are in use, and how many slots those rings have.
    pub fill: (u64, u64),
    pub mtu: Option<u32>,
    pub version: Option<u8>,
    pub last_error: Option<LastError>,
    pub counters: CounterValues,
    pub rdma_device: Option<String>,
    pub outbound: Vec<OutboundStatus>,
    pub inbound: Vec<InboundStatus>,
}

impl PeerStatus {
    /// Reads every declared counter of a peer, for the field `counters`.
    pub fn read_counters(sources: &PeerSources<'_>) -> CounterValues {
        let mut values = CounterValues::new();
        for counter in PEER_COUNTERS {
            values.insert(counter.name.into(), (counter.read)(sources).into());
        }
        values
    }

    /// Whether this is one of the peer's endpoints.
    pub fn has_endpoint(&self, endpoint: SocketAddr) -> bool {
        self.endpoint == endpoint || self.paths.iter().any(|path| path.endpoint == endpoint)
    }

    /// The endpoint that is most likely to answer, or `None` if every path has failed.
    pub fn working_endpoint(&self) -> Option<SocketAddr> {
        let states = [PathState::Active, PathState::Idle, PathState::Standby];
        let first_in = |state| self.paths.iter().find(|path| path.state == state);
        states.into_iter().find_map(first_in).map(|path| path.endpoint)
    }

    /// Whether a ring to the peer is open on the tcp fabric.
    pub fn is_on_tcp(&self) -> bool {
        let mut paths = self.paths.iter();
        paths.any(|path| path.state == PathState::Active && path.fabric == FabricKind::Tcp)
    }
}

/// The most recent error with a peer or an endpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastError {
    pub code: String,
    pub message: String,
    /// When the error happened, in seconds since 1970.
    pub time: u64,
}

impl LastError {
    /// Describes an error that happened `age` ago.
    pub fn new(fault: &PeerError, age: Duration) -> Self {
        let time = SystemTime::now().checked_sub(age).map_or(0, unix_seconds);
        Self { code: fault.code().into(), message: fault.to_string(), time }
    }
}

/// A learned MAC address, and the peer behind which it was seen.
#[derive(Debug, Serialize, Deserialize)]
pub struct FdbEntry {
    pub mac: MacAddress,
    /// Zero for untagged frames.
    pub vlan: u16,
    pub endpoint: SocketAddr,
    /// The seconds since a frame last came from this address.
    pub age: u32,
}

/// The result of the trial handshake that `peer ping` asks for.
#[derive(Debug, Serialize, Deserialize)]
pub struct PingResult {
    pub endpoint: SocketAddr,
    /// On success, the protocol version and the peer's MTU.
    pub outcome: Result<(u8, u32), LastError>,
}

impl PingResult {
    pub fn new(endpoint: SocketAddr, outcome: Result<Welcome, PeerError>) -> Self {
        let outcome = outcome.map(|welcome| (welcome.version, welcome.mtu));
        let outcome = outcome.map_err(|fault| LastError::new(&fault, Duration::ZERO));
        Self { endpoint, outcome }
    }
}

/// A connection to a peer, with its ring.
#[derive(Debug, Serialize, Deserialize)]
pub struct OutboundStatus {
    pub queue: usize,
    pub ring: u16,
    pub generation: u64,
    pub fill: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma_device: Option<String>,
    #[serde(flatten)]
    pub circuit: Option<QpInfo>,
}

/// A connection from a peer.
#[derive(Debug, Serialize, Deserialize)]
pub struct InboundStatus {
    pub queue: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma_device: Option<String>,
    #[serde(flatten)]
    pub circuit: Option<QpInfo>,
}

/// Converts a time to whole seconds since 1970.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
