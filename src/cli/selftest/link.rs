//! One of the test's two links: its namespace, and requests to its daemon.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::daemon::DaemonProcess;
use crate::api::{Client, EventKind, LinkStatus, MonitorEvent, Request};
use crate::config::{Changes, RuntimeFiles};
use crate::daemon::Launch;
use crate::netdev::{Namespace, Netlink};
use crate::util::error::Failure;

/// A subscription to a daemon's events, which are lines of JSON.
struct EventStream {
    socket: BufReader<UnixStream>,
    /// The part of the next event that has arrived so far.
    line: Vec<u8>,
}

pub(super) struct TestLink {
    name: String,
    address: Ipv4Addr,
    endpoint: SocketAddr,
    directory: PathBuf,
    daemon: DaemonProcess,
    /// `None` until the daemon has started.
    events: RefCell<Option<EventStream>>,
    namespace: Namespace,
    netlink: Netlink,
}

impl TestLink {
    /// Starts the daemon of link `number`, without waiting for it to be ready.
    pub(super) fn spawn(
        number: u8,
        endpoint: SocketAddr,
        settings: &Changes,
        directory: &Path,
    ) -> Result<Self, Failure> {
        let namespace =
            Namespace::create().map_err(Failure::cannot("create a network namespace"))?;
        let netlink = namespace.within(Netlink::open);
        let netlink = netlink.map_err(Failure::cannot("open a netlink socket"))?;
        let (name, address) = (format!("selftest{number}"), Ipv4Addr::new(198, 18, 0, number));
        let own = [
            ("local", endpoint.ip().to_string()),
            ("port", endpoint.port().to_string()),
            ("address", format!("{address}/24")),
            // Without this, the link that sends first could be refused before the other has listed
            // it.
            ("allow", endpoint.ip().to_string()),
            // A long timeout keeps a busy host from failing the test.
            ("peer-timeout", "10".into()),
        ];
        let mut changes = settings.clone();
        changes.extend(own.map(|(name, value)| (name.into(), value)));
        let netns = namespace.path().map(|path| path.to_string_lossy().into_owned());
        let launch = Launch { name: name.clone(), netns, config: None, changes, watch: false };
        let daemon = DaemonProcess::spawn(&launch, directory)?;
        let (directory, events) = (directory.into(), RefCell::default());
        Ok(Self { name, address, endpoint, directory, daemon, events, namespace, netlink })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The link's address inside the tunnel.
    pub(super) fn address(&self) -> IpAddr {
        self.address.into()
    }

    pub(super) fn endpoint(&self) -> SocketAddr {
        self.endpoint
    }

    pub(super) fn daemon(&self) -> &DaemonProcess {
        &self.daemon
    }

    /// Calls `open` in the link's namespace, with the link's address, so that it can open sockets
    /// there.
    pub(super) fn open<T: Send>(
        &self,
        open: impl FnOnce(IpAddr) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let address = self.address();
        self.namespace.within(|| open(address))
    }

    /// Calls `exchange` with a client of the daemon. Returns `None` if there is no device or no
    /// daemon.
    fn with_client<T>(
        &self,
        exchange: impl FnOnce(Client<'_>) -> Result<Option<T>, Failure>,
    ) -> Result<Option<T>, String> {
        let Ok(Some(index)) = self.netlink.index(&self.name) else { return Ok(None) };
        let files = RuntimeFiles::within(self.directory.clone(), &self.netlink, index);
        files.and_then(|files| exchange(Client::new(&files, &self.name))).map_err(|it| it.message)
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let answer = self.with_client(|client| client.ask(request))?;
        answer.ok_or_else(|| format!("the daemon of {} is not running", self.name))
    }

    pub(super) fn change(&self, request: &Request) -> Result<(), String> {
        self.ask::<IgnoredAny>(request).map(drop)
    }

    pub(super) fn status(&self) -> Result<LinkStatus, String> {
        self.ask(&Request::ShowLink)
    }

    pub(super) fn set_up(&self, up: bool) -> Result<(), String> {
        self.change(&Request::SetLink { changes: Changes::new(), up: Some(up) })
    }

    /// Whether the daemon is ready. If it could not start, the error is the reason that it gave.
    pub(super) fn has_started(&self) -> Result<bool, String> {
        if let Some(status) = self.daemon.exit_status() {
            let log = self.daemon.log();
            let reason = log.lines().next_back().and_then(|line| line.strip_prefix("ibtun: "));
            return Err(reason.map_or_else(|| self.describe_exit(status), String::from));
        }
        let Some(socket) = self.with_client(|client| client.subscribe())? else { return Ok(false) };
        if let Some(why) = self.status()?.waiting_for {
            return Err(why);
        }
        socket.set_nonblocking(true).map_err(|error| error.to_string())?;
        self.events.replace(Some(EventStream { socket: BufReader::new(socket), line: Vec::new() }));
        Ok(true)
    }

    /// Fails if the daemon has exited, has restarted, or has lost its carrier. A link recovers from
    /// the loss of its adapter by itself and drops few packets, so the traffic alone would not show
    /// that.
    pub(super) fn check_daemon(&self) -> Result<(), String> {
        if let Some(status) = self.daemon.exit_status() {
            return Err(self.describe_exit(status));
        }
        let Some(EventStream { socket, line }) = &mut *self.events.borrow_mut() else {
            return Ok(());
        };
        loop {
            match socket.read_until(b'\n', line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Ok(1..) => {}
                _ => return Err(format!("the daemon of {} has exited or restarted", self.name)),
            }
            if let Ok(MonitorEvent { change: EventKind::Link { state, .. }, .. }) =
                serde_json::from_slice(&std::mem::take(line))
                && state == "NO-CARRIER"
            {
                return Err(format!("{} has lost its carrier", self.name));
            }
        }
    }

    pub(super) fn describe_exit(&self, status: ExitStatus) -> String {
        format!("the daemon of {} has exited with {status}", self.name)
    }
}
