//! The daemon of one link: its start and its control loop.

mod apply;
mod beacon;
mod commands;
mod events;
mod interface;
mod kernel;
mod limits;
mod logging;
mod run;
mod service;
mod setup;
mod start;
mod status;

pub use start::Launch;
