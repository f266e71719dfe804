//! The control socket. No client can make the daemon wait.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::protocol::PATIENCE;
use super::{Failure, Request};

/// One more client than this replaces the oldest that may not change the link.
const MAX_CLIENTS: usize = 128;
const MAX_REQUEST: usize = 1 << 20;

struct Session {
    socket: UnixStream,
    privileged: bool,
    deadline: Instant,
    request: Vec<u8>,
    /// What is left of it to write.
    answer: Option<Vec<u8>>,
}

pub(super) struct Server {
    listener: UnixListener,
    sessions: Vec<Session>,
}

impl Server {
    /// Listens at `path`, in place of any socket that a dead daemon left. Anyone may connect.
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, sessions: Vec::new() })
    }

    /// Takes new clients, and has `answer` answer the requests that are complete.
    pub(super) fn serve(
        &mut self,
        now: Instant,
        mut answer: impl FnMut(Request) -> Result<Value, Failure>,
    ) {
        self.sessions
            .retain_mut(|session| now < session.deadline && session.read(&mut answer).is_ok());
        for socket in self.listener.incoming().take(MAX_CLIENTS).map_while(Result::ok) {
            let Ok(mut session) = Session::new(socket, now) else { continue };
            if session.read(&mut answer).is_err() {
                continue;
            }
            self.sessions.push(session);
            if self.sessions.len() > MAX_CLIENTS {
                let oldest = self.sessions.iter().position(|session| !session.privileged);
                self.sessions.remove(oldest.unwrap_or(0));
            }
        }
    }

    /// Writes the answers. Call it once what they promise is true.
    pub(super) fn flush(&mut self) {
        self.sessions.retain_mut(|session| {
            let Some(answer) = &mut session.answer else { return true };
            match session.socket.write(answer) {
                Ok(written) => drop(answer.drain(..written)),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
            !answer.is_empty()
        });
    }

    /// What to wait for. Answers are left out while they are held back.
    pub(super) fn sources(&self, flushing: bool) -> impl Iterator<Item = PollFd<'_>> {
        let sessions = self.sessions.iter().filter_map(move |session| match session.answer {
            None => Some(PollFd::new(&session.socket, PollFlags::IN)),
            Some(_) => flushing.then(|| PollFd::new(&session.socket, PollFlags::OUT)),
        });
        sessions.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.sessions.iter().map(|session| session.deadline).min()
    }
}

impl Session {
    fn new(socket: UnixStream, now: Instant) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let user = rustix::net::sockopt::socket_peercred(&socket)?.uid;
        let privileged = user.is_root() || user == rustix::process::geteuid();
        Ok(Self { socket, privileged, deadline: now + PATIENCE, request: Vec::new(), answer: None })
    }

    fn read(&mut self, answer: impl FnOnce(Request) -> Result<Value, Failure>) -> io::Result<()> {
        if self.answer.is_some() {
            return Ok(());
        }
        let room = MAX_REQUEST - self.request.len();
        let ended = match (&self.socket).take(room as u64).read_to_end(&mut self.request) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
            other => other.map(|_| true)?,
        };
        if !ended && !self.request.ends_with(b"\n") {
            return Ok(());
        }
        let result = match serde_json::from_slice::<Request>(&self.request) {
            Ok(request) if self.privileged || request.is_read_only() => answer(request),
            Ok(_) => {
                Err(Failure::cannot("change the link")(io::ErrorKind::PermissionDenied.into()))
            }
            Err(_) => Err(Failure::refused(
                "the daemon does not know this request; start it again if ibtun was upgraded",
            )),
        };
        (self.request, self.answer) = (Vec::new(), Some(serde_json::to_vec(&result)?));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silent_garbled_and_endless_clients_do_not_keep_another_from_its_answer() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let (mut server, now) = (Server::bind(&path).unwrap(), Instant::now());
        let mut turn = |now| {
            server.serve(now, |request| Ok(format!("{request:?}").into()));
            server.flush();
            server.sessions.len()
        };
        let say = |bytes: &[u8]| {
            let mut client = UnixStream::connect(&path).unwrap();
            client.write_all(bytes).unwrap();
            client
        };
        let heard = |client| io::read_to_string(client).unwrap();

        let silent: Vec<_> = (0..2 * MAX_CLIENTS).map(|_| (say(b"{"), turn(now))).collect();
        assert_eq!(silent.last().unwrap().1, MAX_CLIENTS);
        let (garbled, good) = (say(b"\xff[\n"), say(b"\"show_link\"\n"));
        let mut endless = say(b"");
        endless.set_nonblocking(true).unwrap();
        let mut taken = 0;
        loop {
            turn(now);
            match endless.write(&[b' '; 4096]) {
                Ok(count) => taken += count,
                Err(_) => break,
            }
        }
        assert_eq!(taken, MAX_REQUEST);
        assert!(heard(garbled).contains("does not know this request"));
        assert_eq!(heard(good), r#"{"Ok":"ShowLink"}"#);
        assert_eq!(turn(now + PATIENCE), 0);
    }
}
