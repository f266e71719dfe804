//! The control socket. No client can make the daemon wait.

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

use super::events::{Change, Event};
use super::request::{MAX_REQUEST, PATIENCE, Request, daemon_ends, request_too_large};
use crate::netdev::peer_credentials;
use crate::util::failure::Failure;
use crate::util::open_files;

/// One more client than this replaces the oldest that may not change the link, or else the oldest.
/// Monitors, and clients that await an answer, are neither counted nor replaced.
const MAX_CLIENTS: usize = 128;
/// While this many await an answer, new clients stay in the listener's backlog.
const MAX_AWAITING: usize = 128;
/// One more monitor than this is refused. Users who may not change the link are counted apart, so
/// that they cannot keep out those who may.
const MAX_MONITORS: usize = 128;
/// How many descriptors a command may need: its socket, and the files and sockets of a change.
const COMMAND_DESCRIPTORS: usize = 4;
/// While descriptors are scarce, a client that has not sent its request in this time makes way.
const GRACE: Duration = Duration::from_millis(100);
/// How far a monitor may fall behind, in bytes. Beyond that its events are counted and dropped.
const MAX_BACKLOG: usize = 1 << 20;
/// How long one turn answers other users, and how long the listener rests after an error.
const SLICE: Duration = Duration::from_millis(20);

/// What the daemon makes of a request.
pub enum Answer {
    /// This is the answer, as it is sent.
    Now(Vec<u8>),
    /// [`Server::conclude`] will give it.
    Later,
    /// This event, and all that follow.
    Stream(Event),
}

impl Answer {
    /// The answer that is this value.
    pub fn now(value: &impl Serialize) -> Result<Self, Failure> {
        serde_json::to_vec(&Ok::<_, Failure>(value)).map(Self::Now).map_err(Failure::refused)
    }
}

enum Progress {
    Reading(Vec<u8>),
    Awaiting,
    Answering,
    /// With the number of events that it has missed, and their link's name.
    Streaming(u64, String),
}

struct Session {
    socket: UnixStream,
    ticket: u64,
    privileged: bool,
    accepted: Instant,
    deadline: Option<Instant>,
    progress: Progress,
    unwritten: VecDeque<u8>,
}

/// The listener and its clients.
pub struct Server {
    listener: UnixListener,
    sessions: Vec<Session>,
    tickets: u64,
    /// Without a descriptor to spare, the listener would stay readable.
    rests_until: Option<Instant>,
}

impl Server {
    /// Listens at `path`, in place of any socket that a dead daemon left. Anyone may connect.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, sessions: Vec::new(), tickets: 0, rests_until: None })
    }

    /// Takes new clients, and has `answer` answer the requests that are complete.
    pub fn serve(
        &mut self,
        now: Instant,
        mut answer: impl FnMut(Request, u64) -> Result<Answer, Failure>,
    ) {
        let start = Instant::now();
        let mut monitors = Monitors::among(&self.sessions);
        let mut goes_on = |session: &mut Session| {
            let privileged = session.privileged;
            let must_wait = !privileged && start.elapsed() > SLICE;
            if session.deadline.is_some_and(|at| at <= now) {
                session.say_last_word(still_busy);
                return false;
            }
            let admit_and_answer = |request, ticket| {
                if request == Request::Monitor {
                    monitors.admit(privileged)?;
                }
                answer(request, ticket)
            };
            must_wait || session.read(admit_and_answer).is_ok()
        };
        self.sessions.retain_mut(&mut goes_on);
        self.rests_until = None;
        for _ in 0..MAX_CLIENTS {
            if self.awaiting() >= MAX_AWAITING {
                break;
            }
            let socket = self.accept(now);
            let failed = socket.as_ref().is_err_and(|it| it.kind() != io::ErrorKind::WouldBlock);
            self.rests_until = failed.then_some(now + SLICE);
            let Ok(socket) = socket else { break };
            self.tickets += 1;
            let Ok(mut session) = Session::new(socket, self.tickets, now) else { continue };
            if !goes_on(&mut session) {
                continue;
            }
            self.sessions.push(session);
            if self.sessions.iter().filter(|it| it.may_be_replaced()).count() > MAX_CLIENTS {
                self.make_room();
            }
        }
    }

    /// Takes the next client. While descriptors are scarce, it waits for those before it.
    fn accept(&mut self, now: Instant) -> io::Result<UnixStream> {
        let mut listener = [PollFd::new(&self.listener, PollFlags::IN)];
        if poll(&mut listener, Some(&Timespec::default())) == Ok(0) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        open_files::keep_spares();
        if !open_files::has_room_for(COMMAND_DESCRIPTORS) {
            self.sessions.retain(|session| {
                !matches!(session.progress, Progress::Reading(_)) || now < session.accepted + GRACE
            });
            if !self.sessions.iter().all(Session::is_monitor) {
                return Err(io::ErrorKind::ResourceBusy.into());
            }
        }
        self.listener.accept().map(|(socket, _)| socket)
    }

    fn awaiting(&self) -> usize {
        self.sessions.iter().filter(|session| session.is_awaiting()).count()
    }

    fn make_room(&mut self) {
        let others = self.sessions.iter().enumerate().filter(|(_, it)| it.may_be_replaced());
        if let Some((oldest, _)) = others.min_by_key(|(_, session)| session.privileged) {
            self.sessions.remove(oldest).say_last_word(still_busy);
        }
    }

    /// Stops listening. Each client that still awaits an answer is told that nothing was done for
    /// it, so conclude the others first.
    pub fn close(self) {
        for mut session in self.sessions {
            session.say_last_word(daemon_ends);
        }
    }

    /// Gives an answer that was put off, if its client is still there.
    pub fn conclude<T: Serialize>(&mut self, ticket: u64, answer: Result<T, Failure>) {
        if let Some(session) = self.sessions.iter_mut().find(|session| session.ticket == ticket) {
            session.answer(answer.and_then(|value| Answer::now(&value)));
        }
    }

    /// Tells every monitor.
    pub fn publish(&mut self, dev: &str, change: Change) {
        let event = Event::now(dev, change);
        for session in &mut self.sessions {
            match &mut session.progress {
                Progress::Streaming(0, _) if session.unwritten.len() < MAX_BACKLOG => {
                    session.say(&event);
                }
                Progress::Streaming(missed, _) => *missed += 1,
                _ => {}
            }
        }
    }

    /// Writes the answers and events.
    pub fn flush(&mut self) {
        self.sessions.retain_mut(|session| {
            if session.unwritten.is_empty() {
                return true;
            }
            match session.socket.write(session.unwritten.make_contiguous()) {
                Ok(written) => drop(session.unwritten.drain(..written)),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
            match &mut session.progress {
                _ if !session.unwritten.is_empty() => {}
                Progress::Streaming(missed @ 1.., dev) => {
                    let event = Event::now(dev, Change::Lost { count: std::mem::take(missed) });
                    session.say(&event);
                }
                Progress::Answering => return false,
                _ => {}
            }
            true
        });
    }

    /// What to wait for.
    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sessions = self.sessions.iter().filter_map(|session| {
            let mut flags = PollFlags::empty();
            flags.set(
                PollFlags::IN,
                matches!(session.progress, Progress::Reading(_) | Progress::Streaming(..)),
            );
            flags.set(PollFlags::OUT, !session.unwritten.is_empty());
            (!flags.is_empty()).then(|| PollFd::new(&session.socket, flags))
        });
        let accepts = self.rests_until.is_none() && self.awaiting() < MAX_AWAITING;
        sessions.chain(accepts.then(|| PollFd::new(&self.listener, PollFlags::IN)))
    }

    /// When a client will have had its time.
    pub fn deadline(&self) -> Option<Instant> {
        self.sessions.iter().filter_map(|session| session.deadline).chain(self.rests_until).min()
    }
}

/// How many monitors there are.
struct Monitors {
    privileged: usize,
    others: usize,
}

impl Monitors {
    fn among(sessions: &[Session]) -> Self {
        let monitors = sessions.iter().filter(|session| session.is_monitor());
        let privileged = monitors.clone().filter(|session| session.privileged).count();
        Self { privileged, others: monitors.count() - privileged }
    }

    /// Counts one more, or says why there is no room for it.
    fn admit(&mut self, privileged: bool) -> Result<(), Failure> {
        let count = if privileged { &mut self.privileged } else { &mut self.others };
        if *count >= MAX_MONITORS {
            return Err(Failure::refused(format!(
                "the daemon has {MAX_MONITORS} monitors already, which is the limit; end one of them"
            )));
        }
        // A monitor keeps its descriptor, so it must leave enough for commands.
        if !open_files::has_room_for(COMMAND_DESCRIPTORS) {
            let shortage = open_files::shortage(open_files::limit());
            return Err(Failure::refused(format!("{shortage}; run `ibtun doctor`")));
        }
        *count += 1;
        Ok(())
    }
}

fn still_busy() -> Failure {
    Failure::refused("the daemon is still busy, and may yet make the change; see its log")
}

impl Session {
    fn new(socket: UnixStream, ticket: u64, now: Instant) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (_, user) = peer_credentials(socket.as_fd())?;
        let privileged = user == 0 || user == rustix::process::geteuid().as_raw();
        let (deadline, progress) = (Some(now + PATIENCE), Progress::Reading(Vec::new()));
        let unwritten = VecDeque::new();
        Ok(Self { socket, ticket, privileged, accepted: now, deadline, progress, unwritten })
    }

    fn is_awaiting(&self) -> bool {
        matches!(self.progress, Progress::Awaiting)
    }

    fn is_monitor(&self) -> bool {
        matches!(self.progress, Progress::Streaming(..))
    }

    fn may_be_replaced(&self) -> bool {
        !self.is_awaiting() && !self.is_monitor()
    }

    /// Before it is closed: writes the answer that it has, or else `excuse` if it is owed one.
    fn say_last_word(&mut self, excuse: fn() -> Failure) {
        if self.is_awaiting() {
            self.answer(Err(excuse()));
        }
        // The answer to a change is short, so this fails only if the client has gone.
        let _ = self.socket.write(self.unwritten.make_contiguous());
    }

    fn say(&mut self, event: &Event) {
        self.unwritten.extend(serde_json::json!(event).to_string().into_bytes());
        self.unwritten.push_back(b'\n');
    }

    fn answer(&mut self, answer: Result<Answer, Failure>) {
        let bytes = match answer {
            Ok(Answer::Now(bytes)) => bytes,
            Err(failure) => serde_json::json!(Err::<(), _>(failure)).to_string().into_bytes(),
            Ok(Answer::Later) => return self.progress = Progress::Awaiting,
            Ok(Answer::Stream(first)) => {
                self.say(&first);
                self.deadline = None;
                return self.progress = Progress::Streaming(0, first.dev);
            }
        };
        self.unwritten = bytes.into();
        self.progress = Progress::Answering;
    }

    fn read(
        &mut self,
        answer: impl FnOnce(Request, u64) -> Result<Answer, Failure>,
    ) -> io::Result<()> {
        let request = match &mut self.progress {
            Progress::Reading(request) => request,
            // A monitor has nothing more to say, so anything else is its end.
            Progress::Streaming(..) => {
                return match self.socket.read(&mut [0]) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
                    _ => Err(io::ErrorKind::BrokenPipe.into()),
                };
            }
            Progress::Awaiting | Progress::Answering => return Ok(()),
        };
        let room = MAX_REQUEST - request.len();
        let ended = match (&self.socket).take(room as u64).read_to_end(request) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
            other => other.map(|_| true)?,
        };
        if !ended && !request.ends_with(b"\n") {
            return Ok(());
        }
        let result = match serde_json::from_slice::<Request>(request) {
            Ok(request) if self.privileged || request.is_read_only() => {
                answer(request, self.ticket)
            }
            Ok(_) => {
                Err(Failure::cannot("change the link")(io::ErrorKind::PermissionDenied.into()))
            }
            Err(_) if request.len() == MAX_REQUEST => Err(request_too_large()),
            Err(_) => Err(Failure::refused(
                "the daemon does not know this request; after an upgrade, run `ibtun link restart`",
            )),
        };
        self.answer(result);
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
            server.serve(now, |request, _| Answer::now(&format!("{request:?}")));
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
        assert!(heard(endless).contains("limit of 1 MiB"));
        assert!(heard(garbled).contains("does not know this request"));
        assert_eq!(heard(good), r#"{"Ok":"ShowLink"}"#);
        assert_eq!(turn(now + PATIENCE), 0);
    }

    #[test]
    fn a_monitor_that_does_not_read_costs_bounded_memory_and_learns_how_much_it_missed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let mut server = Server::bind(&path).unwrap();
        let mut client = UnixStream::connect(&path).unwrap();
        client.write_all(b"\"monitor\"\n").unwrap();
        let change = || Change::Link { state: "UP".into(), mtu: 1500 };
        server.serve(Instant::now(), |_, _| Ok(Answer::Stream(Event::now("a", change()))));
        for _ in 1..50_000 {
            server.publish("a", change());
            server.flush();
            assert!(server.sessions[0].unwritten.len() < MAX_BACKLOG + 200);
        }
        let mut lines = io::BufRead::lines(io::BufReader::new(client)).enumerate();
        let total = lines.find_map(|(heard, line)| {
            server.flush();
            match serde_json::from_str::<Event>(&line.unwrap()).unwrap().change {
                Change::Lost { count } => Some(heard as u64 + count),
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
    fn more_changes_at_once_than_there_is_room_for_are_all_answered() {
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
        for _ in 0..MAX_AWAITING + 100 {
            clients.push(request_change(&path));
            turn(&mut server, &mut tickets);
        }
        while let Some(ticket) = tickets.pop() {
            server.conclude(ticket, Ok(()));
            turn(&mut server, &mut tickets);
            server.flush();
        }
        for client in clients {
            assert_eq!(io::read_to_string(client).unwrap(), r#"{"Ok":null}"#);
        }
    }

    #[test]
    fn a_client_whose_time_is_up_is_told_how_its_change_stands() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sock");
        let (mut server, now) = (Server::bind(&path).unwrap(), Instant::now());
        let [made, waiting] = [request_change(&path), request_change(&path)];
        server.serve(now, |_, _| Ok(Answer::Later));
        server.conclude(1, Ok(()));
        server.serve(now + PATIENCE, |_, _| Ok(Answer::Later));
        assert_eq!(io::read_to_string(made).unwrap(), r#"{"Ok":null}"#);
        assert!(io::read_to_string(waiting).unwrap().contains("may yet make the change"));
    }
}
