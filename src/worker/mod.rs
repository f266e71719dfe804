//! The worker: a thread that moves packets between one queue of the TUN device and the rails.
//!
//! A worker takes no lock and allocates nothing for a packet on an open connection. It does not
//! decide when connections open or close: it takes [`Order`]s from the control thread, and sends
//! [`Report`]s back.
//!
//! Start with `round.rs`, which has one turn of the worker's loop. The folders follow the packets:
//!
//! - `tx/` takes a packet from the device to the lane of its peer, and posts it on one of that lane's rings.
//! - `rx/` takes a message from an inbound connection, and writes its packets to the device.
//! - `forward/` chooses the peer for a packet, by route or by MAC address, and makes ICMP errors.
//!   It also checks the sources of a certified peer's packets.

mod busy_poll;
mod completion_barrier;
mod completions;
mod context;
pub mod counters;
mod cpu_affinity;
mod device;
mod event_loop;
mod forward;
mod orders;
mod rail_queues;
mod round;
mod rx;
#[cfg(test)]
mod tests;
mod tx;

pub use busy_poll::BusyPoll;
pub use counters::{Counters, Loss, RailCounters, RingCounters, Traffic};
pub use cpu_affinity::Cpus;
pub use device::{Device, DeviceError};
pub use event_loop::{Next, Sleep};
pub use forward::Forwarding;
pub use forward::fdb::{Fdb, FdbKey};
pub use forward::next_hop::{Hop, NextHops};
pub use orders::{
    Admitted, Answer, Authenticated, Copies, NewRing, OpenedRing, Order, Report, Shortage,
    StreamId, Tuning, WorkerCommand,
};
pub use round::{Step, Worker};
pub use rx::delivery::MAX_LINK_LOCAL;
pub use tx::sender::MAX_RINGS;
pub use tx::transmitter::SendBuffers;
