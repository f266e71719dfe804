//! The control thread's handles to the workers: their mailboxes, ring tables and counters.

use std::sync::{Arc, mpsc};
use std::task::Waker;

use rustc_hash::FxHashMap;

use crate::rail::{Attachment, ConnId, LaneId, PeerId, Queue, RailId, SharedBuffer};
use crate::ring::{self, Keeper, Killed, Ledger, Progress, RingId};
use crate::util::mailbox::{MailboxSender, mailbox};
use crate::worker::{
    Counters, Device, Forwarding, Order, Report, SendBuffers, Worker, WorkerCommand,
};

/// The peer that a ring sends to, and the connection that it sends on.
pub(super) struct RingOwner {
    pub peer: PeerId,
    pub connection: ConnId,
}

struct WorkerHandle<Q: Queue> {
    keeper: Keeper<Q::Connection, SharedBuffer>,
    /// The owner of each live ring.
    owners: FxHashMap<RingId, RingOwner>,
    mail: MailboxSender<WorkerCommand<Q>>,
    counters: Arc<Counters>,
}

/// All workers of a link. They stop when this is dropped.
pub struct Workers<Q: Queue> {
    handles: Vec<WorkerHandle<Q>>,
    report_sender: MailboxSender<(usize, Report<Q>)>,
    reports: mpsc::Receiver<(usize, Report<Q>)>,
    max_rings: u16,
}

impl<Q: Queue> Workers<Q> {
    /// Creates an empty set of workers. `waker` is woken for each report. A worker can have up to
    /// `max_rings` rings, including those that are being destroyed.
    pub fn new(max_rings: u16, waker: Waker) -> Self {
        let (report_sender, reports) = mailbox(waker);
        Self { handles: Vec::new(), report_sender, reports, max_rings }
    }

    /// Creates the next worker, which the caller must run. `waker` is woken for each order to it.
    pub fn add<D: Device>(
        &mut self,
        device: (D, Forwarding),
        buffers: SendBuffers,
        waker: Waker,
    ) -> Worker<Q, D> {
        let (keeper, driver) = ring::table(self.max_rings);
        let (mail, inbox) = mailbox(waker);
        let worker =
            Worker::new(self.count(), device, buffers, driver, inbox, self.report_sender.clone());
        let counters = worker.counters();
        self.handles.push(WorkerHandle { keeper, owners: FxHashMap::default(), mail, counters });
        worker
    }

    /// Gives every worker an order.
    pub fn order_all(&self, order: impl Fn() -> Order) {
        for handle in &self.handles {
            handle.mail.send(WorkerCommand::Order(order()));
        }
    }

    /// The cursors of a ring, if it is alive.
    pub fn progress(&self, queue: usize, ring: RingId) -> Option<Progress> {
        self.handles.get(queue)?.keeper.progress(ring)
    }

    /// Each worker's slot accounting and counters.
    pub fn accounting(&self) -> impl Iterator<Item = (Ledger, &Counters)> {
        self.handles.iter().map(|handle| (handle.keeper.ledger(), &*handle.counters))
    }

    pub(super) fn count(&self) -> usize {
        self.handles.len()
    }

    pub(super) fn max_rings(&self) -> usize {
        self.max_rings.into()
    }

    /// The next report, with the number of its worker.
    pub(super) fn report(&self) -> Option<(usize, Report<Q>)> {
        self.reports.try_recv().ok()
    }

    pub(super) fn order(&self, queue: usize, order: Order) {
        if let Some(handle) = self.handles.get(queue) {
            handle.mail.send(WorkerCommand::Order(order));
        }
    }

    pub(super) fn attach(&self, rail: RailId, queues: Vec<Attachment<Q>>) {
        for (handle, queue) in self.handles.iter().zip(queues) {
            handle.mail.send(WorkerCommand::Attach(rail, Box::new(queue)));
        }
    }

    pub(super) fn add_inbound(&self, queue: usize, id: ConnId, inbound: Q::InboundHandle) {
        if let Some(handle) = self.handles.get(queue) {
            handle.mail.send(WorkerCommand::InboundCreated(id, inbound));
        }
    }

    pub(super) fn detach(&self, rail: RailId) {
        for handle in &self.handles {
            handle.mail.send(WorkerCommand::Detach(rail));
        }
    }

    /// Opens a ring on a connection. Returns the connection as the error if the worker's table is
    /// full.
    pub(super) fn open_ring(
        &mut self,
        lane: LaneId,
        id: ConnId,
        connection: Q::Connection,
        depth: u16,
    ) -> Result<RingId, Q::Connection> {
        let Some(handle) = self.handles.get_mut(lane.queue) else { return Err(connection) };
        let ring = handle.keeper.open(connection, depth)?;
        handle.owners.insert(ring, RingOwner { peer: lane.peer, connection: id });
        Ok(ring)
    }

    /// Kills a ring. Returns `None` if its worker has killed it already.
    pub(super) fn kill(
        &self,
        queue: usize,
        ring: RingId,
    ) -> Option<Killed<Q::Connection, SharedBuffer>> {
        self.handles.get(queue)?.keeper.kill(ring)
    }

    /// Forgets a ring that was killed, and returns its owner.
    pub(super) fn forget(&mut self, queue: usize, ring: RingId) -> RingOwner {
        let owner = self.handles.get_mut(queue).and_then(|handle| {
            handle.owners.shrink_to(4 * handle.owners.len());
            handle.owners.remove(&ring)
        });
        owner.unwrap_or(RingOwner { peer: PeerId(0), connection: ConnId(0) })
    }
}

impl<Q: Queue> Drop for Workers<Q> {
    fn drop(&mut self) {
        for handle in &self.handles {
            handle.mail.send(WorkerCommand::Stop);
        }
    }
}
