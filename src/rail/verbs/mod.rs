//! The RDMA fabric: reliable connections through libibverbs and librdmacm.
//!
//! Each verbs object has one owner and holds its parents by `Arc`, so it is destroyed exactly once,
//! and before its parents. Events are copied and acknowledged immediately. The context field of a
//! QP or an id holds a [`ConnId`](super::ConnId), never a pointer.
//!
//! `fabric` is the rail thread's side, and `queue` is a worker's side. `cm`, `cq`, `device`, `mr`,
//! `qp` and `srq` each wrap the verbs object of that name.
#![allow(unsafe_code)]

mod async_events;
mod capabilities;
mod cm;
mod connect_thread;
mod connection;
mod cq;
mod device;
mod ece;
mod fabric;
mod ffi;
mod mr;
mod open_devices;
mod path_cache;
mod provider;
mod qp;
mod queue;
mod route_lookup;
mod srq;

pub use connection::{VerbsConnection, VerbsInbound};
pub use fabric::Verbs;
pub use queue::VerbsQueue;
