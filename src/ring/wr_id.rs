//! The `wr_id` of a work request, and the reasons why a completion can be stale.

const GENERATION_BITS: u32 = 46;
const GENERATION_MASK: u64 = (1 << GENERATION_BITS) - 1;
const KIND_SHIFT: u32 = 62;

/// Generations start just before their wraparound, so that any bug in handling it shows up
/// immediately.
pub(super) const FIRST_GENERATION: u64 = GENERATION_MASK - 20;

/// Whether a work request is a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A send. The index in its [`WrId`] identifies a ring.
    Send = 1,
    /// A receive. The index in its [`WrId`] identifies a receive slot.
    Receive = 2,
}

/// The id of a work request, which its completion carries back. It is plain data and never a
/// pointer, so any value is safe to decode.
///
/// ```text
///  63  62 61            46 45                                  0
/// ┌──────┬────────────────┬─────────────────────────────────────┐
/// │ kind │     index      │             generation              │
/// └──────┴────────────────┴─────────────────────────────────────┘
/// ```
///
/// The values with all bits clear and all bits set have no kind, so they are always invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WrId(pub u64);

impl WrId {
    /// Packs the fields. Only the low 46 bits of the generation are kept.
    #[inline]
    pub fn new(kind: Kind, index: u16, generation: u64) -> Self {
        let index = u64::from(index) << GENERATION_BITS;
        Self((kind as u64) << KIND_SHIFT | index | generation & GENERATION_MASK)
    }

    /// The kind, if the value has one.
    #[inline]
    pub fn kind(self) -> Option<Kind> {
        match self.0 >> KIND_SHIFT {
            1 => Some(Kind::Send),
            2 => Some(Kind::Receive),
            _ => None,
        }
    }

    /// The index of the ring or of the receive slot.
    #[inline]
    pub fn index(self) -> u16 {
        (self.0 >> GENERATION_BITS & 0xffff) as u16
    }

    /// The low 46 bits of the generation, a number that grows with each request.
    #[inline]
    pub fn generation(self) -> u64 {
        self.0 & GENERATION_MASK
    }

    /// Fills in the generation, which must have been zero.
    #[inline]
    pub(super) fn with_generation(self, generation: u64) -> Self {
        Self(self.0 | generation & GENERATION_MASK)
    }

    /// How many generations this one comes after `first`, allowing for wraparound.
    pub(super) fn since(self, first: u64) -> u64 {
        self.generation().wrapping_sub(first) & GENERATION_MASK
    }

    /// Whether this generation comes before `other`, allowing for wraparound.
    pub(super) fn precedes(self, other: u64) -> bool {
        self.since(other) > GENERATION_MASK / 2
    }
}

/// The reason why a completion was ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stale {
    /// Its ring has been killed.
    DeadRing,
    /// Its slot has already been unmapped. It may belong to an earlier ring with the same index.
    OldGeneration,
    /// Its `wr_id` matches no request that was ever posted.
    Invalid,
}

impl Stale {
    /// Classifies a `wr_id` that matches no slot, given that all generations before `next` have
    /// been used.
    pub(super) fn of(wr_id: WrId, next: u64) -> Self {
        if wr_id.precedes(next) { Self::OldGeneration } else { Self::Invalid }
    }
}
