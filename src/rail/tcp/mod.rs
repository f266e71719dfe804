//! The tcp fabric: the same connections over TCP, for hosts with no RDMA device.
//!
//! ```text
//! sender    │ request (64) │                            │ length (4) │ message │ length │ …
//! receiver                 │ accepted (1) │ reply (63) │             │ length (4) │ records │ …
//! ```
//!
//! The request and the reply are padded with zeros, as RDMA's private data is.

mod connection;
mod fabric;
mod queue;
mod replies;

pub use connection::{TcpConnection, TcpInbound};
pub use fabric::Tcp;
pub use queue::TcpQueue;
