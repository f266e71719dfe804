//! One round of a worker: it polls the rails, carries out orders, handles the completions,
//! transmits, and then does the work that was waiting for those completions.

use std::io;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::busy_poll::BusyPoller;
use super::completion_barrier::CompletionBarrier;
use super::completions::handle_completions;
use super::context::{Reporter, Round};
use super::counters::{Counters, Loss};
use super::device::Device;
use super::forward::Forwarding;
use super::forward::icmp::IcmpErrors;
use super::orders::{Answer, Order, Report, Tuning, WorkerCommand};
use super::rail_queues::{AttachedRail, RailQueues, RailReceiver};
use super::rx::delivery::Destination;
use super::rx::offload::PacketWriter;
use super::rx::streams::Streams;
use super::tx::transmitter::{SendBuffers, Transmitter};
use crate::packet::Mode;
use crate::pool::Buffer;
use crate::rail::{BufferRole, ConnId, Queue, RailId, SharedBuffer};
use crate::ring::Driver;
use crate::util::mailbox::MailboxSender;
use crate::wire::Tag;

/// How soon the worker tries again when it could not post a receive buffer, or had none to post.
const REPOST_DELAY: Duration = Duration::from_millis(10);

/// Work that must wait until the completions that are already in the queues have been handled.
enum AfterDrain<Q: Queue> {
    /// Returns the send buffers of a destroyed ring to the pool. The completion queue has one entry
    /// for each buffer, and a stale completion may still occupy the entries of these buffers.
    /// Reusing them any sooner could overrun the queue.
    RefillPool(Vec<SharedBuffer>),
    /// Takes back the receive and reply buffers of destroyed connections, which wait for the same
    /// reason.
    ReturnBuffers(RailId, Vec<(BufferRole, Buffer)>),
    /// Opens an inbound connection. If its sender has restarted, the last messages of the old
    /// connection are delivered first.
    OpenInbound(ConnId, Q::InboundHandle),
    /// Removes an inbound connection, once its last messages have been delivered.
    RemoveInbound(ConnId, Tag),
    /// Replaces the shared receive queue of a rail.
    Rebuild(RailId),
    /// Gives a rail its queue back, once the packets that are left in the queue have been counted.
    Detach(RailId),
}

/// The result of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There may be more to do at once.
    Busy,
    /// There is nothing to do until a packet, a completion or an order arrives, or until this time.
    Idle(Option<Instant>),
    /// The worker has been told to stop.
    Stop,
}

/// The state of one worker thread.
pub struct Worker<Q: Queue, D> {
    pub(super) rails: RailQueues<Q>,
    pub(super) device: D,
    driver: Driver<Q::Connection, SharedBuffer>,
    pub(super) transmitter: Transmitter,
    streams: Streams,
    writer: PacketWriter,
    mtu: u16,
    /// Whether the sources of certified peers are checked. They never are in Ethernet mode.
    checks_sources: bool,
    icmp: IcmpErrors,
    commands: mpsc::Receiver<WorkerCommand<Q>>,
    reporter: Reporter<Q>,
    barrier: CompletionBarrier<AfterDrain<Q>>,
    /// The total number of send buffers.
    send_buffers: usize,
    pub(super) busy_poller: BusyPoller,
}

impl<Q: Queue, D: Device> Worker<Q, D> {
    /// Makes worker number `index`.
    pub fn new(
        index: usize,
        (device, forwarding): (D, Forwarding),
        buffers: SendBuffers,
        driver: Driver<Q::Connection, SharedBuffer>,
        commands: mpsc::Receiver<WorkerCommand<Q>>,
        reports: MailboxSender<(usize, Report<Q>)>,
    ) -> Self {
        let mode = forwarding.mode();
        let transmitter = Transmitter::new(forwarding, buffers);
        Self {
            send_buffers: transmitter.free_buffers(),
            rails: RailQueues::new(),
            device,
            driver,
            transmitter,
            streams: Streams::default(),
            writer: PacketWriter::new(mode),
            mtu: u16::MAX,
            checks_sources: mode == Mode::Ip,
            icmp: IcmpErrors::new(mode),
            commands,
            reporter: Reporter::new(index, reports),
            barrier: CompletionBarrier::new(),
            busy_poller: BusyPoller::new(),
        }
    }

    /// The worker's counters, which any thread may read.
    pub fn counters(&self) -> Arc<Counters> {
        Arc::clone(self.reporter.counters())
    }

    /// Stops using a rail's queue, and asks the control thread to restart the rail.
    pub(super) fn fail_queue(&mut self, rail: RailId, error: io::Error) {
        if let Some(attached) = self.rails.get(rail) {
            attached.queue.mark_broken();
        }
        self.reporter.send(Report::Broken(rail, error));
    }

    /// Runs one round. It never blocks, and it has left the guard when it returns.
    pub fn step(&mut self, now: Instant) -> Step {
        let polled = self.rails.poll(&self.reporter);
        self.barrier.note_poll(polled.least_of_undrained);
        let mut is_busy = polled.has_completions || polled.least_of_undrained.is_some();

        while let Ok(command) = self.commands.try_recv() {
            if self.handle_command(command, now).is_break() {
                return Step::Stop;
            }
            is_busy = true;
        }

        let Self { rails, device, transmitter, writer, icmp, streams, reporter, .. } = self;
        let mut round =
            Round { guard: self.driver.enter(), queues: &mut rails.queues, reporter, now };
        let mut destination = Destination {
            device,
            mtu: self.mtu,
            checks_sources: self.checks_sources,
            writer,
            icmp,
            streams,
            transmitter,
            received_bytes: 0,
        };
        let mut is_reposted = true;
        for receiver in &mut rails.receivers {
            is_reposted &= handle_completions(receiver, &mut destination, &mut round);
        }
        let received_bytes = destination.received_bytes;
        is_busy |= transmitter.run(device, &mut round);
        let bytes = received_bytes + transmitter.round_bytes();
        // The replies come last, so that they do not delay the answer to a packet that has just arrived.
        for (RailReceiver { inbound, .. }, queue) in
            rails.receivers.iter_mut().zip(&mut *round.queues)
        {
            is_reposted &= inbound.post_buffers_and_replies(streams, queue, reporter, now);
        }
        reporter.counters().early_bytes.set(streams.early_bytes() as u64);
        // This leaves the guard.
        drop(round);

        is_busy |= !self.barrier.is_empty();
        while let Some(work) = self.barrier.pop_due() {
            self.finish_after_drain(work, now);
        }

        if is_busy {
            self.busy_poller.note_work(bytes, now);
            return Step::Busy;
        }
        self.rails.count_reply_buffers(self.reporter.counters());
        let retry = (!is_reposted).then(|| now + REPOST_DELAY);
        Step::Idle([retry, self.transmitter.deadline()].into_iter().flatten().min())
    }

    fn handle_command(&mut self, command: WorkerCommand<Q>, now: Instant) -> ControlFlow<()> {
        match command {
            WorkerCommand::Order(order) => self.handle_order(order, now),
            WorkerCommand::Attach(rail, attachment) => {
                self.barrier.add_queue(self.send_buffers + attachment.rail_buffers.count());
                self.rails.attach(rail, *attachment, self.reporter.counters());
            }
            WorkerCommand::InboundCreated(id, handle) => {
                self.barrier.push(AfterDrain::OpenInbound(id, handle));
            }
            WorkerCommand::Detach(rail) => self.barrier.push(AfterDrain::Detach(rail)),
            WorkerCommand::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn handle_order(&mut self, order: Order, now: Instant) {
        let Self { rails, transmitter, icmp, device, reporter, .. } = self;
        match order {
            Order::AddPeer(peer, host, traffic) => {
                transmitter.lanes().add(peer, traffic);
                transmitter.forwarding().loop_check().add_host(host);
            }
            Order::Copies(peer, copies) => transmitter.lanes().set_copies(peer, copies),
            Order::RemovePeer(peer, host) => {
                transmitter.lanes().remove(peer, reporter);
                transmitter.forwarding().loop_check().remove_host(host);
                transmitter.set_failed(peer, false);
                self.streams.forget_peer(peer);
            }
            Order::UnderlayAddress(host, true) => {
                transmitter.forwarding().loop_check().add_host(host);
            }
            Order::UnderlayAddress(host, false) => {
                transmitter.forwarding().loop_check().remove_host(host);
            }
            Order::Neighbour(address, peer) => {
                transmitter.set_neighbour(address, peer);
                rails.report_again(address, peer);
            }
            Order::Unresolvable(address) => transmitter.give_up_address(address, |frame| {
                reporter.count_drops(Loss::NoNeighbour, 1, None);
                icmp.unreachable(frame, device, now);
            }),
            Order::Routes(routes) => transmitter.set_routes(routes),
            Order::StartHandshake(new) => {
                transmitter.lanes().handshakes().start(new, &mut rails.queues);
            }
            Order::SendFlight(ring, flight) => {
                transmitter.lanes().handshakes().send_flight(ring, &flight);
            }
            Order::SendGoodbye(ring, goodbye) => {
                transmitter.lanes().handshakes().send_goodbye(ring, goodbye);
            }
            Order::Connected(peer, opened) => {
                let guard = self.driver.enter();
                let mut round = Round { guard, queues: &mut rails.queues, reporter, now };
                transmitter.lanes().open_ring(peer, *opened, &mut round);
            }
            Order::MoveBacklog { from, to } => transmitter.lanes().move_backlog(from, to, reporter),
            Order::GiveUp(peer, reason) => {
                let dropped = |frame: &[u8]| icmp.unreachable(frame, device, now);
                transmitter.lanes().give_up(peer, reason, reporter, dropped);
            }
            Order::Failed(peer, has_failed) => transmitter.set_failed(peer, has_failed),
            Order::Retire(peer, ring) => transmitter.lanes().retire(peer, ring, now),
            Order::SeveralPaths(peer, has_several) => {
                transmitter.lanes().set_several_paths(peer, has_several);
            }
            Order::Admit(admitted) => {
                if let Some(attached) = rails.get(admitted.id.rail()) {
                    attached.inbound.admit(&admitted);
                }
            }
            Order::Answer(id, tag, answer) => self.answer(id, tag, answer),
            Order::Drain(id, tag) => self.barrier.push(AfterDrain::RemoveInbound(id, tag)),
            Order::Killed(peer, ring) => {
                transmitter.lanes().handshakes().remove(ring, &mut rails.queues);
                transmitter.lanes().visit(peer);
            }
            Order::Reclaimed(buffers) => self.barrier.push(AfterDrain::RefillPool(buffers)),
            // The order has already done its job, because every order is followed by another poll.
            Order::Poll => {}
            Order::Reclaim => {
                for (queue, rail) in rails.queues.iter_mut().zip(RailId::all()) {
                    self.barrier.push(AfterDrain::ReturnBuffers(rail, queue.reclaim()));
                }
            }
            Order::Rebuild(rail) => self.barrier.push(AfterDrain::Rebuild(rail)),
            Order::MuteUnreachable => icmp.mute_unreachable(),
            Order::Configure(tuning) => self.configure(tuning),
        }
    }

    /// Passes the control thread's answer to an inbound connection, unless that is gone.
    fn answer(&mut self, id: ConnId, tag: Tag, answer: Answer) {
        let Some(attached) = self.rails.get(id.rail()) else { return };
        let peer =
            if let Answer::Open(authenticated) = &answer { Some(authenticated.peer) } else { None };
        attached.inbound.answer(id, tag, answer, &mut self.streams);
        // If the peer has been removed already, no later order would remove its stream.
        if let Some(peer) = peer.filter(|&peer| !self.transmitter.lanes().contains(peer)) {
            self.streams.forget_peer(peer);
        }
    }

    fn configure(&mut self, tuning: Tuning) {
        let Tuning { offloads, merges, mtu, busy_poll, underlay, source_check } = tuning;
        let forwarding = self.transmitter.forwarding();
        self.writer.set_offloads(offloads, merges);
        self.mtu = mtu;
        self.checks_sources = source_check && forwarding.mode() == Mode::Ip;
        forwarding.loop_check().set_underlay(underlay);
        self.busy_poller.set(busy_poll);
    }

    fn finish_after_drain(&mut self, work: AfterDrain<Q>, now: Instant) {
        let Self { rails, transmitter, reporter, .. } = self;
        match work {
            AfterDrain::RefillPool(buffers) => transmitter.lanes().refill_pool(buffers),
            AfterDrain::ReturnBuffers(rail, buffers) => {
                let Some(AttachedRail { queue, inbound }) = rails.get(rail) else { return };
                for (purpose, buffer) in buffers {
                    match purpose {
                        BufferRole::Message(_) => inbound.put_message_buffer(buffer),
                        BufferRole::SentReply(tag) => inbound.complete_reply(tag, buffer),
                        BufferRole::AwaitedReply(_) => queue.reply_buffers().push(buffer),
                    }
                }
            }
            AfterDrain::OpenInbound(id, handle) => {
                if let Some(AttachedRail { queue, inbound }) = rails.get(id.rail()) {
                    inbound.prepare(id, handle, queue, reporter);
                }
            }
            AfterDrain::RemoveInbound(id, tag) => {
                if let Some(AttachedRail { queue, inbound }) = rails.get(id.rail()) {
                    inbound.remove(id, tag, &mut self.streams, queue, reporter, now);
                }
                reporter.send(Report::Drained(id));
            }
            AfterDrain::Rebuild(rail) => {
                let outcome = rails
                    .get(rail)
                    .map(|attached| attached.inbound.rebuild(attached.queue, reporter.counters()));
                reporter.send(Report::Rebuilt(rail));
                // If the rebuild has failed, the rail restarts with a new queue.
                if let Some(Err(error)) = outcome {
                    self.fail_queue(rail, error);
                }
            }
            AfterDrain::Detach(rail) => {
                transmitter.lanes().handshakes().forget_rail(rail);
                let queue = rails.detach(rail, reporter.counters());
                reporter.send(Report::Detached(rail, queue.map(Box::new)));
            }
        }
    }
}
