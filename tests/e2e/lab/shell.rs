//! Commands on this machine or on the other guest, and waiting for their effects.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// No condition that is going to hold takes this long, even on an emulated CPU.
pub const DEADLINE: Duration = Duration::from_mins(1);
const COMMAND_SECONDS: u32 = 300;

/// Polls until `check` is `Ok`. Its last error is the test's message if that never happens.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(found) => return found,
            Err(why) => assert!(start.elapsed() < DEADLINE, "waited in vain: {why}"),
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

/// Where commands run.
#[derive(Clone)]
pub struct Shell {
    /// The other guest's root shell, or `None` for this machine.
    remote: Option<SocketAddr>,
    prelude: String,
}

impl Shell {
    pub fn new(remote: Option<SocketAddr>, runtime: &Path) -> Self {
        let programs = Path::new(env!("CARGO_BIN_EXE_ibtun")).parent().unwrap();
        let [programs, runtime] = [programs, runtime].map(|path| quote(path.to_str().unwrap()));
        let prelude = format!("export PATH={programs}:$PATH:/usr/sbin IBTUN_RUNTIME_DIR={runtime}");
        Self { remote, prelude }
    }

    /// Runs a command, and returns its status and all that it printed.
    pub fn attempt(&self, command: &str) -> (i32, String) {
        let script = format!("{}; exec 2>&1; set -eo pipefail; {command}", self.prelude);
        let Some(remote) = self.remote else {
            let mut bash = Command::new("timeout");
            bash.args([&COMMAND_SECONDS.to_string(), "bash", "-c", &script]).stdin(Stdio::null());
            let output = bash.output().unwrap();
            return (
                output.status.code().unwrap_or(-1),
                String::from_utf8_lossy(&output.stdout).into(),
            );
        };
        let mut socket =
            eventually(|| TcpStream::connect(remote).map_err(|error| error.to_string()));
        socket.set_read_timeout(Some(Duration::from_secs(COMMAND_SECONDS.into()))).unwrap();
        writeln!(socket, "bash -c {} </dev/null; printf '\\0%s\\0' $?; exit", quote(&script))
            .unwrap();
        let mut parts =
            BufReader::new(socket).split(0).map(|part| String::from_utf8(part.unwrap()));
        let mut next = || parts.next().expect("the other guest hung up").unwrap();
        let (said, status) = (next(), next());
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
