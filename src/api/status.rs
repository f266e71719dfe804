//! What a daemon tells about its link and its peers. The names are the JSON keys.
#![expect(missing_docs, reason = "the command reference has them")]

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::Settings;
use crate::control::{PathState, PathView, PeerError, PeerState};
use crate::netdev::Local;
use crate::packet::MacAddress;
use crate::rail::{Adapter, Circuit, FabricKind};
use crate::wire::Welcome;

/// Named numbers, in the order in which they are shown.
pub type Numbers = Map<String, Value>;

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
    /// The host names that have no address, with the reason.
    pub unresolved: BTreeMap<String, String>,
    pub missing_addresses: Vec<MissingAddress>,
    /// What the seeds stand for.
    pub seeds: Vec<SocketAddr>,
    /// The limit on open files, while the daemon has reached it.
    pub out_of_descriptors: Option<u64>,
    /// How often this daemon has been given other keys. It tells nothing about them.
    pub key_changes: u64,
    /// Groups of counters, by name.
    pub counters: Vec<(String, Numbers)>,
}

impl LinkStatus {
    /// That of the first rail that has one.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.rails.iter().find_map(|rail| rail.adapter.as_ref())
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MissingState {
    /// A lookup or the check for a duplicate is under way.
    Checking,
    /// It needs an underlay address or carrier first.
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
pub enum RailState {
    Up,
    /// Its port has no carrier.
    Down,
    /// It lacks its address, its RDMA device or something else.
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailStatus {
    /// Its address, or else the device or subnet in which it has yet to find one.
    pub local: Local,
    pub fabric: FabricKind,
    pub state: RailState,
    pub standby: bool,
    /// The name of its device, and the speed of that in Mbit/s.
    pub port: Option<String>,
    pub speed: Option<u32>,
    /// Why it is not up.
    pub waiting_for: Option<String>,
    pub adapter: Option<Adapter>,
}

impl RailStatus {
    /// The words for a rail that is not up.
    pub fn warning(&self) -> Option<String> {
        let Self { local, fabric, waiting_for, .. } = self;
        waiting_for.as_ref().map(|why| format!("the rail at {local} on {fabric} is not up: {why}"))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub endpoint: SocketAddr,
    /// Whether a permanent neighbour or the `peer` setting names it.
    pub listed: bool,
    pub node: Option<String>,
    pub paths: Vec<PathView>,
    /// How many of its pings have been let in. It is `None` for a refused endpoint.
    pub pings: Option<u64>,
    /// Whether all of its connections are encrypted, if it has any.
    pub encrypted: Option<bool>,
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

impl PeerStatus {
    /// The endpoint that is the likeliest to answer, unless every path has failed.
    pub fn working_endpoint(&self) -> Option<SocketAddr> {
        let states = [PathState::Active, PathState::Idle, PathState::Standby];
        let first_in = |state| self.paths.iter().find(|path| path.state == state);
        states.into_iter().find_map(first_in).map(|path| path.endpoint)
    }

    /// Whether a ring to it is open on tcp.
    pub fn is_on_tcp(&self) -> bool {
        self.paths
            .iter()
            .any(|path| (path.state, path.fabric) == (PathState::Active, FabricKind::Tcp))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LastError {
    pub code: String,
    pub message: String,
    /// In seconds since 1970.
    pub time: u64,
}

impl LastError {
    pub fn new(fault: &PeerError, age: Duration) -> Self {
        let time = SystemTime::now().checked_sub(age).map_or(0, unix_seconds);
        Self { code: fault.code().into(), message: fault.to_string(), time }
    }
}

/// A learnt MAC address.
#[derive(Debug, Serialize, Deserialize)]
pub struct FdbEntry {
    pub mac: MacAddress,
    /// Zero for untagged frames.
    pub vlan: u16,
    pub endpoint: SocketAddr,
    /// The seconds since it was heard.
    pub age: u32,
}

/// How a trial handshake has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pong {
    pub endpoint: SocketAddr,
    /// The version and the peer's MTU.
    pub outcome: Result<(u8, u32), LastError>,
}

impl Pong {
    pub fn new(endpoint: SocketAddr, outcome: Result<Welcome, PeerError>) -> Self {
        let outcome = outcome.map(|welcome| (welcome.version, welcome.mtu));
        let outcome = outcome.map_err(|fault| LastError::new(&fault, Duration::ZERO));
        Self { endpoint, outcome }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outbound {
    pub queue: usize,
    pub ring: u16,
    pub generation: u64,
    pub fill: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma_device: Option<String>,
    #[serde(flatten)]
    pub circuit: Option<Circuit>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inbound {
    pub queue: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma_device: Option<String>,
    #[serde(flatten)]
    pub circuit: Option<Circuit>,
}

/// A time in seconds since 1970.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
