//! What the control thread and a rail's thread say to each other.

use std::net::SocketAddr;

use super::LaneId;
use super::Site;
use super::Unconfirmed;
use super::{Adapter, Attachment, ConnId, Event, OpenError, Queue, Terms};
use crate::pool::Buffer;
use crate::ring::{Killed, RingId};

/// From the control thread. They are carried out in order.
pub(crate) enum Command<Q: Queue> {
    /// Open the fabric. The answer is [`News::Started`] or [`News::NotStarted`].
    Start(Site),
    /// Close it, with the queues that the workers have given back. The answer is [`News::Stopped`].
    Stop(Vec<Q>),
    Connect {
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    },
    /// Make an inbound connection's QP. The answer is [`News::Prepared`], or a failure.
    Prepare {
        id: ConnId,
        reply: Vec<u8>,
        terms: Terms,
    },
    /// Its worker is ready for it.
    Accept(ConnId),
    /// Its worker has received the greeting.
    Confirm(ConnId),
    Reject {
        id: ConnId,
        reply: Vec<u8>,
    },
    /// Halt an inbound connection.
    Halt(ConnId),
    /// Destroy a connection that has no ring: this one, or else the one that the fabric holds.
    Destroy(ConnId, Option<Q::Connection>),
    /// Take a ring through the rest of `destroy`.
    DestroyRing(LaneId, Killed<Q::Connection, Buffer>),
    /// So many more of the fabric's events have been dealt with.
    Acknowledge(usize),
}

/// From a rail's thread.
pub(crate) enum News<Q: Queue> {
    Started {
        adapter: Option<Adapter>,
        port_is_up: bool,
        queues: Vec<Attachment<Q>>,
    },
    NotStarted(OpenError),
    Stopped,
    /// For the worker of this number.
    Prepared(ConnId, usize, Q::Inlet),
    /// An outbound connection comes with the event that it is established.
    Event(Event, Option<Q::Connection>),
    /// So many [`Command::Halt`]s and [`Command::DestroyRing`]s have halted their QP, in all.
    Halted(u64),
    Leftovers(Leftovers),
    Destroyed(Destroyed),
    /// A QP has been destroyed that had not returned all of its completions.
    DestroyedUndrained,
    /// The process holds an RDMA device that is being removed, and cannot let go of it.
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
