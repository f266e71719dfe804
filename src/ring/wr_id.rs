//! The name of a work request.

const GENERATION_BITS: u32 = 46;
const GENERATION_MASK: u64 = (1 << GENERATION_BITS) - 1;
const KIND_SHIFT: u32 = 62;

/// Counting starts just short of the wrap, so that a mistake about it shows at once.
pub(super) const FIRST_GENERATION: u64 = GENERATION_MASK - 20;

/// What a work request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The index is that of a ring.
    Send = 1,
    /// The index is that of a receive slot.
    Receive = 2,
}

/// A `wr_id`: plain data, never a pointer. Every value decodes.
///
/// ```text
///  63  62 61            46 45                                  0
/// ┌──────┬────────────────┬─────────────────────────────────────┐
/// │ kind │     index      │             generation              │
/// └──────┴────────────────┴─────────────────────────────────────┘
/// ```
///
/// Neither all zeros nor all ones has a kind.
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

    /// The index.
    #[inline]
    pub fn index(self) -> u16 {
        (self.0 >> GENERATION_BITS & 0xffff) as u16
    }

    /// The generation.
    #[inline]
    pub fn generation(self) -> u64 {
        self.0 & GENERATION_MASK
    }

    /// Fills in the generation, which must have been zero.
    #[inline]
    pub(super) fn stamped(self, generation: u64) -> Self {
        Self(self.0 | generation & GENERATION_MASK)
    }

    /// How many generations this comes after `first`, across the wrap too.
    pub(super) fn since(self, first: u64) -> u64 {
        self.generation().wrapping_sub(first) & GENERATION_MASK
    }

    /// Whether this generation comes before `other`, across the wrap too.
    pub(super) fn precedes(self, other: u64) -> bool {
        self.since(other) > GENERATION_MASK / 2
    }
}

/// Why a completion changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stale {
    /// Its ring's token is dead.
    DeadRing,
    /// Its slot has been unmapped since, in this life of the ring or an earlier one.
    OldGeneration,
    /// It names nothing that was ever posted.
    Invalid,
}

impl Stale {
    /// The cause for a `wr_id` that matches no slot, when all before `next` have been used.
    pub(super) fn of(wr_id: WrId, next: u64) -> Self {
        if wr_id.precedes(next) { Self::OldGeneration } else { Self::Invalid }
    }
}
