//! The names of a link's rails, and of their fabrics.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most rails on one link.
pub const MAX_RAILS: usize = 16;

/// A rail's place among those of its link. A later rail may get the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RailId(u8);

impl RailId {
    /// Every place, in order.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..).map(Self).take(MAX_RAILS)
    }

    /// The place that the low bits of a number give.
    pub fn from_bits(bits: u8) -> Self {
        Self(bits & 15)
    }

    /// Its number, from zero.
    #[inline]
    pub fn number(self) -> u8 {
        self.0
    }

    /// The same, for looking it up.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0) % MAX_RAILS
    }
}

/// Where a rail stands among those of its link that are on the same fabric. They divide the receive
/// buffers and the workers' CPUs among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// How many come before it.
    pub rank: u16,
    /// How many there are.
    pub rails: u16,
}

impl Share {
    /// That of an only rail.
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
