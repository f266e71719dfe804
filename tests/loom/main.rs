//! Every interleaving and every permitted reordering of the shipped ring, token, guard and pool.
//!
//! The source files are compiled here again, on loom's primitives. This test has its own `main`,
//! so that the unit tests within them are left out.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

#[allow(unused)]
#[path = "../../src"]
mod shipped {
    pub mod pool;
    pub mod rcu;
    pub mod ring;
}

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU64, fence};
    pub use loom::sync::{Mutex, MutexGuard};
}

mod models;

use shipped::{pool, rcu, ring};

fn main() {
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    for (name, preemptions, model) in models::ALL.iter().filter(|(name, ..)| name.contains(&filter))
    {
        println!("model {name}");
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = *preemptions;
        let runs = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
        let count = std::sync::Arc::clone(&runs);
        builder.check(move || {
            count.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            model();
        });
        println!("    ok in {runs:?} executions");
    }
}
