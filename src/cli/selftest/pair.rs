//! The two links together: starting them, waiting while they work, and ending them.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::directory::Directory;
use super::interrupt::Interrupt;
use super::link::TestLink;
use crate::api::Request;
use crate::config::Changes;
use crate::config::Endpoint;
use crate::rail::OpenError;
use crate::util::failure::Failure;

/// Nothing that is going to happen takes this long. It is more than the links' `peer-timeout`.
const PATIENCE: Duration = Duration::from_secs(20);
/// Far from a link's usual port, and below those that the kernel gives out. RDMA has port numbers
/// of its own, and so is unlikely to have one of these in use either.
const PORTS: Range<u16> = 22_000..32_000;

pub(super) struct Pair<'a> {
    links: [TestLink; 2],
    interrupt: &'a Interrupt,
    _directory: Directory,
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
        interrupt: &'a Interrupt,
    ) -> Result<Self, Failure> {
        let [first, second] = free_endpoints(local).map_err(Failure::refused)?;
        let directory = Directory::create().map_err(Failure::cannot("make a file system"))?;
        let spawn =
            |number, endpoint| TestLink::spawn(number, endpoint, settings, directory.path());
        let links = [spawn(1, first)?, spawn(2, second)?];
        let pair = Self { links, interrupt, _directory: directory };
        pair.introduce().map_err(Failure::refused)?;
        Ok(pair)
    }

    fn introduce(&self) -> Result<(), String> {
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

    /// Each link, with the other.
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
            let pause = (start.elapsed() / 8).clamp(Duration::from_millis(1), PATIENCE / 1000);
            if self.interrupt.comes_within(pause) {
                return Err("the test was interrupted".into());
            }
            if let Some(found) = check()? {
                return Ok(found);
            }
            if start.elapsed() > PATIENCE {
                return Err(format!("waited {} s for {what}", PATIENCE.as_secs()));
            }
        }
    }

    /// Polls until `check` has a result. It fails at once if a daemon does.
    pub(super) fn wait_for<T>(
        &self,
        what: &str,
        mut check: impl FnMut() -> Result<Option<T>, String>,
    ) -> Result<T, String> {
        self.poll(what, || self.check_daemons().and_then(|()| check()))
    }

    /// The same for a condition.
    pub(super) fn wait(&self, what: &str, mut holds: impl FnMut() -> bool) -> Result<(), String> {
        self.wait_for(what, || Ok(holds().then_some(())))
    }

    fn check_daemons(&self) -> Result<(), String> {
        self.links.iter().try_for_each(TestLink::check_daemon)
    }

    /// Ends the daemons, and fails unless each ends as it should.
    pub(super) fn end(&self) -> Result<(), String> {
        self.links.iter().for_each(|link| link.daemon().terminate());
        for link in &self.links {
            let status = self.poll("a daemon to end", || Ok(link.daemon().exit_status()))?;
            if !status.success() {
                return Err(link.ended_with(status));
            }
        }
        Ok(())
    }
}
