//! Tests that depend on the fabric. `tools/test` runs them on tcp, and `tools/test all` on Soft-RoCE too.

mod certificates;
pub mod errors;
mod features;
mod forgery;
mod handshake;
pub mod impostor;
mod merging;
mod recovery;
mod selftest;
pub mod soak;
