//! An IP network interface over RDMA reliable connections, driven from userspace.
//!
//! As a library, this crate offers [`ring`]: transmit rings that are safe to tear down while
//! completions arrive. The [`rcu`] guard and the buffer [`pool`] go with them. Set
//! `default-features = false` to get only these three modules, which need no RDMA library.
//!
//! The other modules make up the `ibtun` program, and need the `daemon` feature. They are public only
//! for the program's tests, and may change in any release.

pub mod pool;
pub mod rcu;
pub mod ring;
mod sync;

#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod api;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod config;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod control;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod daemon;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod netdev;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod packet;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod rail;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod util;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod wire;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod worker;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(4755);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
