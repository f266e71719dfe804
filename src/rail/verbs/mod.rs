//! The RDMA fabric: reliable connections through libibverbs and librdmacm.
//!
//! Each verbs object has one owner and holds its parents by `Arc`, so it is destroyed exactly once,
//! and before its parents. Events are copied and acknowledged immediately. The context field of a
//! QP or an id holds a [`ConnId`](super::ConnId), never a pointer.
//!
//! `fabric` is the rail thread's side, and `queue` is a worker's side. `cm`, `cq`, `device`, `mr`,
//! `qp` and `srq` each wrap the verbs object of that name.
#![allow(unsafe_code)]

mod abilities;
mod calls;
mod cm;
mod connection;
mod cq;
mod device;
mod dialler;
mod ece;
mod events;
mod fabric;
mod ibacm;
mod lookups;
mod opened;
mod path_cache;
mod provider;
mod qp;
mod queue;
mod registration;
mod srq;

pub use connection::{Connection, Inlet};
pub use fabric::Verbs;
pub use queue::VerbsQueue;
