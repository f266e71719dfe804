//! What `ibtun monitor` is told. The names are the JSON keys.
#![expect(missing_docs, reason = "the command reference has them")]

use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::status::RailState;
use crate::control::{NeighbourState, PathState};
use crate::netdev::Local;
use crate::rail::FabricKind;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Change {
    Link {
        state: String,
        mtu: u32,
    },
    Rail {
        local: Local,
        fabric: FabricKind,
        state: RailState,
        waiting_for: Option<String>,
        deleted: bool,
    },
    Path {
        peer: SocketAddr,
        local: IpAddr,
        endpoint: SocketAddr,
        fabric: FabricKind,
        state: PathState,
        cause: Option<String>,
    },
    Neigh {
        dst: IpAddr,
        lladdr: Option<SocketAddr>,
        state: [NeighbourState; 1],
        deleted: bool,
    },
    Connection {
        endpoint: SocketAddr,
        direction: String,
        queue: usize,
        state: String,
    },
    Error {
        endpoint: SocketAddr,
        code: String,
        message: String,
    },
    Lost {
        count: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    /// In seconds since 1970.
    pub time: f64,
    pub dev: String,
    #[serde(flatten)]
    pub change: Change,
}

impl Event {
    pub fn now(dev: &str, change: Change) -> Self {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { time, dev: dev.into(), change }
    }
}
