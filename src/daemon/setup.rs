//! From a claimed interface to a daemon that is ready for its loop.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::beacon::Beacon;
use super::interface::Interface;
use super::logging::Log;
use super::run::{Daemon, PATROL};
use super::service::Service;
use super::start;
use super::start::Mode;
use super::threads::Running;
use crate::api::Server;
use crate::config::{Saved, keys};
use crate::fabric::{HostFabric, OpenError};
use crate::failure::Failure;
use crate::mail::{Bell, mailbox};
use crate::netdev::{Mirror, Monitor};

impl<F: HostFabric> Daemon<F> {
    /// Does all that can fail. Until it has, a new device would go with the process.
    pub(super) fn start(interface: Interface, saved: Saved, mode: Mode) -> Result<Self, Failure> {
        let sources = || {
            let (bell, mirror) = (Bell::new()?, interface.namespace.within(Mirror::open)?);
            let (post, routes) = mailbox(Arc::clone(&bell).into());
            mirror.start(interface.files.index, post)?;
            Ok((
                bell,
                routes,
                signals(&[SIGTERM, SIGINT])?,
                signals(&[SIGHUP])?,
                Monitor::addresses()?,
            ))
        };
        let (bell, routes, stop, hang_up, underlay) =
            sources().map_err(Failure::cannot("set up the daemon"))?;
        let keys = match saved.settings.key_file.as_deref().map(keys::load).transpose() {
            Err(_) if mode.is_successor() => Vec::new(),
            other => other?.unwrap_or_default(),
        };
        let now = Instant::now();
        let mut daemon = Self {
            running: None,
            beacon: None,
            link: saved.link(u128::from_ne_bytes(keys::random()?))?,
            keys,
            saved,
            log: Log::start(interface.files.log()),
            interface,
            absence: None,
            server: None,
            service: Service::new(now),
            last_event: None,
            restarts: false,
            busiest: 0,
            bell,
            stop,
            hang_up,
            routes,
            underlay,
            has_address: true,
            address_checks: 0,
            carrier: None,
            next_patrol: now + PATROL,
        };
        daemon.finish_start(mode, now)?;
        Ok(daemon)
    }

    fn finish_start(&mut self, mode: Mode, now: Instant) -> Result<(), Failure> {
        // One that resumes must not open the RDMA device while that is still being removed.
        if mode != Mode::Resumed {
            match self.open_fabric() {
                // After a restart, nobody would be left to take the setting back.
                Err(error)
                    if mode == Mode::Restarted
                        || (mode == Mode::Foreground && error.is_absence()) =>
                {
                    self.absence = Some(error.to_string());
                }
                other => other.map_err(Failure::refused)?,
            }
        }
        match self.interface.configure(&self.saved) {
            // The link was working without whatever this is.
            Err(failure) if mode.is_successor() => {
                self.log.set_level(&self.saved.settings.log);
                tracing::warn!("{failure}");
            }
            other => other?,
        }
        let socket = self.interface.files.socket();
        self.server =
            Some(Server::bind(&socket).map_err(Failure::cannot_use("listen at", &socket))?);
        let detach = matches!(mode, Mode::Background { .. })
            .then(|| start::prepare_to_detach(&self.interface.files));
        let detach = detach.transpose()?;
        if mode == Mode::Foreground {
            // That of an earlier daemon would pass for this one's.
            let _ = std::fs::remove_file(self.interface.files.log());
        }
        if matches!(mode, Mode::Foreground | Mode::Background { up: true }) {
            self.interface.set_up(true)?;
            self.interface.refresh();
            self.interface.restore(&self.saved)?;
        }
        self.interface.files.save(&self.saved)?;
        self.interface.keep()?;
        self.interface.refresh();
        self.spread_settings(now);
        detach.into_iter().for_each(|detach| detach());
        Ok(())
    }

    pub(super) fn open_fabric(&mut self) -> Result<(), OpenError> {
        let (settings, waker) = (&self.saved.settings, Arc::clone(&self.bell).into());
        if let Some(path) = settings.key_file.as_ref().filter(|_| self.keys.is_empty()) {
            let keys = keys::load(path).map_err(io::Error::other);
            self.keys = keys.map_err(OpenError::during("start without keys"))?;
        }
        let running = Running::start(settings, &self.interface.tun, waker)?;
        self.beacon = settings.discover.then(|| Beacon::open(settings.endpoint())).transpose()?;
        (self.running, self.absence, self.has_address) = (Some(running), None, true);
        self.link.brief_workers();
        Ok(())
    }
}

/// A socket that is readable once one of these signals has come.
fn signals(signals: &[i32]) -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    for &signal in signals {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}
