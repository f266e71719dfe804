//! What carries messages between peers, behind traits that are shaped like verbs.
//!
//! A rail's thread holds the [`Fabric`], and each worker one [`Queue`].

mod connections;
mod error;
mod host;
mod queue;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use connections::{Circuit, ConnId, Event, Fabric, Terms};
pub use error::{Fault, OpenError};
pub use host::{HostFabric, locked_kibibytes};
pub use queue::{BATCH, Completion, Completions, Memory, Notify, Queue};
