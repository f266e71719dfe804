//! The events that a daemon sends to `ibtun monitor`. The field names are the JSON keys.
#![expect(missing_docs, reason = "the command reference describes the fields")]

use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::status::RailAvailability;
use crate::control::{NeighbourState, PathState};
use crate::netdev::Local;
use crate::rail::FabricKind;

/// What has happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum EventKind {
    /// The link's state or MTU changed. This is also the first event that a monitor receives.
    Link { state: String, mtu: u32 },
    /// A rail changed its state, or was added or deleted.
    Rail {
        local: Local,
        fabric: FabricKind,
        state: RailAvailability,
        waiting_for: Option<String>,
        deleted: bool,
    },
    /// One of several paths to a peer came into use, failed, or recovered.
    Path {
        peer: SocketAddr,
        local: IpAddr,
        endpoint: SocketAddr,
        fabric: FabricKind,
        state: PathState,
        cause: Option<String>,
    },
    /// A neighbour entry was added, changed or deleted.
    Neigh {
        dst: IpAddr,
        lladdr: Option<SocketAddr>,
        /// This is an array because it is one in the output of `ip -j neigh`.
        state: [NeighbourState; 1],
        deleted: bool,
    },
    /// A connection opened or closed.
    Connection { endpoint: SocketAddr, direction: String, queue: usize, state: String },
    /// An error occurred with a peer, or with an endpoint that is not a peer.
    Error { endpoint: SocketAddr, code: String, message: String },
    /// The daemon discarded events, because this monitor did not read them in time.
    Lost { count: u64 },
}

/// One line of the stream that a monitor reads.
#[derive(Debug, Serialize, Deserialize)]
pub struct MonitorEvent {
    /// When the event happened, in seconds since 1970.
    pub time: f64,
    pub dev: String,
    #[serde(flatten)]
    pub change: EventKind,
}

impl MonitorEvent {
    /// An event on the link `dev`, stamped with the current time.
    pub fn now(dev: &str, change: EventKind) -> Self {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { time, dev: dev.into(), change }
    }
}
