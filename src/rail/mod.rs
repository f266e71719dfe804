//! What carries messages between peers, behind traits that are shaped like verbs.
//!
//! A rail's thread holds the [`Fabric`], and each worker one [`Queue`].

mod adapter;
mod connections;
mod connector;
mod either;
mod error;
pub(crate) mod handle;
mod host;
mod id;
mod lane;
mod locked;
mod memory;
pub(crate) mod messages;
mod queue;
mod requests;
mod site;
pub mod tcp;
mod teardown;
mod trial;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use adapter::{Adapter, Receive, ReceiveChoice};
pub use connections::{Circuit, ConnId, Event, Fabric, Terms};
pub use connector::{Connector, Opened, Opener};
pub use either::{EitherFabric, EitherQueue};
pub use error::{Fault, OpenError};
pub use handle::Rail;
pub use host::HostFabric;
pub use id::{FabricKind, MAX_RAILS, RailId, Share};
pub use lane::{LaneId, PeerId};
pub use locked::LockedMemory;
pub use memory::{Attachment, OwnLimits, Plan, Sizes, Stock};
pub use queue::{BATCH, Completion, Completions, Notify, Purpose, Queue};
pub use requests::{Loans, Requests};
pub use site::{PortState, RailInfo, RailState, Site};
pub(crate) use teardown::reaper::ReaperThreads;
pub use teardown::reaper::{Job, Reaper};
pub use teardown::unconfirmed::Unconfirmed;
pub use trial::try_adapter;
