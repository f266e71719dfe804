//! A rail's thread, and the messages that it exchanges with the control thread.
//!
//! The thread opens the fabric, and opens, halts and tears down connections on it. On hardware each
//! of those calls is a firmware command that can take milliseconds, which is too long for the
//! control thread.

use std::net::SocketAddr;
use std::sync::mpsc::{self, TryRecvError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::teardown::{Finished, Reaped, Teardown};
use super::{
    Adapter, Attachment, ConnId, ConnectionParams, Fabric, FabricEvent, FabricOpener, Fault,
    LaneId, OpenError, OpenedFabric, Queue, RailConfig, Reaper, SharedBuffer,
};
use crate::ring::Killed;
use crate::util::mailbox::MailboxSender;
use crate::util::timers::{Deadlines, earliest};

/// The most commands in one turn, so that commands cannot starve the fabric's events.
const COMMANDS_PER_TURN: usize = 32;
/// The most events that the control thread may leave unacknowledged. Further events wait in the
/// kernel.
const EVENT_WINDOW: usize = 256;
/// How long to wait for a halted connection to report its last receive. Some providers never report
/// it.
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// A command from the control thread to a rail's thread. Commands run in the order sent.
pub(crate) enum RailCommand<Q: Queue> {
    /// Open the fabric. The answer is [`RailReport::Started`] or [`RailReport::NotStarted`].
    Start(RailConfig),
    /// Close the fabric, and the queues that the workers have returned. The answer is
    /// [`RailReport::Stopped`].
    Stop(Vec<Q>),
    Connect {
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        params: ConnectionParams,
    },
    /// Create an inbound connection's QP. The answer is [`RailReport::Prepared`], or
    /// [`FabricEvent::Failed`].
    Prepare {
        id: ConnId,
        reply: Vec<u8>,
        params: ConnectionParams,
    },
    /// Accept an inbound connection, whose worker is ready for it.
    Accept(ConnId),
    /// The worker has received a flight on this inbound connection.
    Confirm(ConnId),
    Reject {
        id: ConnId,
        reply: Vec<u8>,
    },
    /// Halt an inbound connection.
    Halt(ConnId),
    /// Destroy a connection that has no ring. With `None`, the fabric still holds the connection.
    Destroy(ConnId, Option<Q::Connection>),
    /// Take a killed ring through the remaining steps of its teardown.
    DestroyRing(LaneId, Killed<Q::Connection, SharedBuffer>),
    /// The control thread has handled this many more of the fabric's events.
    Acknowledge(usize),
}

/// A report from a rail's thread to the control thread.
pub(crate) enum RailReport<Q: Queue> {
    Started {
        adapter: Option<Adapter>,
        port_is_up: bool,
        queues: Vec<Attachment<Q>>,
    },
    NotStarted(OpenError),
    Stopped,
    /// An inbound connection is ready to be handed to the worker of `queue`.
    Prepared {
        id: ConnId,
        queue: usize,
        inbound: Q::InboundHandle,
    },
    /// An event from the fabric. When an outbound connection is established, the connection itself
    /// comes with the event.
    Event(FabricEvent, Option<Q::Connection>),
    /// How many [`RailCommand::Halt`]s and [`RailCommand::DestroyRing`]s have halted their QP, in
    /// total.
    Halted(u64),
    /// The teardown of a ring or connection is complete.
    Destroyed(Reaped),
    /// A QP was destroyed before all of its completions had been polled.
    DestroyedUndrained,
    /// The process holds an RDMA device that is being removed, and cannot close it.
    DeviceHeld,
}

/// The state of a rail's thread: its fabric, and the teardowns in progress on that fabric.
pub struct RailThread<O: FabricOpener> {
    opener: O,
    fabric: Option<O::Fabric>,
    /// Whether the fabric has lost its device, after which no more events are read from it.
    is_lost: bool,
    teardown: Teardown<<O::Fabric as Fabric>::Connection>,
    /// The inbound connections that are halted, but have not reported their last receive yet.
    unflushed: Deadlines<ConnId>,
    commands: mpsc::Receiver<RailCommand<O::Queue>>,
    commands_are_left: bool,
    reports: MailboxSender<RailReport<O::Queue>>,
    /// How many events the control thread has been sent and has not acknowledged.
    unacknowledged: usize,
    /// How many commands to halt a QP have arrived, and how many have been reported as done.
    halts: u64,
    halts_confirmed: u64,
}

impl<O: FabricOpener> RailThread<O> {
    pub(crate) fn new(
        opener: O,
        reaper: Box<dyn Reaper>,
        commands: mpsc::Receiver<RailCommand<O::Queue>>,
        reports: MailboxSender<RailReport<O::Queue>>,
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
            reports,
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
                Ok(command) => self.run_command(command, now),
                Err(TryRecvError::Disconnected) => return false,
                Err(TryRecvError::Empty) => {
                    self.commands_are_left = false;
                    break;
                }
            }
        }
        self.forward_events();
        while let Some(id) = self.unflushed.pop_due(now) {
            self.report_event(FabricEvent::Flushed(id), None);
        }
        self.teardown.advance(now);
        if self.halts_confirmed < self.halts && !self.teardown.is_halting() {
            self.halts_confirmed = self.halts;
            self.reports.send(RailReport::Halted(self.halts));
        }
        while let Some(Finished { reaped, was_drained }) = self.teardown.next_finished(now) {
            if !was_drained {
                self.reports.send(RailReport::DestroyedUndrained);
            }
            self.reports.send(RailReport::Destroyed(reaped));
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
        earliest([
            self.commands_are_left.then_some(now),
            self.unflushed.next(),
            self.teardown.deadline(now),
            fabric,
        ])
    }

    pub(crate) fn report_held_device(&self) {
        self.reports.send(RailReport::DeviceHeld);
    }

    fn run_command(&mut self, command: RailCommand<O::Queue>, now: Instant) {
        match command {
            RailCommand::Start(site) => self.start(&site),
            RailCommand::Stop(queues) => {
                drop(queues);
                self.fabric = None;
                self.reports.send(RailReport::Stopped);
            }
            RailCommand::Connect { id, to, request, params } => {
                self.call_fabric(id, |fabric| fabric.connect(id, to, request, params));
            }
            RailCommand::Prepare { id, reply, params } => {
                if let Some(inbound) =
                    self.call_fabric(id, |fabric| fabric.prepare(id, reply, params))
                {
                    self.reports.send(RailReport::Prepared { id, queue: params.queue, inbound });
                }
            }
            RailCommand::Accept(id) => {
                self.call_fabric(id, |fabric| fabric.accept(id));
            }
            RailCommand::Confirm(id) => {
                if let Some(fabric) = &mut self.fabric {
                    fabric.confirm(id);
                }
            }
            RailCommand::Reject { id, reply } => {
                if let Some(fabric) = &mut self.fabric {
                    fabric.reject(id, &reply);
                }
            }
            RailCommand::Halt(id) => {
                self.halts += 1;
                if let Some(fabric) = &mut self.fabric {
                    fabric.halt(id);
                }
                self.unflushed.set(id, now + FLUSH_WAIT);
            }
            RailCommand::Destroy(id, given) => {
                self.unflushed.cancel(id);
                match given.or_else(|| self.fabric.as_mut()?.take(id)) {
                    Some(connection) => self.teardown.connection(id, connection, now),
                    None => self.reports.send(RailReport::Destroyed(Reaped::Connection(id))),
                }
            }
            RailCommand::DestroyRing(lane, killed) => {
                self.halts += 1;
                self.teardown.ring(lane, killed, now);
            }
            RailCommand::Acknowledge(events) => self.unacknowledged -= events,
        }
    }

    fn start(&mut self, site: &RailConfig) {
        match self.opener.open(site) {
            Ok(OpenedFabric { fabric, adapter, port_is_up, queues }) => {
                self.fabric = Some(fabric);
                self.is_lost = false;
                self.reports.send(RailReport::Started { adapter, port_is_up, queues });
            }
            Err(error) => self.reports.send(RailReport::NotStarted(error)),
        }
    }

    /// Makes a call on the fabric for one connection. An error is reported as
    /// [`FabricEvent::Failed`].
    fn call_fabric<T>(
        &mut self,
        id: ConnId,
        call: impl FnOnce(&mut O::Fabric) -> Result<T, Fault>,
    ) -> Option<T> {
        let outcome = self.fabric.as_mut().ok_or(Fault::Unreachable).and_then(call);
        outcome.map_err(|fault| self.report_event(FabricEvent::Failed(id, fault), None)).ok()
    }

    fn report_event(
        &mut self,
        event: FabricEvent,
        connection: Option<<O::Fabric as Fabric>::Connection>,
    ) {
        self.unacknowledged += 1;
        self.reports.send(RailReport::Event(event, connection));
    }

    fn forward_events(&mut self) {
        while self.watched_fabric().is_some()
            && let Some(fabric) = &mut self.fabric
            && let Some(event) = fabric.event()
        {
            let connection = match event {
                FabricEvent::Established(id, ..) if !id.is_inbound() => fabric.take(id),
                _ => None,
            };
            self.is_lost = matches!(event, FabricEvent::DeviceLost);
            self.report_event(event, connection);
        }
    }
}
