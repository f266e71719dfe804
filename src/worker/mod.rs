//! The worker: it moves packets between one TUN queue and one completion queue.
//!
//! It takes no lock and allocates nothing for a packet on an open connection. It decides no
//! lifetimes either: it takes [`Order`]s from the control thread and sends it [`Report`]s.
//!
//! Start with `worker.rs`, which has one round. A packet from the device goes through
//! `transmit.rs`, `forwarding.rs`, `peers.rs`, `queueing.rs` and `batching.rs` into a ring. A packet from a
//! peer goes through `completions.rs`, `inbound.rs`, `inlet.rs`, `receive.rs` and `offload.rs` to the device.

mod attachment;
mod back_pressure;
mod backlog;
mod batching;
mod broadcast;
mod buffers;
mod completions;
#[cfg(test)]
mod conversation_tests;
mod counters;
mod cpus;
mod deferred;
mod device;
mod fdb;
mod flight;
mod flow_reader;
mod flows;
mod forwarding;
mod icmp;
mod inbound;
mod inlet;
mod liveness;
mod loops;
mod next_hop;
mod offload;
mod orders;
mod peer;
mod peers;
mod polling;
mod queueing;
#[cfg(test)]
mod queueing_tests;
mod rails;
mod receive;
mod replay;
mod reporter;
mod round;
mod shared_buffers;
mod sleep;
mod streams;
mod switch;
#[cfg(test)]
mod switch_tests;
#[cfg(test)]
mod tests;
mod transmit;
mod unresolved;
mod watch;
mod windows;

pub use buffers::SendBuffers;
pub use counters::{Counters, Loss, RailCounters, Traffic};
pub use cpus::Cpus;
pub use device::{Device, DeviceError};
pub use fdb::{Fdb, Station};
pub use forwarding::Forwarding;
pub use next_hop::{Hop, NextHops};
pub use orders::{Admitted, Copies, Mail, NewRing, Order, Report, Tuning};
pub use polling::BusyPoll;
pub use receive::MAX_LINK_LOCAL;
pub use round::{Step, Worker};
pub use sleep::{Next, Sleep};
