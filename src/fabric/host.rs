//! The fabrics that a host provides, as opposed to one in a test.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::{Fabric, Memory, Notify, OpenError, Queue};

/// A fabric that the operating system provides.
pub trait HostFabric: Fabric + Send + Sized + 'static {
    /// A worker's side of it.
    type Queue: Queue<Connection = Self::Connection> + Notify + Send + 'static;

    /// Listens at `local`, and makes a queue for each `memory`.
    fn open(local: SocketAddr, memory: &[Memory]) -> Result<(Self, Vec<Self::Queue>), OpenError>;

    /// The descriptors that are readable while there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The RDMA device's name.
    fn device(&self) -> Option<&str>;

    /// Whether the RDMA device's port is up. Each change is an event.
    fn port_is_up(&self) -> bool {
        true
    }

    /// How many RDMA devices this process has open, whether or not a fabric still uses them.
    fn open_devices() -> usize {
        0
    }

    /// Closes those that are being removed. False if only the end of the process can.
    fn close_removed_devices() -> bool {
        true
    }
}

/// The locked-memory limit that buffers of this size need. Hardware also locks its queues, and this
/// allows for a few hundred connections.
pub fn locked_kibibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1024) + 4096
}
