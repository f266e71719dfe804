//! One round of a worker: poll, read the mail, handle the completions, transmit.

use std::io;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::attachment::{Attachment, RailQueue};
use super::buffers::SendBuffers;
use super::counters::{Counters, Loss};
use super::deferred::Deferred;
use super::device::Device;
use super::icmp::{IcmpErrors, TooBig};
use super::orders::{Mail, Order, Report, Tuning};
use super::peer::post_ring;
use super::receive::Receiver;
use super::receive_buffers::ReceiveBuffers;
use super::reporter::Reporter;
use super::transmit::Transmitter;
use crate::fabric::{Completion, Completions, ConnId, Queue};
use crate::mail::Post;
use crate::pool::Buffer;
use crate::ring::Driver;
use crate::wire::Tag;

/// How soon a receive queue that refused buffers is tried again.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// Work that must wait until every completion now in the queue has been handled.
enum AfterDrain {
    /// The queue has one entry for each buffer, and a stale completion may still take up that of
    /// each of these. To send them again any sooner could overrun it.
    Restock(Vec<Buffer>),
    /// The last messages of this connection are still to be delivered.
    Forget(ConnId, Tag),
    Rebuild,
    /// The packets that are left in the queue are still to be counted.
    Detach,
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
    queue: RailQueue<Q>,
    device: D,
    driver: Driver<Q::Connection, Buffer>,
    transmitter: Transmitter,
    receiver: Receiver,
    receive_buffers: ReceiveBuffers,
    icmp: IcmpErrors,
    mail: mpsc::Receiver<Mail<Q>>,
    reporter: Reporter<Q>,
    completions: Completions,
    deferred: Deferred<AfterDrain>,
    /// How many transmit buffers it has in all.
    send_buffers: usize,
    busy_poll: Duration,
    last_busy: Option<Instant>,
    /// Whether [`Order::Alert`] awaits its answer.
    owes_alert: bool,
}

impl<Q: Queue, D: Device> Worker<Q, D> {
    /// Makes worker number `index`.
    pub fn new(
        index: usize,
        device: D,
        buffers: SendBuffers,
        driver: Driver<Q::Connection, Buffer>,
        mail: mpsc::Receiver<Mail<Q>>,
        reports: Post<(usize, Report<Q>)>,
    ) -> Self {
        let (pool, read_buffer) = buffers.split();
        Self {
            send_buffers: pool.free() + 1,
            queue: RailQueue::Detached,
            device,
            driver,
            transmitter: Transmitter::new(pool, read_buffer),
            receiver: Receiver::new(),
            receive_buffers: ReceiveBuffers::default(),
            icmp: IcmpErrors::default(),
            mail,
            reporter: Reporter::new(index, reports),
            completions: Completions::new(),
            deferred: Deferred::new(),
            busy_poll: Duration::ZERO,
            last_busy: None,
            owes_alert: false,
        }
    }

    /// Its counters.
    pub fn counters(&self) -> Arc<Counters> {
        Arc::clone(self.reporter.counters())
    }

    /// Does one round. It never blocks, and holds the guard only within.
    pub fn step(&mut self, now: Instant) -> Step {
        self.round(now).unwrap_or_else(|error| {
            self.fail_queue(error);
            Step::Busy
        })
    }

    /// What it sleeps on.
    pub(super) fn queue_and_device(&mut self) -> (Option<&Q>, &D) {
        (self.queue.working().map(|queue| &*queue), &self.device)
    }

    /// Its queue, unless that has failed or the rail is stopped.
    pub(super) fn queue(&mut self) -> Option<&mut Q> {
        self.queue.working()
    }

    /// Stops using the queue, and has the control thread start the rail again.
    pub(super) fn fail_queue(&mut self, error: io::Error) {
        self.queue.mark_broken();
        self.reporter.send(Report::Broken(error));
    }

    /// Whether a packet on the device is a reason to wake it.
    pub(super) fn is_reading(&self) -> bool {
        self.transmitter.is_reading()
    }

    /// Whether it had work so recently that it is not to sleep yet.
    pub(super) fn is_busy_polling(&self, now: Instant) -> bool {
        self.last_busy.is_some_and(|then| now - then < self.busy_poll)
    }

    fn round(&mut self, now: Instant) -> io::Result<Step> {
        let is_drained = self.queue.poll(&mut self.completions)?;
        self.deferred.note_poll(self.completions.len(), is_drained);
        let mut is_busy = !is_drained || !self.completions.is_empty();

        // After the poll: a connection is admitted before it is accepted, so by now the order is
        // here for every message that was polled.
        while let Ok(mail) = self.mail.try_recv() {
            if self.take_mail(mail, now).is_break() {
                return Ok(Step::Stop);
            }
            is_busy = true;
        }

        let Self { queue, device, transmitter, receiver, receive_buffers, reporter, .. } = self;
        let mut guard = self.driver.enter();
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Sent(wr_id, outcome) => {
                    transmitter.peers().complete(&mut guard, wr_id, outcome, reporter);
                }
                Completion::Writable(wr_id) => {
                    if let Ok(ring) = guard.living(wr_id.index()) {
                        post_ring(ring, queue, reporter);
                    }
                }
                Completion::Received(mut message) => {
                    receiver.deliver(&mut message, device, reporter, |too_big| {
                        refuse(too_big, transmitter, &mut self.icmp, reporter, now)
                    });
                    receive_buffers.put(message);
                    receive_buffers.note_message(receiver.connections(), queue, reporter);
                }
                Completion::Flushed(buffer) => {
                    reporter.count_drops(Loss::ReceiveError, 1, None);
                    receive_buffers.put(buffer);
                }
                Completion::Stale(cause) => drop(guard.count(cause)),
            }
        }
        let is_reposted = receive_buffers.repost(queue, reporter.counters());
        is_busy |= transmitter.run(&mut guard, queue, device, reporter, now);
        if self.owes_alert && guard.busy_rings() > 0 {
            self.owes_alert = false;
            reporter.send(Report::Sending);
        }
        drop(guard);

        is_busy |= !self.deferred.is_empty();
        while let Some(work) = self.deferred.pop_due() {
            self.finish(work)?;
        }

        if is_busy {
            self.last_busy = Some(now);
            return Ok(Step::Busy);
        }
        let retry = (!is_reposted).then(|| now + REPOST_DELAY);
        Ok(Step::Idle([retry, self.transmitter.deadline()].into_iter().flatten().min()))
    }

    fn take_mail(&mut self, mail: Mail<Q>, now: Instant) -> ControlFlow<()> {
        match mail {
            Mail::Order(order) => self.obey(order, now),
            Mail::Attach(attachment) => {
                let Attachment { queue, receive } = *attachment;
                self.deferred.set_queue_size(self.send_buffers + receive.len());
                self.receive_buffers = ReceiveBuffers::new(receive, self.reporter.counters());
                self.queue = RailQueue::Working(queue);
            }
            Mail::Detach => self.deferred.push(AfterDrain::Detach),
            Mail::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, order: Order, now: Instant) {
        let Self { transmitter, receiver, icmp, device, reporter, .. } = self;
        match order {
            Order::AddPeer(peer, host, traffic) => {
                transmitter.peers().add(peer, traffic);
                transmitter.next_hops().add_host(host);
            }
            Order::RemovePeer(peer, host) => {
                transmitter.peers().remove(peer, reporter);
                transmitter.next_hops().remove_host(host);
            }
            Order::Neighbour(address, peer) => {
                transmitter.set_neighbour(address, peer);
                receiver.listen_for(address, peer);
            }
            Order::Unresolvable(address) => transmitter.give_up_address(address, |frame| {
                reporter.count_drops(Loss::NoNeighbour, 1, None);
                icmp.unreachable(frame, device, now);
            }),
            Order::Routes(routes) => transmitter.set_routes(routes),
            Order::Connected(peer, ring, tag) => transmitter.peers().connected(peer, ring, tag),
            Order::GiveUp(peer, reason) => {
                let dropped = |frame: &[u8]| icmp.unreachable(frame, device, now);
                transmitter.peers().give_up(peer, reason, reporter, dropped);
            }
            Order::Retire(peer, ring) => transmitter.peers().retire(peer, ring),
            Order::Admit { tag, peer, traffic, replaces } => {
                receiver.admit(tag, peer, traffic, replaces);
            }
            Order::Drain(id, tag) => self.deferred.push(AfterDrain::Forget(id, tag)),
            Order::Reclaimed(peer, buffers) => {
                for message in &buffers {
                    transmitter.peers().count_unconfirmed(Some(peer), message, reporter);
                }
                self.deferred.push(AfterDrain::Restock(buffers));
            }
            Order::Rebuild => self.deferred.push(AfterDrain::Rebuild),
            Order::Alert => self.owes_alert = true,
            Order::Configure(Tuning { offloads, mtu, busy_poll, underlay }) => {
                receiver.configure(offloads, mtu);
                transmitter.next_hops().set_underlay(underlay);
                self.busy_poll = busy_poll;
            }
        }
    }

    fn finish(&mut self, work: AfterDrain) -> io::Result<()> {
        let Self { queue, receiver, receive_buffers, reporter, .. } = self;
        match work {
            AfterDrain::Restock(buffers) => self.transmitter.peers().restock(buffers),
            AfterDrain::Forget(id, tag) => {
                receiver.forget(tag);
                receive_buffers.note_close(receiver.connections(), queue, reporter);
                reporter.send(Report::Drained(id));
            }
            AfterDrain::Rebuild => {
                // If this fails the rail starts again, with a new queue.
                let outcome = receive_buffers.rebuild(queue, reporter.counters());
                reporter.send(Report::Rebuilt);
                outcome?;
            }
            AfterDrain::Detach => {
                *receive_buffers = ReceiveBuffers::new(Vec::new(), reporter.counters());
                reporter.send(Report::Detached(queue.detach().map(Box::new)));
            }
        }
        Ok(())
    }
}

/// Whether to drop a peer's packet that is above the MTU. If so, an ICMP error goes back.
fn refuse<Q: Queue>(
    too_big: TooBig<'_>,
    transmitter: &mut Transmitter,
    icmp: &mut IcmpErrors,
    reporter: &Reporter<Q>,
    now: Instant,
) -> bool {
    // No error may answer a broadcast, so its sender could never learn to send less.
    if transmitter.next_hops().is_broadcast(too_big.packet) {
        return false;
    }
    let peer = too_big.peer;
    if let Some(frame) = icmp.too_big(too_big, now) {
        transmitter.peers().enqueue(peer, &frame, reporter);
    }
    true
}
