//! The slots of one transmit ring, as seen by the one thread that may touch them.

use arrayvec::ArrayVec;

use super::{Kind, Stale, WrId};

/// The most requests that are posted in one call.
pub const MAX_CHAIN: usize = 32;

/// Within a chain, one request in this many asks for a completion.
const SIGNAL_EVERY: u64 = 8;

/// A send to post.
#[derive(Debug)]
pub struct Request<'a, B> {
    /// What its completion must carry.
    pub wr_id: WrId,
    /// What to send.
    pub buffer: &'a B,
    /// Whether it must complete visibly. The last of a chain always must.
    pub signalled: bool,
}

struct Slot<B> {
    /// The generation tag, with the ring's index.
    tag: WrId,
    buffer: B,
}

/// A queue of mapped buffers. The cursors are generations, and a generation's low bits are its
/// place in the ring.
///
/// ```text
///  tail          posted         offered        head
///   │ with the device │ being taken │ may still grow │
/// ```
pub(super) struct Slots<B> {
    ring: Box<[Option<Slot<B>>]>,
    index: u16,
    pub(super) tail: u64,
    posted: u64,
    offered: u64,
    pub(super) head: u64,
}

impl<B> Slots<B> {
    pub(super) fn new(index: u16, depth: u16, first: u64) -> Self {
        let ring = (0..usize::from(depth).next_power_of_two()).map(|_| None).collect();
        Self { ring, index, tail: first, posted: first, offered: first, head: first }
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
    fn place(&self, generation: u64) -> usize {
        generation as usize & (self.ring.len() - 1)
    }

    #[inline]
    fn slot(&self, generation: u64) -> Option<&Slot<B>> {
        self.ring.get(self.place(generation))?.as_ref()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        usize::try_from(self.head - self.tail).unwrap_or(usize::MAX)
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len() == self.ring.len()
    }

    #[inline]
    pub(super) fn map(&mut self, buffer: B) -> Result<WrId, B> {
        let Some(vacant @ None) = self.ring.get_mut(self.place(self.head)) else {
            return Err(buffer);
        };
        let tag = WrId::new(Kind::Send, self.index, self.head);
        *vacant = Some(Slot { tag, buffer });
        self.head += 1;
        Ok(tag)
    }

    #[inline]
    pub(super) fn newest_unposted(&mut self) -> Option<&mut B> {
        if self.offered == self.head {
            return None;
        }
        let slot = self.ring.get_mut(self.place(self.head - 1))?;
        Some(&mut slot.as_mut()?.buffer)
    }

    /// Offers the unposted slots, a chain at a time, until `post` takes less than all of one.
    #[inline]
    pub(super) fn post<E>(
        &mut self,
        mut post: impl FnMut(&[Request<'_, B>]) -> Result<usize, E>,
    ) -> Result<(), E> {
        while self.posted < self.head {
            let end = self.head.min(self.posted + MAX_CHAIN as u64);
            self.offered = end;
            let mut chain = ArrayVec::<_, MAX_CHAIN>::new();
            chain.extend((self.posted..end).filter_map(|generation| {
                let Slot { tag, buffer } = self.slot(generation)?;
                let signalled = generation + 1 == end || generation.is_multiple_of(SIGNAL_EVERY);
                Some(Request { wr_id: *tag, buffer, signalled })
            }));
            let taken = post(&chain)?.min(chain.len());
            drop(chain);
            self.posted += taken as u64;
            if self.posted < end {
                break;
            }
        }
        Ok(())
    }

    /// How many slots come before the one that `wr_id` completes.
    #[inline]
    pub(super) fn position(&self, wr_id: WrId) -> Result<u64, Stale> {
        let tagged = self.slot(wr_id.generation()).is_some_and(|slot| slot.tag == wr_id);
        let position = self.place(wr_id.generation().wrapping_sub(self.tail)) as u64;
        if tagged && position < self.posted - self.tail {
            Ok(position)
        } else {
            Err(Stale::of(wr_id, self.tail))
        }
    }

    /// Unmaps the oldest slot.
    #[inline]
    pub(super) fn unmap(&mut self) -> Option<B> {
        let slot = self.ring.get_mut(self.place(self.tail))?.take()?;
        self.tail += 1;
        Some(slot.buffer)
    }
}
