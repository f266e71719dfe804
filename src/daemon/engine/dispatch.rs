//! Passes the state machine's actions to the workers and the rails, and passes their reports back
//! to it. This code never blocks, and works on any fabric.

use std::task::Waker;
use std::time::Instant;

use super::workers::{RingOwner, Workers};
use crate::control::{Action, Link};
use crate::rail::{
    ConnId, FabricEvent, FabricOpener, Fault, LaneId, LinkConditions, NextStep, Queue, Rail,
    RailCommand, RailId, RailReport, RailThread, Reaped, Reaper, SharedBuffer,
};
use crate::ring::Killed;
use crate::util::mailbox::mailbox;
use crate::util::timers::earliest;
use crate::worker::{Order, Report};

/// The most reports that one turn takes from the workers, and the most that it takes from all rails
/// together. The limit keeps a flood of reports from starving other work.
const MESSAGES_PER_TURN: usize = 128;

/// Why an engine cannot continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    /// The network device has been deleted.
    #[error("the device is gone")]
    DeviceGone,
    /// The RDMA device is being removed, and only the end of this process can close it.
    #[error("the last RDMA device is being removed")]
    RdmaDeviceHeld,
    /// A rail cannot be stopped.
    #[error("the connections on the old RDMA device cannot be destroyed")]
    Undestroyable,
}

/// A link's workers and its rails.
pub struct Engine<Q: Queue> {
    workers: Workers<Q>,
    /// Indexed by [`RailId`]. A rail that is not needed any more stays here, without a
    /// configuration.
    rails: Vec<Rail<Q>>,
    waker: Waker,
    /// The outbound connection whose [`FabricEvent::Established`] is being handled.
    established: Option<(ConnId, Q::Connection)>,
    /// Whether the link is administratively up.
    is_up: bool,
    messages_are_left: bool,
}

impl<Q: Queue> Engine<Q> {
    /// Creates an engine with no rails. `waker` is woken when the engine needs a turn.
    pub fn new(workers: Workers<Q>, waker: Waker) -> Self {
        let rails = Vec::new();
        Self { workers, rails, waker, established: None, is_up: false, messages_are_left: false }
    }

    /// The id that the next rail will get, or `None` if there is no room for another.
    pub fn next_rail_id(&self) -> Option<RailId> {
        RailId::all().nth(self.rails.len())
    }

    /// Adds a rail that has no configuration yet.
    ///
    /// `run` must start a thread that drives the given [`RailThread`]. `waker` is woken when that
    /// thread needs a turn.
    pub fn add_rail<O: FabricOpener<Queue = Q>, T, E>(
        &mut self,
        (opener, reaper, waker): (O, Box<dyn Reaper>, Waker),
        run: impl FnOnce(RailThread<O>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (report_sender, reports) = mailbox(self.waker.clone());
        let (command_sender, commands) = mailbox(waker.clone());
        let thread = run(RailThread::new(opener, reaper, commands, report_sender, waker))?;
        self.rails.push(Rail::new(command_sender, reports));
        Ok(thread)
    }

    /// The workers.
    pub fn workers(&self) -> &Workers<Q> {
        &self.workers
    }

    /// The rails.
    pub fn rails(&self) -> impl Iterator<Item = (RailId, &Rail<Q>)> + Clone {
        RailId::all().zip(&self.rails)
    }

    /// The rail with this id.
    pub fn rail(&self, id: RailId) -> Option<&Rail<Q>> {
        self.rails.get(id.index())
    }

    /// Starts, stops or moves a rail. The caller must run [`Self::turn`] afterwards.
    pub fn change_rail(&mut self, id: RailId, change: impl FnOnce(&mut Rail<Q>)) {
        if let Some(rail) = self.rails.get_mut(id.index()) {
            change(rail);
        }
    }

    /// How many rings and connections are being destroyed.
    pub fn closing(&self) -> usize {
        self.rails.iter().map(Rail::closing).sum()
    }

    /// Sets the link administratively up or down. It is operationally up only while a rail has
    /// carrier too.
    pub fn set_up(&mut self, link: &mut Link, is_up: bool, now: Instant) {
        self.is_up = is_up;
        self.sync_rail_states(link, now);
    }

    /// Handles a bounded number of reports, runs the state machine's timers, and carries out its
    /// actions.
    pub fn turn(&mut self, link: &mut Link, now: Instant) -> Result<(), EngineError> {
        self.sync_rail_states(link, now);
        let mut reports = 0;
        while reports < MESSAGES_PER_TURN
            && let Some((queue, report)) = self.workers.report()
        {
            reports += 1;
            self.handle_worker_report(link, queue, report, now)?;
            self.sync_rail_states(link, now);
        }
        self.messages_are_left = reports == MESSAGES_PER_TURN;
        for id in self.rail_ids() {
            self.messages_are_left |= self.read_rail_reports(link, id, now)?;
        }
        link.advance(now);
        self.run_actions(link, now);
        for id in self.rail_ids() {
            self.advance_rail(link, id, now)?;
        }
        Ok(())
    }

    /// When the next turn is due, if nothing wakes the engine earlier.
    pub fn deadline(&self, link: &Link, now: Instant) -> Option<Instant> {
        let rails =
            self.rails.iter().filter_map(|rail| rail.deadline(self.has_carrier(), now)).min();
        earliest([self.messages_are_left.then_some(now), rails, link.deadline()])
    }

    fn has_carrier(&self) -> bool {
        self.rails.iter().any(Rail::has_carrier)
    }

    fn rail_ids(&self) -> impl Iterator<Item = RailId> + use<Q> {
        RailId::all().take(self.rails.len())
    }

    fn command(&self, id: RailId, command: RailCommand<Q>) {
        if let Some(rail) = self.rail(id) {
            rail.send(command);
        }
    }

    /// Handles a rail's quota of reports for one turn. Returns true if more may be waiting.
    fn read_rail_reports(
        &mut self,
        link: &mut Link,
        id: RailId,
        now: Instant,
    ) -> Result<bool, EngineError> {
        let most = MESSAGES_PER_TURN / self.rails.len().max(1);
        let mut count = 0;
        let mut events = 0;
        while count < most
            && let Some(item) = self.rail(id).and_then(Rail::next_report)
        {
            count += 1;
            events += usize::from(matches!(item, RailReport::Event(..)));
            self.handle_rail_report(link, id, item, now)?;
            self.sync_rail_states(link, now);
        }
        if events > 0 {
            self.command(id, RailCommand::Acknowledge(events));
        }
        Ok(count == most)
    }

    /// Tells the link the state of its rails, and carries out the resulting actions.
    fn sync_rail_states(&mut self, link: &mut Link, now: Instant) {
        for (id, rail) in self.rails() {
            link.set_rail(id, rail.info(), now);
        }
        link.set_up(self.is_up && self.has_carrier(), now);
        self.run_actions(link, now);
    }

    fn advance_rail(
        &mut self,
        link: &mut Link,
        id: RailId,
        now: Instant,
    ) -> Result<(), EngineError> {
        if self.rail(id).is_some_and(Rail::has_begun_to_close) {
            link.abandon_handshakes(id, now);
            self.run_actions(link, now);
        }
        let conditions = LinkConditions {
            is_in_use: link.has_connections_on(id),
            has_carrier: self.has_carrier(),
            workers: self.workers.count(),
        };
        let Some(rail) = self.rails.get_mut(id.index()) else { return Ok(()) };
        match rail.advance(conditions, now) {
            NextStep::Nothing => {}
            NextStep::DetachQueues => self.workers.detach(id),
            NextStep::NewProcess => return Err(EngineError::Undestroyable),
        }
        Ok(())
    }

    fn handle_worker_report(
        &mut self,
        link: &mut Link,
        queue: usize,
        report: Report<Q>,
        now: Instant,
    ) -> Result<(), EngineError> {
        match report {
            Report::RingWanted(peer) => link.connection_wanted(LaneId { peer, queue }, now),
            Report::Flight(id, flight) => {
                if id.is_inbound() {
                    self.command(id.rail(), RailCommand::Confirm(id));
                }
                link.flight_received(id, &flight, now);
            }
            Report::MoreRingsWanted(peer, shortage) => {
                link.more_rings_wanted(LaneId { peer, queue }, shortage, now);
            }
            Report::Silence(peer, ring, is_silent) => {
                link.ring_silence(LaneId { peer, queue }, ring, is_silent, now);
            }
            Report::Unresolved(address) => link.resolve_address(address, now),
            Report::LinkLocalSource(peer, address) => {
                link.link_local_source_seen(peer, address, now);
            }
            Report::Killed(killed, fault) => {
                let connection = self.destroy_ring(queue, killed);
                link.ring_died(connection, fault, now);
            }
            Report::Ready(id) => self.command(id.rail(), RailCommand::Accept(id)),
            Report::Ended(id, goodbye) => link.inbound_ended(id, goodbye, now),
            Report::Drained(id) => link.inbound_drained(id),
            Report::Leaking(rail) => link.receive_queue_leaking(rail, queue, now),
            Report::Rebuilt(rail) => link.receive_queue_rebuilt(rail, queue),
            Report::DeviceGone => return Err(EngineError::DeviceGone),
            Report::Broken(id, error) => {
                tracing::warn!("a worker's queue has failed, so its rail is restarting: {error}");
                self.change_rail(id, |rail| rail.fail(now));
            }
            Report::Detached(id, queue) => {
                self.change_rail(id, |rail| rail.detached(queue.map(|queue| *queue)));
            }
        }
        Ok(())
    }

    fn handle_rail_report(
        &mut self,
        link: &mut Link,
        from: RailId,
        rail_report: RailReport<Q>,
        now: Instant,
    ) -> Result<(), EngineError> {
        let Some(rail) = self.rails.get_mut(from.index()) else { return Ok(()) };
        match rail_report {
            RailReport::Started { adapter, port_is_up, queues } => {
                let own = queues.first().and_then(|queue| queue.rail_buffers.own);
                link.limit_inbound(from, own.map(|own| own.connections.into()));
                self.workers.attach(from, queues);
                rail.started(adapter, port_is_up);
            }
            RailReport::NotStarted(error) => rail.not_started(error, now),
            RailReport::Stopped => rail.stopped(),
            RailReport::Prepared { id, queue, inbound } => {
                self.workers.add_inbound(queue, id, inbound);
            }
            RailReport::Event(FabricEvent::Carrier(is_up), _) => rail.set_port(is_up),
            RailReport::Event(FabricEvent::DeviceLost, _) => {
                let name = rail.adapter().map_or("", |adapter| &adapter.device);
                tracing::warn!(device = name, "the RDMA device is gone or has failed");
                rail.fail(now);
            }
            // Ignore the request. Its connection is closed when the fabric stops.
            RailReport::Event(FabricEvent::Arrived(_) | FabricEvent::Request(..), _)
                if !rail.is_running() => {}
            RailReport::Event(event, connection) => {
                self.handle_fabric_event(link, event, connection, now);
            }
            RailReport::Halted(count) => {
                rail.halted(count);
                self.workers.order_all(|| Order::Poll);
            }
            RailReport::Destroyed(Reaped::Ring(lane, buffers)) => {
                rail.destroyed(now);
                self.workers.order(lane.queue, Order::Reclaimed(buffers));
            }
            RailReport::Destroyed(Reaped::Connection(id)) => {
                rail.destroyed(now);
                link.connection_destroyed(id, now);
            }
            RailReport::DestroyedUndrained => {
                rail.count_undrained();
                self.workers.order_all(|| Order::Reclaim);
            }
            RailReport::DeviceHeld => return Err(EngineError::RdmaDeviceHeld),
        }
        Ok(())
    }

    fn handle_fabric_event(
        &mut self,
        link: &mut Link,
        event: FabricEvent,
        connection: Option<Q::Connection>,
        now: Instant,
    ) {
        let FabricEvent::Established(id, ..) = event else { return link.handle_event(event, now) };
        self.established = connection.map(|connection| (id, connection));
        link.handle_event(event, now);
        self.run_actions(link, now);
        // No ring has taken the connection, so the link abandoned it while the event was in
        // transit.
        if self.established.is_some() {
            self.destroy(id);
        }
    }

    fn run_actions(&mut self, link: &mut Link, now: Instant) {
        while let Some(action) = link.next_action() {
            match action {
                Action::Connect(id, ..) if self.has_too_many_teardowns(id.rail()) => {
                    link.handle_event(FabricEvent::Failed(id, Fault::Limit), now);
                }
                Action::Connect(id, to, request, params) => {
                    self.command(id.rail(), RailCommand::Connect { id, to, request, params });
                }
                Action::Accept(id, reply, params) => {
                    self.command(id.rail(), RailCommand::Prepare { id, reply, params });
                }
                Action::Reject(id, reply) => {
                    self.command(id.rail(), RailCommand::Reject { id, reply });
                }
                Action::Open(id, lane, depth) => self.open_ring(link, id, lane, depth, now),
                Action::Kill(queue, ring) => {
                    if let Some(killed) = self.workers.kill(queue, ring) {
                        self.destroy_ring(queue, killed);
                    }
                }
                Action::Halt(id) => self.change_rail(id.rail(), |rail| rail.halt(id)),
                Action::Destroy(id) => self.destroy(id),
                Action::Order(queue, order) => self.workers.order(queue, order),
            }
        }
    }

    /// Whether a rail has so many teardowns in progress that it may not open another connection.
    fn has_too_many_teardowns(&self, id: RailId) -> bool {
        self.rail(id).is_none_or(|rail| rail.closing() >= self.workers.max_rings())
    }

    fn take_established(&mut self, id: ConnId) -> Option<Q::Connection> {
        self.established.take_if(|(held, _)| *held == id).map(|(_, connection)| connection)
    }

    fn open_ring(&mut self, link: &mut Link, id: ConnId, lane: LaneId, depth: u16, now: Instant) {
        let connection = self.take_established(id);
        let ring = match connection.map(|it| self.workers.open_ring(lane, id, it, depth)) {
            Some(Ok(ring)) => Some(ring),
            Some(Err(connection)) => {
                self.established = Some((id, connection));
                None
            }
            None => None,
        };
        link.ring_opened(id, ring, now);
    }

    /// Starts the teardown of a connection that has no ring.
    fn destroy(&mut self, id: ConnId) {
        let connection = self.take_established(id);
        self.change_rail(id.rail(), |rail| rail.destroy(id, connection));
    }

    /// Hands a killed ring to its rail for teardown, and returns the ring's connection.
    fn destroy_ring(
        &mut self,
        queue: usize,
        killed: Killed<Q::Connection, SharedBuffer>,
    ) -> ConnId {
        let RingOwner { peer, connection } = self.workers.forget(queue, killed.id());
        self.workers.order(queue, Order::Killed(peer, killed.id()));
        self.change_rail(connection.rail(), |rail| {
            rail.destroy_ring(LaneId { peer, queue }, killed);
        });
        connection
    }
}
