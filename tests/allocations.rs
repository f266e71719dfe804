//! A worker allocates nothing for a packet on an open connection.
#![allow(clippy::indexing_slicing, clippy::unwrap_used, unsafe_code)]

#[path = "../benches/instructions/rig.rs"]
mod rig;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rig::Traffic::{Broadcast, Certified, Encrypted, Unicast};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator, which keeps the trait's contract.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller guarantees what `System.alloc` requires of `layout`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `pointer` came from `alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The rounds in which the queues of a lane grow to their size.
const WARM_UP: usize = 100;

#[test]
fn a_packet_that_is_sent_and_received_allocates_nothing() {
    for (len, traffic, copies) in
        [(64, Unicast, 1), (60_000, Unicast, 1), (1500, Broadcast, 3), (64, Certified, 1)]
    {
        let mut round = rig::worker(3, len, traffic);
        for _ in 0..WARM_UP {
            round(6);
        }
        let (before, arrived) = (ALLOCATIONS.get(), round(6));
        let last = (0..1000).map(|_| round(6)).last().unwrap();
        assert_eq!((ALLOCATIONS.get(), last - arrived), (before, 6000 * copies));
        assert!(before > 0);
    }
}

#[test]
fn encryption_and_the_renewal_of_its_keys_allocate_nothing() {
    let mut round = rig::worker(1, 64, Encrypted);
    for _ in 0..WARM_UP {
        round(1);
    }
    let (before, arrived) = (ALLOCATIONS.get(), round(1));
    let last = (0..70_000).map(|_| round(1)).last().unwrap();
    assert_eq!((ALLOCATIONS.get(), last - arrived), (before, 70_000));
}
