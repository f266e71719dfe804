//! Rails, which carry messages between peers. A rail is one local address on one fabric.
//!
//! Three kinds of thread each hold a part of a rail:
//!
//! | Thread | Holds | File | Job |
//! |---|---|---|---|
//! | The control thread | [`Rail`] | `lifecycle.rs` | Starts, stops and restarts the rail |
//! | The rail's thread | [`RailThread`], [`Fabric`] | `thread.rs`, `fabric.rs` | Opens and closes connections |
//! | Each worker | [`Queue`] | `queue.rs` | Posts sends and receives, and polls completions |
//!
//! The traits [`Fabric`] and [`Queue`] are modelled on verbs. `verbs/` implements them with RDMA,
//! and `tcp/` with sockets. `teardown/` destroys the rings and connections of either fabric.

mod any_fabric;
mod buffers;
mod config;
mod error;
mod fabric;
mod ids;
mod lifecycle;
mod queue;
mod shared_buffer;
pub mod tcp;
mod teardown;
mod thread;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use any_fabric::{AnyFabric, AnyQueue, try_adapter};
pub use buffers::{
    Attachment, BufferCounts, FabricParams, LockedMemory, OwnLimits, RailBuffers, ReceiveChoice,
    ReceiveMode,
};
pub use config::{FabricKind, PortState, RailConfig, RailInfo, RailPosition, RailState};
pub use error::{Fault, OpenError};
pub use fabric::{
    Adapter, ConnectionParams, Fabric, FabricEvent, FabricOpener, HostFabric, OpenedFabric, QpInfo,
};
pub use ids::{ConnId, LaneId, MAX_RAILS, PeerId, RailId};
pub use lifecycle::Rail;
pub(crate) use lifecycle::{LinkConditions, NextStep};
pub use queue::{
    BATCH, BufferRole, Completion, Completions, Notify, Origin, OutstandingWrs, Queue, Transfer,
    WorkRequestTable,
};
pub use shared_buffer::SharedBuffer;
pub(crate) use teardown::{Reaped, ReaperThreads};
pub use teardown::{Reaper, ReaperJob};
pub use thread::RailThread;
pub(crate) use thread::{RailCommand, RailReport};
