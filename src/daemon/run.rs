//! The control loop.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::beacon::Beacon;
use super::interface::Interface;
use super::logging::Log;
use super::service::Service;
use super::start::Mode;
use crate::api::{Change, Server};
use crate::config::Saved;
use crate::control::Link;
use crate::engine::{Alarm, Engine, Threads};
use crate::fabric::{HostFabric, OpenError};
use crate::mail::Bell;
use crate::netdev::Port;
use crate::routes::Routes;
use crate::wire::Key;

/// How often a missing fabric is tried again, and an address looked for.
pub(super) const PATROL: Duration = Duration::from_millis(500);
/// How long an exit waits for connections to close in order.
const FAREWELL: Duration = Duration::from_secs(2);

/// Why the loop ends.
pub(super) enum End {
    Signal,
    Restart,
    Deleted(&'static str),
    Fault(Alarm),
}

impl From<Alarm> for End {
    fn from(alarm: Alarm) -> Self {
        if let Alarm::DeviceGone = alarm { Self::Deleted("device") } else { Self::Fault(alarm) }
    }
}

/// One link, and all that its daemon holds for it.
pub(super) struct Daemon<F: HostFabric> {
    /// First, so that the port is free by the time that the lock is.
    pub(super) engine: Engine<F::Queue>,
    pub(super) _threads: Threads,
    pub(super) beacon: Option<Beacon>,
    pub(super) link: Link,
    pub(super) saved: Saved,
    pub(super) keys: Vec<Key>,
    pub(super) interface: Interface,
    /// Why nothing is running.
    pub(super) absence: Option<String>,
    pub(super) log: Log,
    pub(super) server: Option<Server>,
    pub(super) service: Service,
    /// What monitors were last told about the link.
    pub(super) last_event: Option<Change>,
    /// Whether a restart has been asked for.
    pub(super) restarts: bool,
    /// The most connections that there have been since the heap was last trimmed.
    pub(super) busiest: usize,
    pub(super) bell: Arc<Bell>,
    /// Readable after SIGTERM or SIGINT, and after SIGHUP.
    pub(super) stop: UnixStream,
    pub(super) hang_up: UnixStream,
    pub(super) routes: mpsc::Receiver<Arc<Routes>>,
    pub(super) underlay: mpsc::Receiver<Option<Port>>,
    pub(super) port: Option<Port>,
    pub(super) carrier: Option<bool>,
    pub(super) next_patrol: Instant,
}

impl<F: HostFabric> Daemon<F> {
    /// Runs until the link is to end, or to be taken over by a new program in this mode.
    pub(super) fn run(&mut self) -> Option<Mode> {
        let _span = tracing::error_span!("link", name = %self.interface.info.name).entered();
        match &self.absence {
            Some(absence) => tracing::warn!("waiting: {absence}"),
            None if self.engine.rail().is_running() => self.announce(),
            None => {}
        }
        let end = loop {
            match self.turn(Instant::now()) {
                Ok(()) => self.sleep(None),
                Err(end) => break end,
            }
        };
        self.server = None;
        match end {
            End::Signal => tracing::info!("stopping; the device stays, without carrier"),
            End::Restart => tracing::info!("restarting"),
            End::Deleted(what) => {
                tracing::info!("stopping, as the {what} was deleted");
                self.interface.give_up();
            }
            End::Fault(alarm) => {
                tracing::warn!("starting anew: {alarm}");
                return (!self.is_told_to_stop()).then_some(Mode::Resumed);
            }
        }
        self.close_connections();
        (matches!(end, End::Restart) && !self.is_told_to_stop()).then_some(Mode::Restarted)
    }

    /// Why the link has no carrier, if it has none.
    pub(super) fn waiting_for(&self) -> Option<String> {
        let rail = self.engine.rail();
        match rail.error() {
            _ if self.absence.is_some() => self.absence.clone(),
            _ if self.port.is_none() => {
                Some(OpenError::NotLocal(self.saved.settings.local).to_string())
            }
            Some(error) => Some(error.to_string()),
            None if self.port.as_ref().is_some_and(|port| !port.has_carrier) => {
                Some("the underlay has no carrier".into())
            }
            None if rail.has_carrier() => None,
            None if rail.is_running() => {
                Some("the RDMA device's port is down; see `rdma link`".into())
            }
            None => Some("it is starting".into()),
        }
    }

    pub(super) fn announce(&self) {
        let settings = &self.saved.settings;
        tracing::info!("listening at {} on {}", settings.endpoint(), settings.fabric);
        self.beacon.iter().for_each(Beacon::warn);
    }

    fn turn(&mut self, now: Instant) -> Result<(), End> {
        self.bell.silence();
        self.service.advance(now);
        if self.is_told_to_stop() {
            return Err(End::Signal);
        }
        self.follow_kernel(now)?;
        // A link that has no file to read does not end with the terminal that started it either.
        if (&self.hang_up).read(&mut [0; 16]).is_ok() {
            match self.reread(None).and_then(|new| self.apply_live(new, true, now)) {
                Ok(()) => tracing::info!("reloaded"),
                Err(failure) => tracing::error!("not reloaded: {failure}"),
            }
        }
        self.beacon.iter().for_each(|beacon| beacon.receive(&mut self.link, now));
        self.drive(now)?;
        if let Some(mut server) = self.server.take() {
            server.serve(now, |request, ticket| self.answer(request, ticket, now));
            self.server = Some(server);
        }
        self.drive(now)?;
        while let Some((to, bytes)) = self.link.outgoing() {
            self.beacon.iter().for_each(|beacon| beacon.send(to, &bytes));
        }
        self.publish();
        self.trim();
        if self.restarts || !self.is_halting() {
            self.server.iter_mut().for_each(Server::flush);
        }
        if self.restarts { Err(End::Restart) } else { Ok(()) }
    }

    /// Runs the engine, and keeps the carrier and the state machine in step with it.
    fn drive(&mut self, now: Instant) -> Result<(), Alarm> {
        loop {
            let port_is_up = self.port.as_ref().is_some_and(|port| port.has_carrier);
            self.engine.set_up(&mut self.link, self.interface.info.is_up() && port_is_up, now);
            self.engine.turn(&mut self.link, now)?;
            let carrier = port_is_up && self.engine.rail().has_carrier();
            match self.carrier.replace(carrier) {
                Some(was) if was == carrier => return Ok(()),
                Some(_) if carrier => tracing::info!("carrier is on"),
                Some(_) => {
                    tracing::warn!("carrier is lost: {}", self.waiting_for().unwrap_or_default());
                }
                None => {}
            }
            // This fails only if the device is gone, which the monitor tells.
            let _ = self.interface.tun.set_carrier(carrier);
            let why = self.waiting_for();
            if carrier || why.is_some() {
                Service::report(why.as_deref());
            }
        }
    }

    /// Gives memory back, each time that half of many connections have gone.
    fn trim(&mut self) {
        let (outbound, inbound) = self.link.connections();
        let count = outbound + inbound + self.engine.rail().closing();
        self.busiest = self.busiest.max(count);
        if self.busiest >= 2 * count + 16 {
            self.busiest = count;
            crate::pool::trim_heap();
        }
    }

    fn is_told_to_stop(&self) -> bool {
        (&self.stop).read(&mut [0; 16]).is_ok()
    }

    fn is_halting(&self) -> bool {
        !self.engine.rail().has_halted(self.engine.rail().halts_ordered())
    }

    /// Sleeps until there is something to do, and no later than `limit`.
    fn sleep(&self, limit: Option<Instant>) {
        let now = Instant::now();
        let mut descriptors = vec![self.bell.as_fd()];
        let mut deadlines = vec![limit, self.engine.deadline(&self.link, now)];
        let mut sources = Vec::new();
        if let Some(server) = &self.server {
            descriptors.extend([
                self.stop.as_fd(),
                self.hang_up.as_fd(),
                self.interface.monitor.as_fd(),
            ]);
            sources.extend(server.sources(!self.is_halting()));
            descriptors.extend(self.beacon.iter().flat_map(Beacon::descriptors));
            deadlines.extend([server.deadline(), self.next_patrol(), self.service.deadline()]);
        }
        sources
            .extend(descriptors.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let timeout =
            deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(now));
        // Whatever ends the wait, the next turn looks at everything.
        let _ = poll(&mut sources, timeout.and_then(|wait| Timespec::try_from(wait).ok()).as_ref());
    }

    /// Tells the peers, so that they need not wait for a timeout.
    fn close_connections(&mut self) {
        let deadline = Instant::now() + FAREWELL;
        self.engine.set_up(&mut self.link, false, Instant::now());
        loop {
            self.bell.silence();
            let now = Instant::now();
            let lost = self.engine.turn(&mut self.link, now) == Err(Alarm::RdmaDeviceHeld);
            if lost
                || now >= deadline
                || (self.engine.rail().closing() == 0 && self.link.connections() == (0, 0))
            {
                break;
            }
            self.sleep(Some(deadline));
        }
    }
}
