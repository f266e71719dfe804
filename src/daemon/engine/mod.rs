//! Carries out the state machine's decisions, by passing messages to the workers and the rails.
//!
//! The [`Engine`] belongs to the control thread, and never blocks. [`EngineThreads`] starts the
//! threads that it talks to. The simulator runs the same engine without threads.

mod dispatch;
mod threads;
mod workers;

pub use dispatch::{Engine, EngineError};
pub use threads::{EngineSettings, EngineThreads};
pub use workers::Workers;
