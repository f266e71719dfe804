//! Dispatches each completion to its lane or to its inbound connection.

use super::context::Round;
use super::counters::Loss;
use super::device::Device;
use super::rail_queues::RailReceiver;
use super::rx::connections::{InboundConnections, ReceivedOn};
use super::rx::delivery::Destination;
use super::tx::lanes::Lanes;
use super::tx::rings::ReplyCompletion;
use crate::rail::{BufferRole, Completion, Queue};

/// Handles the completions that were polled from one rail, and then reposts that rail's shared receive
/// buffers. Returns false if that must be tried again later.
#[inline]
pub(super) fn handle_completions<Q: Queue>(
    RailReceiver { completions, inbound }: &mut RailReceiver<Q>,
    destination: &mut Destination<'_, impl Device>,
    round: &mut Round<'_, Q>,
) -> bool {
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
    let queue = round.queues.get_mut(inbound.rail().index());
    queue.is_none_or(|queue| inbound.repost(queue, round.reporter.counters()))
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
