//! The fabrics that a host provides, as opposed to one in a test.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::{Adapter, Attachment, Fabric, Notify, OpenError, Plan, Queue};

/// A queue for each worker, with its buffers.
pub type Queues<F> = Vec<Attachment<<F as HostFabric>::Queue>>;

/// A fabric that the operating system provides, as opposed to a simulated one.
pub trait HostFabric: Fabric<Inlet: Send> + Send + Sized + 'static {
    /// A worker's side of the fabric.
    type Queue: Queue<Connection = Self::Connection, Inlet = Self::Inlet> + Notify + Send + 'static;

    /// Listens at `local`, and creates a queue for each worker.
    fn open(local: SocketAddr, plan: &Plan) -> Result<(Self, Queues<Self>), OpenError>;

    /// The descriptors that are readable while there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The RDMA device, if the fabric has one.
    fn adapter(&self) -> Option<&Adapter> {
        None
    }

    /// Whether the RDMA device's port is up. Each change is reported as [`FabricEvent::Carrier`].
    fn port_is_up(&self) -> bool {
        true
    }

    /// Whether this process holds an RDMA device open on which no rail listens. The removal of such
    /// a device causes no event.
    fn has_unwatched_devices() -> bool {
        false
    }

    /// Closes the devices that are being removed. Returns false if only the end of the process can
    /// close them.
    fn close_removed_devices() -> bool {
        true
    }
}
