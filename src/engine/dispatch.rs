//! Carries out what the state machine decides, and brings it the news. It never blocks, and works
//! on any fabric.

use std::io;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Reaper;
use super::teardown::{Reaped, Teardown};
use crate::control::{Action, Link, PathId};
use crate::datapath::{Buffers, Counters, Device, Order, PeerId, Report, Worker};
use crate::fabric::{ConnId, Event, Fabric, Fault, Queue};
use crate::mail::{Post, mailbox};
use crate::pool::Buffer;
use crate::ring::{self, Keeper, Killed, Ledger, Progress, RingId};

/// The most fabric events in one turn, so that a flood of them cannot keep commands waiting.
const EVENTS_PER_TURN: usize = 256;

/// Why an engine cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Alarm {
    /// The network device has been deleted.
    #[error("the device is gone")]
    DeviceGone,
    /// The RDMA device has.
    #[error("the RDMA device is gone or has failed")]
    FabricLost,
    /// The address by which the RDMA device was found has.
    #[error("the `local` address is gone")]
    AddressLost,
    /// A worker's queue has failed.
    #[error("a queue has failed: {0}")]
    Broken(io::Error),
}

/// The control thread's hold on one worker.
struct Hand<C> {
    keeper: Keeper<C, Buffer>,
    owners: FxHashMap<RingId, PeerId>,
    orders: Post<Order>,
    counters: Arc<Counters>,
}

type Reports<C> = (usize, Report<C>);

/// A fabric, the workers on it, and the teardowns under way.
pub struct Engine<F: Fabric> {
    hands: Vec<Hand<F::Connection>>,
    post: Post<Reports<F::Connection>>,
    reports: mpsc::Receiver<Reports<F::Connection>>,
    teardown: Teardown<F::Connection>,
    max_rings: u16,
    events_left: bool,
    /// Whether the fabric's port is up.
    pub carrier: bool,
    /// The fabric.
    pub fabric: F,
}

impl<F: Fabric> Engine<F> {
    /// An engine with no workers yet. `waker` is woken when [`Self::turn`] has work.
    ///
    /// `max_rings` bounds each worker's rings, dying ones included, and the teardowns under way.
    pub fn new(fabric: F, max_rings: u16, reaper: Box<dyn Reaper>, waker: Waker) -> Self {
        let (post, reports) = mailbox(waker.clone());
        let teardown = Teardown::new(reaper, waker);
        Self {
            hands: Vec::new(),
            post,
            reports,
            teardown,
            max_rings,
            events_left: true,
            carrier: false,
            fabric,
        }
    }

    /// Makes the next worker, for the caller to run. `waker` is woken for each of its orders.
    pub fn hire<Q, D>(&mut self, parts: (Q, D, Buffers), waker: Waker) -> Worker<Q, D>
    where
        Q: Queue<Connection = F::Connection>,
        D: Device,
    {
        let (keeper, driver) = ring::table(self.max_rings);
        let (orders, mail) = mailbox(waker);
        let worker = Worker::new(self.hands.len(), parts, driver, mail, self.post.clone());
        let (owners, counters) = (FxHashMap::default(), worker.counters());
        self.hands.push(Hand { keeper, owners, orders, counters });
        worker
    }

    /// Does all that is due.
    pub fn turn(&mut self, link: &mut Link, now: Instant) -> Result<(), Alarm> {
        self.act(link, now);
        while let Ok((queue, report)) = self.reports.try_recv() {
            self.hear(link, queue, report, now)?;
            self.act(link, now);
        }
        self.events_left = true;
        for _ in 0..EVENTS_PER_TURN {
            match self.fabric.event() {
                Some(Event::DeviceLost) => return Err(Alarm::FabricLost),
                Some(Event::Carrier(carrier)) => self.carrier = carrier,
                Some(event) => link.event(event, now),
                None => {
                    self.events_left = false;
                    break;
                }
            }
            self.act(link, now);
        }
        self.teardown.advance(now);
        while let Some(reaped) = self.teardown.reaped(now) {
            match reaped {
                Reaped::Ring(path, buffers) => {
                    self.order(path.queue, Order::Reclaimed(path.peer, buffers));
                }
                Reaped::Connection(id) => link.destroyed(id, now),
            }
        }
        link.advance(now, |queue, ring| self.progress(queue, ring));
        self.act(link, now);
        Ok(())
    }

    fn hear(
        &mut self,
        link: &mut Link,
        queue: usize,
        report: Report<F::Connection>,
        now: Instant,
    ) -> Result<(), Alarm> {
        match report {
            Report::Wanted(peer) => link.wanted(PathId { peer, queue }, now),
            Report::Unresolved(address) => link.unresolved(address, now),
            Report::Heard(peer, address) => link.heard(peer, address, now),
            Report::Killed(killed, fault) => {
                let ring = killed.id();
                link.ring_died(self.bury(queue, killed), ring, fault, now);
            }
            Report::Drained(id) => link.drained(id),
            Report::Leaking => link.leaking(queue, now),
            Report::Rebuilt => link.rebuilt(queue),
            Report::Sending => link.start_ticking(now),
            Report::DeviceGone => return Err(Alarm::DeviceGone),
            Report::Broken(error) => return Err(Alarm::Broken(error)),
        }
        Ok(())
    }

    fn act(&mut self, link: &mut Link, now: Instant) {
        while let Some(action) = link.action() {
            // The fabric may have news of it that no descriptor announces.
            self.events_left |= matches!(action, Action::Accept(..) | Action::Halt(_));
            let mut attempt = |id, outcome: Result<(), Fault>| {
                if let Err(fault) = outcome {
                    link.event(Event::Failed(id, fault), now);
                }
            };
            match action {
                Action::Connect(id, ..) if self.teardown.len() >= self.max_rings.into() => {
                    attempt(id, Err(Fault::Limit));
                }
                Action::Connect(id, to, request, terms) => {
                    attempt(id, self.fabric.connect(id, to, request, terms));
                }
                Action::Accept(id, reply, terms) => {
                    attempt(id, self.fabric.accept(id, &reply, terms));
                }
                Action::Reject(id, reply) => self.fabric.reject(id, &reply),
                Action::Open(id, path, depth) => link.opened(path, self.open(id, path, depth), now),
                Action::Kill(queue, ring) => {
                    if let Some(killed) =
                        self.hands.get(queue).and_then(|hand| hand.keeper.kill(ring))
                    {
                        self.bury(queue, killed);
                    }
                }
                Action::Halt(id) => self.fabric.halt(id),
                Action::Destroy(id) => match self.fabric.take(id) {
                    Some(connection) => self.teardown.connection(id, connection),
                    None => link.destroyed(id, now),
                },
                Action::Order(queue, order) => self.order(queue, order),
            }
        }
    }

    fn open(&mut self, id: ConnId, path: PathId, depth: u16) -> Option<RingId> {
        let hand = self.hands.get_mut(path.queue)?;
        let opened = hand.keeper.open(self.fabric.take(id)?, depth);
        let ring = opened.map_err(|connection| self.teardown.connection(id, connection)).ok()?;
        hand.owners.insert(ring, path.peer);
        Some(ring)
    }

    /// Starts the rest of a ring's teardown, and says whose it was.
    fn bury(&mut self, queue: usize, killed: Killed<F::Connection, Buffer>) -> PathId {
        let owner = self.hands.get_mut(queue).and_then(|hand| {
            hand.owners.shrink_to(4 * hand.owners.len());
            hand.owners.remove(&killed.id())
        });
        let path = PathId { peer: owner.unwrap_or(PeerId(0)), queue };
        self.teardown.ring(path, killed);
        path
    }

    fn order(&self, queue: usize, order: Order) {
        if let Some(hand) = self.hands.get(queue) {
            hand.orders.send(order);
        }
    }

    /// Gives every worker an order.
    pub fn order_all(&self, order: impl Fn() -> Order) {
        self.hands.iter().for_each(|hand| hand.orders.send(order()));
    }

    /// When the next turn is due, if nothing wakes it before.
    pub fn deadline(&self, link: &Link, now: Instant) -> Option<Instant> {
        let due = [self.events_left.then_some(now), self.teardown.deadline(now), link.deadline()];
        due.into_iter().flatten().min()
    }

    /// Whether a killed ring has yet to be halted.
    pub fn is_halting(&self) -> bool {
        self.teardown.is_halting()
    }

    /// How many rings and connections are on their way out.
    pub fn closing(&self) -> usize {
        self.teardown.len()
    }

    /// A living ring's cursors.
    pub fn progress(&self, queue: usize, ring: RingId) -> Option<Progress> {
        self.hands.get(queue)?.keeper.progress(ring)
    }

    /// Each worker's books and counters.
    pub fn books(&self) -> impl Iterator<Item = (Ledger, &Counters)> {
        self.hands.iter().map(|hand| (hand.keeper.ledger(), &*hand.counters))
    }
}
