//! Destroys rings and connections, in the order that makes it safe.
//!
//! The rail's thread waits for the grace period, halts the QP and waits for the drain (`steps.rs`).
//! A reaper then destroys the QP and unmaps the slots (`reaper.rs`), because that can block.

mod reaper;
mod steps;

pub(crate) use reaper::ReaperThreads;
pub use reaper::{Reaper, ReaperJob};
pub(crate) use steps::Reaped;
pub(super) use steps::{Finished, Teardown};
