//! The worker thread's side of the rings: mapping buffers, posting sends and
//! [`Guard::handle_tx_wc`].
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::destroy::Killed;
use super::entry::Entry;
use super::slots::{Chain, Progress, Request, Slots};
use super::table::{RingId, Table};
use super::wr_id::{Kind, Stale, WrId};
use crate::rcu;

/// The handle of the one thread that posts to a table's rings and polls their completions.
pub struct Driver<Q, B> {
    table: Arc<Table<Q, B>>,
    reader: rcu::Reader,
}

impl<Q, B> Driver<Q, B> {
    pub(super) fn new(table: Arc<Table<Q, B>>, reader: rcu::Reader) -> Self {
        Self { table, reader }
    }

    /// Enters a guard, through which the rings can be reached.
    ///
    /// Enter once for each batch of work. Drop the guard before sleeping, because teardown waits
    /// for it.
    #[inline]
    pub fn enter(&mut self) -> Guard<'_, Q, B> {
        Guard { table: &self.table, _inside: self.reader.enter() }
    }
}

/// The driver's only way to reach a ring.
///
/// Once a guard has seen a ring alive, the ring stays valid until the guard is dropped, even if
/// another thread kills it meanwhile.
pub struct Guard<'a, Q, B> {
    table: &'a Arc<Table<Q, B>>,
    _inside: rcu::Guard<'a>,
}

/// The result of [`Guard::handle_tx_wc`].
#[must_use = "a `Killed` must be torn down"]
pub enum Handled<Q, B> {
    /// The send succeeded. Its slot and all earlier slots of this ring were unmapped.
    Completed(RingId),
    /// The send failed, and this is its buffer. The ring is dead. The caller gets the [`Killed`]
    /// and must tear it down, unless another thread killed the ring first.
    Failed(B, Option<Killed<Q, B>>),
    /// The completion matched no mapped slot. It was counted, and nothing else was touched.
    Stale(Stale),
}

impl<Q, B> Guard<'_, Q, B> {
    /// Handles one send completion, and passes the buffer of each successful send to `unmap`.
    ///
    /// It is safe to call this with any `wr_id` at any time, for three reasons:
    ///
    /// - The table outlives its rings, so the ring's token can always be read.
    ///
    /// - If the token is alive, the grace period of any kill must wait for this guard, so the ring
    ///   is valid.
    ///
    /// - If the slot carries this generation, the completion belongs to the slot's current buffer.
    ///   It is not from an earlier use of the slot, or from an earlier ring at the same index.
    #[inline]
    pub fn handle_tx_wc(
        &mut self,
        wr_id: WrId,
        success: bool,
        unmap: impl FnMut(B),
    ) -> Handled<Q, B> {
        let found = match wr_id.kind() {
            Some(Kind::Send) => self.living(wr_id.index()),
            _ => Err(Stale::Invalid),
        };
        let checked = found.and_then(|live| Ok((live.slots.position(wr_id)?, live)));
        let (earlier, mut live) = match checked {
            Ok(checked) => checked,
            Err(cause) => return self.stale(wr_id, cause),
        };

        // A queue completes in order, so the unsignalled sends before this one have succeeded.
        let succeeded = earlier + u64::from(success);
        live.slots.unmap_many(succeeded, unmap);
        live.table.accounting().count_completed(succeeded);
        let failed = if success { None } else { live.slots.unmap() };
        live.publish_tail();

        let Some(buffer) = failed else { return Handled::Completed(live.id) };
        live.table.accounting().count_failed();
        Handled::Failed(buffer, live.kill())
    }

    #[cold]
    fn stale(&mut self, wr_id: WrId, cause: Stale) -> Handled<Q, B> {
        if let (Stale::DeadRing, Some(entry)) = (cause, self.table.entry(wr_id.index())) {
            entry.note_polled(wr_id);
        }
        Handled::Stale(self.count(cause))
    }

    /// Counts a stale completion that the caller has detected itself, such as a stale receive.
    /// Returns `cause`.
    pub fn count(&mut self, cause: Stale) -> Stale {
        self.table.accounting().count_stale(cause);
        cause
    }

    /// How many of the table's rings have a mapped slot, including rings that are being destroyed.
    pub fn busy_rings(&self) -> usize {
        self.table.accounting().busy_rings()
    }

    /// The ring with this id, unless it has been killed.
    #[inline]
    pub fn ring(&mut self, id: RingId) -> Option<Live<'_, Q, B>> {
        self.living(id.index()).ok().filter(|live| live.id.life() == id.life())
    }

    /// The live ring that currently has this index.
    #[inline]
    pub fn living(&mut self, index: u16) -> Result<Live<'_, Q, B>, Stale> {
        let entry = self.table.entry(index).ok_or(Stale::Invalid)?;
        let life = entry.token().life().ok_or(Stale::DeadRing)?;
        // SAFETY: this guard saw the token alive, so the driver owns the ring until the guard is
        // dropped. See the table at `Entry`. The result borrows the guard mutably, so it is unique
        // and cannot outlive the guard.
        let (queue, slots) = unsafe { entry.borrow_ring() }.ok_or(Stale::DeadRing)?;
        Ok(Live { id: RingId::new(index, life), table: self.table, entry, queue, slots })
    }
}

/// A ring that a [`Guard`] has seen alive. It borrows the guard, so using it after the guard is
/// dropped does not compile:
///
/// ```compile_fail,E0505
/// let (keeper, mut driver) = ibtun::ring::table::<(), ()>(1);
/// let id = keeper.open((), 2).unwrap();
/// let mut guard = driver.enter();
/// let mut ring = guard.ring(id).unwrap();
/// drop(guard);
/// ring.map(());
/// ```
pub struct Live<'a, Q, B> {
    id: RingId,
    table: &'a Arc<Table<Q, B>>,
    entry: &'a Entry<Q, B>,
    queue: &'a mut Q,
    slots: &'a mut Slots<B>,
}

impl<Q, B> Live<'_, Q, B> {
    /// Maps a buffer into the next slot, and returns the `wr_id` that it will be posted under. If
    /// the ring is full, the buffer is returned as the error.
    #[inline]
    pub fn map(&mut self, buffer: B) -> Result<WrId, B> {
        let wr_id = self.slots.map(buffer)?;
        self.publish_head();
        Ok(wr_id)
    }

    /// Maps a buffer ahead of others that have not been posted yet.
    ///
    /// `generation` must be in [`Self::unposted`], or equal to the end of that range. The buffers
    /// from that generation on each move back by one slot. The buffer is returned as the error if
    /// the ring is full or the generation is out of range.
    pub fn insert(&mut self, generation: u64, buffer: B) -> Result<(), B> {
        self.slots.insert(generation, buffer)?;
        self.publish_head();
        Ok(())
    }

    #[inline]
    fn publish_head(&mut self) {
        let Progress { head, tail } = self.progress();
        self.table.accounting().count_posted();
        self.entry.publish_head(head);
        if head - tail == 1 {
            self.table.accounting().add_busy_ring();
        }
    }

    /// The generations of the slots that have not been offered to the queue pair.
    #[inline]
    pub fn unposted(&self) -> Range<u64> {
        self.slots.unposted()
    }

    /// The buffer at this generation, if it is in [`Self::unposted`].
    pub fn unposted_mut(&mut self, generation: u64) -> Option<&mut B> {
        self.slots.unposted_mut(generation)
    }

    /// The buffer that was mapped last, so that more data can be appended. Returns `None` if it has
    /// already been offered to the queue pair.
    #[inline]
    pub fn newest_unposted(&mut self) -> Option<&mut B> {
        self.slots.newest_unposted()
    }

    /// Posts the mapped slots that the queue pair has not taken yet, by calling `post` with chains
    /// of requests.
    ///
    /// `post` returns how many requests of the chain the queue pair took. The rest are offered
    /// again by the next call of this method.
    ///
    /// An error from `post` kills the ring. The slots stay mapped, because the device may have
    /// taken some of them.
    #[inline]
    pub fn post<E>(
        self,
        mut post: impl FnMut(&mut Q, &[Request<'_, B>]) -> Result<usize, E>,
    ) -> Result<(), (E, Option<Killed<Q, B>>)> {
        self.post_chains(|queue, chain| post(queue, &chain))
    }

    /// Like [`Self::post`], but passes a [`Chain`], which proves that the requests come from a
    /// ring.
    #[inline]
    pub fn post_chains<E>(
        self,
        post: impl FnMut(&mut Q, Chain<'_, B>) -> Result<usize, E>,
    ) -> Result<(), (E, Option<Killed<Q, B>>)> {
        self.seal_and_post(|_| true, post)
    }

    /// Like [`Self::post_chains`], but first calls `seal` on each buffer, which may change it one
    /// last time.
    ///
    /// If `seal` returns false, for example because there is no credit, that slot and all later
    /// slots wait for the next call.
    #[inline]
    pub fn seal_and_post<E>(
        self,
        seal: impl FnMut(&mut B) -> bool,
        mut post: impl FnMut(&mut Q, Chain<'_, B>) -> Result<usize, E>,
    ) -> Result<(), (E, Option<Killed<Q, B>>)> {
        let posted = self.slots.post(seal, |chain| post(self.queue, chain));
        posted.map_err(|error| (error, self.kill()))
    }

    /// The ring's queue pair, for posting requests that do not go through the ring, such as
    /// receives.
    pub fn queue(&mut self) -> &mut Q {
        self.queue
    }

    /// Kills the ring, which is step 1 of its teardown. Returns `None` if another thread has killed
    /// it already, and so owns the teardown.
    pub fn kill(self) -> Option<Killed<Q, B>> {
        Killed::kill(self.table, self.id)
    }

    /// How many slots are mapped.
    #[inline]
    pub fn fill(&self) -> usize {
        self.slots.len()
    }

    /// How many slots are free.
    #[inline]
    pub fn vacancies(&self) -> usize {
        self.slots.vacancies()
    }

    /// The ring's head and tail.
    #[inline]
    pub fn progress(&self) -> Progress {
        self.slots.progress()
    }

    /// Whether every slot is mapped.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.slots.is_full()
    }

    /// How many of the table's rings have a mapped slot, including rings that are being destroyed.
    #[inline]
    pub fn busy_rings(&self) -> usize {
        self.table.accounting().busy_rings()
    }

    #[inline]
    fn publish_tail(&mut self) {
        self.entry.publish_tail(self.progress().tail);
        if self.fill() == 0 {
            self.table.accounting().remove_busy_ring();
        }
    }
}
