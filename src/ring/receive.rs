//! Tracks posted receive buffers by generation, as a ring does for sends.

use super::wr_id::{FIRST_GENERATION, Kind, Stale, WrId};

/// Owns each receive buffer from its post to its completion. Completions may arrive in any order.
pub struct ReceiveSlots<B> {
    /// Each occupied slot has a generation and a buffer. The generation counts the posts to all
    /// slots together.
    slots: Box<[Option<(u64, B)>]>,
    vacant: Vec<u16>,
    next: u64,
    newest_completed: u64,
}

impl<B> ReceiveSlots<B> {
    /// Creates `depth` vacant slots.
    pub fn new(depth: u16) -> Self {
        Self {
            slots: (0..depth).map(|_| None).collect(),
            vacant: (0..depth).rev().collect(),
            next: FIRST_GENERATION,
            newest_completed: 0,
        }
    }

    /// Maps a buffer into a vacant slot, and returns the `wr_id` to post it under. If no slot is
    /// vacant, the buffer is returned as the error.
    #[inline]
    pub fn map(&mut self, buffer: B) -> Result<WrId, B> {
        let Some(index) = self.vacant.pop() else { return Err(buffer) };
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return Err(buffer) };
        let generation = self.next;
        self.next += 1;
        *slot = Some((generation, buffer));
        Ok(WrId::new(Kind::Receive, index, generation))
    }

    /// Unmaps and returns the buffer that a completion names. A repeated completion is [`Stale`].
    #[inline]
    pub fn complete(&mut self, wr_id: WrId) -> Result<B, Stale> {
        let (generation, buffer) = self.take(wr_id)?;
        self.newest_completed = self.newest_completed.max(generation);
        Ok(buffer)
    }

    /// Unmaps and returns a buffer whose post has failed.
    pub fn cancel(&mut self, wr_id: WrId) -> Option<B> {
        self.take(wr_id).ok().map(|(_, buffer)| buffer)
    }

    #[inline]
    fn take(&mut self, wr_id: WrId) -> Result<(u64, B), Stale> {
        let index = wr_id.index();
        let slot = self.slots.get_mut(usize::from(index));
        let slot = slot.filter(|_| wr_id.kind() == Some(Kind::Receive)).ok_or(Stale::Invalid)?;
        let taken = slot.take_if(|(tag, _)| WrId::new(Kind::Receive, index, *tag) == wr_id);
        let taken = taken.ok_or_else(|| Stale::of(wr_id, self.next))?;
        self.vacant.push(index);
        Ok(taken)
    }

    /// How many buffers are mapped.
    pub fn mapped(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// How many buffers are still mapped although a buffer that was posted later has completed.
    ///
    /// A device takes receive buffers in order. So each of these is either being filled, or was
    /// lost when a queue pair failed in the middle of a message. The number suggests a leak, but it
    /// never makes it safe to reuse those buffers.
    pub fn overtaken(&self) -> usize {
        self.slots.iter().flatten().filter(|(tag, _)| *tag < self.newest_completed).count()
    }

    /// Unmaps every buffer. The queue that they were posted to must have been destroyed.
    pub fn reclaim(&mut self, unmap: impl FnMut(B)) {
        self.reclaim_if(|_| true, unmap);
    }

    /// Like [`Self::reclaim`], but only for the buffers for which `chosen` returns true. Use this
    /// if buffers were posted to several queues, and only some of the queues have been destroyed.
    pub fn reclaim_if(&mut self, chosen: impl Fn(&B) -> bool, mut unmap: impl FnMut(B)) {
        for (index, slot) in (0..=u16::MAX).zip(&mut self.slots) {
            if let Some((_, buffer)) = slot.take_if(|(_, buffer)| chosen(buffer)) {
                self.vacant.push(index);
                unmap(buffer);
            }
        }
    }
}
