//! The client's end of the control socket.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;

use super::request::{PATIENCE, Request};
use crate::config::Files;
use crate::failure::Failure;
use crate::netdev::peer_credentials;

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
