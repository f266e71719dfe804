//! The identifiers of rails, connections, peers and lanes.

use std::ops::RangeInclusive;

/// The most rails on one link.
pub const MAX_RAILS: usize = 16;

/// A rail's number within its link. A later rail may reuse it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RailId(u8);

impl RailId {
    /// Every possible id, in order.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..).map(Self).take(MAX_RAILS)
    }

    /// The id in the low four bits of `bits`.
    pub fn from_bits(bits: u8) -> Self {
        Self(bits & 15)
    }

    /// The rail's number, counted from zero.
    #[inline]
    pub fn number(self) -> u8 {
        self.0
    }

    /// The rail's number as an index, which is always below [`MAX_RAILS`].
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0) % MAX_RAILS
    }
}

/// Identifies a connection, or an attempt to connect. It is never a pointer, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

/// The position of the rail's number in a [`ConnId`]. It is above any count of connections, and
/// below the bits that give a `wr_id` its kind.
const RAIL_SHIFT: u32 = 56;

impl ConnId {
    /// The id of the `n`th outbound connection on the first rail.
    pub fn outbound(n: u64) -> Self {
        Self(n * 2 + 2)
    }

    /// The id of the `n`th inbound connection on the first rail.
    pub fn inbound(n: u64) -> Self {
        Self(n * 2 + 1)
    }

    /// Moves an id from the first rail to `rail`. Ids sort by rail first.
    #[must_use]
    pub fn on(self, rail: RailId) -> Self {
        Self(self.0 | u64::from(rail.number()) << RAIL_SHIFT)
    }

    /// The range of all possible ids on a rail.
    pub fn all_on(rail: RailId) -> RangeInclusive<Self> {
        Self(0).on(rail)..=Self((1 << RAIL_SHIFT) - 1).on(rail)
    }

    /// The rail that the connection is on.
    pub fn rail(self) -> RailId {
        let [top, ..] = self.0.to_be_bytes();
        RailId::from_bits(top)
    }

    /// Whether the peer opened the connection.
    pub fn is_inbound(self) -> bool {
        self.0 % 2 == 1
    }
}

/// Identifies a peer. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

/// Identifies a lane, which is one worker's way to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneId {
    /// The peer.
    pub peer: PeerId,
    /// The worker.
    pub queue: usize,
}
