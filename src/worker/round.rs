//! One round of a worker: poll, read the mail, handle the completions, transmit.

use std::io;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::buffers::SendBuffers;
use super::completions::Host;
use super::counters::{Counters, Loss};
use super::deferred::Deferred;
use super::device::Device;
use super::forwarding::Forwarding;
use super::icmp::IcmpErrors;
use super::offload::PacketWriter;
use super::orders::{Mail, Order, Report, Tuning};
use super::peer::Ending;
use super::polling::Polling;
use super::rails::Rails;
use super::reporter::Reporter;
use super::streams::Streams;
use super::transmit::Transmitter;
use crate::pool::Buffer;
use crate::rail::{ConnId, Purpose, Queue, RailId};
use crate::ring::Driver;
use crate::util::mailbox::Post;
use crate::wire::Tag;

/// How soon buffers that could not be posted, or that were lacking, are tried again.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// Work that must wait until every completion now in the queues has been handled.
enum AfterDrain<Q: Queue> {
    /// The queue has one entry for each buffer, and a stale completion may still take up that of
    /// each of these. To send them again any sooner could overrun it.
    Restock(Vec<Buffer>),
    /// The same for those that were lent to a connection which has been destroyed.
    Return(RailId, Vec<(Purpose, Buffer)>),
    /// The last messages of the connection before this one, which may be on another rail, are
    /// confirmed to its sender. They must be delivered before any that follow them.
    Open(ConnId, Q::Inlet),
    /// The last messages of this connection are still to be delivered.
    Forget(ConnId, Tag),
    Rebuild(RailId),
    /// The packets that are left in the queue are still to be counted.
    Detach(RailId),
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
    rails: Rails<Q>,
    device: D,
    driver: Driver<Q::Connection, Buffer>,
    transmitter: Transmitter,
    streams: Streams,
    writer: PacketWriter,
    mtu: u16,
    icmp: IcmpErrors,
    mail: mpsc::Receiver<Mail<Q>>,
    reporter: Reporter<Q>,
    deferred: Deferred<AfterDrain<Q>>,
    /// How many transmit buffers it has in all.
    send_buffers: usize,
    polling: Polling,
    /// When the last round began, if that had work.
    last_round: Option<Instant>,
    /// Whether [`Order::Alert`] awaits its answer.
    owes_alert: bool,
}

impl<Q: Queue, D: Device> Worker<Q, D> {
    /// Makes worker number `index`.
    pub fn new(
        index: usize,
        (device, forwarding): (D, Forwarding),
        buffers: SendBuffers,
        driver: Driver<Q::Connection, Buffer>,
        mail: mpsc::Receiver<Mail<Q>>,
        reports: Post<(usize, Report<Q>)>,
    ) -> Self {
        let (pool, read_buffer) = buffers.split();
        let (reporter, mode) = (Reporter::new(index, reports), forwarding.mode());
        Self {
            send_buffers: pool.free() + 1,
            rails: Rails::new(),
            device,
            driver,
            transmitter: Transmitter::new(forwarding, pool, read_buffer),
            streams: Streams::default(),
            writer: PacketWriter::new(mode),
            mtu: u16::MAX,
            icmp: IcmpErrors::new(mode),
            mail,
            reporter,
            deferred: Deferred::new(),
            polling: Polling::new(),
            last_round: None,
            owes_alert: false,
        }
    }

    /// Its counters.
    pub fn counters(&self) -> Arc<Counters> {
        Arc::clone(self.reporter.counters())
    }

    /// What it sleeps on.
    pub(super) fn queues_and_device(&mut self) -> (&mut [RailQueue<Q>], &D) {
        (self.rails.queues(), &self.device)
    }

    /// Stops using a rail's queue, and has the control thread start the rail again.
    pub(super) fn fail_queue(&mut self, rail: RailId, error: io::Error) {
        if let Some((queue, _)) = self.rails.get(rail) {
            queue.mark_broken();
        }
        self.reporter.send(Report::Broken(rail, error));
    }

    /// Whether a packet on the device is a reason to wake it.
    pub(super) fn is_reading(&self) -> bool {
        self.transmitter.is_reading()
    }

    pub(super) fn polling(&mut self) -> &mut Polling {
        &mut self.polling
    }

    /// Does one round. It never blocks, and holds the guard only within.
    pub fn step(&mut self, now: Instant) -> Step {
        if let Some(began) = self.last_round.take() {
            self.transmitter.peers().note_round(began, now);
        }
        let polled = self.rails.poll(&self.reporter);
        self.deferred.note_poll(polled.least_of_undrained);
        let mut is_busy = polled.has_completions || polled.least_of_undrained.is_some();

        while let Ok(mail) = self.mail.try_recv() {
            if self.take_mail(mail, now).is_break() {
                return Step::Stop;
            }
            is_busy = true;
        }

        let Self { device, transmitter, streams, writer, icmp, reporter, .. } = self;
        let (queues, receivers) = self.rails.both();
        let mut guard = self.driver.enter();
        let mut host = Host {
            device,
            mtu: self.mtu,
            streams,
            writer,
            icmp,
            transmitter,
            reporter,
            now,
            received: 0,
        };
        let mut is_reposted = true;
        for index in 0..receivers.len() {
            is_reposted &= host.handle_completions(index, receivers, queues, &mut guard);
        }
        let received = host.received;
        is_busy |= transmitter.run(&mut guard, queues, device, reporter, now);
        let bytes = received + transmitter.round_bytes();
        if self.owes_alert && guard.busy_rings() > 0 {
            self.owes_alert = false;
            reporter.send(Report::Sending);
        }
        drop(guard);

        is_busy |= !self.deferred.is_empty();
        while let Some(work) = self.deferred.pop_due() {
            self.finish(work);
        }

        if is_busy {
            self.polling.note_work(bytes, now);
            self.last_round = Some(now);
            return Step::Busy;
        }
        self.rails.count_reply_buffers(self.reporter.counters());
        let retry = (!is_reposted).then(|| now + REPOST_DELAY);
        Step::Idle([retry, self.transmitter.deadline()].into_iter().flatten().min())
    }

    fn take_mail(&mut self, mail: Mail<Q>, now: Instant) -> ControlFlow<()> {
        match mail {
            Mail::Order(order) => self.obey(order, now),
            Mail::Attach(rail, attachment) => {
                self.deferred.add_queue(self.send_buffers + attachment.stock.count());
                self.rails.attach(rail, *attachment, self.reporter.counters());
            }
            Mail::Inlet(id, inlet) => self.deferred.push(AfterDrain::Open(id, inlet)),
            Mail::Detach(rail) => self.deferred.push(AfterDrain::Detach(rail)),
            Mail::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, order: Order, now: Instant) {
        let Self { rails, transmitter, icmp, device, reporter, .. } = self;
        match order {
            Order::AddPeer(peer, host, traffic) => {
                transmitter.peers().add(peer, traffic);
                transmitter.forwarding().loops().add_host(host);
            }
            Order::Copies(peer, copies) => transmitter.peers().set_copies(peer, copies),
            Order::RemovePeer(peer, host) => {
                transmitter.peers().remove(peer, reporter);
                transmitter.forwarding().loops().remove_host(host);
                transmitter.set_failed(peer, false);
                self.streams.forget_peer(peer);
            }
            Order::Host(host, true) => transmitter.forwarding().loops().add_host(host),
            Order::Host(host, false) => transmitter.forwarding().loops().remove_host(host),
            Order::Neighbour(address, peer) => {
                transmitter.set_neighbour(address, peer);
                rails.listen_for(address, peer);
            }
            Order::Unresolvable(address) => transmitter.give_up_address(address, |frame| {
                reporter.count_drops(Loss::NoNeighbour, 1, None);
                icmp.unreachable(frame, device, now);
            }),
            Order::Routes(routes) => transmitter.set_routes(routes),
            Order::Connected(peer, ring) => {
                let guard = &mut self.driver.enter();
                transmitter.peers().connected(peer, ring, guard, rails.queues(), reporter, now);
            }
            Order::GiveUp(peer, reason) => {
                let dropped = |frame: &[u8]| icmp.unreachable(frame, device, now);
                transmitter.peers().give_up(peer, reason, reporter, dropped);
            }
            Order::Failed(peer, has_failed) => transmitter.set_failed(peer, has_failed),
            Order::Retire(peer, ring) => transmitter.peers().retire(peer, ring, Ending::Empty, now),
            Order::Replace(peer, ring) => transmitter.peers().retire(peer, ring, Ending::ECHO, now),
            Order::Watch(peer, is_watched) => transmitter.peers().set_watched(peer, is_watched),
            Order::Admit(admitted) => {
                if let Some((_, inbound)) = rails.get(admitted.id.rail()) {
                    inbound.admit(*admitted);
                }
            }
            Order::Drain(id, tag) => self.deferred.push(AfterDrain::Forget(id, tag)),
            Order::Unconfirmed(peer, ring, messages) => {
                transmitter.peers().take_unconfirmed(peer, ring, messages, reporter, now);
            }
            Order::Reclaimed(buffers) => self.deferred.push(AfterDrain::Restock(buffers)),
            // Any order is followed by another round.
            Order::Poll => {}
            Order::Reclaim => {
                for (queue, rail) in rails.queues().iter_mut().zip(RailId::all()) {
                    self.deferred.push(AfterDrain::Return(rail, queue.reclaim()));
                }
            }
            Order::Rebuild(rail) => self.deferred.push(AfterDrain::Rebuild(rail)),
            Order::Alert => self.owes_alert = true,
            Order::MuteUnreachable => icmp.mute_unreachable(),
            Order::Configure(Tuning { offloads, merges, mtu, busy_poll, underlay }) => {
                self.writer.set_offloads(offloads, merges);
                self.mtu = mtu;
                transmitter.forwarding().loops().set_underlay(underlay);
                self.polling.set(busy_poll);
            }
        }
    }

    fn finish(&mut self, work: AfterDrain<Q>) {
        let Self { rails, transmitter, reporter, .. } = self;
        match work {
            AfterDrain::Restock(buffers) => transmitter.peers().restock(buffers),
            AfterDrain::Return(rail, buffers) => {
                let Some((queue, inbound)) = rails.get(rail) else { return };
                for (purpose, buffer) in buffers {
                    match purpose {
                        Purpose::Message(_) => inbound.put_message_buffer(buffer),
                        Purpose::SentReply(tag) => inbound.replied(tag, buffer),
                        Purpose::AwaitedReply(_) => queue.reply_buffers().push(buffer),
                    }
                }
            }
            AfterDrain::Open(id, inlet) => {
                if let Some((queue, inbound)) = rails.get(id.rail()) {
                    inbound.prepared(id, inlet, queue, reporter);
                }
            }
            AfterDrain::Forget(id, tag) => {
                if let Some((queue, inbound)) = rails.get(id.rail()) {
                    inbound.forget(id, tag, queue, reporter);
                }
                reporter.send(Report::Drained(id));
            }
            AfterDrain::Rebuild(rail) => {
                let outcome = rails
                    .get(rail)
                    .map(|(queue, inbound)| inbound.rebuild(queue, reporter.counters()));
                reporter.send(Report::Rebuilt(rail));
                // The rail then starts again, with a new queue.
                if let Some(Err(error)) = outcome {
                    self.fail_queue(rail, error);
                }
            }
            AfterDrain::Detach(rail) => {
                let queue = rails.detach(rail, reporter.counters());
                reporter.send(Report::Detached(rail, queue.map(Box::new)));
            }
        }
    }
}
