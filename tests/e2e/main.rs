//! Real daemons, real devices and real traffic. These tests need root, and `tools/test` runs them.
//!
//! A test's folder decides where it runs, and each folder's `mod.rs` says where that is. The tests use
//! the fabric named in `IBTUN_TEST_FABRIC`, or tcp. On verbs, `IBTUN_TEST_PROVIDER` is `rxe` or `siw`,
//! and `IBTUN_TEST_RECEIVE` may give every link its `receive` setting.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod guests;
mod lab;
mod manual;
mod mission;
mod named;
mod native;
mod packages;
mod portable;
#[cfg(feature = "verbs")]
mod preload;
mod promises;
#[cfg(feature = "verbs")]
mod providers;
#[cfg(feature = "verbs")]
mod rxe;
mod slow;
