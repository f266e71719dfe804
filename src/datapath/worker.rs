//! One round of a worker: poll, read the mail, handle the completions, transmit.

use std::io;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::buffers::SendBuffers;
use super::counters::{Counters, Loss};
use super::deferred::Deferred;
use super::device::Device;
use super::icmp::{IcmpErrors, TooBig};
use super::inbound::Inbound;
use super::offload::{PacketWriter, SegmentBudget};
use super::orders::{Mail, Order, PeerId, Report, Tuning};
use super::peers::Peers;
use super::receive::Destination;
use super::reporter::Reporter;
use super::streams::{Stream, StreamId, Streams};
use super::transmit::Transmitter;
use crate::fabric::{Attachment, Completion, Completions, ConnId, Purpose, Queue, Stock};
use crate::mail::Post;
use crate::pool::Buffer;
use crate::ring::{Driver, Guard};
use crate::wire::{Frame, Tag};

/// How soon buffers that could not be posted, or that were lacking, are tried again.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// Work that must wait until every completion now in the queue has been handled.
enum AfterDrain {
    /// The queue has one entry for each buffer, and a stale completion may still take up that of
    /// each of these. To send them again any sooner could overrun it.
    Restock(Vec<Buffer>),
    /// The same for those that were lent to a connection which has been destroyed.
    Return(Vec<(Purpose, Buffer)>),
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
    inbound: Inbound<Q>,
    streams: Streams,
    writer: PacketWriter,
    mtu: u16,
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
        let reporter = Reporter::new(index, reports);
        Self {
            send_buffers: pool.free() + 1,
            queue: RailQueue::Detached,
            device,
            driver,
            transmitter: Transmitter::new(pool, read_buffer),
            inbound: Inbound::new(Vec::new(), Vec::new(), None, reporter.counters()),
            streams: Streams::default(),
            writer: PacketWriter::new(),
            mtu: u16::MAX,
            icmp: IcmpErrors::default(),
            mail,
            reporter,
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

        while let Ok(mail) = self.mail.try_recv() {
            if self.take_mail(mail, now).is_break() {
                return Ok(Step::Stop);
            }
            is_busy = true;
        }

        let Self { queue, device, transmitter, inbound, writer, icmp, reporter, .. } = self;
        let mut guard = self.driver.enter();
        for completion in self.completions.drain(..) {
            let (owner, message) = match completion {
                Completion::Received(message) => (None, message),
                Completion::Returned { purpose: Purpose::Message(tag), buffer, is_ok: true } => {
                    (Some(tag), buffer)
                }
                other => {
                    handle(other, transmitter.peers(), inbound, &mut guard, queue, reporter, now);
                    continue;
                }
            };
            let mut host = Host {
                device,
                mtu: self.mtu,
                streams: &mut self.streams,
                writer,
                icmp,
                transmitter,
                reporter,
                now,
            };
            inbound.receive(owner, message, &mut host, queue, reporter, now);
        }
        let is_reposted = inbound.serve(queue, reporter);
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
        let replies =
            self.inbound.free_reply_buffers() + self.transmitter.peers().reply_buffers().len();
        self.reporter.counters().replies_free.set(replies as u64);
        let retry = (!is_reposted).then(|| now + REPOST_DELAY);
        Ok(Step::Idle([retry, self.transmitter.deadline()].into_iter().flatten().min()))
    }

    fn take_mail(&mut self, mail: Mail<Q>, now: Instant) -> ControlFlow<()> {
        match mail {
            Mail::Order(order) => self.obey(order, now),
            Mail::Attach(attachment) => {
                let Attachment { queue, stock } = *attachment;
                self.take_stock(stock);
                self.queue = RailQueue::Working(queue);
            }
            Mail::Inlet(id, inlet) => {
                self.inbound.prepared(id, inlet, &mut self.queue, &self.reporter);
            }
            Mail::Detach => self.deferred.push(AfterDrain::Detach),
            Mail::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, order: Order, now: Instant) {
        let Self { queue, transmitter, inbound, icmp, device, reporter, .. } = self;
        match order {
            Order::AddPeer(peer, host, traffic) => {
                transmitter.peers().add(peer, traffic);
                transmitter.next_hops().add_host(host);
            }
            Order::RemovePeer(peer, host) => {
                transmitter.peers().remove(peer, reporter);
                transmitter.next_hops().remove_host(host);
                self.streams.forget_peer(peer);
            }
            Order::Neighbour(address, peer) => {
                transmitter.set_neighbour(address, peer);
                inbound.listen_for(address, peer);
            }
            Order::Unresolvable(address) => transmitter.give_up_address(address, |frame| {
                reporter.count_drops(Loss::NoNeighbour, 1, None);
                icmp.unreachable(frame, device, now);
            }),
            Order::Routes(routes) => transmitter.set_routes(routes),
            Order::Connected(peer, ring, tag, introduction) => {
                let (guard, ring) = (&mut self.driver.enter(), (ring, tag, introduction));
                transmitter.peers().connected(peer, ring, guard, queue, reporter);
            }
            Order::GiveUp(peer, reason) => {
                let dropped = |frame: &[u8]| icmp.unreachable(frame, device, now);
                transmitter.peers().give_up(peer, reason, reporter, dropped);
            }
            Order::Retire(peer, ring) => transmitter.peers().retire(peer, ring),
            Order::Admit(admitted) => inbound.admit(*admitted),
            Order::Drain(id, tag) => self.deferred.push(AfterDrain::Forget(id, tag)),
            Order::Unconfirmed(peer, ring, messages) => {
                transmitter.peers().take_unconfirmed(peer, ring, messages, reporter, now);
            }
            Order::Reclaimed(buffers) => self.deferred.push(AfterDrain::Restock(buffers)),
            // Any order is followed by another round.
            Order::Poll => {}
            Order::Reclaim => self.deferred.push(AfterDrain::Return(queue.reclaim())),
            Order::Rebuild => self.deferred.push(AfterDrain::Rebuild),
            Order::Alert => self.owes_alert = true,
            Order::Configure(Tuning { offloads, mtu, busy_poll, underlay }) => {
                self.writer.set_offloads(offloads);
                self.mtu = mtu;
                transmitter.next_hops().set_underlay(underlay);
                self.busy_poll = busy_poll;
            }
        }
    }

    fn finish(&mut self, work: AfterDrain) -> io::Result<()> {
        let Self { queue, transmitter, inbound, reporter, .. } = self;
        match work {
            AfterDrain::Restock(buffers) => transmitter.peers().restock(buffers),
            AfterDrain::Return(buffers) => {
                for (purpose, buffer) in buffers {
                    match purpose {
                        Purpose::Message(_) => inbound.put_message_buffer(buffer),
                        Purpose::SentReply(tag) => inbound.replied(tag, buffer),
                        Purpose::AwaitedReply(_) => {
                            transmitter.peers().reply_buffers().push(buffer);
                        }
                    }
                }
            }
            AfterDrain::Forget(id, tag) => {
                inbound.forget(id, tag, queue, reporter);
                reporter.send(Report::Drained(id));
            }
            AfterDrain::Rebuild => {
                // If this fails the rail starts again, with a new queue.
                let outcome = inbound.rebuild(queue, reporter.counters());
                reporter.send(Report::Rebuilt);
                outcome?;
            }
            AfterDrain::Detach => {
                self.take_stock(Stock::default());
                self.reporter.send(Report::Detached(self.queue.detach().map(Box::new)));
            }
        }
        Ok(())
    }

    /// Exchanges the buffers of the last rail for these.
    fn take_stock(&mut self, stock: Stock) {
        self.deferred.set_queue_size(self.send_buffers + stock.count());
        let Stock { messages, awaited_replies, sent_replies, own } = stock;
        let replies = awaited_replies.len() + sent_replies.len();
        self.reporter.counters().replies_total.set(replies as u64);
        self.inbound = Inbound::new(messages, sent_replies, own, self.reporter.counters());
        *self.transmitter.peers().reply_buffers() = awaited_replies;
    }
}

/// Handles a completion that is not a message.
#[inline]
fn handle<Q: Queue>(
    completion: Completion,
    peers: &mut Peers,
    inbound: &mut Inbound<Q>,
    guard: &mut Guard<'_, Q::Connection, Buffer>,
    queue: &mut RailQueue<Q>,
    reporter: &Reporter<Q>,
    now: Instant,
) {
    match completion {
        Completion::Sent(wr_id, outcome) => peers.complete(guard, wr_id, outcome, reporter),
        Completion::Writable(wr_id) => peers.resume(wr_id.index(), guard, queue, reporter),
        Completion::Returned { purpose: Purpose::AwaitedReply(ring), buffer, is_ok } => {
            peers.take_reply(ring, (buffer, is_ok), guard, queue, reporter, now);
        }
        Completion::Returned { purpose: Purpose::SentReply(tag), buffer, is_ok } => {
            inbound.replied(tag, buffer);
            if !is_ok {
                inbound.failed(tag, reporter);
            }
        }
        // Every buffer of a halted connection comes back like this, so it is no sign of a loss.
        Completion::Returned { purpose: Purpose::Message(tag), buffer, .. } => {
            inbound.put_message_buffer(buffer);
            inbound.failed(tag, reporter);
        }
        Completion::Received(buffer) | Completion::Flushed(buffer) => {
            reporter.count_drops(Loss::ReceiveError, 1, None);
            inbound.put_message_buffer(buffer);
        }
        Completion::Stale(cause) => drop(guard.count(cause)),
    }
}

/// This host's side of the link, as the packets of one message meet it.
struct Host<'a, Q: Queue, D> {
    device: &'a mut D,
    mtu: u16,
    streams: &'a mut Streams,
    writer: &'a mut PacketWriter,
    icmp: &'a mut IcmpErrors,
    transmitter: &'a mut Transmitter,
    reporter: &'a Reporter<Q>,
    now: Instant,
}

impl<Q: Queue, D: Device> Destination for Host<'_, Q, D> {
    #[inline]
    fn mtu(&self) -> u16 {
        self.mtu
    }

    fn stream(&mut self, peer: PeerId, id: StreamId, next: u64) -> Arc<Stream> {
        let stream = self.streams.join(peer, id, next);
        // A greeting can outlast its peer, and nothing else would forget it then.
        if !self.transmitter.peers().contains(peer) {
            self.streams.forget_peer(peer);
        }
        stream
    }

    /// If so, an ICMP error goes back, which is how the sender learns the path MTU.
    fn refuses(&mut self, too_big: TooBig<'_>) -> bool {
        // No error may answer a broadcast, so its sender could never learn to send less.
        if self.transmitter.next_hops().is_broadcast(too_big.packet) {
            return false;
        }
        let peer = too_big.peer;
        if let Some(frame) = self.icmp.too_big(too_big, self.now) {
            self.transmitter.peers().enqueue(peer, &frame, self.reporter);
        }
        true
    }

    #[inline]
    fn write(&mut self, frame: Frame<'_>, budget: &mut SegmentBudget) -> Result<(), Loss> {
        self.writer.write(frame, budget, self.device)
    }
}
