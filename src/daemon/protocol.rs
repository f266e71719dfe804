//! The control protocol: one line of JSON to the daemon, and one `Result` in JSON back. A
//! monitor gets a line for each event instead.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Changes, Failure, Files};
use crate::netdev::peer_credentials;

/// How long either side waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// An endpoint as it was typed: the port may be left to the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Endpoint(IpAddr, Option<u16>);

impl Endpoint {
    /// With `port`, if it has none.
    pub fn or_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.0.to_canonical(), self.1.unwrap_or(port))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(port) => SocketAddr::new(self.0, port).fmt(out),
            None => self.0.fmt(out),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(full: SocketAddr) -> Self {
        Self(full.ip(), Some(full.port()))
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl TryFrom<String> for Endpoint {
    type Error = Failure;

    fn try_from(word: String) -> Result<Self, Failure> {
        word.parse()
    }
}

impl FromStr for Endpoint {
    type Err = Failure;

    fn from_str(word: &str) -> Result<Self, Failure> {
        let full = SocketAddr::from_str(word).map(Self::from);
        full.or_else(|_| word.parse().map(|address| Self(address, None))).map_err(|_| {
            Failure::mistake(format!(
                "{word:?} is not an endpoint; give an IP address, 192.0.2.2:4756 or [2001:db8::2]:4756"
            ))
        })
    }
}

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
    pub(super) fn is_read_only(&self) -> bool {
        matches!(self, Self::ShowLink | Self::ShowNeighbours | Self::ShowPeers | Self::Monitor)
    }
}

/// A connection to a daemon, good for one request.
pub struct Client<'a> {
    socket: UnixStream,
    name: &'a str,
}

impl<'a> Client<'a> {
    /// Connects to the daemon of the link `name`. `None` if it has none.
    pub fn connect(files: &Files, name: &'a str) -> Result<Option<Self>, Failure> {
        let connect = || {
            let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
            // This also bounds the connect, to a daemon that is stopped with a full backlog.
            socket.set_write_timeout(Some(PATIENCE))?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.connect(&socket2::SockAddr::unix(files.socket())?)?;
            Ok(UnixStream::from(socket))
        };
        let absent = [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused];
        match connect() {
            Ok(socket) => Ok(Some(Self { socket, name })),
            Err(error) if absent.contains(&io::Error::kind(&error)) => Ok(None),
            Err(error) => Err(silent(name, &error)),
        }
    }

    /// The daemon's process, which it need not be running to tell.
    pub fn pid(&self) -> Option<u32> {
        peer_credentials(self.socket.as_fd()).ok().map(|(pid, _)| pid).filter(|&pid| pid != 0)
    }

    fn send(&mut self, request: &Request) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(request)?;
        bytes.push(b'\n');
        self.socket.write_all(&bytes)
    }

    /// Asks for events, and returns the socket on which they come.
    pub fn subscribe(mut self) -> io::Result<UnixStream> {
        self.send(&Request::Monitor)?;
        self.socket.set_read_timeout(None).map(|()| self.socket)
    }

    /// Asks, and returns the daemon's answer. `None` if it has ended meanwhile.
    pub fn ask<T: DeserializeOwned>(mut self, request: &Request) -> Result<Option<T>, Failure> {
        let mut exchange = || {
            self.send(request)?;
            let mut bytes = Vec::new();
            if self.socket.read_to_end(&mut bytes)? == 0 {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            Ok(serde_json::from_slice(&bytes)?)
        };
        let ended = [io::ErrorKind::ConnectionReset, io::ErrorKind::BrokenPipe];
        match exchange() {
            Ok(answer) => Result::map(answer, Some),
            Err(error) if ended.contains(&io::Error::kind(&error)) => Ok(None),
            Err(error) => Err(silent(self.name, &error)),
        }
    }
}

fn silent(name: &str, error: &io::Error) -> Failure {
    Failure::refused(match error.kind() {
        io::ErrorKind::WouldBlock => {
            format!("the daemon of {name} does not answer; run `ibtun doctor`")
        }
        _ => format!("cannot talk to the daemon of {name}: {error}"),
    })
}
