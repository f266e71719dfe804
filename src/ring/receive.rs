//! The buffers on a shared receive queue, under generation tags of their own.

use super::wr_id::{FIRST_GENERATION, Kind, Stale, WrId};

/// Holds each receive buffer from its post to its completion, in whatever order those come.
pub struct ReceiveSlots<B> {
    /// A generation counts the posts to the whole queue.
    slots: Box<[Option<(u64, B)>]>,
    vacant: Vec<u16>,
    next: u64,
    newest_completed: u64,
}

impl<B> ReceiveSlots<B> {
    /// Room for `depth` buffers.
    pub fn new(depth: u16) -> Self {
        Self {
            slots: (0..depth).map(|_| None).collect(),
            vacant: (0..depth).rev().collect(),
            next: FIRST_GENERATION,
            newest_completed: 0,
        }
    }

    /// Gives a buffer to a slot, or back to the caller if none is vacant.
    #[inline]
    pub fn map(&mut self, buffer: B) -> Result<WrId, B> {
        let Some(index) = self.vacant.pop() else { return Err(buffer) };
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return Err(buffer) };
        let generation = self.next;
        self.next += 1;
        *slot = Some((generation, buffer));
        Ok(WrId::new(Kind::Receive, index, generation))
    }

    /// Takes back the buffer that a completion names. Only its first completion gets it.
    #[inline]
    pub fn complete(&mut self, wr_id: WrId) -> Result<B, Stale> {
        let (generation, buffer) = self.take(wr_id)?;
        self.newest_completed = self.newest_completed.max(generation);
        Ok(buffer)
    }

    /// Takes back a buffer that the device refused.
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

    /// How many buffers are still out although a later one has completed.
    ///
    /// Devices take them in order, so each is being filled, or was lost with a queue pair that
    /// died in the middle of a message. This is evidence, never a licence to reuse them.
    pub fn overtaken(&self) -> usize {
        self.slots.iter().flatten().filter(|(tag, _)| *tag < self.newest_completed).count()
    }

    /// Takes back every buffer. The queue that they were posted to must have been destroyed.
    pub fn reclaim(&mut self, unmap: impl FnMut(B)) {
        self.reclaim_if(|_| true, unmap);
    }

    /// The same for those that are `chosen`, where they were posted to several queues.
    pub fn reclaim_if(&mut self, chosen: impl Fn(&B) -> bool, mut unmap: impl FnMut(B)) {
        for (index, slot) in (0..=u16::MAX).zip(&mut self.slots) {
            if let Some((_, buffer)) = slot.take_if(|(_, buffer)| chosen(buffer)) {
                self.vacant.push(index);
                unmap(buffer);
            }
        }
    }
}
