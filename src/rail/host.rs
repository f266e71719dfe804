//! The fabrics that a host provides, as opposed to one in a test.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::{Adapter, Attachment, Fabric, Notify, OpenError, Plan, Queue};

/// A queue for each worker, with its buffers.
pub type Queues<F> = Vec<Attachment<<F as HostFabric>::Queue>>;

/// A fabric that the operating system provides.
pub trait HostFabric: Fabric<Inlet: Send> + Send + Sized + 'static {
    /// A worker's side of it.
    type Queue: Queue<Connection = Self::Connection, Inlet = Self::Inlet> + Notify + Send + 'static;

    /// Listens at `local`, and makes a queue for each worker.
    fn open(local: SocketAddr, plan: &Plan) -> Result<(Self, Queues<Self>), OpenError>;

    /// The descriptors that are readable while there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The RDMA device.
    fn adapter(&self) -> Option<&Adapter> {
        None
    }

    /// Whether the RDMA device's port is up. Each change is an event.
    fn port_is_up(&self) -> bool {
        true
    }

    /// Whether this process has an RDMA device open whose removal no fabric would hear of.
    fn has_unwatched_devices() -> bool {
        false
    }

    /// Closes the devices that are being removed. False if only the end of the process can.
    fn close_removed_devices() -> bool {
        true
    }
}
