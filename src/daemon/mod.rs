//! The daemon of one link: its start, its control loop, and how to talk to it.

mod commands;
mod engine;
mod failure;
mod files;
mod interface;
mod logging;
mod protocol;
mod reaper;
mod run;
mod server;
mod settings;
mod start;
pub mod status;
mod teardown;
mod threads;

pub use engine::{Alarm, Engine};
pub use failure::Failure;
pub use files::{Files, Saved};
pub use protocol::{Client, Endpoint, Request};
pub use reaper::{Job, Reaper};
pub use settings::{Changes, Settings};
pub use start::{Launch, Mode};
