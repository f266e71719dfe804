//! Carries out what the state machine decides: rails, workers, teardown and reapers.

mod dispatch;
mod reaper;
mod teardown;

pub use dispatch::{Alarm, Engine};
pub use reaper::{Job, Reaper, ReaperThreads};
