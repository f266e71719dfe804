//! Dispatches each completion to its lane or to its inbound connection.

use super::context::Round;
use super::counters::Loss;
use super::device::Device;
use super::rail_queues::RailReceiver;
use super::rx::connections::{InboundConnections, ReceivedOn, Successor};
use super::rx::delivery::Destination;
use super::tx::lane::ReplyCompletion;
use super::tx::lanes::Lanes;
use crate::rail::{BufferRole, Completion, Queue};

/// Handles the completions that were polled from the rail at `index`, and then posts that rail's
/// receive buffers and replies. Returns false if some of those must be tried again later.
#[inline]
pub(super) fn handle_completions<Q: Queue>(
    index: usize,
    receivers: &mut [RailReceiver<Q>],
    destination: &mut Destination<'_, impl Device>,
    round: &mut Round<'_, Q>,
) -> bool {
    let Some(RailReceiver { completions, inbound }) = receivers.get_mut(index) else { return true };
    for completion in completions.drain(..) {
        let (received_on, message) = match completion {
            Completion::Received(origin, message) => (ReceivedOn::Shared(origin), message),
            Completion::Returned { purpose: BufferRole::Message(tag), buffer, is_ok: true } => {
                (ReceivedOn::Own(tag), buffer)
            }
            other => {
                handle_other(other, inbound, destination.transmitter.lanes(), round);
                continue;
            }
        };
        destination.received_bytes += message.len();
        inbound.receive(received_on, message, destination, round);
    }
    let queue = round.queues.get_mut(index);
    let is_reposted =
        queue.is_none_or(|queue| inbound.post_buffers_and_replies(queue, round.reporter));
    if inbound.has_successors() {
        supersede(inbound.take_successors(), receivers);
    }
    is_reposted
}

/// Handles a completion that does not bring a message.
#[inline]
fn handle_other<Q: Queue>(
    completion: Completion,
    inbound: &mut InboundConnections<Q>,
    lanes: &mut Lanes,
    round: &mut Round<'_, Q>,
) {
    match completion {
        Completion::Sent(wr_id, outcome) => lanes.complete_send(wr_id, outcome, round),
        Completion::Writable(wr_id) => lanes.resume(wr_id.index(), round),
        Completion::Returned { purpose: BufferRole::AwaitedReply(ring), buffer, is_ok } => {
            lanes.take_reply(ReplyCompletion { ring, rail: inbound.rail(), buffer, is_ok }, round);
        }
        Completion::Returned { purpose: BufferRole::SentReply(tag), buffer, is_ok } => {
            inbound.complete_reply(tag, buffer);
            if !is_ok {
                inbound.fail(tag, round);
            }
        }
        // A halted connection flushes all of its buffers like this, so no drop is counted.
        Completion::Returned { purpose: BufferRole::Message(tag), buffer, .. } => {
            inbound.put_message_buffer(buffer);
            inbound.fail(tag, round);
        }
        Completion::Received(_, buffer) | Completion::Flushed(buffer) => {
            round.reporter.count_drops(Loss::ReceiveError, 1, None);
            inbound.put_message_buffer(buffer);
        }
        Completion::Stale(cause) => drop(round.guard.count(cause)),
    }
}

/// Stops delivery on the connections that these successors replace, which may be on any rail.
#[cold]
fn supersede<Q: Queue>(successors: Vec<Successor>, receivers: &mut [RailReceiver<Q>]) {
    for successor in successors {
        for receiver in &mut *receivers {
            receiver.inbound.supersede(&successor);
        }
    }
}
