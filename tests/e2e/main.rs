//! Real daemons, real devices and real traffic. These tests need root, and `tools/test` runs them.
//!
//! They use the fabric named in `IBTUN_TEST_FABRIC`, or tcp. Those under `rxe` and `faulty` need
//! Soft-RoCE, and those under `cable` are given two.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod cable;
mod commands;
mod errors;
#[cfg(feature = "verbs")]
mod faulty;
mod impostor;
mod lab;
mod recovery;
#[cfg(feature = "verbs")]
mod rxe;
mod soak;
mod teardown;
mod traffic;
