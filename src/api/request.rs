//! The control protocol: one line of JSON to the daemon, and one `Result` in JSON back. A
//! monitor gets a line for each event instead.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Changes, Endpoint};

/// How long either side waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// What a client may ask.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is a command of the same name")]
pub enum Request {
    ShowLink,
    ShowNeighbours,
    ShowPeers,
    Monitor,
    Reload { file: Option<PathBuf> },
    Restart { changes: Changes },
    PingPeer { endpoint: Endpoint },
    SetLink { changes: Changes, up: Option<bool> },
    AddNeighbour { address: IpAddr, endpoint: Endpoint, replace: bool },
    DeleteNeighbour { address: IpAddr },
    FlushNeighbours,
    ResetPeer { endpoint: Endpoint },
}

impl Request {
    /// Whether it only lists or follows, so that anyone may ask it.
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::ShowLink | Self::ShowNeighbours | Self::ShowPeers | Self::Monitor)
    }
}
