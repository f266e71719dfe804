//! The process that serves one link: its start, its signals, its loop and its log.
//!
//! The control thread runs the loop, and waits for nothing but its poll. Whatever can wait or take
//! long belongs to another thread, and comes back as a message.

mod chores;
mod configurator;
mod control_loop;
mod derivation;
mod descriptors;
mod device;
mod discovery;
mod duplicate_check;
pub mod engine;
mod events;
mod handover;
mod housekeeping;
mod interface;
mod launch;
mod learnt_file;
mod limits;
mod listing;
mod loader;
mod logging;
mod lookups;
mod messages;
mod neighbour_order;
mod process;
mod proxies;
mod rails;
mod reconfigure;
mod requests;
mod running;
mod service;
mod signals;
mod start;
mod status;
mod steps;

pub use launch::Launch;
pub use process::run;
