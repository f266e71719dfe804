//! The transmit path: from the device to a peer's ring.
//!
//! `transmitter.rs` reads a packet and looks up its peer. `lanes/` finds the lane to that peer, and
//! `queueing.rs` and `batching.rs` put the packet into the lane's ring. If the ring has no room,
//! `lane/ring_full.rs` either pauses the worker or drops the packet. At the end of the round,
//! `lane/post.rs` posts the ring's new messages.
//!
//! A packet that cannot enter a ring yet waits in `unresolved.rs` for a neighbour, in `backlog.rs`
//! for a connection, or in `broadcast.rs` until every peer has had it.
//!
//! A new ring belongs to `handshakes.rs`, and its lane gets it once the handshake has succeeded.

pub mod back_pressure;
mod backlog;
mod batching;
pub mod broadcast;
mod flight;
mod handshakes;
pub mod lane;
pub mod lanes;
mod queueing;
mod sparse_flows;
pub mod transmitter;
mod unresolved;
