//! The identifiers of a peer and of a lane, by which a rail reports on their rings.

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
