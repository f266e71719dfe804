//! One round of a worker: poll, read the mail, complete, transmit.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::complaints::Complaints;
use super::receive::Receiver;
use super::transmit::Transmitter;
use super::{Counters, Device, Loss, Order, Report, Tuning, outlet};
use crate::fabric::{Completion, Completions, ConnId, Memory, Queue};
use crate::mail::Post;
use crate::pool::{Buffer, Pool, Region};
use crate::ring::Driver;
use crate::wire::{BUFFER_SIZE, Tag};

/// How soon a receive queue that refused buffers is tried again.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// All of a worker's buffers.
pub struct Buffers {
    /// What the fabric must register.
    pub memory: Memory,
    pool: Pool,
    landing: Buffer,
    receive: Vec<Buffer>,
}

impl Buffers {
    /// How many transmit buffers go with rings of `txring` slots: one to read into, and a pool of
    /// which a full ring takes a little over half. With the defaults, a queue then stays under 32 MiB.
    pub fn sends(txring: u16) -> u16 {
        (txring.saturating_mul(2) - txring / 8).max(16).saturating_add(1)
    }

    /// Maps the buffers for rings of these sizes.
    pub fn new(txring: u16, rxring: u16) -> io::Result<Self> {
        let sends = Self::sends(txring);
        let (transmit, mut pool) = Region::carve(sends.into(), BUFFER_SIZE)?;
        let (region, receive) = Region::carve(rxring.into(), BUFFER_SIZE)?;
        let landing = pool.pop().ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = Memory { transmit, receive: region, sends, receives: rxring };
        Ok(Self { memory, pool: Pool::new(pool), landing, receive })
    }
}

/// A worker's ties to the control thread.
pub(super) struct Shared<C> {
    index: usize,
    reports: Post<(usize, Report<C>)>,
    pub(super) counters: Arc<Counters>,
}

impl<C> Shared<C> {
    pub(super) fn report(&self, report: Report<C>) {
        self.reports.send((self.index, report));
    }
}

/// Work that must wait until every completion now in the queue has been handled.
enum AfterDrain {
    /// Their stale completions hold their credits until then.
    Restock(Vec<Buffer>),
    Forget(ConnId, Tag),
    Rebuild,
}

/// What came of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There may be more to do at once.
    Busy,
    /// Nothing is left until a packet, a completion, an order or this time comes.
    Idle(Option<Instant>),
    /// The worker has been told to stop, or cannot go on.
    Stop,
}

/// The state of one worker thread.
pub struct Worker<Q: Queue, D> {
    pub(super) queue: Q,
    pub(super) device: D,
    transmitter: Transmitter,
    pub(super) shared: Shared<Q::Connection>,
    pub(super) busy_poll: Duration,
    alert: bool,
    receiver: Receiver,
    complaints: Complaints,
    driver: Driver<Q::Connection, Buffer>,
    orders: mpsc::Receiver<Order>,
    completions: Completions,
    /// How many completions have been polled, and how many the queue can hold.
    polled: usize,
    credits: usize,
    /// Each with the value of `polled` by which the queue has been emptied even if it never was
    /// empty.
    deferred: VecDeque<(usize, AfterDrain)>,
}

impl<Q: Queue, D: Device> Worker<Q, D> {
    /// Makes worker number `index`.
    pub fn new(
        index: usize,
        (queue, device, buffers): (Q, D, Buffers),
        driver: Driver<Q::Connection, Buffer>,
        orders: mpsc::Receiver<Order>,
        reports: Post<(usize, Report<Q::Connection>)>,
    ) -> Self {
        Self {
            queue,
            device,
            transmitter: Transmitter::new(buffers.pool, buffers.landing),
            shared: Shared { index, reports, counters: Arc::default() },
            busy_poll: Duration::ZERO,
            alert: false,
            receiver: Receiver::new(buffers.receive),
            complaints: Complaints::default(),
            driver,
            orders,
            completions: Completions::new(),
            polled: 0,
            credits: buffers.memory.credits(),
            deferred: VecDeque::new(),
        }
    }

    /// Its counters.
    pub fn counters(&self) -> Arc<Counters> {
        Arc::clone(&self.shared.counters)
    }

    /// Whether a packet on the device is a reason to wake it.
    pub fn is_reading(&self) -> bool {
        self.transmitter.is_reading()
    }

    /// Does one round. It never blocks, and holds the guard only within.
    pub fn step(&mut self, now: Instant) -> Step {
        self.round(now).unwrap_or_else(|error| {
            self.shared.report(Report::Broken(error));
            Step::Stop
        })
    }

    fn round(&mut self, now: Instant) -> io::Result<Step> {
        let ripe = self.deferred.len();
        let drained = self.queue.poll(&mut self.completions)?;
        self.polled += self.completions.len();
        let mut busy = !drained || !self.completions.is_empty();

        // After the poll: a connection is admitted before it is accepted, so by now the order is
        // here for every message that was polled.
        while let Ok(order) = self.orders.try_recv() {
            if !self.obey(order, now) {
                return Ok(Step::Stop);
            }
            busy = true;
        }

        let Self { queue, device, transmitter, receiver, complaints, shared, .. } = self;
        let mut guard = self.driver.enter();
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Sent(wr_id, outcome) => {
                    transmitter.outlets.complete(&mut guard, wr_id, outcome, shared);
                }
                Completion::Writable(wr_id) => {
                    if let Ok(ring) = guard.living(wr_id.index()) {
                        outlet::post(ring, queue, shared);
                    }
                }
                Completion::Received(message) => {
                    receiver.receive(message, queue, device, shared, |oversize| {
                        let peer = oversize.peer;
                        if transmitter.hops.is_broadcast(oversize.packet) {
                            return false;
                        }
                        if let Some(frame) = complaints.too_big(oversize, now) {
                            transmitter.outlets.keep(peer, &frame, shared);
                        }
                        true
                    });
                }
                Completion::Flushed(buffer) => receiver.discard(buffer, &shared.counters),
                Completion::Stale(cause) => drop(guard.count(cause)),
            }
        }
        let reposted = receiver.repost(queue, &shared.counters);
        busy |= transmitter.run(&mut guard, queue, device, shared, now);
        if self.alert && guard.busy_rings() > 0 {
            self.alert = false;
            shared.report(Report::Sending);
        }
        drop(guard);

        busy |= !self.deferred.is_empty();
        let due =
            self.deferred.iter().take(ripe).take_while(|(by, _)| drained || self.polled >= *by);
        for _ in 0..due.count() {
            if let Some((_, work)) = self.deferred.pop_front() {
                self.finish(work)?;
                self.deferred.shrink_to(4 * self.deferred.len() + 16);
            }
        }

        let retry = (!reposted).then(|| now + REPOST_DELAY);
        let wake = [retry, self.transmitter.deadline()].into_iter().flatten().min();
        Ok(if busy { Step::Busy } else { Step::Idle(wake) })
    }

    /// False for the order to stop.
    fn obey(&mut self, order: Order, now: Instant) -> bool {
        let Self { transmitter, receiver, complaints, device, shared, .. } = self;
        let Transmitter { outlets, hops, unresolved, .. } = transmitter;
        let mut defer = |work| self.deferred.push_back((self.polled + self.credits, work));
        match order {
            Order::AddPeer(peer, host, traffic) => {
                outlets.add(peer, traffic);
                hops.add_host(host);
            }
            Order::RemovePeer(peer, host) => {
                outlets.remove(peer, shared);
                hops.remove_host(host);
            }
            Order::Neighbour(address, peer) => {
                hops.set_neighbour(address, peer);
                unresolved.release(address);
                receiver.listen_for(address, peer);
            }
            Order::Unresolvable(address) => unresolved.give_up(address, |frame| {
                shared.counters.lose(Loss::NoNeighbour, 1, None);
                complaints.unreachable(frame, device, now);
            }),
            Order::Routes(routes) => {
                hops.set_routes(routes);
                unresolved.release_all();
            }
            Order::Connected(peer, ring, tag) => outlets.connected(peer, ring, tag),
            Order::GiveUp(peer, reason) => outlets.give_up(peer, reason, shared, |frame| {
                complaints.unreachable(frame, device, now);
            }),
            Order::Retire(peer, ring) => outlets.retire(peer, ring),
            Order::Admit { tag, peer, traffic, replaces } => {
                receiver.admit(tag, peer, traffic, replaces);
            }
            Order::Drain(connection, tag) => defer(AfterDrain::Forget(connection, tag)),
            Order::Reclaimed(peer, buffers) => {
                buffers.iter().for_each(|each| outlets.count_unconfirmed(Some(peer), each, shared));
                defer(AfterDrain::Restock(buffers));
            }
            Order::Rebuild => defer(AfterDrain::Rebuild),
            Order::Alert => self.alert = true,
            Order::Configure(Tuning { offloads, mtu, busy_poll, underlay }) => {
                (receiver.offloads, receiver.mtu) = (offloads, mtu);
                (self.busy_poll, hops.underlay) = (busy_poll, underlay);
            }
            Order::Stop => return false,
        }
        true
    }

    fn finish(&mut self, work: AfterDrain) -> io::Result<()> {
        match work {
            AfterDrain::Restock(buffers) => {
                buffers.into_iter().for_each(|buffer| self.transmitter.outlets.pool.put(buffer));
            }
            AfterDrain::Forget(connection, tag) => {
                self.receiver.forget(tag, &self.queue, &self.shared);
                self.shared.report(Report::Drained(connection));
            }
            AfterDrain::Rebuild => {
                self.receiver.rebuild(&mut self.queue, &self.shared.counters)?;
                self.shared.report(Report::Rebuilt);
            }
        }
        Ok(())
    }
}
