//! The test's two links together: starting them, waiting for a condition while they run, and
//! stopping them.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{Timespec, poll};

use super::daemon::RuntimeDirectory;
use super::link::TestLink;
use crate::api::Request;
use crate::config::{Changes, Endpoint};
use crate::rail::OpenError;
use crate::util::error::Failure;
use crate::util::mailbox;

/// How long any wait may last. It is longer than the links' `peer-timeout`.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The port numbers for the test. They are far from a link's usual port, and below the kernel's
/// ephemeral range. RDMA has a separate port space, where these are unlikely to be in use either.
const PORTS: Range<u16> = 22_000..32_000;

pub(super) struct Pair<'a> {
    links: [TestLink; 2],
    signals: &'a DeferredSignals,
    _directory: RuntimeDirectory,
}

/// Two endpoints at which TCP has no listener.
fn free_endpoints(local: IpAddr) -> Result<[SocketAddr; 2], OpenError> {
    let mut tries_left = 100;
    loop {
        let port = fastrand::u16(PORTS);
        let endpoints = [port, port + 1].map(|port| SocketAddr::new(local, port));
        let try_one =
            |&it| TcpListener::bind(it).map(drop).map_err(|e| OpenError::from_bind(it, e));
        match endpoints.iter().try_for_each(try_one) {
            Err(OpenError::PortTaken(_)) if tries_left > 0 => tries_left -= 1,
            other => return other.map(|()| endpoints),
        }
    }
}

impl<'a> Pair<'a> {
    /// Starts two links with these settings, each the other's neighbour.
    pub(super) fn start(
        local: IpAddr,
        settings: &Changes,
        signals: &'a DeferredSignals,
    ) -> Result<Self, Failure> {
        let [first, second] = free_endpoints(local).map_err(Failure::refused)?;
        let directory = RuntimeDirectory::create()
            .map_err(Failure::cannot("create a temporary file system for the test"))?;
        let spawn =
            |number, endpoint| TestLink::spawn(number, endpoint, settings, directory.path());
        let links = [spawn(1, first)?, spawn(2, second)?];
        let pair = Self { links, signals, _directory: directory };
        pair.wait_and_add_neighbours().map_err(Failure::refused)?;
        Ok(pair)
    }

    fn wait_and_add_neighbours(&self) -> Result<(), String> {
        for link in &self.links {
            self.poll("a daemon to start", || Ok(link.has_started()?.then_some(())))?;
        }
        for (link, other) in self.directions() {
            let (address, endpoint) = (other.address(), Endpoint::from(other.endpoint()).into());
            link.change(&Request::AddNeighbour { address, endpoint, replace: false })?;
        }
        Ok(())
    }

    pub(super) fn links(&self) -> &[TestLink; 2] {
        &self.links
    }

    /// Both directions, each as the sending link and the receiving link.
    pub(super) fn directions(&self) -> [(&TestLink, &TestLink); 2] {
        let [first, second] = &self.links;
        [(first, second), (second, first)]
    }

    fn poll<T>(
        &self,
        what: &str,
        mut check: impl FnMut() -> Result<Option<T>, String>,
    ) -> Result<T, String> {
        let start = Instant::now();
        loop {
            let pause = (start.elapsed() / 8).clamp(Duration::from_millis(1), TIMEOUT / 1000);
            if self.signals.arrives_within(pause) {
                return Err("the test was interrupted".into());
            }
            if let Some(found) = check()? {
                return Ok(found);
            }
            if start.elapsed() > TIMEOUT {
                return Err(format!(
                    "timed out after {} s while waiting for {what}",
                    TIMEOUT.as_secs()
                ));
            }
        }
    }

    /// Polls until `check` returns a value. Fails at once if a daemon fails. `what` is for the
    /// message about a timeout.
    pub(super) fn wait_for<T>(
        &self,
        what: &str,
        mut check: impl FnMut() -> Result<Option<T>, String>,
    ) -> Result<T, String> {
        self.poll(what, || self.check_daemons().and_then(|()| check()))
    }

    /// Like [`Self::wait_for`], for a condition.
    pub(super) fn wait(&self, what: &str, mut holds: impl FnMut() -> bool) -> Result<(), String> {
        self.wait_for(what, || Ok(holds().then_some(())))
    }

    fn check_daemons(&self) -> Result<(), String> {
        self.links.iter().try_for_each(TestLink::check_daemon)
    }

    /// Stops the daemons, and fails unless both exit with status 0.
    pub(super) fn end(&self) -> Result<(), String> {
        for link in &self.links {
            link.daemon().terminate();
        }
        for link in &self.links {
            let status = self.poll("a daemon to exit", || Ok(link.daemon().exit_status()))?;
            if !status.success() {
                return Err(link.describe_exit(status));
            }
        }
        Ok(())
    }
}

fn signal_set() -> SigSet {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM])
}

/// Defers SIGINT and SIGTERM until the daemons are gone. The signals stay pending while this value
/// lives, and have their usual effect once it is dropped.
pub(super) struct DeferredSignals(SignalFd);

impl DeferredSignals {
    /// Call this before any thread is started, so that all threads inherit the blocked signals.
    pub(super) fn defer() -> io::Result<Self> {
        let descriptor = SignalFd::with_flags(&signal_set(), SfdFlags::SFD_CLOEXEC)?;
        signal_set().thread_block()?;
        Ok(Self(descriptor))
    }

    /// Whether one of the signals is pending, or arrives within this time.
    pub(super) fn arrives_within(&self, time: Duration) -> bool {
        let time = Timespec::try_from(time).unwrap_or_default();
        poll(&mut mailbox::readable([self.0.as_fd()]), Some(&time)) == Ok(1)
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        // This fails only for a set that is not valid.
        let _ = signal_set().thread_unblock();
    }
}
