//! The slots of one transmit ring. Only the thread that owns the ring touches them.

use std::ops::{Deref, Range};

use arrayvec::ArrayVec;

use super::wr_id::{Kind, Stale, WrId};

/// The most requests that are posted in one call.
pub const MAX_CHAIN: usize = 32;

/// One request in this many is signalled, and so is the last of each chain.
const SIGNAL_EVERY: u64 = 8;

/// A send to post.
#[derive(Debug)]
pub struct Request<'a, B> {
    /// The `wr_id` to post the send under.
    pub wr_id: WrId,
    /// The data to send.
    pub buffer: &'a B,
    /// Whether the send must be posted as signalled, so that it produces a completion. This is
    /// always true for the last request of a chain.
    pub signalled: bool,
}

/// A list of requests that a ring has built, to be posted with one call. It dereferences to a
/// slice.
///
/// Anyone can build a [`Request`], but only a ring can build a `Chain`. It therefore proves that
/// each buffer is mapped, and that each `wr_id` belongs to a send. A safe function that posts to a
/// device should require one. Otherwise a send could carry the `wr_id` of a receive, and its
/// completion would free a buffer that the device may still write.
///
/// ```compile_fail,E0423
/// use ibtun::ring::{Chain, Request, WrId};
/// let forged = Chain(&[Request { wr_id: WrId(0), buffer: &(), signalled: true }]);
/// ```
#[derive(Debug)]
pub struct Chain<'a, B>(&'a [Request<'a, B>]);

impl<'a, B> Deref for Chain<'a, B> {
    type Target = [Request<'a, B>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0
    }
}

/// A ring's head and tail, by which a watchdog can tell whether the ring is making progress.
/// Neither number ever decreases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The generation of the next slot to be mapped.
    pub head: u64,
    /// The generation of the next slot to be unmapped.
    pub tail: u64,
}

impl Progress {
    /// How many slots are mapped.
    pub fn fill(self) -> u64 {
        self.head.saturating_sub(self.tail)
    }
}

struct Slot<B> {
    /// The `wr_id` of the slot's send: its generation, with the ring's index.
    tag: WrId,
    buffer: B,
}

/// A circular queue of mapped buffers. The four cursors are generations, and the low bits of a
/// generation are the position of its slot.
///
/// ```text
///  tail          posted         offered        head
///   │ with the device │ being taken │ may still grow │
/// ```
pub(super) struct Slots<B> {
    ring: Box<[Option<Slot<B>>]>,
    /// The bits that all tags of this ring have in common: the kind and the index, with a
    /// generation of zero.
    blank_tag: WrId,
    tail: u64,
    posted: u64,
    offered: u64,
    head: u64,
}

/// The position of a generation's slot in a ring, whose length is a power of two.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
fn slot_position<T>(ring: &[T], generation: u64) -> Option<usize> {
    // No ring is empty, but `checked_sub` lets the compiler prove that the position is in bounds.
    Some(generation as usize & ring.len().checked_sub(1)?)
}

#[inline]
fn at<T>(ring: &[T], generation: u64) -> Option<&T> {
    ring.get(slot_position(ring, generation)?)
}

#[inline]
fn at_mut<T>(ring: &mut [T], generation: u64) -> Option<&mut T> {
    ring.get_mut(slot_position(ring, generation)?)
}

impl<B> Slots<B> {
    pub(super) fn new(index: u16, depth: u16, first: u64) -> Self {
        let ring = (0..usize::from(depth).next_power_of_two()).map(|_| None).collect();
        let blank_tag = WrId::new(Kind::Send, index, 0);
        Self { ring, blank_tag, tail: first, posted: first, offered: first, head: first }
    }

    #[inline]
    pub(super) fn progress(&self) -> Progress {
        Progress { head: self.head, tail: self.tail }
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
        let Some(vacant @ None) = at_mut(&mut self.ring, self.head) else {
            return Err(buffer);
        };
        let tag = self.blank_tag.with_generation(self.head);
        *vacant = Some(Slot { tag, buffer });
        self.head += 1;
        Ok(tag)
    }

    #[inline]
    pub(super) fn newest_unposted(&mut self) -> Option<&mut B> {
        if self.offered == self.head {
            return None;
        }
        let slot = at_mut(&mut self.ring, self.head - 1)?;
        Some(&mut slot.as_mut()?.buffer)
    }

    #[inline]
    pub(super) fn unposted(&self) -> Range<u64> {
        self.offered..self.head
    }

    pub(super) fn unposted_mut(&mut self, generation: u64) -> Option<&mut B> {
        let is_unposted = self.unposted().contains(&generation);
        let slot = at_mut(&mut self.ring, generation).filter(|_| is_unposted)?;
        Some(&mut slot.as_mut()?.buffer)
    }

    /// Maps a buffer at an unposted generation. Each slot keeps its tag, and only buffers move.
    pub(super) fn insert(&mut self, generation: u64, mut buffer: B) -> Result<(), B> {
        if self.is_full() || !(self.offered..=self.head).contains(&generation) {
            return Err(buffer);
        }
        for later in generation..self.head {
            if let Some(other) = self.unposted_mut(later) {
                std::mem::swap(other, &mut buffer);
            }
        }
        self.map(buffer).map(drop)
    }

    #[inline]
    pub(super) fn vacancies(&self) -> usize {
        self.ring.len() - self.len()
    }

    /// Offers the slots that the queue has not taken, one chain at a time. It stops when `post`
    /// takes only part of a chain, or when `seal` returns false.
    #[inline]
    pub(super) fn post<E>(
        &mut self,
        mut seal: impl FnMut(&mut B) -> bool,
        mut post: impl FnMut(Chain<'_, B>) -> Result<usize, E>,
    ) -> Result<(), E> {
        while self.posted < self.head {
            let most = self.head.min(self.posted + MAX_CHAIN as u64);
            while self.offered < most {
                if let Some(Some(slot)) = at_mut(&mut self.ring, self.offered)
                    && !seal(&mut slot.buffer)
                {
                    break;
                }
                self.offered += 1;
            }
            let end = self.offered;
            if end == self.posted {
                break;
            }
            let mut chain = ArrayVec::<_, MAX_CHAIN>::new();
            let ring = &*self.ring;
            for generation in self.posted..end {
                let Some(Some(Slot { tag, buffer })) = at(ring, generation) else { break };
                let signalled = generation.is_multiple_of(SIGNAL_EVERY);
                if chain.try_push(Request { wr_id: *tag, buffer, signalled }).is_err() {
                    break;
                }
            }
            if let Some(last) = chain.last_mut() {
                last.signalled = true;
            }
            let taken = post(Chain(&chain))?.min(chain.len());
            drop(chain);
            self.posted += taken as u64;
            if self.posted < most {
                break;
            }
        }
        Ok(())
    }

    /// One more than the generation of the newest send that the device may have, or `None` if it
    /// has none.
    pub(super) fn outstanding(&self) -> Option<u64> {
        (self.offered > self.tail).then_some(self.offered)
    }

    /// The mapped buffers, oldest first, each with whether it has been offered to the queue.
    pub(super) fn mapped(&self) -> impl Iterator<Item = (&B, bool)> {
        (self.tail..self.head).filter_map(|generation| {
            let slot = at(&self.ring, generation)?.as_ref()?;
            Some((&slot.buffer, generation < self.offered))
        })
    }

    /// How many mapped slots come before the slot that `wr_id` names. Fails unless that slot has
    /// been posted and still has this generation.
    #[inline]
    pub(super) fn position(&self, wr_id: WrId) -> Result<u64, Stale> {
        let tagged =
            matches!(at(&self.ring, wr_id.generation()), Some(Some(slot)) if slot.tag == wr_id);
        let position = slot_position(&self.ring, wr_id.generation().wrapping_sub(self.tail))
            .unwrap_or(0) as u64;
        if tagged && position < self.posted - self.tail {
            Ok(position)
        } else {
            Err(Stale::of(wr_id, self.tail))
        }
    }

    /// Unmaps the oldest `count` slots, which must be mapped.
    #[inline]
    pub(super) fn unmap_many(&mut self, count: u64, mut unmap: impl FnMut(B)) {
        let (ring, first) = (&mut *self.ring, self.tail);
        self.tail += count;
        for generation in first..first + count {
            if let Some(slot) = at_mut(ring, generation).and_then(Option::take) {
                unmap(slot.buffer);
            }
        }
    }

    /// Unmaps the oldest slot.
    #[inline]
    pub(super) fn unmap(&mut self) -> Option<B> {
        let slot = at_mut(&mut self.ring, self.tail)?.take()?;
        self.tail += 1;
        Some(slot.buffer)
    }
}
