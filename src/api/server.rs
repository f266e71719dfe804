//! The daemon's end of the control socket.
//!
//! The server runs on the control thread, so no client may make it wait. Every socket is
//! non-blocking, and there are limits on the number of clients, their time and their memory.
//!
//! Any user may connect. Only a *privileged* client, which is root or the daemon's own user, may
//! change the link.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::events::{EventKind, MonitorEvent};
use super::request::{MAX_REQUEST, REQUEST_TIMEOUT, Request, daemon_ends, request_too_large};
use crate::netdev::peer_credentials;
use crate::util::error::Failure;
use crate::util::open_files;

/// The limit on clients that are sending a request or reading an answer. One more evicts the oldest
/// unprivileged client, or the oldest client if all are privileged.
const MAX_CLIENTS: usize = 128;
/// While this many clients wait for a deferred answer, new clients stay in the listen backlog.
const MAX_PENDING: usize = 128;
/// The limit on monitors. It applies to privileged and unprivileged monitors separately, so that
/// ordinary users cannot lock out the administrator.
const MAX_MONITORS: usize = 128;
/// How many descriptors a command may need: its socket, and the files and sockets that a change opens.
const COMMAND_DESCRIPTORS: usize = 4;
/// While descriptors are scarce, a client that has not sent its request in this time is evicted.
const SHORTAGE_REQUEST_TIMEOUT: Duration = Duration::from_millis(100);
/// How many bytes of events may wait for one monitor. Further events are counted and discarded.
const MAX_MONITOR_BACKLOG: usize = 1 << 20;
/// How long one call of [`Server::serve`] goes on answering unprivileged clients.
const UNPRIVILEGED_BUDGET: Duration = Duration::from_millis(20);
/// How long the listener is left out of the poll after a client could not be accepted.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// How the daemon responds to a request.
pub enum Answer {
    /// The answer is ready, and these are its encoded bytes.
    Now(Vec<u8>),
    /// The answer is deferred. The daemon will pass it to [`Server::answer_deferred`].
    Later,
    /// The client becomes a monitor. It receives this event, and then every published event.
    Stream(MonitorEvent),
}

impl Answer {
    /// Encodes `value` as a successful answer.
    pub fn now(value: &impl Serialize) -> Result<Self, Failure> {
        serde_json::to_vec(&Ok::<_, Failure>(value)).map(Self::Now).map_err(Failure::refused)
    }
}

/// The listening socket and its clients.
pub struct Server {
    listener: UnixListener,
    /// The oldest client is first.
    clients: Vec<ClientSocket>,
    /// The ticket of the newest client.
    last_ticket: u64,
    /// A client that cannot be accepted, for example for lack of descriptors, keeps the listener
    /// readable. Without this pause the control thread would spin.
    accept_paused_until: Option<Instant>,
}

impl Server {
    /// Listens at `path`, and replaces any socket that a dead daemon left there.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, clients: Vec::new(), last_ticket: 0, accept_paused_until: None })
    }

    /// Reads from the clients and accepts new ones. Calls `answer` for each complete request, with
    /// the ticket that identifies its client.
    pub fn serve(
        &mut self,
        now: Instant,
        mut answer: impl FnMut(Request, u64) -> Result<Answer, Failure>,
    ) {
        let start = Instant::now();
        let mut monitors = MonitorCount::of(&self.clients);
        // Returns false if the client is to be closed.
        let mut serve_client = |client: &mut ClientSocket| {
            if client.deadline.is_some_and(|deadline| deadline <= now) {
                client.flush_before_close(still_busy);
                return false;
            }
            let is_privileged = client.is_privileged;
            if !is_privileged && start.elapsed() > UNPRIVILEGED_BUDGET {
                return true;
            }
            let admit_and_answer = |request, ticket| {
                if request == Request::Monitor {
                    monitors.admit(is_privileged)?;
                }
                answer(request, ticket)
            };
            client.read(admit_and_answer).is_ok()
        };
        self.clients.retain_mut(&mut serve_client);

        self.accept_paused_until = None;
        for _ in 0..MAX_CLIENTS {
            if self.pending_count() >= MAX_PENDING {
                break;
            }
            let socket = match self.accept(now) {
                Ok(socket) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.accept_paused_until = Some(now + ACCEPT_PAUSE);
                    break;
                }
            };
            self.last_ticket += 1;
            let Ok(mut client) = ClientSocket::new(socket, self.last_ticket, now) else { continue };
            if serve_client(&mut client) {
                self.clients.push(client);
                self.enforce_client_limit();
            }
        }
    }

    /// Accepts the next client. While descriptors are scarce, commands are served one at a time.
    fn accept(&mut self, now: Instant) -> io::Result<UnixStream> {
        let mut listener = [PollFd::new(&self.listener, PollFlags::IN)];
        if poll(&mut listener, Some(&Timespec::default())) == Ok(0) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        open_files::keep_spares();
        if !open_files::has_room_for(COMMAND_DESCRIPTORS) {
            self.clients.retain(|client| {
                let is_reading = matches!(client.state, ClientState::Reading(_));
                !is_reading || now < client.accepted + SHORTAGE_REQUEST_TIMEOUT
            });
            if !self.clients.iter().all(ClientSocket::is_monitor) {
                return Err(io::ErrorKind::ResourceBusy.into());
            }
        }
        self.listener.accept().map(|(socket, _)| socket)
    }

    fn pending_count(&self) -> usize {
        self.clients.iter().filter(|client| client.is_pending()).count()
    }

    /// Evicts one client if there are more than [`MAX_CLIENTS`].
    fn enforce_client_limit(&mut self) {
        let evictable = self.clients.iter().enumerate().filter(|(_, client)| client.is_evictable());
        if evictable.clone().count() <= MAX_CLIENTS {
            return;
        }
        // Among equal keys, `min_by_key` returns the first, which is the oldest client.
        if let Some((index, _)) = evictable.min_by_key(|(_, client)| client.is_privileged) {
            self.clients.remove(index).flush_before_close(still_busy);
        }
    }

    /// Stops listening, and tells each client that still waits for an answer that nothing was
    /// changed. The caller must therefore first answer every request that it has carried out.
    pub fn close(self) {
        for mut client in self.clients {
            client.flush_before_close(daemon_ends);
        }
    }

    /// Supplies a deferred answer. It is discarded if the client has been closed.
    pub fn answer_deferred<T: Serialize>(&mut self, ticket: u64, answer: Result<T, Failure>) {
        if let Some(client) = self.clients.iter_mut().find(|client| client.ticket == ticket) {
            client.set_answer(answer.and_then(|value| Answer::now(&value)));
        }
    }

    /// Queues an event for every monitor.
    pub fn publish(&mut self, dev: &str, change: EventKind) {
        let event = MonitorEvent::now(dev, change);
        for client in &mut self.clients {
            let ClientState::Monitoring { missed, .. } = &mut client.state else { continue };
            // After one missed event, all are discarded until the monitor has caught up. Its `lost`
            // event then marks a single gap.
            if *missed == 0 && client.unwritten.len() < MAX_MONITOR_BACKLOG {
                client.queue_event(&event);
            } else {
                *missed += 1;
            }
        }
    }

    /// Writes queued answers and events, and closes each client that has its whole answer.
    pub fn flush(&mut self) {
        self.clients.retain_mut(ClientSocket::flush);
    }

    /// The descriptors that the control thread must poll.
    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let clients = self.clients.iter().filter_map(ClientSocket::poll_fd);
        let is_accepting = self.accept_paused_until.is_none() && self.pending_count() < MAX_PENDING;
        clients.chain(is_accepting.then(|| PollFd::new(&self.listener, PollFlags::IN)))
    }

    /// When [`Self::serve`] must next be called, even if no descriptor is ready.
    pub fn deadline(&self) -> Option<Instant> {
        let timeouts = self.clients.iter().filter_map(|client| client.deadline);
        timeouts.chain(self.accept_paused_until).min()
    }
}

/// The error for a client whose deferred answer was not ready in time.
fn still_busy() -> Failure {
    Failure::refused("the daemon is still busy, but may still make the change later; see its log")
}

/// How many monitors count against each of the two limits.
struct MonitorCount {
    privileged: usize,
    unprivileged: usize,
}

impl MonitorCount {
    fn of(clients: &[ClientSocket]) -> Self {
        let monitors = clients.iter().filter(|client| client.is_monitor());
        let privileged = monitors.clone().filter(|client| client.is_privileged).count();
        Self { privileged, unprivileged: monitors.count() - privileged }
    }

    /// Counts a new monitor, or returns the reason to refuse it.
    fn admit(&mut self, is_privileged: bool) -> Result<(), Failure> {
        let count = if is_privileged { &mut self.privileged } else { &mut self.unprivileged };
        if *count >= MAX_MONITORS {
            return Err(Failure::refused(format!(
                "the daemon already has {MAX_MONITORS} monitors, which is the limit; stop one of them"
            )));
        }
        // A monitor keeps its descriptor indefinitely, so it must leave enough for commands.
        if !open_files::has_room_for(COMMAND_DESCRIPTORS) {
            let shortage = open_files::shortage(open_files::limit());
            return Err(Failure::refused(format!("{shortage}; run `ibtun doctor`")));
        }
        *count += 1;
        Ok(())
    }
}

/// A client sends one request, and then receives either one answer or a stream of events.
enum ClientState {
    /// The request is incomplete. These bytes of it have arrived.
    Reading(Vec<u8>),
    /// The daemon has deferred the answer.
    Pending,
    /// The answer is being written. The socket is closed after its last byte.
    Answering,
    /// The client is a monitor.
    Monitoring {
        /// How many events were discarded and have not been reported as lost yet.
        missed: u64,
        /// The name of the link, for that report.
        dev: String,
    },
}

/// The server's end of the connection with one client.
struct ClientSocket {
    socket: UnixStream,
    /// Identifies the client when its answer is deferred.
    ticket: u64,
    is_privileged: bool,
    accepted: Instant,
    /// When the client is closed, whatever its state. A monitor has no deadline.
    deadline: Option<Instant>,
    state: ClientState,
    unwritten: VecDeque<u8>,
}

impl ClientSocket {
    fn new(socket: UnixStream, ticket: u64, now: Instant) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (_, user) = peer_credentials(socket.as_fd())?;
        Ok(Self {
            socket,
            ticket,
            is_privileged: user == 0 || user == rustix::process::geteuid().as_raw(),
            accepted: now,
            deadline: Some(now + REQUEST_TIMEOUT),
            state: ClientState::Reading(Vec::new()),
            unwritten: VecDeque::new(),
        })
    }

    fn is_pending(&self) -> bool {
        matches!(self.state, ClientState::Pending)
    }

    fn is_monitor(&self) -> bool {
        matches!(self.state, ClientState::Monitoring { .. })
    }

    /// Pending clients and monitors have limits of their own, and are never evicted.
    fn is_evictable(&self) -> bool {
        !self.is_pending() && !self.is_monitor()
    }

    fn poll_fd(&self) -> Option<PollFd<'_>> {
        let is_reading = matches!(self.state, ClientState::Reading(_));
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, is_reading || self.is_monitor());
        flags.set(PollFlags::OUT, !self.unwritten.is_empty());
        (!flags.is_empty()).then(|| PollFd::new(&self.socket, flags))
    }

    /// Reads what has arrived, and calls `answer` if that completes the request. After an error, the
    /// client must be closed.
    fn read(
        &mut self,
        answer: impl FnOnce(Request, u64) -> Result<Answer, Failure>,
    ) -> io::Result<()> {
        let bytes = match &mut self.state {
            ClientState::Reading(bytes) => bytes,
            // A monitor sends nothing after its request, so data ends it just as end of file does.
            ClientState::Monitoring { .. } => {
                return match self.socket.read(&mut [0]) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
                    _ => Err(io::ErrorKind::BrokenPipe.into()),
                };
            }
            ClientState::Pending | ClientState::Answering => return Ok(()),
        };
        let room = MAX_REQUEST - bytes.len();
        // The read succeeds only at end of file, or when the request has reached its size limit.
        let has_ended = match (&self.socket).take(room as u64).read_to_end(bytes) {
            Ok(_) => true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
            Err(error) => return Err(error),
        };
        if !has_ended && !bytes.ends_with(b"\n") {
            return Ok(());
        }
        let result = match serde_json::from_slice::<Request>(bytes) {
            Ok(request) if self.is_privileged || request.is_read_only() => {
                answer(request, self.ticket)
            }
            Ok(_) => {
                Err(Failure::cannot("change the link")(io::ErrorKind::PermissionDenied.into()))
            }
            Err(_) if bytes.len() == MAX_REQUEST => Err(request_too_large()),
            Err(_) => Err(Failure::refused(
                "the daemon does not know this request; after an upgrade, run `ibtun link restart`",
            )),
        };
        self.set_answer(result);
        Ok(())
    }

    fn set_answer(&mut self, answer: Result<Answer, Failure>) {
        match answer {
            Ok(Answer::Now(bytes)) => {
                self.unwritten = bytes.into();
                self.state = ClientState::Answering;
            }
            Err(failure) => {
                let encoded = serde_json::json!(Err::<(), _>(failure)).to_string();
                self.unwritten = encoded.into_bytes().into();
                self.state = ClientState::Answering;
            }
            Ok(Answer::Later) => self.state = ClientState::Pending,
            Ok(Answer::Stream(first)) => {
                self.queue_event(&first);
                self.deadline = None;
                self.state = ClientState::Monitoring { missed: 0, dev: first.dev };
            }
        }
    }

    fn queue_event(&mut self, event: &MonitorEvent) {
        self.unwritten.extend(serde_json::json!(event).to_string().into_bytes());
        self.unwritten.push_back(b'\n');
    }

    /// Writes as much as the socket takes. Returns false if the client is to be closed.
    fn flush(&mut self) -> bool {
        if self.unwritten.is_empty() {
            return true;
        }
        match self.socket.write(self.unwritten.make_contiguous()) {
            Ok(written) => drop(self.unwritten.drain(..written)),
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        }
        if !self.unwritten.is_empty() {
            return true;
        }
        match &mut self.state {
            ClientState::Answering => false,
            ClientState::Monitoring { missed, dev } if *missed > 0 => {
                let event =
                    MonitorEvent::now(dev, EventKind::Lost { count: std::mem::take(missed) });
                self.queue_event(&event);
                true
            }
            _ => true,
        }
    }

    /// Makes one last attempt to write the answer. If that is still deferred, the client gets the
    /// error from `failure` instead.
    fn flush_before_close(&mut self, failure: fn() -> Failure) {
        if self.is_pending() {
            self.set_answer(Err(failure()));
        }
        // The answer to a change fits in the socket's buffer, so it is lost only if the client has gone.
        let _ = self.socket.write(self.unwritten.make_contiguous());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silent_garbled_and_endless_clients_do_not_block_a_valid_request() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let (mut server, now) = (Server::bind(&path).unwrap(), Instant::now());
        let mut turn = |now| {
            server.serve(now, |request, _| Answer::now(&format!("{request:?}")));
            server.flush();
            server.clients.len()
        };
        let send = |bytes: &[u8]| {
            let mut client = UnixStream::connect(&path).unwrap();
            client.write_all(bytes).unwrap();
            client
        };
        let answer = |client| io::read_to_string(client).unwrap();

        let silent: Vec<_> = (0..2 * MAX_CLIENTS).map(|_| (send(b"{"), turn(now))).collect();
        assert_eq!(silent.last().unwrap().1, MAX_CLIENTS);
        let (garbled, good) = (send(b"\xff[\n"), send(b"\"show_link\"\n"));
        let mut endless = send(b"");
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
        assert!(answer(endless).contains("limit of 1 MiB"));
        assert!(answer(garbled).contains("does not know this request"));
        assert_eq!(answer(good), r#"{"Ok":"ShowLink"}"#);
        assert_eq!(turn(now + REQUEST_TIMEOUT), 0);
    }

    #[test]
    fn a_monitor_that_does_not_read_uses_bounded_memory_and_is_told_how_many_events_it_missed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let mut server = Server::bind(&path).unwrap();
        let mut client = UnixStream::connect(&path).unwrap();
        client.write_all(b"\"monitor\"\n").unwrap();
        let change = || EventKind::Link { state: "UP".into(), mtu: 1500 };
        server.serve(Instant::now(), |_, _| Ok(Answer::Stream(MonitorEvent::now("a", change()))));
        for _ in 1..50_000 {
            server.publish("a", change());
            server.flush();
            assert!(server.clients[0].unwritten.len() < MAX_MONITOR_BACKLOG + 200);
        }
        let mut lines = io::BufRead::lines(io::BufReader::new(client)).enumerate();
        let total = lines.find_map(|(received, line)| {
            server.flush();
            match serde_json::from_str::<MonitorEvent>(&line.unwrap()).unwrap().change {
                EventKind::Lost { count } => Some(received as u64 + count),
                _ => None,
            }
        });
        assert_eq!(total, Some(50_000));
    }

    fn request_change(path: &Path) -> UnixStream {
        let mut client = UnixStream::connect(path).unwrap();
        client.write_all(b"\"flush_neighbours\"\n").unwrap();
        client
    }

    #[test]
    fn changes_beyond_the_limit_on_pending_answers_wait_and_are_all_answered() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let (mut server, now) = (Server::bind(&path).unwrap(), Instant::now());
        let mut tickets = Vec::new();
        let turn = |server: &mut Server, tickets: &mut Vec<u64>| {
            server.serve(now, |_, ticket| {
                tickets.push(ticket);
                Ok(Answer::Later)
            });
        };
        let mut clients = Vec::new();
        for _ in 0..MAX_PENDING + 100 {
            clients.push(request_change(&path));
            turn(&mut server, &mut tickets);
        }
        while let Some(ticket) = tickets.pop() {
            server.answer_deferred(ticket, Ok(()));
            turn(&mut server, &mut tickets);
            server.flush();
        }
        for client in clients {
            assert_eq!(io::read_to_string(client).unwrap(), r#"{"Ok":null}"#);
        }
    }

    #[test]
    fn a_client_that_times_out_gets_its_answer_or_is_told_that_the_change_is_pending() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let (mut server, now) = (Server::bind(&path).unwrap(), Instant::now());
        let [made, waiting] = [request_change(&path), request_change(&path)];
        server.serve(now, |_, _| Ok(Answer::Later));
        server.answer_deferred(1, Ok(()));
        server.serve(now + REQUEST_TIMEOUT, |_, _| Ok(Answer::Later));
        assert_eq!(io::read_to_string(made).unwrap(), r#"{"Ok":null}"#);
        assert!(io::read_to_string(waiting).unwrap().contains("may still make the change"));
    }
}
