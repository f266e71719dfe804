//! How many buffers a worker has on a rail, and their memory.

use std::io;
use std::sync::Arc;

use super::adapter::{Receive, ReceiveChoice};
use super::id::RailId;
use crate::pool::{Buffer, Region};
use crate::wire::{BUFFER_SIZE, IDLE_CREDITS, MAX_REPLY};

/// The most buffers on one connection's own receive queue.
const MAX_WINDOW: u16 = 64;
/// When several rails divide a worker's receive buffers, each rail still gets at least this many.
const LEAST_SHARE: u16 = 16;

/// The parameters with which a rail's fabric is opened.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The rail's id, which becomes part of each [`ConnId`](super::ConnId).
    pub rail: RailId,
    /// How many rails the link has on this fabric.
    pub rails: u16,
    /// The region of each worker's transmit buffers. The regions outlive the rail.
    pub transmit: Vec<Arc<Region>>,
    /// How many buffers each of those regions holds.
    pub sends: u16,
    /// The number of slots in a ring.
    pub txring: u16,
    /// The `rxring` setting.
    pub rxring: u16,
    /// The `receive` setting.
    pub receive: ReceiveChoice,
    /// The most memory that one worker's buffers may take.
    pub max_bytes: u64,
}

impl Plan {
    /// Parameters for one worker with very little memory, for a program that only tests
    /// connections.
    pub fn small(transmit: Arc<Region>, sends: u16) -> Self {
        Self {
            rail: RailId::default(),
            rails: 1,
            transmit: vec![transmit],
            sends,
            txring: sends,
            rxring: 4,
            receive: ReceiveChoice::Auto,
            max_bytes: u64::MAX,
        }
    }

    /// How many buffers each worker gets on this rail.
    pub fn sizes(&self, receive: Receive) -> Sizes {
        let queues = u16::try_from(self.transmit.len()).unwrap_or(u16::MAX);
        Sizes::on_one_of(self.rails, queues, receive, self.rxring)
    }
}

/// How a worker's receive buffers are divided when each connection has its own receive queue.
#[derive(Clone, Copy, Debug)]
pub struct OwnLimits {
    /// The most connections. Each is guaranteed [`IDLE_CREDITS`] buffers.
    pub connections: u16,
    /// How many further buffers the busy connections share.
    pub surplus: u16,
    /// The most buffers that one connection can have.
    pub window: u16,
}

/// How many buffers of each kind one worker has on one rail, apart from its transmit buffers.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Full-size buffers for receiving messages.
    pub messages: u16,
    /// Small buffers for receiving replies on outbound connections.
    pub awaited_replies: u16,
    /// Small buffers for sending replies on inbound connections.
    pub sent_replies: u16,
    /// `None` with a shared receive queue.
    pub own: Option<OwnLimits>,
}

impl Sizes {
    /// The counts for a link with one rail.
    ///
    /// With the default `rxring`, own queues lock just under twice the memory of a shared queue.
    /// They have room for 256 peers plus a quarter, because a connection overlaps with its
    /// successor.
    pub fn new(receive: Receive, rxring: u16) -> Self {
        Self::on_one_of(1, 1, receive, rxring)
    }

    /// The counts on one of `rails` rails, for a link with `queues` workers.
    ///
    /// The rails divide each worker's buffers, but each rail keeps at least one worker's worth in
    /// total. So memory grows with the larger of `queues` and `rails`, and not with their product.
    pub fn on_one_of(rails: u16, queues: u16, receive: Receive, rxring: u16) -> Self {
        let parts = rails.min(queues).max(1);
        let sent_replies = rxring.clamp(256, 2048) / parts;
        let rxring = (rxring / parts).max(rxring.min(LEAST_SHARE));
        let own = (receive == Receive::Own).then(|| OwnLimits {
            connections: (rxring + rxring / 4).max(16),
            surplus: (rxring / 2 - rxring / 16).max(8),
            window: MAX_WINDOW,
        });
        Self {
            messages: own.map_or(rxring, |own| own.connections * IDLE_CREDITS + own.surplus),
            awaited_replies: 2 * sent_replies,
            sent_replies,
            own,
        }
    }

    /// The number of reply buffers, in both directions together.
    pub fn replies(&self) -> u16 {
        self.awaited_replies + self.sent_replies
    }

    /// The total size of these buffers and of `sends` transmit buffers.
    pub fn bytes(&self, sends: u16) -> u64 {
        (u64::from(sends) + u64::from(self.messages)) * BUFFER_SIZE as u64
            + u64::from(self.replies()) * MAX_REPLY as u64
    }

    /// The most completions that can be outstanding for a worker with `sends` transmit buffers.
    /// Each work request needs a buffer, so this is the total number of buffers.
    pub fn completions(&self, sends: u16) -> usize {
        usize::from(sends) + usize::from(self.messages) + usize::from(self.replies())
    }
}

/// The buffers that a rail gives a worker. [`BufferCounts`] describes the fields.
#[derive(Default)]
#[expect(missing_docs, reason = "`Sizes` has the same fields")]
pub struct Stock {
    pub messages: Vec<Buffer>,
    pub awaited_replies: Vec<Buffer>,
    pub sent_replies: Vec<Buffer>,
    pub own: Option<OwnLimits>,
}

impl Stock {
    /// Allocates the buffers. It also returns the region of the message buffers and the region of
    /// the reply buffers, in that order, for registration.
    pub fn map(sizes: Sizes) -> io::Result<(Self, [Arc<Region>; 2])> {
        let (large, messages) = Region::carve(sizes.messages.into(), BUFFER_SIZE)?;
        let (small, mut awaited_replies) = Region::carve(sizes.replies().into(), MAX_REPLY)?;
        let sent_replies = awaited_replies.split_off(sizes.awaited_replies.into());
        Ok((Self { messages, awaited_replies, sent_replies, own: sizes.own }, [large, small]))
    }

    /// The total number of buffers.
    pub fn count(&self) -> usize {
        self.messages.len() + self.awaited_replies.len() + self.sent_replies.len()
    }
}

/// What each worker gets from a rail that has started.
pub struct Attachment<Q> {
    /// The worker's completion queue and receive queues.
    pub queue: Q,
    /// The buffers to post to it.
    pub stock: Stock,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_queues_serve_256_peers_in_twice_the_memory_of_a_shared_one() {
        let [shared, own] = [Receive::Shared, Receive::Own].map(|form| Sizes::new(form, 256));
        assert!(shared.bytes(241) <= 32 << 20 && own.bytes(241) <= 2 * shared.bytes(241));
        assert_eq!(own.own.map(|own| (own.connections, own.surplus)), Some((320, 112)));
    }

    #[test]
    fn receive_memory_grows_with_queues_or_rails_and_not_with_their_product() {
        let one = Sizes::new(Receive::Shared, 256).bytes(0);
        for (rails, queues) in (1..=16).flat_map(|rails| (1..=64).map(move |it| (rails, it))) {
            let each = Sizes::on_one_of(rails, queues, Receive::Shared, 256).bytes(0);
            assert!(each * u64::from(rails * queues) <= one * u64::from(rails.max(queues)));
        }
    }

    #[test]
    fn the_largest_rings_still_fit_a_completion_queue_of_soft_roce() {
        assert!(Sizes::new(Receive::Shared, 8192).completions(15_361) <= 32_767);
    }
}
