//! A worker's receive buffers on a rail: how many there are, and how much locked memory they need.

use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::RailId;
use crate::pool::{Buffer, Region};
use crate::wire::{BUFFER_SIZE, IDLE_CREDITS, MAX_REPLY};

/// The most buffers on one connection's own receive queue.
const MAX_WINDOW: u16 = 64;
/// When several rails divide a worker's receive buffers, each rail still gets at least this many.
const MIN_BUFFERS_PER_RAIL: u16 = 16;

/// The form of a rail's receive queues: shared, or one for each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReceiveMode {
    /// All connections of a worker take their buffers from one shared receive queue.
    Shared,
    /// Each connection has its own receive queue. The sender gets one credit for each buffer in it.
    Own,
}

impl fmt::Display for ReceiveMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Shared => "shared",
            Self::Own => "own",
        })
    }
}

/// The `receive` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReceiveChoice {
    /// Use a shared receive queue, unless the provider has none or has a known defect in it.
    #[default]
    Auto,
    /// Always use [`ReceiveMode::Shared`].
    Shared,
    /// Always use [`ReceiveMode::Own`].
    Own,
}

/// The parameters with which a rail's fabric is opened.
#[derive(Clone, Debug)]
pub struct FabricParams {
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

impl FabricParams {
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
    pub fn sizes(&self, receive: ReceiveMode) -> BufferCounts {
        let queues = u16::try_from(self.transmit.len()).unwrap_or(u16::MAX);
        BufferCounts::on_one_of(self.rails, queues, receive, self.rxring)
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
pub struct BufferCounts {
    /// Full-size buffers for receiving messages.
    pub messages: u16,
    /// Small buffers for receiving replies on outbound connections.
    pub awaited_replies: u16,
    /// Small buffers for sending replies on inbound connections.
    pub sent_replies: u16,
    /// `None` with a shared receive queue.
    pub own: Option<OwnLimits>,
}

impl BufferCounts {
    /// The counts for a link with one rail.
    ///
    /// With the default `rxring`, own queues lock just under twice the memory of a shared queue.
    /// They have room for 256 peers plus a quarter, because a connection overlaps with its
    /// successor. There is room for one more, which the control thread keeps free for a handshake.
    pub fn new(receive: ReceiveMode, rxring: u16) -> Self {
        Self::on_one_of(1, 1, receive, rxring)
    }

    /// The counts on one of `rails` rails, for a link with `queues` workers.
    ///
    /// The rails divide each worker's buffers, but each rail keeps at least one worker's worth in
    /// total. So memory grows with the larger of `queues` and `rails`, and not with their product.
    pub fn on_one_of(rails: u16, queues: u16, receive: ReceiveMode, rxring: u16) -> Self {
        let parts = rails.min(queues).max(1);
        let sent_replies = rxring.clamp(256, 2048) / parts;
        let rxring = (rxring / parts).max(rxring.min(MIN_BUFFERS_PER_RAIL));
        let own = (receive == ReceiveMode::Own).then(|| OwnLimits {
            connections: (rxring + rxring / 4).max(16) + 1,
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
#[expect(missing_docs, reason = "`BufferCounts` has the same fields")]
pub struct RailBuffers {
    pub messages: Vec<Buffer>,
    pub awaited_replies: Vec<Buffer>,
    pub sent_replies: Vec<Buffer>,
    pub own: Option<OwnLimits>,
}

impl RailBuffers {
    /// Allocates the buffers. It also returns the region of the message buffers and the region of
    /// the reply buffers, in that order, for registration.
    pub fn map(sizes: BufferCounts) -> io::Result<(Self, [Arc<Region>; 2])> {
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
    pub rail_buffers: RailBuffers,
}

/// The size of one entry in an mlx5 send queue. The number of entries is a power of two.
const SEND_ENTRY_BYTES: u64 = 256;
/// Completion queues and shared receive queues take less than this fraction of the buffers' size.
const QUEUE_FRACTION: u64 = 64;
/// For doorbells, and for rounding each region up to whole pages.
const SPARE_PAGES: u64 = 1024;
/// The advised limit leaves room for at least this many peers.
const ADVISED_PEERS: u64 = 256;

/// An estimate of how much of the locked-memory limit one link needs.
///
/// The kernel counts the registered buffers. On hardware it also counts each QP's work queues, so
/// the need grows with the number of peers. The estimate uses the sizes of mlx5.
#[derive(Clone, Copy, Debug)]
pub struct LockedMemory {
    fixed_bytes: u64,
    bytes_per_peer: u64,
}

impl LockedMemory {
    /// The estimate for a link whose registered buffers total `buffer_bytes`.
    pub fn new(buffer_bytes: u64, queues: u64, txring: u16, is_software: bool) -> Self {
        let page = rustix::param::page_size() as u64;
        Self::with_page_size(page, buffer_bytes, queues, txring, is_software)
    }

    /// Memory is locked in whole pages, which have 64 KiB on some arm64 kernels.
    fn with_page_size(
        page: u64,
        buffer_bytes: u64,
        queues: u64,
        txring: u16,
        is_software: bool,
    ) -> Self {
        let fixed_bytes = buffer_bytes + SPARE_PAGES * page;
        if is_software {
            return Self { fixed_bytes, bytes_per_peer: 0 };
        }
        // Add one page for the sending QP's receive queue, and one for the whole receiving QP.
        let send_queue = u64::from(txring).next_power_of_two() * SEND_ENTRY_BYTES;
        Self {
            fixed_bytes: fixed_bytes + buffer_bytes / QUEUE_FRACTION,
            bytes_per_peer: queues * (send_queue.next_multiple_of(page) + 2 * page),
        }
    }

    /// The limit that lets every worker have one connection to and one from each of `peers` peers.
    pub fn needed_kibibytes(self, peers: u64) -> u64 {
        self.fixed_bytes.saturating_add(self.bytes_per_peer.saturating_mul(peers)).div_ceil(1024)
    }

    /// The limit to advise. It leaves room for more peers, and for replacing every connection at
    /// once.
    pub fn advised_kibibytes(self, peers: u64) -> u64 {
        self.needed_kibibytes(peers.max(ADVISED_PEERS).saturating_mul(2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_locks_whole_pages() {
        let kibibytes_per_peer = |page| {
            let memory = LockedMemory::with_page_size(page, 32 << 20, 1, 128, false);
            memory.needed_kibibytes(1) - memory.needed_kibibytes(0)
        };
        assert_eq!([4096, 65536].map(kibibytes_per_peer), [32 + 2 * 4, 3 * 64]);
    }

    #[test]
    fn own_queues_serve_256_peers_in_twice_the_memory_of_a_shared_one() {
        let [shared, own] =
            [ReceiveMode::Shared, ReceiveMode::Own].map(|form| BufferCounts::new(form, 256));
        assert!(shared.bytes(241) <= 32 << 20 && own.bytes(241) <= 2 * shared.bytes(241));
        assert_eq!(own.own.map(|own| (own.connections, own.surplus)), Some((321, 112)));
    }

    #[test]
    fn receive_memory_grows_with_queues_or_rails_and_not_with_their_product() {
        let one = BufferCounts::new(ReceiveMode::Shared, 256).bytes(0);
        for (rails, queues) in (1..=16).flat_map(|rails| (1..=64).map(move |it| (rails, it))) {
            let each = BufferCounts::on_one_of(rails, queues, ReceiveMode::Shared, 256).bytes(0);
            assert!(each * u64::from(rails * queues) <= one * u64::from(rails.max(queues)));
        }
    }

    #[test]
    fn the_largest_rings_still_fit_a_completion_queue_of_soft_roce() {
        assert!(BufferCounts::new(ReceiveMode::Shared, 8192).completions(15_361) <= 32_767);
    }
}
