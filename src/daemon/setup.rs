//! From a claimed interface to a daemon that is ready for its loop.

use std::io;
use std::os::fd::AsFd;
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
use crate::api::Server;
use crate::config::{Saved, Settings, keys};
use crate::engine::{Layout, Threads};
use crate::fabric::{HostFabric, OpenError};
use crate::failure::Failure;
use crate::mail::{self, Bell, mailbox};
use crate::netdev::{RouteMirror, UnderlayWatcher};

impl<F: HostFabric> Daemon<F> {
    /// Does all that can fail. Until it has, a new device would go with the process.
    pub(super) fn start(interface: Interface, saved: Saved, mode: Mode) -> Result<Self, Failure> {
        let sources = || {
            let index = interface.files.index;
            let (bell, mirror) =
                (Bell::new()?, interface.namespace.within(|| RouteMirror::open(index))?);
            let (post, routes) = mailbox(Arc::clone(&bell).into());
            mirror.start(post)?;
            let watcher = UnderlayWatcher::open(saved.settings.local)?;
            let (first, (post, underlay)) = (watcher.port(), mailbox(Arc::clone(&bell).into()));
            watcher.start(post)?;
            Ok((bell, routes, signals(&[SIGTERM, SIGINT])?, signals(&[SIGHUP])?, underlay, first))
        };
        let (bell, routes, stop, hang_up, underlay, port) =
            sources().map_err(Failure::cannot("set up the daemon"))?;
        let keys = match saved.settings.key_file.as_deref().map(keys::load).transpose() {
            Err(_) if mode.is_successor() => Vec::new(),
            other => other?.unwrap_or_default(),
        };
        let now = Instant::now();
        let Settings { txring, rxring, .. } = saved.settings;
        let layout = Layout {
            local: saved.settings.endpoint(),
            txring,
            rxring,
            cpus: saved.settings.cpus.clone(),
        };
        let (engine, threads) = Threads::start::<F>(layout, interface.tun.queues(), &bell)
            .map_err(Failure::cannot("start the workers"))?;
        let mut daemon = Self {
            engine,
            _threads: threads,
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
            port,
            carrier: None,
            next_patrol: now + PATROL,
        };
        daemon.finish_start(mode, now)?;
        Ok(daemon)
    }

    fn finish_start(&mut self, mode: Mode, now: Instant) -> Result<(), Failure> {
        // One that resumes must not open the RDMA device while that is still being removed.
        if mode != Mode::Resumed {
            let prepared = self.prepare_rail();
            while prepared.is_ok()
                && !self.engine.rail().is_running()
                && self.engine.rail().error().is_none()
            {
                self.bell.silence();
                self.engine.turn(&mut self.link, now).map_err(Failure::refused)?;
                mail::sleep(
                    &mut mail::readable([self.bell.as_fd()]),
                    Some(Instant::now() + std::time::Duration::from_millis(10)),
                );
            }
            self.absence = prepared.as_ref().err().map(ToString::to_string);
            // After a restart, nobody would be left to take the setting back.
            if let Some(error) = prepared.as_ref().err().or(self.engine.rail().error())
                && mode != Mode::Restarted
                && !(mode == Mode::Foreground && error.is_absence())
            {
                return Err(Failure::refused(error));
            }
        }
        match self.interface.configure(&self.saved) {
            // The link was working without whatever this is.
            Err(failure) if mode.is_successor() => {
                self.log.set_level(self.saved.settings.log);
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

    pub(super) fn prepare_rail(&mut self) -> Result<(), OpenError> {
        let settings = &self.saved.settings;
        if let Some(path) = settings.key_file.as_ref().filter(|_| self.keys.is_empty()) {
            let keys = keys::load(path).map_err(io::Error::other);
            self.keys = keys.map_err(OpenError::during("start without keys"))?;
        }
        self.port.as_ref().ok_or(OpenError::NotLocal(settings.local))?;
        if settings.discover && self.beacon.is_none() {
            self.beacon = Some(Beacon::open(settings.endpoint())?);
        }
        self.engine.rail_mut().start();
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
