//! One round of a worker: poll, read the mail, complete, transmit.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::complaints::Complaints;
use super::receive::Receiver;
use super::transmit::Transmitter;
use super::{Counters, Device, Loss, Mail, Order, Report, SendBuffers, Tuning, outlet};
use crate::fabric::{Completion, Completions, ConnId, Queue};
use crate::mail::Post;
use crate::pool::Buffer;
use crate::ring::Driver;
use crate::wire::Tag;

/// How soon a receive queue that refused buffers is tried again.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// A worker's ties to the control thread.
pub(super) struct Shared<Q: Queue> {
    index: usize,
    reports: Post<(usize, Report<Q>)>,
    pub(super) counters: Arc<Counters>,
}

impl<Q: Queue> Shared<Q> {
    pub(super) fn report(&self, report: Report<Q>) {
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
    /// The worker has been told to stop.
    Stop,
}

/// The state of one worker thread.
pub struct Worker<Q: Queue, D> {
    pub(super) queue: RailQueue<Q>,
    pub(super) device: D,
    transmitter: Transmitter,
    pub(super) shared: Shared<Q>,
    pub(super) busy_poll: Duration,
    alert: bool,
    receiver: Receiver,
    complaints: Complaints,
    driver: Driver<Q::Connection, Buffer>,
    orders: mpsc::Receiver<Mail<Q>>,
    completions: Completions,
    /// How many completions have been polled, and how many the queue can hold.
    polled: usize,
    credits: usize,
    /// How many transmit buffers it has in all.
    sends: usize,
    /// Each with the value of `polled` by which the queue has been emptied even if it never was
    /// empty.
    deferred: VecDeque<(usize, AfterDrain)>,
}

impl<Q: Queue, D: Device> Worker<Q, D> {
    /// Makes worker number `index`.
    pub fn new(
        index: usize,
        device: D,
        buffers: SendBuffers,
        driver: Driver<Q::Connection, Buffer>,
        orders: mpsc::Receiver<Mail<Q>>,
        reports: Post<(usize, Report<Q>)>,
    ) -> Self {
        let (pool, landing) = buffers.split();
        Self {
            sends: pool.free() + 1,
            queue: RailQueue::Detached,
            device,
            transmitter: Transmitter::new(pool, landing),
            shared: Shared { index, reports, counters: Arc::default() },
            busy_poll: Duration::ZERO,
            alert: false,
            receiver: Receiver::new(),
            complaints: Complaints::default(),
            driver,
            orders,
            completions: Completions::new(),
            polled: 0,
            credits: 0,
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
            self.give_up_queue(error);
            Step::Busy
        })
    }

    pub(super) fn give_up_queue(&mut self, error: io::Error) {
        self.queue.mark_broken();
        self.shared.report(Report::Broken(error));
    }

    fn round(&mut self, now: Instant) -> io::Result<Step> {
        let ripe = self.deferred.len();
        let drained = self.queue.poll(&mut self.completions)?;
        self.polled += self.completions.len();
        let mut busy = !drained || !self.completions.is_empty();

        // After the poll: a connection is admitted before it is accepted, so by now the order is
        // here for every message that was polled.
        while let Ok(mail) = self.orders.try_recv() {
            match mail {
                Mail::Order(order) => self.obey(order, now),
                Mail::Attach(attachment) => {
                    self.credits = self.sends + attachment.receive.len();
                    self.receiver.reset(attachment.receive, &self.shared.counters);
                    self.queue = RailQueue::Working(attachment.queue);
                }
                Mail::Detach => {
                    // What was polled above is of connections that have been destroyed.
                    self.completions.clear();
                    self.receiver.reset(Vec::new(), &self.shared.counters);
                    self.shared.report(Report::Detached(self.queue.detach().map(Box::new)));
                }
                Mail::Stop => return Ok(Step::Stop),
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

    fn obey(&mut self, order: Order, now: Instant) {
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
        }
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
                // If this fails the rail starts again, with a new queue.
                let rebuilt = self.receiver.rebuild(&mut self.queue, &self.shared.counters);
                self.shared.report(Report::Rebuilt);
                rebuilt?;
            }
        }
        Ok(())
    }
}
