//! The orders that the control thread sends to a worker, and the reports that come back.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use super::busy_poll::BusyPoll;
use super::counters::{Loss, Traffic};
use crate::packet::Offloads;
use crate::packet::routing::Routes;
use crate::pool::Buffer;
use crate::rail::{Attachment, ConnId, Fault, PeerId, Queue, RailId, Unconfirmed};
use crate::ring::{Killed, RingId};
use crate::wire::{Goodbye, Greeted, Introduction, Tag};

/// The settings that a worker needs, and that can change while it runs.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// The offloads that the device accepts. The worker does any others in software before it
    /// writes a packet.
    pub offloads: Offloads,
    /// The kinds of super-packet into which the worker may merge a peer's plain packets.
    pub merges: Offloads,
    /// The device's MTU.
    pub mtu: u16,
    /// How long to spin before sleeping.
    pub busy_poll: BusyPoll,
    /// The link's underlay addresses, for detecting routing loops. It is empty if the device is in
    /// another network namespace.
    pub underlay: Vec<IpAddr>,
}

/// An inbound connection that the control thread has admitted.
#[derive(Debug)]
pub struct Admitted {
    /// The connection's identifier.
    pub id: ConnId,
    /// The tag at the start of each of its messages.
    pub tag: Tag,
    /// The peer that sends on it.
    pub peer: PeerId,
    /// The number of the peer's queue that sends on it.
    pub sender_queue: u16,
    /// Where its traffic is counted.
    pub traffic: Arc<Traffic>,
    /// Older connections from the same queue of the same peer.
    pub replaces: Vec<Tag>,
    /// What the worker needs to check the sender's greeting, and to answer it.
    pub introduction: Box<Introduction>,
}

/// A ring that has been opened for a peer.
#[derive(Debug)]
pub struct NewRing {
    /// The ring's identifier.
    pub ring: RingId,
    /// The rail that its connection is on.
    pub rail: RailId,
    /// The tag to put at the start of each of its messages.
    pub tag: Tag,
    /// What the worker needs to greet the receiver, and to check its answer.
    pub introduction: Box<Introduction>,
}

/// What the control thread puts into a worker's mailbox: an order, or a resource of a rail.
pub enum WorkerCommand<Q: Queue> {
    /// A decision of the state machine.
    Order(Order),
    /// A rail has started, and the worker is to use this queue on it.
    Attach(RailId, Box<Attachment<Q>>),
    /// The rail has created the QP of an admitted connection. The worker answers with
    /// [`Report::Ready`].
    InboundCreated(ConnId, Q::InboundHandle),
    /// A rail is stopping, and has no connection left. The worker gives its queue back.
    Detach(RailId),
    /// The worker returns from its loop.
    Stop,
}

/// Whether a peer gets copies of broadcasts.
///
/// Until a peer has greeted, it may turn out to be a known peer under a new endpoint. Sending to
/// both would deliver each broadcast twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Copies {
    /// The peer gets none. Any that were held for it are discarded, because the known peer has
    /// them.
    None,
    /// A broadcast makes the lane connect, but its copy is held back.
    Held,
    /// The copies are sent.
    Sent,
}

/// An instruction or a notification for a worker. It is the same on every fabric.
#[derive(Debug)]
pub enum Order {
    /// Adds a lane for a new peer, with the peer's underlay address and its traffic counters.
    AddPeer(PeerId, IpAddr, Arc<Traffic>),
    /// Sets whether the peer gets copies of broadcasts.
    Copies(PeerId, Copies),
    /// Removes the lane of a peer, and the peer's underlay address.
    RemovePeer(PeerId, IpAddr),
    /// Adds (true) or removes (false) a further underlay address of a peer, for detecting routing
    /// loops.
    UnderlayAddress(IpAddr, bool),
    /// Sets the peer that has this address, or with `None` deletes the neighbour.
    Neighbour(IpAddr, Option<PeerId>),
    /// No peer has this address, so the packets that wait for it are dropped.
    Unresolvable(IpAddr),
    /// Replaces the routes.
    Routes(Arc<Routes>),
    /// Answers [`Report::RingWanted`] with a ring for the lane.
    Connected(PeerId, NewRing),
    /// Answers [`Report::RingWanted`] with a failure. The waiting packets are dropped for this
    /// reason.
    GiveUp(PeerId, Loss),
    /// Sets whether the peer has failed. A route with several gateways avoids a failed peer.
    Failed(PeerId, bool),
    /// The ring takes no new packets, and is killed once it is empty.
    Retire(PeerId, RingId),
    /// Retires a ring that is in use. The worker also waits a while for the peer to confirm that
    /// every message has arrived.
    Replace(PeerId, RingId),
    /// Sets whether the peer has other paths. If so, a silent path is worth reporting early.
    Watch(PeerId, bool),
    /// Adds an inbound connection. Its first message supersedes the connections that it replaces.
    Admit(Box<Admitted>),
    /// This inbound connection is halted. The worker delivers its remaining messages, forgets its
    /// tag, and answers with [`Report::Drained`].
    Drain(ConnId, Tag),
    /// These messages were in a ring when it was halted. The worker retransmits them, or counts
    /// them as lost.
    Unconfirmed(PeerId, RingId, Vec<Unconfirmed>),
    /// Returns the buffers of a destroyed ring.
    Reclaimed(Vec<Buffer>),
    /// Makes the worker poll after a QP has been halted. Some providers flush a QP only when they
    /// are polled, and send no notification.
    Poll,
    /// A connection was destroyed before it had returned its buffers. The worker takes them back.
    Reclaim,
    /// Replaces this rail's shared receive queue, which no connection uses.
    Rebuild(RailId),
    /// Asks for one [`Report::Sending`], as soon as any ring has a mapped slot.
    ReportWhenSending,
    /// The daemon is exiting. The worker sends no more ICMP "unreachable" errors, because the next
    /// daemon may deliver the retransmitted packets.
    MuteUnreachable,
    /// Applies these settings.
    Configure(Tuning),
}

/// A notification from a worker to the control thread.
///
/// A report is either not repeated until it has been answered, or limited for each connection. So
/// neither mailbox can grow with the traffic.
pub enum Report<Q: Queue> {
    /// Packets are waiting for this peer, whose lane has no ring.
    RingWanted(PeerId),
    /// The peer has answered the greeting on this ring, so the ring can carry packets.
    Greeted(PeerId, RingId, Box<Greeted>),
    /// The sender on this inbound connection has greeted.
    InboundGreeted(ConnId, Box<Greeted>),
    /// The path of this ring seems to have gone silent. This is repeated once a second while the
    /// silence lasts.
    Suspect(PeerId, RingId),
    /// Packets are waiting for this address to be resolved.
    Unresolved(IpAddr),
    /// A packet from this peer had this link-local source address.
    LinkLocalSource(PeerId, IpAddr),
    /// The worker has killed a ring, because of a fault or to retire it. The control thread
    /// continues the teardown.
    Killed(Killed<Q::Connection, Buffer>, Option<Fault>),
    /// This inbound connection has its receive buffers, so the rail can accept it.
    Ready(ConnId),
    /// This inbound connection has ended with this goodbye, or with `None` has failed.
    Ended(ConnId, Option<Goodbye>),
    /// The answer to [`Order::Drain`].
    Drained(ConnId),
    /// The shared receive queue of this rail has lost buffers, and should be rebuilt.
    Leaking(RailId),
    /// The answer to [`Order::Rebuild`].
    Rebuilt(RailId),
    /// The answer to [`Order::ReportWhenSending`].
    Sending,
    /// The network device has been deleted.
    DeviceGone,
    /// The worker's queue on this rail has failed, and the worker continues without it.
    Broken(RailId, io::Error),
    /// The answer to [`WorkerCommand::Detach`].
    Detached(RailId, Option<Box<Q>>),
}
