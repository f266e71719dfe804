//! The worker's unit tests. `rig.rs` runs a whole worker between a mock device and a mock queue.

mod back_pressure;
mod broadcast;
mod busy_poll;
mod completion_barrier;
mod ethernet;
mod fdb;
mod handshakes;
mod inbound;
mod lanes;
mod loopback;
mod next_hop;
mod offload;
mod queueing;
mod receive;
mod rig;
mod source_check;
mod streams;
mod striping;
mod windows;
