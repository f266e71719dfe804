//! The requests of the control protocol.
//!
//! A client sends one line of JSON, and the daemon answers with one `Result` in JSON. A monitor instead
//! receives a line for each event.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Changes, Endpoint};
use crate::control::Lladdr;
use crate::util::error::Failure;

/// How long either side waits for the other.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The maximum size of a request, including the newline that ends it.
pub const MAX_REQUEST: usize = 1 << 20;

/// The error for a request that exceeds [`MAX_REQUEST`].
pub fn request_too_large() -> Failure {
    Failure::mistake(format!(
        "the command is over the limit of {} MiB; put large lists in a config file",
        MAX_REQUEST >> 20
    ))
}

/// The answer to a request that a stopping daemon has read but will not carry out. Clients of every
/// release recognise this error by its text, so the text must not change.
pub(super) fn daemon_ends() -> Failure {
    Failure::refused("the daemon is ending, so nothing was changed; try again")
}

/// A request from a client. `RestartFrom` restarts the daemon with a config file, which the link then
/// keeps using.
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
    /// Encodes the request as the line that is sent to the daemon.
    pub(super) fn encode(&self) -> Result<Vec<u8>, Failure> {
        let mut line = serde_json::to_vec(self).map_err(Failure::mistake)?;
        line.push(b'\n');
        if line.len() > MAX_REQUEST { Err(request_too_large()) } else { Ok(line) }
    }

    /// Whether it only reads state or follows events. Any user may send such a request.
    pub fn is_read_only(&self) -> bool {
        matches!(
            self,
            Self::ShowLink | Self::ShowNeighbours | Self::ShowPeers | Self::ShowFdb | Self::Monitor
        )
    }

    /// Whether it changes the link. Such a request must never be sent twice.
    pub(super) fn is_change(&self) -> bool {
        !self.is_read_only() && !matches!(self, Self::PingPeer { .. })
    }
}
