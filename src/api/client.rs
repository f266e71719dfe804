//! The command's end of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::events::MonitorEvent;
use super::request::{REQUEST_TIMEOUT, Request, daemon_ends};
use crate::config::RuntimeFiles;
use crate::netdev::peer_credentials;
use crate::util::error::Failure;
use crate::util::shell_quote;

/// How long a restart may take. The old daemon may need seconds to close connections to dead peers.
const RESTART_TIMEOUT: Duration = Duration::from_secs(15);
/// How often the socket is tried during a restart.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A client for the daemon of one link.
///
/// If the daemon is restarting, each call waits for the new daemon. If the link has no daemon, each
/// call returns `None`.
pub struct Client<'a> {
    files: &'a RuntimeFiles,
    name: &'a str,
    request_timeout: Duration,
    restart_timeout: Duration,
}

impl<'a> Client<'a> {
    /// A client for the link with these run-time files. The name is used only in error messages.
    pub fn new(files: &'a RuntimeFiles, name: &'a str) -> Self {
        Self { files, name, request_timeout: REQUEST_TIMEOUT, restart_timeout: RESTART_TIMEOUT }
    }

    /// Sets how long this client waits for an answer, and for a restart.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { request_timeout: timeout, restart_timeout: timeout, ..self }
    }

    /// The daemon's process id. The kernel supplies it, so this works even if the daemon is stopped.
    pub fn pid(&self) -> Result<Option<u32>, Failure> {
        let credentials = self.exchange(|socket| peer_credentials(socket.as_fd()))?;
        Ok(credentials.map(|(pid, _)| pid).filter(|&pid| pid != 0))
    }

    /// Subscribes to the link's events, and returns the socket for [`read_events`].
    pub fn subscribe(&self) -> Result<Option<UnixStream>, Failure> {
        let line = Request::Monitor.encode()?;
        self.exchange(|mut socket| {
            socket.write_all(&line)?;
            socket.set_read_timeout(None)?;
            Ok(socket)
        })
    }

    /// Sends a request, and returns the daemon's answer.
    ///
    /// A request for a change is retried only if the change cannot have been made. That is certain
    /// in two cases: the daemon says so, or it closes the socket without reading the request, which
    /// the kernel reports as a connection reset.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>, Failure> {
        let line = request.encode()?;
        let answer = self.exchange(|mut socket| {
            socket.write_all(&line)?;
            self.read_answer(socket, request)
        })?;
        answer.transpose()
    }

    /// The error that [`Self::ask`] returns if the answer is valid JSON of an unexpected form.
    pub fn version_mismatch(&self) -> Failure {
        Failure::refused(format!(
            "cannot understand the daemon of {}, because it runs another version of ibtun; \
             run `ibtun link restart {}`",
            self.name,
            shell_quote::link(self.name)
        ))
    }

    /// The inner result is final. An outer `ConnectionReset` makes [`Self::exchange`] retry.
    fn read_answer<T: DeserializeOwned>(
        &self,
        mut socket: UnixStream,
        request: &Request,
    ) -> io::Result<Result<T, Failure>> {
        let name = self.name;
        let mut bytes = Vec::new();
        match socket.read_to_end(&mut bytes) {
            Ok(0) if request.is_change() => Ok(Err(Failure::refused(format!(
                "the daemon of {name} exited before it answered; run `ibtun link show` to \
                 see whether the change was made"
            )))),
            Ok(0) => Err(io::ErrorKind::ConnectionReset.into()),
            Ok(_) => match serde_json::from_slice(&bytes) {
                Ok(Err(failure)) if failure == daemon_ends() => {
                    Err(io::ErrorKind::ConnectionReset.into())
                }
                Ok(answer) => Ok(answer),
                Err(error) if error.is_data() => Ok(Err(self.version_mismatch())),
                Err(error) => Err(error.into()),
            },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && request.is_change() => {
                Ok(Err(Failure::refused(format!(
                    "the daemon of {name} does not answer, but may still make the change later; \
                     run `ibtun doctor`"
                ))))
            }
            Err(error) => Err(error),
        }
    }

    /// Connects and calls `talk` on the socket. Both are retried while the daemon is restarting.
    fn exchange<T>(
        &self,
        talk: impl Fn(UnixStream) -> io::Result<T>,
    ) -> Result<Option<T>, Failure> {
        let deadline = Instant::now() + self.restart_timeout;
        let mut is_last_try = false;
        loop {
            match self.connect().and_then(&talk) {
                Ok(result) => return Ok(Some(result)),
                Err(error) if is_daemon_absent(&error) => {}
                Err(error) => return Err(self.socket_failure(&error)),
            }
            if Instant::now() < deadline && self.files.is_restarting() {
                is_last_try = false;
                std::thread::sleep(RETRY_INTERVAL);
            } else if is_last_try {
                return Ok(None);
            } else {
                // A restart may have finished between the failed attempt and the check above.
                is_last_try = true;
            }
        }
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // The write timeout also limits `connect`, which blocks if the daemon is stopped and its
        // listen backlog is full.
        socket.set_write_timeout(Some(self.request_timeout))?;
        socket.set_read_timeout(Some(self.request_timeout))?;
        socket.connect(&SockAddr::unix(self.files.socket())?)?;
        Ok(socket.into())
    }

    fn socket_failure(&self, error: &io::Error) -> Failure {
        let name = self.name;
        Failure::refused(match error.kind() {
            io::ErrorKind::WouldBlock => {
                format!("the daemon of {name} does not answer; run `ibtun doctor`")
            }
            _ => format!("cannot talk to the daemon of {name}: {error}"),
        })
    }
}

/// Whether the error means that no daemon listens, or that the daemon closed the socket.
fn is_daemon_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe)
}

/// Reads events from a socket that [`Client::subscribe`] returned, until the daemon closes it.
/// If the daemon refuses the subscription, the only item is that error.
pub fn read_events(socket: UnixStream) -> impl Iterator<Item = Result<MonitorEvent, Failure>> {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    lines.filter_map(|line| {
        if let Ok(event) = serde_json::from_str(&line) {
            return Some(Ok(event));
        }
        match serde_json::from_str::<Result<(), Failure>>(&line) {
            Ok(Err(refusal)) => Some(Err(refusal)),
            // A newer daemon may send kinds of event that this program does not know.
            _ => None,
        }
    })
}
