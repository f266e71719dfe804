//! The control protocol: one line of JSON to the daemon, and one `Result` in JSON back. A
//! monitor gets a line for each event instead.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Changes, Endpoint};
use crate::control::Lladdr;
use crate::util::failure::Failure;

/// How long either side waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// The most bytes in a request, with the newline that ends it.
pub const MAX_REQUEST: usize = 1 << 20;

/// The error for a request that has more.
pub fn request_too_large() -> Failure {
    Failure::mistake(format!(
        "the command is over the limit of {} MiB; put large lists in a config file",
        MAX_REQUEST >> 20
    ))
}

/// The answer to a request that a daemon has read, and ends without carrying out. A client of any
/// release may meet it and knows it by its words, so they stay.
pub(super) fn daemon_ends() -> Failure {
    Failure::refused("the daemon is ending, so nothing was changed; try again")
}

/// What a client may ask. `RestartFrom` is a restart with a config file that the link keeps.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is a command of the same name")]
pub enum Request {
    ShowLink,
    ShowNeighbours,
    ShowPeers,
    ShowFdb,
    FlushFdb,
    Monitor,
    Reload { file: Option<PathBuf> },
    Restart { changes: Changes },
    RestartFrom { file: PathBuf },
    DeleteLink,
    PingPeer { endpoint: Endpoint, asks_back: bool },
    SetLink { changes: Changes, up: Option<bool> },
    AddNeighbour { address: IpAddr, endpoint: Lladdr<Endpoint>, replace: bool },
    DeleteNeighbour { address: IpAddr },
    FlushNeighbours,
    AddPeer { endpoint: Endpoint },
    DeletePeer { endpoint: Endpoint },
    ResetPeer { endpoint: Endpoint },
}

impl Request {
    /// The line that is sent for it.
    pub(super) fn encode(&self) -> Result<Vec<u8>, Failure> {
        let mut line = serde_json::to_vec(self).map_err(Failure::mistake)?;
        line.push(b'\n');
        if line.len() > MAX_REQUEST { Err(request_too_large()) } else { Ok(line) }
    }

    /// Whether it only lists or follows, so that anyone may ask it.
    pub fn is_read_only(&self) -> bool {
        matches!(
            self,
            Self::ShowLink | Self::ShowNeighbours | Self::ShowPeers | Self::ShowFdb | Self::Monitor
        )
    }

    /// Whether it changes the link, so that to carry it out twice is not the same as once.
    pub(super) fn is_change(&self) -> bool {
        !self.is_read_only() && !matches!(self, Self::PingPeer { .. })
    }
}
