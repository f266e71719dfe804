//! What carries messages between peers, behind traits that are shaped like verbs.
//!
//! A rail's thread holds the [`Fabric`], and each worker one [`Queue`].

mod adapter;
mod connections;
mod either;
mod error;
mod host;
mod locked;
mod memory;
mod queue;
mod rail;
mod requests;
pub mod tcp;
mod trial;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use adapter::{Adapter, Receive, ReceiveChoice};
pub use connections::{Circuit, ConnId, Event, Fabric, Terms};
pub use either::{EitherFabric, EitherQueue};
pub use error::{Fault, OpenError};
pub use host::HostFabric;
pub use locked::LockedMemory;
pub use memory::{Attachment, OwnLimits, Plan, Sizes, Stock};
pub use queue::{BATCH, Completion, Completions, Notify, Purpose, Queue};
pub use rail::{FabricKind, MAX_RAILS, RailId, Share};
pub use requests::{Loans, Requests};
pub use trial::try_adapter;
