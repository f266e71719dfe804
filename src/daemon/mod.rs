//! The daemon of one link: its start, its control loop, and how to talk to it.

mod apply;
mod beacon;
mod commands;
pub mod config;
mod engine;
pub mod events;
mod failure;
mod files;
mod interface;
mod kernel;
pub mod keys;
mod logging;
mod protocol;
mod reaper;
mod run;
mod saved;
mod server;
mod service;
mod settings;
mod setup;
mod start;
pub mod status;
mod teardown;
mod threads;

pub use engine::{Alarm, Engine};
pub use failure::Failure;
pub use files::Files;
pub use protocol::{Client, Endpoint, Request};
pub use reaper::{Job, Reaper};
pub use saved::Saved;
pub use settings::{Changes, Settings};
pub use start::{Launch, Mode};
