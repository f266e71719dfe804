//! Changes that concern every peer, such as going down or a new key.
//!
//! There may be too many peers to apply a change to all of them at once. It is only recorded here,
//! under a new generation, and each peer knows the generation that it has reached. A peer catches
//! up when the sweep comes to it, or before that if there is news of it. So it gets every change,
//! however quickly they follow each other, and no change reaches what was made after it.

use std::collections::BTreeMap;

use crate::rail::RailId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// Close every connection.
    Disconnect,
    /// Close those on one rail, and tell the peer if it sends to us.
    RailLost(RailId),
    /// Greet the peer again, as our rails are other ones.
    Ends,
    /// Review its paths.
    Paths,
    /// Close the inbound connections whose key has been taken away, and put out a peer that may no
    /// longer join. Try the others again at once.
    Membership,
    /// Replace the outbound connections, which proved the key that was ours before.
    OwnKey,
    /// Forget who has answered roll calls.
    ForgetMembers,
    /// Delete the learnt neighbours.
    FlushNeighbours,
}

impl Change {
    /// Whether a peer may have no reason to be one after it.
    pub fn may_end_peers(self) -> bool {
        matches!(self, Self::Disconnect | Self::Membership | Self::OwnKey | Self::ForgetMembers)
    }
}

/// How many changes there had been at some moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

#[derive(Default)]
pub struct Changes {
    current: Generation,
    /// When each kind was last made. To apply one twice does no more than to apply it once.
    latest: BTreeMap<Change, Generation>,
}

impl Changes {
    pub fn record(&mut self, change: Change) {
        self.current.0 += 1;
        self.latest.insert(change, self.current);
    }

    pub fn current(&self) -> Generation {
        self.current
    }

    /// The changes that were made after a generation.
    pub fn since(&self, reached: Generation) -> Vec<Change> {
        let missed = self.latest.iter().filter(|&(_, &generation)| generation > reached);
        missed.map(|(&change, _)| change).collect()
    }
}
