//! One of the two links: its namespace, and talking to its daemon.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::process::Process;
use crate::api::{Change, Client, Event, LinkStatus, Request};
use crate::config::{Changes, Files};
use crate::daemon::Launch;
use crate::netdev::{Namespace, Netlink};
use crate::util::failure::Failure;

pub(super) struct TestLink {
    name: String,
    address: Ipv4Addr,
    endpoint: SocketAddr,
    directory: PathBuf,
    daemon: Process,
    /// Once it has started: its events, and the part of one that has come.
    events: RefCell<Option<(BufReader<UnixStream>, Vec<u8>)>>,
    namespace: Namespace,
    netlink: Netlink,
}

impl TestLink {
    /// Starts the daemon of link `number`, and does not wait for it.
    pub(super) fn spawn(
        number: u8,
        endpoint: SocketAddr,
        settings: &Changes,
        directory: &Path,
    ) -> Result<Self, Failure> {
        let namespace = Namespace::create().map_err(Failure::cannot("make a network namespace"))?;
        let netlink = namespace.within(Netlink::open);
        let netlink = netlink.map_err(Failure::cannot("open a netlink socket"))?;
        let (name, address) = (format!("selftest{number}"), Ipv4Addr::new(198, 18, 0, number));
        let own = [
            ("local", endpoint.ip().to_string()),
            ("port", endpoint.port().to_string()),
            ("address", format!("{address}/24")),
            // Or whichever is first to send may be refused, before the other lists it.
            ("allow", endpoint.ip().to_string()),
            // A host that is merely busy is not at fault.
            ("peer-timeout", "10".into()),
        ];
        let mut changes = settings.clone();
        changes.extend(own.map(|(name, value)| (name.into(), value)));
        let netns = namespace.path().map(|path| path.to_string_lossy().into_owned());
        let launch = Launch { name: name.clone(), netns, config: None, changes };
        let daemon = Process::spawn(&launch, directory)?;
        let (directory, events) = (directory.into(), RefCell::default());
        Ok(Self { name, address, endpoint, directory, daemon, events, namespace, netlink })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Its address inside the link.
    pub(super) fn address(&self) -> IpAddr {
        self.address.into()
    }

    pub(super) fn endpoint(&self) -> SocketAddr {
        self.endpoint
    }

    pub(super) fn daemon(&self) -> &Process {
        &self.daemon
    }

    /// Opens sockets in its namespace. `open` is given its address.
    pub(super) fn open<T: Send>(
        &self,
        open: impl FnOnce(IpAddr) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let address = self.address();
        self.namespace.within(|| open(address))
    }

    /// `None` while there is no device, or no daemon to answer.
    fn talk<T>(
        &self,
        talk: impl FnOnce(Client<'_>) -> Result<Option<T>, Failure>,
    ) -> Result<Option<T>, String> {
        let Ok(Some(index)) = self.netlink.index(&self.name) else { return Ok(None) };
        let files = Files::within(self.directory.clone(), &self.netlink, index);
        files.and_then(|files| talk(Client::new(&files, &self.name))).map_err(|it| it.message)
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let answer = self.talk(|client| client.ask(request))?;
        answer.ok_or_else(|| format!("the daemon of {} is gone", self.name))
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

    /// Whether it runs yet. An error is the daemon's own reason for not running.
    pub(super) fn has_started(&self) -> Result<bool, String> {
        if let Some(status) = self.daemon.exit_status() {
            let log = self.daemon.log();
            let reason = log.lines().next_back().and_then(|line| line.strip_prefix("ibtun: "));
            return Err(reason.map_or_else(|| self.ended_with(status), String::from));
        }
        let Some(socket) = self.talk(|client| client.subscribe())? else { return Ok(false) };
        if let Some(why) = self.status()?.waiting_for {
            return Err(why);
        }
        socket.set_nonblocking(true).map_err(|error| error.to_string())?;
        self.events.replace(Some((BufReader::new(socket), Vec::new())));
        Ok(true)
    }

    /// Fails if its daemon has ended, or has recovered from the loss of its adapter. A link does
    /// that unaided and loses few packets by it, so traffic alone would not show it.
    pub(super) fn check_daemon(&self) -> Result<(), String> {
        if let Some(status) = self.daemon.exit_status() {
            return Err(self.ended_with(status));
        }
        let Some((socket, line)) = &mut *self.events.borrow_mut() else { return Ok(()) };
        loop {
            match socket.read_until(b'\n', line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Ok(1..) => {}
                _ => return Err(format!("the daemon of {} has ended or started anew", self.name)),
            }
            if let Ok(Event { change: Change::Link { state, .. }, .. }) =
                serde_json::from_slice(&std::mem::take(line))
                && state == "NO-CARRIER"
            {
                return Err(format!("{} has lost its carrier", self.name));
            }
        }
    }

    pub(super) fn ended_with(&self, status: ExitStatus) -> String {
        format!("the daemon of {} has ended with {status}", self.name)
    }
}
