//! The worker: it moves packets between one TUN queue and one completion queue.
//!
//! It takes no lock and allocates nothing for a packet on an open connection. It decides no
//! lifetimes either: it takes [`Order`]s from the control thread and sends it [`Report`]s.

mod attachment;
mod buffers;
mod complaints;
mod counters;
mod group;
mod next_hop;
mod orders;
mod outlet;
mod outlets;
mod pause;
mod receive;
mod run;
#[cfg(test)]
mod tests;
mod transmit;
mod unresolved;
mod waiting;
mod worker;

use std::io;

use crate::netdev::TunQueue;

pub use attachment::Attachment;
pub use buffers::SendBuffers;
pub use counters::{Counters, Loss, Traffic};
pub use next_hop::{Hop, NextHops};
pub use orders::{Mail, Order, PeerId, Report, Tuning};
pub use receive::MAX_LINK_LOCAL;
pub use worker::{Step, Worker};

/// One queue of a network device. Each packet has a virtio-net header before it.
pub trait Device {
    /// Takes the next packet. Never blocks.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Delivers a packet.
    fn write(&mut self, packet: &[u8]) -> io::Result<()>;
}

impl Device for TunQueue {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        TunQueue::read(self, buffer)
    }

    #[inline]
    fn write(&mut self, packet: &[u8]) -> io::Result<()> {
        TunQueue::write(self, packet)
    }
}
