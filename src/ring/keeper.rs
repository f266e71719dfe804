//! The control thread's side of the rings: make a table, open a ring and kill it.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::books::Ledger;
use super::destroy::Killed;
use super::driver::Driver;
use super::slots::{Progress, Slots};
use super::table::{RingId, Table};
use crate::rcu;

/// Makes a table for up to `capacity` rings, living or dying, that complete on one thread.
///
/// `Q` is the queue pair behind a ring, and `B` what a slot keeps alive while it is mapped.
pub fn table<Q, B>(capacity: u16) -> (Keeper<Q, B>, Driver<Q, B>) {
    let (reader, watcher) = rcu::pair();
    let table = Arc::new(Table::new(capacity, watcher));
    (Keeper { table: Arc::clone(&table) }, Driver::new(table, reader))
}

/// The control thread's handle: it opens rings, kills them and reads the books.
pub struct Keeper<Q, B> {
    table: Arc<Table<Q, B>>,
}

impl<Q, B> Keeper<Q, B> {
    /// Opens a ring of `depth` slots, rounded up to a power of two, at the index that was vacated
    /// last. Gives the queue back if no index is vacant.
    pub fn open(&self, queue: Q, depth: u16) -> Result<RingId, Q> {
        let Some((index, entry)) = self.table.occupy() else { return Err(queue) };
        let slots = Slots::new(index, depth, entry.progress().head);
        // SAFETY: the index came off the vacant list and its token is dead; see `Entry`.
        unsafe { entry.put_ring(queue, slots) };
        Ok(RingId::new(index, entry.token().revive()))
    }

    /// Step 1 of `destroy`. `None` if someone else has killed the ring and owns its teardown.
    pub fn kill(&self, ring: RingId) -> Option<Killed<Q, B>> {
        Killed::kill(&self.table, ring)
    }

    /// A recent view of a living ring's cursors.
    pub fn progress(&self, ring: RingId) -> Option<Progress> {
        let entry = self.table.entry(ring.index())?;
        (entry.token().life() == Some(ring.life())).then(|| entry.progress())
    }

    /// The counters of all rings, past and present. They add up whenever the rings are at rest.
    pub fn ledger(&self) -> Ledger {
        self.table.ledger()
    }

    /// How many rings have a mapped slot.
    pub fn busy(&self) -> usize {
        self.table.books().busy_rings()
    }
}
