//! The process that serves one link.
//!
//! - `process/` starts the daemon, and stops or restarts it.
//! - `control_thread/` is the main loop. It blocks only in its poll, so any work that can block or
//!   take long runs on another thread and returns its result as a message.
//! - `configurator/` is the thread that queues changes to the link and reads the files they need.
//! - `reconcile/` applies settings. The start, `link set`, a reload and a restart all go through it.
//! - `engine/` passes the state machine's decisions to the workers and the rails.

mod configurator;
mod control_thread;
mod discovery_sockets;
pub mod engine;
mod process;
mod reconcile;
mod status;
mod thread_messages;

pub use process::launch::Launch;
pub use process::run;
