//! Commands on this machine or another, and waiting for their effects.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use socket2::Socket;

/// No condition that is going to hold takes this long, even on an emulated CPU.
pub const DEADLINE: Duration = Duration::from_mins(1);
const COMMAND_DEADLINE: Duration = Duration::from_mins(5);

/// Polls until `check` is `Ok`. Its last error is the test's message if that never happens.
#[track_caller]
pub fn eventually<T>(check: impl FnMut() -> Result<T, String>) -> T {
    eventually_within(DEADLINE, check)
}

/// The same, for a condition that takes long by design.
#[track_caller]
pub fn eventually_within<T>(deadline: Duration, mut check: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(found) => return found,
            Err(why) => assert!(start.elapsed() < deadline, "waited in vain: {why}"),
        }
        std::thread::sleep(Duration::from_millis(5).max(start.elapsed() / 20));
    }
}

/// Polls until `holds`.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(|| holds().then_some(()).ok_or_else(|| what.into()));
}

/// A number from the environment, for tests that can be made longer.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// How to get a root shell.
#[derive(Clone, Debug)]
pub enum Reach {
    Here,
    /// The other guest offers one at this address.
    Guest(SocketAddr),
    #[allow(dead_code, reason = "only the benchmark is ever given real hosts")]
    Ssh(String),
}

/// A running shell. Starting one for each command would take most of a guest's time.
struct Session {
    socket: BufReader<Socket>,
    local: Option<Child>,
}

impl Session {
    fn open(reach: &Reach) -> Self {
        let (socket, local) = if let Reach::Guest(remote) = reach {
            let stream = eventually(|| TcpStream::connect(remote).map_err(|it| it.to_string()));
            (Socket::from(stream), None)
        } else {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let theirs = || OwnedFd::from(theirs.try_clone().unwrap());
            let mut bash = Command::new("bash");
            if let Reach::Ssh(host) = reach {
                bash = Command::new("ssh");
                bash.args(["-o", "BatchMode=yes", "-l", "root", "--", host, "bash"]);
            }
            let bash = bash.stdin(theirs()).stdout(theirs()).process_group(0).spawn();
            (Socket::from(ours), Some(bash.unwrap()))
        };
        socket.set_read_timeout(Some(COMMAND_DEADLINE)).unwrap();
        Self { socket: BufReader::new(socket), local }
    }

    fn read(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.socket.read_until(0, &mut bytes)?;
        bytes.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(bash) = &mut self.local {
            let _ = kill_process_group(Pid::from_child(bash), Signal::KILL);
            let _ = bash.wait();
        }
    }
}

/// Where commands run.
pub struct Shell {
    reach: Reach,
    prelude: String,
    session: Cell<Option<Session>>,
}

impl Shell {
    pub fn new(reach: Reach, runtime: &Path) -> Self {
        let program = std::env::var("IBTUN").unwrap_or(env!("CARGO_BIN_EXE_ibtun").into());
        let programs = Path::new(&program).parent().unwrap();
        let [programs, runtime] = [programs, runtime].map(|path| quote(path.to_str().unwrap()));
        let prelude =
            format!("export LC_ALL=C PATH={programs}:$PATH:/usr/sbin IBTUN_RUNTIME_DIR={runtime}");
        Self { reach, prelude, session: Cell::new(None) }
    }

    /// Runs a command, and returns its status and all that it printed.
    #[track_caller]
    pub fn attempt(&self, command: &str) -> (i32, String) {
        let mut session = self.session.take().unwrap_or_else(|| Session::open(&self.reach));
        let line = format!(
            "({}; set -eo pipefail; eval {}) </dev/null 2>&1; printf '\\0%s\\0' $?\n",
            self.prelude,
            quote(command)
        );
        let sent = session.socket.get_mut().write_all(line.as_bytes());
        let (said, status) = match sent.and_then(|()| Ok((session.read()?, session.read()?))) {
            Ok(answer) => answer,
            Err(error) => panic!("`{command}` did not end: {error}"),
        };
        self.session.set(Some(session));
        (status.parse().unwrap(), said)
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        let (status, said) = self.attempt(command);
        assert_eq!(status, 0, "`{command}` said: {said}");
        said
    }

    /// Runs a command that must fail with this status and one line that has these phrases.
    #[track_caller]
    pub fn fails(&self, command: &str, status: i32, phrases: &[&str]) {
        let (got, said) = self.attempt(command);
        let named = phrases.iter().all(|phrase| said.contains(phrase));
        assert!(got == status && named && said.lines().count() == 1, "`{command}`: {got}, {said}");
    }

    /// Runs a command until it succeeds, and returns what it then printed.
    #[track_caller]
    pub fn insist(&self, command: &str) -> String {
        eventually(|| match self.attempt(command) {
            (0, said) => Ok(said),
            (_, said) => Err(format!("`{command}` said: {said}")),
        })
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> serde_json::Value {
        let said = self.run(command);
        serde_json::from_str(&said).unwrap_or_else(|error| panic!("`{command}`: {error}: {said}"))
    }

    /// Whether a process exists, and is not merely waiting to be reaped.
    pub fn is_running(&self, pid: u64) -> bool {
        self.attempt(&format!("grep -qs '^State:.[^ZX]' /proc/{pid}/task/*/status")).0 == 0
    }
}

pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
