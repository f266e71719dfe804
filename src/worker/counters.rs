//! What a worker counts. It is the only writer, and the control thread reads.

use crate::rail::{MAX_RAILS, RailId};
use crate::ring::counter::Counter;
use crate::wire::FRAME_HEADER;

macro_rules! losses {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Loss {
            $($(#[$doc])* $variant,)*
        }

        impl Loss {
            /// Every reason, with its name in the output.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];
        }
    };
}

losses! {
    /// Nobody has the address of its next hop.
    NoNeighbour = "no_neighbour",
    /// Too many packets were waiting to learn who has.
    UnresolvedFull = "unresolved_full",
    /// Its gateway depends on something that a TUN device does not show, such as its mark.
    NoGateway = "no_gateway",
    /// It was for every member, and one of them could not take it, or there is none.
    Multicast = "multicast",
    /// It is the link's own traffic to a peer, and was routed into the link.
    Loop = "loop",
    /// The device gave something that is not an IP packet, or in Ethernet mode a frame.
    Malformed = "malformed",
    /// It is longer than any IP packet.
    Oversize = "oversize",
    /// The peer's ring had no room, and the worker could not wait.
    RingFull = "ring_full",
    /// Too many packets were waiting for a connection already.
    WaitFull = "wait_full",
    /// It waited for a connection in vain.
    Unreachable = "unreachable",
    /// The link was down.
    LinkDown = "link_down",
    /// It was unconfirmed when its ring failed or was destroyed, and could not be sent again.
    Teardown = "teardown",
    /// Reading it from the device failed.
    TunRead = "tun_read",
    /// A message was cut off in transit.
    ReceiveError = "receive_error",
    /// A message was not framed as it should be.
    BadFrame = "bad_frame",
    /// It was in an encrypted message that did not open, or behind one on the same connection.
    Forged = "forged",
    /// Its message named no open connection.
    UnknownConnection = "unknown_connection",
    /// It came on an old connection after its successor had delivered.
    Superseded = "superseded",
    /// It was sent again, by a peer that had been forgotten, so it may have been delivered before.
    Doubtful = "doubtful",
    /// It came from a peer, and does not fit the MTU.
    TooBig = "too_big",
    /// Its checksum or segments could not be made as described.
    BadOffload = "bad_offload",
    /// The device refused it.
    TunWrite = "tun_write",
}

/// One worker's counters.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Counters {
    drops: [Counter; Loss::ALL.len()],
    /// Transmit buffers in the pool, or ready for the next read.
    pub tx_free: Counter,
    rails: [RailCounters; MAX_RAILS],
    /// How often the receive queue was rebuilt to get such buffers back.
    pub rx_rebuilds: Counter,
    /// Messages that were sent again after their ring had died.
    pub replayed: Counter,
    /// Messages that came a second time or after a later one, and were passed over.
    pub repeated: Counter,
    /// Messages that never came, as the numbers of later ones show.
    pub missed: Counter,
    /// Frames for one station that went to every peer, as it was not known.
    pub flooded: Counter,
    /// Frames whose source found no room in the table of MAC addresses.
    pub unlearnt: Counter,
    /// Bytes that wait for a neighbour, a connection or a slow member.
    pub waiting: Counter,
}

/// The buffers that one worker has on one rail.
#[derive(Debug, Default)]
pub struct RailCounters {
    /// Receive buffers in all.
    pub rx_total: Counter,
    /// Those that the fabric holds.
    pub rx_posted: Counter,
    /// Those that no connection needs at present.
    pub rx_spare: Counter,
    /// Those of the posted that seem to have gone down with a connection.
    pub rx_lost: Counter,
    /// Buffers for replies, in either direction.
    pub replies_total: Counter,
    /// Those that are free.
    pub replies_free: Counter,
}

impl Counters {
    /// Those of one rail.
    #[inline]
    pub fn rail(&self, rail: RailId) -> &RailCounters {
        let [first, ..] = &self.rails;
        self.rails.get(rail.index()).unwrap_or(first)
    }

    /// One of them, summed over the rails.
    pub fn of_rails(&self, read: fn(&RailCounters) -> &Counter) -> u64 {
        self.rails.iter().map(|rail| read(rail).get()).sum()
    }

    /// How many packets were dropped for this reason.
    pub fn dropped(&self, reason: Loss) -> u64 {
        self.drops.get(reason as usize).map_or(0, Counter::get)
    }

    pub(super) fn count_drops(&self, reason: Loss, packets: u64) {
        if let Some(drops) = self.drops.get(reason as usize) {
            drops.add(packets);
        }
    }
}

/// What one worker has exchanged with one peer. A super-packet counts as one packet.
#[derive(Debug, Default)]
#[repr(C)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Traffic {
    pub tx_packets: Counter,
    pub tx_bytes: Counter,
    pub rx_packets: Counter,
    pub rx_bytes: Counter,
    pub drops: Counter,
    /// Keeps the next worker's off its cache lines, with less waste than alignment would have.
    _gap: [u64; 6],
}

impl Traffic {
    #[inline]
    pub(super) fn count_sent(&self, frame_len: usize) {
        self.tx_packets.add(1);
        self.tx_bytes.add(frame_len.saturating_sub(FRAME_HEADER) as u64);
    }

    #[inline]
    pub(super) fn count_received(&self, packets: u64, bytes: usize) {
        self.rx_packets.add(packets);
        self.rx_bytes.add(bytes as u64);
    }
}
