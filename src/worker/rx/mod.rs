//! The receive path: from an inbound connection to the device.
//!
//! `connections.rs` finds a message's connection and checks its tag. `connection.rs` carries the
//! flights of the handshake, and decrypts the later messages. `streams.rs` puts
//! them in order. `delivery.rs` checks each frame, and `offload.rs` writes it to the device. The buffer
//! then returns to `shared_queue.rs` or `windows.rs`, depending on the form of receive queue.

mod connection;
pub mod connections;
pub mod delivery;
pub mod offload;
mod shared_queue;
pub mod streams;
mod tunnel_writer;
pub mod windows;
