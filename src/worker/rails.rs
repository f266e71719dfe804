//! What a worker has on each rail: a queue, what it has polled from that, and its inbound connections.

use std::net::IpAddr;

use super::attachment::RailQueue;
use super::counters::Counters;
use super::inbound::Inbound;
use super::orders::Report;
use super::reporter::Reporter;
use crate::rail::PeerId;
use crate::rail::{Attachment, Completions, Queue, RailId, Stock};

/// The receiving side of one rail.
pub(super) struct Receiver<Q: Queue> {
    pub completions: Completions,
    pub inbound: Inbound<Q>,
}

/// What one poll of every rail has found.
pub(super) struct Polled {
    pub has_completions: bool,
    /// The fewest completions that were taken from a queue which has more, unless none has.
    pub least_of_undrained: Option<usize>,
}

/// Both lists have an entry for every rail up to the last that has ever started. They are apart, as
/// a completion on one rail may have a ring posted on any.
pub(super) struct Rails<Q: Queue> {
    queues: Vec<RailQueue<Q>>,
    receivers: Vec<Receiver<Q>>,
}

impl<Q: Queue> Rails<Q> {
    pub(super) fn new() -> Self {
        Self { queues: Vec::new(), receivers: Vec::new() }
    }

    pub(super) fn attach(&mut self, rail: RailId, attachment: Attachment<Q>, counters: &Counters) {
        for missing in RailId::all().take(rail.index() + 1).skip(self.queues.len()) {
            let inbound = Inbound::new(missing, Vec::new(), Vec::new(), None, counters);
            self.queues.push(RailQueue::detached());
            self.receivers.push(Receiver { completions: Completions::new(), inbound });
        }
        let Attachment { queue, stock } = attachment;
        let Stock { messages, awaited_replies, sent_replies, own } = stock;
        let replies = awaited_replies.len() + sent_replies.len();
        counters.rail(rail).replies_total.set(replies as u64);
        if let Some((place, inbound)) = self.get(rail) {
            *place = RailQueue::new(queue, awaited_replies);
            *inbound = Inbound::new(rail, messages, sent_replies, own, counters);
        }
    }

    /// Drops a rail's buffers, and returns its queue.
    pub(super) fn detach(&mut self, rail: RailId, counters: &Counters) -> Option<Q> {
        let (queue, inbound) = self.get(rail)?;
        *inbound = Inbound::new(rail, Vec::new(), Vec::new(), None, counters);
        counters.rail(rail).replies_total.set(0);
        std::mem::replace(queue, RailQueue::detached()).into_inner()
    }

    pub(super) fn get(&mut self, rail: RailId) -> Option<(&mut RailQueue<Q>, &mut Inbound<Q>)> {
        let receiver = self.receivers.get_mut(rail.index())?;
        Some((self.queues.get_mut(rail.index())?, &mut receiver.inbound))
    }

    #[inline]
    pub(super) fn queues(&mut self) -> &mut [RailQueue<Q>] {
        &mut self.queues
    }

    #[inline]
    pub(super) fn both(&mut self) -> (&mut [RailQueue<Q>], &mut [Receiver<Q>]) {
        (&mut self.queues, &mut self.receivers)
    }

    /// Polls every queue. One that fails is given up, and the control thread starts its rail again.
    #[inline]
    pub(super) fn poll(&mut self, reporter: &Reporter<Q>) -> Polled {
        let mut polled = Polled { has_completions: false, least_of_undrained: None };
        for (queue, receiver) in self.queues.iter_mut().zip(&mut self.receivers) {
            let outcome = queue.poll(&mut receiver.completions);
            let count = receiver.completions.len();
            polled.has_completions |= count > 0;
            match outcome {
                Ok(true) => {}
                Ok(false) => {
                    let least = polled.least_of_undrained.get_or_insert(count);
                    *least = count.min(*least);
                }
                Err(error) => {
                    queue.mark_broken();
                    reporter.send(Report::Broken(receiver.inbound.rail(), error));
                }
            }
        }
        polled
    }

    /// Has an address reported again when it is next heard from a peer other than its `holder`.
    pub(super) fn listen_for(&mut self, address: IpAddr, holder: Option<PeerId>) {
        for receiver in &mut self.receivers {
            receiver.inbound.listen_for(address, holder);
        }
    }

    #[inline]
    pub(super) fn count_reply_buffers(&mut self, counters: &Counters) {
        for (queue, Receiver { inbound, .. }) in self.queues.iter_mut().zip(&self.receivers) {
            let free = queue.reply_buffers().len() + inbound.free_reply_buffers();
            counters.rail(inbound.rail()).replies_free.set(free as u64);
        }
    }
}
