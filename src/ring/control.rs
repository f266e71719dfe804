//! The control thread's side of the rings: creating a table, and opening and killing rings.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::accounting::Ledger;
use super::destroy::Killed;
use super::driver::Driver;
use super::slots::{Progress, Slots};
use super::table::{RingId, Table};
use crate::rcu;

/// Creates a table for rings whose completions are all polled by one thread, and returns its two
/// handles.
///
/// The table holds up to `capacity` rings, including those that are being destroyed.
///
/// `Q` is the type of the queue pair behind a ring. `B` is the type of a buffer, which a slot owns
/// while it is mapped.
pub fn table<Q, B>(capacity: u16) -> (Keeper<Q, B>, Driver<Q, B>) {
    let (reader, watcher) = rcu::pair();
    let table = Arc::new(Table::new(capacity, watcher));
    (Keeper { table: Arc::clone(&table) }, Driver::new(table, reader))
}

/// The control thread's handle to a table. It opens rings, kills them and reads the slot
/// accounting.
pub struct Keeper<Q, B> {
    table: Arc<Table<Q, B>>,
}

impl<Q, B> Keeper<Q, B> {
    /// Opens a ring on `queue`, with `depth` slots rounded up to a power of two.
    ///
    /// The ring gets the index that was freed most recently. If the table is full, the queue is
    /// returned as the error.
    pub fn open(&self, queue: Q, depth: u16) -> Result<RingId, Q> {
        let Some((index, entry)) = self.table.occupy() else { return Err(queue) };
        let slots = Slots::new(index, depth, entry.progress().head);
        // SAFETY: the index was just taken from the vacant list, and its token is dead. See the
        // table at `Entry`.
        unsafe { entry.put_ring(queue, slots) };
        Ok(RingId::new(index, entry.token().revive()))
    }

    /// Kills a ring, which is step 1 of its teardown. Returns `None` if the ring has been killed
    /// already, in which case the earlier caller owns the teardown.
    pub fn kill(&self, ring: RingId) -> Option<Killed<Q, B>> {
        Killed::kill(&self.table, ring)
    }

    /// A recent snapshot of a ring's head and tail, or `None` if the ring has been killed.
    pub fn progress(&self, ring: RingId) -> Option<Progress> {
        let entry = self.table.entry(ring.index())?;
        (entry.token().life() == Some(ring.life())).then(|| entry.progress())
    }

    /// The slot accounting of all rings that the table has ever had. It balances whenever no thread
    /// is mapping or unmapping a slot.
    pub fn ledger(&self) -> Ledger {
        self.table.ledger()
    }

    /// How many rings have a mapped slot.
    pub fn busy(&self) -> usize {
        self.table.accounting().busy_rings()
    }
}
