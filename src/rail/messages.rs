//! What the control thread and a rail's thread say to each other.

use std::net::SocketAddr;

use super::LaneId;
use super::Site;
use super::Unconfirmed;
use super::{Adapter, Attachment, ConnId, Event, OpenError, Queue, Terms};
use crate::pool::Buffer;
use crate::ring::{Killed, RingId};

/// A command from the control thread to a rail's thread. Commands run in the order sent.
pub(crate) enum Command<Q: Queue> {
    /// Open the fabric. The answer is [`News::Started`] or [`News::NotStarted`].
    Start(Site),
    /// Close the fabric, and the queues that the workers have returned. The answer is
    /// [`News::Stopped`].
    Stop(Vec<Q>),
    Connect {
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    },
    /// Create an inbound connection's QP. The answer is [`News::Prepared`], or
    /// [`FabricEvent::Failed`].
    Prepare {
        id: ConnId,
        reply: Vec<u8>,
        terms: Terms,
    },
    /// Accept an inbound connection, whose worker is ready for it.
    Accept(ConnId),
    /// The worker has received the greeting on this inbound connection.
    Confirm(ConnId),
    Reject {
        id: ConnId,
        reply: Vec<u8>,
    },
    /// Halt an inbound connection.
    Halt(ConnId),
    /// Destroy a connection that has no ring. With `None`, the fabric still holds the connection.
    Destroy(ConnId, Option<Q::Connection>),
    /// Take a killed ring through the remaining steps of its teardown.
    DestroyRing(LaneId, Killed<Q::Connection, Buffer>),
    /// The control thread has handled this many more of the fabric's events.
    Acknowledge(usize),
}

/// A report from a rail's thread to the control thread.
pub(crate) enum News<Q: Queue> {
    Started {
        adapter: Option<Adapter>,
        port_is_up: bool,
        queues: Vec<Attachment<Q>>,
    },
    NotStarted(OpenError),
    Stopped,
    /// An inbound connection is ready to be handed to the worker with this number.
    Prepared(ConnId, usize, Q::Inlet),
    /// An event from the fabric. When an outbound connection is established, the connection itself
    /// comes with the event.
    Event(Event, Option<Q::Connection>),
    /// The total number of [`Command::Halt`]s and [`Command::DestroyRing`]s that have halted their
    /// QP.
    Halted(u64),
    Leftovers(Leftovers),
    Destroyed(Destroyed),
    /// A QP was destroyed before all of its completions had been polled.
    DestroyedUndrained,
    /// The process holds an RDMA device that is being removed, and cannot close it.
    DeviceHeld,
}

/// A ring that has been halted, and copies of the messages that were in it.
pub(crate) type Leftovers = (LaneId, RingId, Vec<Unconfirmed>);

/// What a reaper has finished with.
pub(crate) enum Destroyed {
    /// With the buffers that were still mapped.
    Ring(LaneId, Vec<Buffer>),
    Connection(ConnId),
}
