//! The control loop.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::interface::Interface;
use super::logging::Log;
use super::server::Server;
use super::threads::Running;
use super::{Alarm, Failure, Launch, Mode, Saved, Settings, files, start};
use crate::control::Link;
use crate::datapath::Order;
use crate::fabric::{OpenError, System, check_local};
use crate::mail::Bell;
use crate::netdev::Monitor;

/// How often a missing fabric is tried again, and an address looked for.
const PATROL: Duration = Duration::from_millis(500);
/// How often a namespace's name is looked for.
const QUIET_PATROL: Duration = Duration::from_secs(2);
/// How long an exit waits for connections to close in order.
const FAREWELL: Duration = Duration::from_secs(2);

/// Why the loop ends.
enum End {
    Signal,
    Deleted(&'static str),
    Fault(Alarm),
}

impl From<Alarm> for End {
    fn from(alarm: Alarm) -> Self {
        if let Alarm::DeviceGone = alarm { Self::Deleted("device") } else { Self::Fault(alarm) }
    }
}

/// One link, and all that its daemon holds for it.
pub(super) struct Daemon<F: System> {
    /// First, so that the port is free by the time that the lock is.
    pub(super) running: Option<Running<F>>,
    pub(super) link: Link,
    pub(super) settings: Settings,
    pub(super) interface: Interface,
    /// Why nothing is running.
    absence: Option<String>,
    pub(super) log: Log,
    server: Option<Server>,
    bell: Arc<Bell>,
    signals: UnixStream,
    underlay: Monitor,
    has_address: bool,
    /// How many more patrols are to look for it.
    address_checks: u8,
    carrier: Option<bool>,
    next_patrol: Instant,
}

impl<F: System> Daemon<F> {
    /// Does all that can fail. Until it has, a new device would go with the process.
    pub(super) fn start(interface: Interface, saved: Saved, mode: Mode) -> Result<Self, Failure> {
        let Saved { settings, neighbours, .. } = saved;
        let sources = || Ok((Bell::new()?, signals()?, Monitor::addresses()?));
        let (bell, signals, underlay) = sources().map_err(Failure::cannot("set up the daemon"))?;
        let (now, log) = (Instant::now(), Log::start(interface.files.log()));
        let mut daemon = Self {
            running: None,
            link: Link::new(settings.config(), fastrand::u64(..)),
            settings,
            interface,
            absence: None,
            log,
            server: None,
            bell,
            signals,
            underlay,
            has_address: true,
            address_checks: 0,
            carrier: None,
            next_patrol: now + PATROL,
        };
        for (address, endpoint) in neighbours {
            daemon.link.set_neighbour(address, Some(endpoint), now).map_err(|_| {
                Failure::refused(format!(
                    "the neighbour {address} at {endpoint} does not suit this `local` and `port`; \
                     start with the old ones and delete it, or use `ibtun link del`"
                ))
            })?;
        }
        // One that resumes must not open the RDMA device while that is still being removed.
        if mode != Mode::Resumed {
            match daemon.open_fabric(now) {
                Err(error) if mode == Mode::Foreground && error.is_absence() => {
                    daemon.absence = Some(error.to_string());
                }
                other => other.map_err(Failure::refused)?,
            }
        }

        let old = daemon.interface.files.load().map(|old| old.settings.address).unwrap_or_default();
        match daemon.interface.configure(&old, &daemon.settings) {
            // The link was working without whatever this is.
            Err(failure) if mode == Mode::Resumed => {
                daemon.log.set_level(&daemon.settings.log);
                tracing::warn!("{failure}");
            }
            other => other?,
        }
        let socket = daemon.interface.files.socket();
        daemon.server = Some(Server::bind(&socket).map_err(files::cannot("listen at", &socket))?);
        let detach =
            (mode == Mode::Background).then(|| start::prepare_to_detach(&daemon.interface.files));
        let detach = detach.transpose()?;
        if mode == Mode::Foreground {
            daemon.interface.set_up(true)?;
        }
        daemon.save()?;
        daemon.interface.keep()?;
        daemon.interface.refresh();
        daemon.spread_settings(now);
        if let Some(detach) = detach {
            detach();
        }
        Ok(daemon)
    }

    fn open_fabric(&mut self, now: Instant) -> Result<(), OpenError> {
        let waker = Arc::clone(&self.bell).into();
        self.running = Some(Running::start(&self.settings, &self.interface.tun, waker)?);
        (self.absence, self.has_address) = (None, true);
        // A new state machine tells the new workers of every neighbour.
        let link = Link::new(self.settings.config(), fastrand::u64(..));
        for (address, endpoint) in std::mem::replace(&mut self.link, link).neighbours() {
            // It passed the same checks before.
            let _ = self.link.set_neighbour(address, Some(endpoint), now);
        }
        Ok(())
    }

    /// Tells the state machine, the workers and the log of the current settings.
    pub(super) fn spread_settings(&mut self, now: Instant) {
        self.link.configure(self.settings.config(), now);
        self.log.set_level(&self.settings.log);
        let busy_poll = Duration::from_micros(self.settings.busy_poll.into());
        if let Some(running) = &self.running {
            running.engine.order_all(|| Order::Configure(self.interface.offloads, busy_poll));
        }
    }

    pub(super) fn save(&self) -> Result<(), Failure> {
        self.interface
            .files
            .save(&Saved::new(self.settings.clone(), self.link.neighbours().collect()))
    }

    pub(super) fn run(mut self) -> Result<(), Failure> {
        let _span = tracing::error_span!("link", name = %self.interface.info.name).entered();
        match &self.absence {
            Some(absence) => tracing::warn!("waiting: {absence}"),
            None if self.running.is_some() => self.announce(),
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
            End::Deleted(what) => {
                tracing::info!("stopping, as the {what} was deleted");
                self.interface.give_up();
            }
            End::Fault(alarm) => {
                tracing::warn!("starting anew: {alarm}");
                return Err(Launch::resume(&self.interface));
            }
        }
        self.close_connections();
        Ok(())
    }

    /// Why the link has no carrier, if it has none.
    pub(super) fn waiting_for(&self) -> Option<String> {
        match &self.running {
            None => self.absence.clone(),
            Some(_) if !self.has_address => {
                Some(OpenError::NotLocal(self.settings.local).to_string())
            }
            Some(running) if running.engine.carrier => None,
            Some(_) => Some("the RDMA device's port is down; see `rdma link`".into()),
        }
    }

    fn announce(&self) {
        let Settings { fabric, .. } = &self.settings;
        tracing::info!("listening at {} on {fabric}", self.settings.endpoint());
    }

    fn turn(&mut self, now: Instant) -> Result<(), End> {
        self.bell.silence();
        if (&self.signals).read(&mut [0; 16]).is_ok() {
            return Err(End::Signal);
        }
        self.follow_kernel(now)?;
        if self.next_patrol <= now {
            self.patrol(now)?;
        }
        self.drive(now)?;
        if let Some(mut server) = self.server.take() {
            server.serve(now, |request| self.answer(request, now));
            self.server = Some(server);
        }
        self.drive(now)?;
        if !self.is_halting() {
            self.server.iter_mut().for_each(Server::flush);
        }
        Ok(())
    }

    /// Runs the engine, and keeps the carrier and the state machine in step with it.
    fn drive(&mut self, now: Instant) -> Result<(), Alarm> {
        loop {
            self.link.set_up(self.interface.info.is_up() && self.carrier == Some(true), now);
            match &mut self.running {
                Some(running) => running.engine.turn(&mut self.link, now)?,
                None => while self.link.action().is_some() {},
            }
            let carrier =
                self.has_address && self.running.as_ref().is_some_and(|it| it.engine.carrier);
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
        }
    }

    fn follow_kernel(&mut self, now: Instant) -> Result<(), End> {
        let underlay = self.underlay.deleted(self.settings.local);
        // An RDMA listener stays with the device that had the address, wherever that comes back.
        if underlay.it
            && self.running.as_ref().is_some_and(|it| it.engine.fabric.device().is_some())
        {
            return Err(End::Fault(Alarm::AddressLost));
        }
        if underlay.anything {
            // The kernel announces a change of address before it takes effect.
            self.address_checks = 2;
            self.next_patrol = self.next_patrol.min(now + PATROL);
        }
        let heard = self.interface.monitor.went_down(self.interface.files.index);
        if !heard.anything {
            return Ok(());
        }
        if !self.interface.refresh() {
            return Err(End::Deleted("device"));
        }
        let mut outcome = Ok(());
        let resized = self.settings.mtu != self.interface.info.mtu;
        if resized {
            self.settings.mtu = self.interface.info.mtu;
            self.spread_settings(now);
            outcome = self.save();
        }
        if heard.it || heard.gap || resized {
            // Going down erases a device's IPv6 addresses, and so does a small MTU.
            let erased = self.settings.possible_addresses().filter(|net| net.addr().is_ipv6());
            outcome = outcome.and(self.interface.add_addresses(erased));
        }
        outcome.unwrap_or_else(|failure| tracing::warn!("{failure}"));
        Ok(())
    }

    fn patrol(&mut self, now: Instant) -> Result<(), End> {
        let is_waiting = self.running.is_none() || self.address_checks > 1;
        self.next_patrol = now + if is_waiting { PATROL } else { QUIET_PATROL };
        if self.interface.namespace.is_abandoned() {
            return Err(End::Deleted("namespace"));
        }
        if self.address_checks > 0 {
            self.address_checks -= 1;
            self.has_address =
                !matches!(check_local(self.settings.local), Err(OpenError::NotLocal(_)));
        }
        if self.running.is_none() {
            match self.open_fabric(now).map_err(|error| error.to_string()) {
                Ok(()) => {
                    self.spread_settings(now);
                    self.announce();
                }
                Err(absence) if self.absence.as_ref() == Some(&absence) => {}
                Err(absence) => tracing::warn!("waiting: {}", self.absence.insert(absence)),
            }
        }
        Ok(())
    }

    fn is_halting(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.engine.is_halting())
    }

    /// Sleeps until there is something to do, and no later than `limit`.
    fn sleep(&self, limit: Option<Instant>) {
        let now = Instant::now();
        let engine = self.running.as_ref().map(|running| &running.engine);
        let mut descriptors = engine.map(|engine| engine.fabric.descriptors()).unwrap_or_default();
        descriptors.push(self.bell.as_fd());
        let mut deadlines = vec![limit, engine.and_then(|engine| engine.deadline(&self.link, now))];
        let mut sources = Vec::new();
        if let Some(server) = &self.server {
            descriptors.extend([
                self.signals.as_fd(),
                self.underlay.as_fd(),
                self.interface.monitor.as_fd(),
            ]);
            sources.extend(server.sources(!self.is_halting()));
            let patrols = engine.is_none()
                || self.address_checks > 0
                || self.interface.namespace.is_anchored();
            deadlines.extend([server.deadline(), patrols.then_some(self.next_patrol)]);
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
        self.link.set_up(false, Instant::now());
        while let Some(Running { engine, .. }) = &mut self.running {
            self.bell.silence();
            let now = Instant::now();
            let lost = matches!(engine.turn(&mut self.link, now), Err(Alarm::FabricLost));
            if lost
                || now >= deadline
                || (engine.closing() == 0 && self.link.connections() == (0, 0))
            {
                break;
            }
            self.sleep(Some(deadline));
        }
    }
}

/// A socket that is readable once a signal has asked the daemon to stop.
fn signals() -> std::io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    // A link does not end with the terminal that started it.
    signal_hook::flag::register(SIGHUP, Arc::default())?;
    Ok(reader)
}
