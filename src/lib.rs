//! An IP network interface over RDMA reliable connections, driven from userspace.
//!
//! The library's interface is [`ring`], transmit rings that are safe to tear down while
//! completions arrive, with the [`rcu`] guard and the buffer [`pool`] that go with them. They need
//! no RDMA library: turn off the default `verbs` feature to build without one.
//!
//! The other modules make up the `ibtun` program. They are public only for its tests, hidden from
//! these pages, and may change in any release.

pub mod pool;
pub mod rcu;
pub mod ring;

#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod daemon;
#[doc(hidden)]
pub mod netdev;
#[doc(hidden)]
pub mod packet;
#[doc(hidden)]
pub mod wire;

#[doc(hidden)]
pub mod rail;
mod sync;
#[doc(hidden)]
pub mod util;
#[doc(hidden)]
pub mod worker;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(4755);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
