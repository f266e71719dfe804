//! The work of a rail's thread: it opens the fabric, and makes and halts connections on it.
//!
//! On hardware each of those calls is a firmware command of up to milliseconds, which is why they
//! are not the control thread's.

use std::sync::mpsc::{self, TryRecvError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Reaper;
use super::Site;
use super::messages::{Command, Destroyed, News};
use super::teardown::steps::Teardown;
use super::{Adapter, Attachment, ConnId, Event, Fabric, Fault, OpenError, Queue};
use crate::util::deadlines::Deadlines;
use crate::util::mailbox::Post;

/// The most commands in one turn, so that commands cannot starve the fabric's events.
const COMMANDS_PER_TURN: usize = 32;
/// The most events that the control thread may leave unacknowledged. Further events wait in the
/// kernel.
const EVENT_WINDOW: usize = 256;
/// How long to wait for a halted connection to report its last receive. Some providers never report
/// it.
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// Opens one rail's fabric, each time the rail starts.
pub trait Opener {
    /// The fabric that it opens.
    type Fabric: Fabric;
    /// A worker's side of that fabric.
    type Queue: Queue<
            Connection = <Self::Fabric as Fabric>::Connection,
            Inlet = <Self::Fabric as Fabric>::Inlet,
        >;

    /// Opens the fabric. This may block for a long time.
    fn open(&mut self, site: &Site) -> Result<Opened<Self::Fabric, Self::Queue>, OpenError>;
}

/// A fabric that has just been opened.
pub struct Opened<F, Q> {
    /// The fabric.
    pub fabric: F,
    /// The RDMA device, if the fabric has one.
    pub adapter: Option<Adapter>,
    /// Whether the RDMA device's port is up.
    pub port_is_up: bool,
    /// A queue and its buffers for each worker.
    pub queues: Vec<Attachment<Q>>,
}

/// The state of a rail's thread: its fabric, and the teardowns in progress on that fabric.
pub struct Connector<O: Opener> {
    opener: O,
    fabric: Option<O::Fabric>,
    /// Whether the fabric has lost its device, after which no more events are read from it.
    is_lost: bool,
    teardown: Teardown<<O::Fabric as Fabric>::Connection>,
    /// The inbound connections that are halted, but have not reported their last receive yet.
    unflushed: Deadlines<ConnId>,
    commands: mpsc::Receiver<Command<O::Queue>>,
    commands_are_left: bool,
    news: Post<News<O::Queue>>,
    /// How many events the control thread has been sent and has not acknowledged.
    unacknowledged: usize,
    /// How many commands to halt a QP have arrived, and how many have been reported as done.
    halts: u64,
    halts_confirmed: u64,
}

impl<O: Opener> Connector<O> {
    pub(crate) fn new(
        opener: O,
        reaper: Box<dyn Reaper>,
        commands: mpsc::Receiver<Command<O::Queue>>,
        news: Post<News<O::Queue>>,
        waker: Waker,
    ) -> Self {
        Self {
            opener,
            fabric: None,
            is_lost: false,
            teardown: Teardown::new(reaper, waker),
            unflushed: Deadlines::default(),
            commands,
            commands_are_left: false,
            news,
            unacknowledged: 0,
            halts: 0,
            halts_confirmed: 0,
        }
    }

    /// Runs pending commands, forwards events and advances teardowns. Returns false once the engine
    /// has been dropped.
    pub fn turn(&mut self, now: Instant) -> bool {
        self.commands_are_left = true;
        for _ in 0..COMMANDS_PER_TURN {
            match self.commands.try_recv() {
                Ok(command) => self.obey(command, now),
                Err(TryRecvError::Disconnected) => return false,
                Err(TryRecvError::Empty) => {
                    self.commands_are_left = false;
                    break;
                }
            }
        }
        self.pass_on_events();
        while let Some(id) = self.unflushed.pop_due(now) {
            self.announce(Event::Flushed(id), None);
        }
        self.teardown.advance(now);
        for leftovers in self.teardown.take_leftovers() {
            self.news.send(News::Leftovers(leftovers));
        }
        if self.halts_confirmed < self.halts && !self.teardown.is_halting() {
            self.halts_confirmed = self.halts;
            self.news.send(News::Halted(self.halts));
        }
        while let Some((destroyed, was_drained)) = self.teardown.destroyed(now) {
            if !was_drained {
                self.news.send(News::DestroyedUndrained);
            }
            self.news.send(News::Destroyed(destroyed));
        }
        true
    }

    /// The fabric, unless its events are not being read at the moment.
    pub fn watched_fabric(&self) -> Option<&O::Fabric> {
        self.fabric.as_ref().filter(|_| !self.is_lost && self.unacknowledged < EVENT_WINDOW)
    }

    /// When the next turn is due, if nothing wakes the thread earlier.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let fabric = self.watched_fabric().and_then(Fabric::deadline);
        let due = [
            self.commands_are_left.then_some(now),
            self.unflushed.next(),
            self.teardown.deadline(now),
            fabric,
        ];
        due.into_iter().flatten().min()
    }

    pub(crate) fn report_held_device(&self) {
        self.news.send(News::DeviceHeld);
    }

    fn obey(&mut self, command: Command<O::Queue>, now: Instant) {
        match command {
            Command::Start(site) => self.start(&site),
            Command::Stop(queues) => {
                drop(queues);
                self.fabric = None;
                self.news.send(News::Stopped);
            }
            Command::Connect { id, to, request, terms } => {
                self.attempt(id, |fabric| fabric.connect(id, to, request, terms));
            }
            Command::Prepare { id, reply, terms } => {
                if let Some(inlet) = self.attempt(id, |fabric| fabric.prepare(id, reply, terms)) {
                    self.news.send(News::Prepared(id, terms.queue, inlet));
                }
            }
            Command::Accept(id) => {
                self.attempt(id, |fabric| fabric.accept(id));
            }
            Command::Confirm(id) => {
                if let Some(fabric) = &mut self.fabric {
                    fabric.confirm(id);
                }
            }
            Command::Reject { id, reply } => {
                if let Some(fabric) = &mut self.fabric {
                    fabric.reject(id, &reply);
                }
            }
            Command::Halt(id) => {
                self.halts += 1;
                if let Some(fabric) = &mut self.fabric {
                    fabric.halt(id);
                }
                self.unflushed.set(id, now + FLUSH_WAIT);
            }
            Command::Destroy(id, given) => {
                self.unflushed.cancel(id);
                match given.or_else(|| self.fabric.as_mut()?.take(id)) {
                    Some(connection) => self.teardown.connection(id, connection, now),
                    None => self.news.send(News::Destroyed(Destroyed::Connection(id))),
                }
            }
            Command::DestroyRing(lane, killed) => {
                self.halts += 1;
                self.teardown.ring(lane, killed, now);
            }
            Command::Acknowledge(events) => self.unacknowledged -= events,
        }
    }

    fn start(&mut self, site: &Site) {
        match self.opener.open(site) {
            Ok(Opened { fabric, adapter, port_is_up, queues }) => {
                self.fabric = Some(fabric);
                self.is_lost = false;
                self.news.send(News::Started { adapter, port_is_up, queues });
            }
            Err(error) => self.news.send(News::NotStarted(error)),
        }
    }

    /// Makes a call on the fabric for one connection. An error is reported as
    /// [`FabricEvent::Failed`].
    fn attempt<T>(
        &mut self,
        id: ConnId,
        call: impl FnOnce(&mut O::Fabric) -> Result<T, Fault>,
    ) -> Option<T> {
        let outcome = self.fabric.as_mut().ok_or(Fault::Unreachable).and_then(call);
        outcome.map_err(|fault| self.announce(Event::Failed(id, fault), None)).ok()
    }

    fn announce(&mut self, event: Event, connection: Option<<O::Fabric as Fabric>::Connection>) {
        self.unacknowledged += 1;
        self.news.send(News::Event(event, connection));
    }

    fn pass_on_events(&mut self) {
        while self.watched_fabric().is_some()
            && let Some(fabric) = &mut self.fabric
            && let Some(event) = fabric.event()
        {
            let connection = match event {
                Event::Established(id, ..) if !id.is_inbound() => fabric.take(id),
                _ => None,
            };
            self.is_lost = matches!(event, Event::DeviceLost);
            self.announce(event, connection);
        }
    }
}
