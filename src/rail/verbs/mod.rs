//! The RDMA fabric: reliable connections through libibverbs and librdmacm.
//!
//! Each object has one owner and holds its parents by `Arc`, so it is destroyed once, and before
//! them. Events are copied and acknowledged at once, and carry a [`ConnId`](super::ConnId) where
//! others would put a pointer.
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
