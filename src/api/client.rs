//! The client's end of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::events::Event;
use super::request::{PATIENCE, Request, daemon_ends};
use crate::config::Files;
use crate::netdev::peer_credentials;
use crate::util::failure::Failure;
use crate::util::shell_quote;

/// How long a daemon may take to replace itself. It may need seconds to let go of dead peers.
const RESTART_PATIENCE: Duration = Duration::from_secs(15);
const RESTART_POLL: Duration = Duration::from_millis(10);

/// The way to the daemon of one link. Each call waits for one that is restarting, and gives `None`
/// if the link has no daemon.
pub struct Client<'a> {
    files: &'a Files,
    name: &'a str,
}

impl<'a> Client<'a> {
    /// For the link with these files and this name.
    pub fn new(files: &'a Files, name: &'a str) -> Self {
        Self { files, name }
    }

    /// The daemon's process, which it need not be running to tell.
    pub fn pid(&self) -> Result<Option<u32>, Failure> {
        let credentials = self.exchange(|socket| peer_credentials(socket.as_fd()))?;
        Ok(credentials.map(|(pid, _)| pid).filter(|&pid| pid != 0))
    }

    /// Asks for events, and returns the socket on which they come.
    pub fn subscribe(&self) -> Result<Option<UnixStream>, Failure> {
        let line = Request::Monitor.encode()?;
        self.exchange(|mut socket| {
            socket.write_all(&line)?;
            socket.set_read_timeout(None).map(|()| socket)
        })
    }

    /// Asks, and returns the daemon's answer.
    ///
    /// A change is sent again only if it cannot have been made: the daemon has said so, or has
    /// closed the socket with the request unread, which the kernel tells by a reset.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>, Failure> {
        let (name, line) = (self.name, request.encode()?);
        let answer: Option<Result<T, Failure>> = self.exchange(|mut socket| {
            socket.write_all(&line)?;
            let mut bytes = Vec::new();
            match socket.read_to_end(&mut bytes) {
                Ok(0) if request.is_change() => Ok(Err(Failure::refused(format!(
                    "the daemon of {name} ended before it answered; see whether the change was made"
                )))),
                Ok(0) => Err(io::ErrorKind::ConnectionReset.into()),
                Ok(_) => match serde_json::from_slice(&bytes) {
                    Ok(Err(failure)) if failure == daemon_ends() => {
                        Err(io::ErrorKind::ConnectionReset.into())
                    }
                    Ok(answer) => Ok(answer),
                    Err(error) if error.is_data() => Ok(Err(self.other_version())),
                    Err(error) => Err(error.into()),
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && request.is_change() => {
                    Ok(Err(Failure::refused(format!(
                        "the daemon of {name} does not answer, and may yet make the change; \
                         run `ibtun doctor`"
                    ))))
                }
                Err(error) => Err(error),
            }
        })?;
        answer.transpose()
    }

    /// The error of [`Self::ask`] for an answer in JSON that is not what this program expects.
    pub fn other_version(&self) -> Failure {
        Failure::refused(format!(
            "cannot understand the daemon of {}, which runs another version of ibtun; \
             run `ibtun link restart {}`",
            self.name,
            shell_quote::link(self.name)
        ))
    }

    /// Connects and talks, again and again while the daemon is being replaced.
    fn exchange<T>(
        &self,
        talk: impl Fn(UnixStream) -> io::Result<T>,
    ) -> Result<Option<T>, Failure> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};

        let deadline = Instant::now() + RESTART_PATIENCE;
        let mut is_last_try = false;
        loop {
            match self.connect().and_then(&talk) {
                Ok(result) => return Ok(Some(result)),
                Err(error)
                    if [NotFound, ConnectionRefused, ConnectionReset, BrokenPipe]
                        .contains(&error.kind()) => {}
                Err(error) => return Err(self.unanswered(&error)),
            }
            if Instant::now() < deadline && self.files.is_restarting() {
                is_last_try = false;
                std::thread::sleep(RESTART_POLL);
            } else if is_last_try {
                return Ok(None);
            } else {
                // The new daemon may have begun to listen since the attempt.
                is_last_try = true;
            }
        }
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // This also bounds the connect, to a daemon that is stopped with a full backlog.
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(&SockAddr::unix(self.files.socket())?)?;
        Ok(socket.into())
    }

    fn unanswered(&self, error: &io::Error) -> Failure {
        let name = self.name;
        Failure::refused(match error.kind() {
            io::ErrorKind::WouldBlock => {
                format!("the daemon of {name} does not answer; run `ibtun doctor`")
            }
            _ => format!("cannot talk to the daemon of {name}: {error}"),
        })
    }
}

/// The events on a socket from [`Client::subscribe`] until the daemon ends, or else its refusal.
pub fn read_events(socket: UnixStream) -> impl Iterator<Item = Result<Event, Failure>> {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    // A later daemon may have events that this program does not know.
    lines.filter_map(|line| match serde_json::from_str(&line) {
        Ok(event) => Some(Ok(event)),
        Err(_) => serde_json::from_str::<Result<(), Failure>>(&line).ok()?.err().map(Err),
    })
}
