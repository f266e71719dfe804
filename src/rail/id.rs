//! The names of a link's rails, and of their fabrics.

use std::fmt;

use serde::{Deserialize, Serialize};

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

/// A rail's position among the link's rails on the same fabric. Those rails divide the receive
/// buffers and the workers' CPUs among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// How many of those rails come before this one.
    pub rank: u16,
    /// How many of those rails there are.
    pub rails: u16,
}

impl Share {
    /// The position of the only rail on a fabric.
    pub const WHOLE: Self = Self { rank: 0, rails: 1 };
}

/// How a rail's messages cross the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FabricKind {
    /// RDMA.
    Verbs,
    /// TCP.
    Tcp,
}

impl fmt::Display for FabricKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}
