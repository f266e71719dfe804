//! Tests that depend on the fabric. `tools/test` runs them on tcp, and `tools/test all` on Soft-RoCE too.

pub mod errors;
mod features;
mod forgery;
pub mod impostor;
mod membership;
mod merging;
mod recovery;
pub mod scale;
mod selftest;
pub mod soak;
