//! The transmit path: from the device to a peer's rings.
//!
//! `transmitter.rs` reads a packet and looks up its peer. `lanes/` finds the lane to that peer, and
//! the lane's `sender/` queues the packet. If there is no room, `lane/ring_full.rs` either pauses the
//! worker or drops the packet. At the end of the round, the sender posts its messages on its rings.
//!
//! A packet that no sender can take yet waits in `unresolved.rs` for a neighbour, in `backlog.rs`
//! for a connection, or in `broadcast.rs` until every peer has had it.
//!
//! A new ring belongs to `handshakes.rs`, and its lane gets it once the handshake has succeeded.

pub mod back_pressure;
mod backlog;
pub mod broadcast;
mod handshakes;
mod lane;
pub mod lanes;
pub mod rings;
mod send_pool;
pub mod sender;
pub mod transmitter;
mod unresolved;
