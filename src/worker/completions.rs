//! Takes each completion to its ring or its connection, and each packet that arrives to the device.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::attachment::RailQueue;
use super::counters::Loss;
use super::device::Device;
use super::icmp::{Fit, IcmpErrors, Oversize};
use super::inbound::{Inbound, Successor};
use super::offload::{PacketWriter, SegmentBudget};
use super::rails::Receiver;
use super::receive::Destination;
use super::reporter::Reporter;
use super::streams::{Stream, StreamId, Streams};
use super::transmit::Transmitter;
use crate::packet::Merged;
use crate::pool::Buffer;
use crate::rail::PeerId;
use crate::rail::{Completion, Purpose, Queue};
use crate::ring::Guard;
use crate::wire::Frame;

/// This host's side of the link, as the completions of one round meet it.
pub(super) struct Host<'a, Q: Queue, D> {
    pub device: &'a mut D,
    pub mtu: u16,
    pub streams: &'a mut Streams,
    pub writer: &'a mut PacketWriter,
    pub icmp: &'a mut IcmpErrors,
    pub transmitter: &'a mut Transmitter,
    pub reporter: &'a Reporter<Q>,
    pub now: Instant,
    /// The bytes of the messages so far.
    pub received: usize,
}

impl<Q: Queue, D: Device> Host<'_, Q, D> {
    /// Handles what was polled from the rail at an index, and posts its buffers again. False if
    /// some of that is left for another try.
    #[inline]
    pub(super) fn handle_completions(
        &mut self,
        index: usize,
        receivers: &mut [Receiver<Q>],
        queues: &mut [RailQueue<Q>],
        guard: &mut Guard<'_, Q::Connection, Buffer>,
    ) -> bool {
        let Some(Receiver { completions, inbound }) = receivers.get_mut(index) else { return true };
        let (reporter, now) = (self.reporter, self.now);
        for completion in completions.drain(..) {
            let (owner, message) = match completion {
                Completion::Received(message) => (None, message),
                Completion::Returned { purpose: Purpose::Message(tag), buffer, is_ok: true } => {
                    (Some(tag), buffer)
                }
                other => {
                    self.handle(other, inbound, queues, guard);
                    continue;
                }
            };
            self.received += message.len();
            if let Some(queue) = queues.get(index) {
                inbound.receive(owner, message, self, queue, reporter, now);
            }
        }
        let is_reposted = queues.get_mut(index).is_none_or(|queue| inbound.serve(queue, reporter));
        if inbound.has_successors() {
            supersede(inbound.take_successors(), receivers);
        }
        is_reposted
    }

    /// Handles a completion that is not a message.
    #[inline]
    fn handle(
        &mut self,
        completion: Completion,
        inbound: &mut Inbound<Q>,
        queues: &mut [RailQueue<Q>],
        guard: &mut Guard<'_, Q::Connection, Buffer>,
    ) {
        let (peers, reporter) = (self.transmitter.peers(), self.reporter);
        match completion {
            Completion::Sent(wr_id, outcome) => peers.complete(guard, wr_id, outcome, reporter),
            Completion::Writable(wr_id) => {
                peers.resume(wr_id.index(), guard, queues, reporter, self.now);
            }
            Completion::Returned { purpose: Purpose::AwaitedReply(ring), buffer, is_ok } => {
                peers.take_reply(
                    (ring, inbound.rail()),
                    (buffer, is_ok),
                    guard,
                    queues,
                    reporter,
                    self.now,
                );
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
    fn refuses(&mut self, oversize: Oversize<'_>) -> bool {
        let Oversize { peer, packet, offload, .. } = oversize;
        let Fit::TooBig(complaint) =
            self.transmitter.forwarding().fit_of(packet, offload, self.mtu)
        else {
            return false;
        };
        if let Some(frame) = complaint.and_then(|it| self.icmp.too_big(oversize, it, self.now)) {
            self.transmitter.peers().enqueue(peer, &frame, false, self.reporter);
        }
        true
    }

    #[inline]
    fn note_source(&mut self, peer: PeerId, packet: &[u8]) -> Result<Option<IpAddr>, Loss> {
        self.transmitter.forwarding().note_source(peer, packet, self.reporter.counters(), self.now)
    }

    #[inline]
    fn write(&mut self, frame: Frame<'_>, budget: &mut SegmentBudget) -> Result<(), Loss> {
        self.writer.write(frame, budget, self.device)
    }

    #[inline]
    fn write_run(
        &mut self,
        frame: &mut Frame<'_>,
        following: &[u8],
    ) -> Option<(Merged, Result<(), Loss>)> {
        self.writer.write_run(frame, following, self.device)
    }
}

/// Tells every rail of the connections that have begun to deliver in place of older ones.
#[cold]
fn supersede<Q: Queue>(successors: Vec<Successor>, receivers: &mut [Receiver<Q>]) {
    for successor in successors {
        for receiver in &mut *receivers {
            receiver.inbound.supersede(&successor);
        }
    }
}
