//! The orders that the control thread sends to a worker, and the reports that come back.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::busy_poll::BusyPoll;
use super::counters::{Loss, RingCounters, Traffic};
use crate::packet::Offloads;
use crate::packet::routing::Routes;
use crate::rail::{Attachment, ConnId, Fault, PeerId, Queue, RailId, SharedBuffer};
use crate::ring::counter::Counter;
use crate::ring::{Killed, RingId};
use crate::wire::{Ciphers, Goodbye, Tag};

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
    /// Whether the source address of each packet from a peer with a certificate is checked.
    pub source_check: bool,
}

/// An inbound connection that may begin its handshake. It belongs to no peer yet.
#[derive(Debug)]
pub struct Admitted {
    /// The connection's identifier.
    pub id: ConnId,
    /// The tag at the start of each of its messages.
    pub tag: Tag,
}

/// Identifies a stream: the numbered messages from one queue of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId {
    /// The node id in the sender's greeting.
    pub node: u128,
    /// The stream number in the sender's greeting.
    pub stream: u64,
    /// The number of the sender's queue.
    pub queue: u16,
}

/// An inbound connection whose handshake has succeeded.
#[derive(Debug)]
pub struct Authenticated {
    /// The last flight of the handshake, which the worker has yet to send.
    pub flight: Vec<u8>,
    /// The connection's keys, if it is encrypted.
    pub ciphers: Option<Box<Ciphers>>,
    /// The peer that sends on it.
    pub peer: PeerId,
    /// Where its traffic is counted.
    pub traffic: Arc<Traffic>,
    /// Counts its messages, so that the control thread can tell whether its sender is still there.
    pub messages: Arc<Counter>,
    /// The stream that it carries. A ping or a probe has none, and delivers no frames.
    pub stream: Option<StreamId>,
    /// The sorted addresses in the peer's certificate, or `None` if it presented no certificate.
    pub certified: Option<Arc<[IpAddr]>>,
}

/// The control thread's answer to a flight on an inbound connection.
#[derive(Debug)]
pub enum Answer {
    /// The handshake continues with this flight.
    Flight(Vec<u8>),
    /// The handshake has failed. The worker says goodbye, and then ends the connection.
    Refuse(Goodbye),
    /// The handshake has succeeded.
    Open(Box<Authenticated>),
}

/// A ring on an outbound connection that is about to begin its handshake.
#[derive(Debug)]
pub struct NewRing {
    /// The connection's identifier, which also names its rail.
    pub connection: ConnId,
    /// The ring's identifier.
    pub ring: RingId,
    /// The tag to put at the start of each of its messages.
    pub tag: Tag,
    /// The peer whose lane is waiting for the ring, or `None` for a ping.
    pub peer: Option<PeerId>,
    /// The first flight of the handshake.
    pub flight: Vec<u8>,
}

/// A ring whose handshake has succeeded, and that its lane may now use.
#[derive(Debug)]
pub struct OpenedRing {
    /// The ring's identifier.
    pub ring: RingId,
    /// Its keys, if it is encrypted.
    pub ciphers: Option<Box<Ciphers>>,
    /// The lane uses it only while no ring of a better rank works. A lower number is better.
    pub rank: u8,
    /// How long the peer may leave a request unanswered before the ring is killed.
    pub timeout: Duration,
    /// Where the worker publishes what it measures.
    pub counters: Arc<RingCounters>,
}

/// Why a lane that has rings wants another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// It has enough traffic to use another path, or to look for a faster one.
    Busy,
    /// All of its rings are late.
    Late,
    /// They have stayed late, so it is worth trying a path of a worse rank, or one that has just failed.
    StillLate,
    /// They have been late for a long time, so even a path that shares a port with them is worth trying.
    Silent,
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
    /// Sends the first flight of a handshake on a new ring.
    StartHandshake(NewRing),
    /// Answers [`Report::Flight`] on an outbound connection with the next flight.
    SendFlight(RingId, Vec<u8>),
    /// Tells the receiver why this link has given the handshake up.
    SendGoodbye(RingId, Goodbye),
    /// Gives a lane a ring. This answers [`Report::RingWanted`], if the lane has sent one.
    Connected(PeerId, Box<OpenedRing>),
    /// Two peers have turned out to be the same link. The packets that wait in the first peer's lane
    /// move to the second's, and the first lane stops waiting for a ring.
    MoveBacklog {
        /// The peer that carries no more packets.
        from: PeerId,
        /// The peer that takes its place.
        to: PeerId,
    },
    /// Answers [`Report::RingWanted`] with a failure. The waiting packets are dropped for this
    /// reason.
    GiveUp(PeerId, Loss),
    /// Sets whether the peer has failed. A route with several gateways avoids a failed peer.
    Failed(PeerId, bool),
    /// The ring takes no new packets, and is killed once its messages have arrived.
    Retire(PeerId, RingId),
    /// Sets whether the peer has more than one path. Only then is it worth noticing a late ring quickly.
    SeveralPaths(PeerId, bool),
    /// Adds an inbound connection.
    Admit(Admitted),
    /// Answers [`Report::Flight`] on the inbound connection with this id and tag.
    Answer(ConnId, Tag, Answer),
    /// This inbound connection is halted. The worker delivers its remaining messages, forgets its
    /// tag, and answers with [`Report::Drained`].
    Drain(ConnId, Tag),
    /// This ring has been killed, so its lane must retransmit what was unacknowledged on it.
    Killed(PeerId, RingId),
    /// Returns the buffers of a destroyed ring.
    Reclaimed(Vec<SharedBuffer>),
    /// Makes the worker poll after a QP has been halted. Some providers flush a QP only when they
    /// are polled, and send no notification.
    Poll,
    /// A connection was destroyed before it had returned its buffers. The worker takes them back.
    Reclaim,
    /// Replaces this rail's shared receive queue, which no connection uses.
    Rebuild(RailId),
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
    /// A whole flight of the handshake has arrived on this inbound or outbound connection.
    Flight(ConnId, Vec<u8>),
    /// The lane to this peer could use another ring. This needs no answer, and is repeated at intervals.
    MoreRingsWanted(PeerId, Shortage),
    /// This ring has gone silent while another ring works (true), or has answered again (false).
    Silence(PeerId, RingId, bool),
    /// Packets are waiting for this address to be resolved.
    Unresolved(IpAddr),
    /// A packet from this peer had this link-local source address.
    LinkLocalSource(PeerId, IpAddr),
    /// The worker has killed a ring, because of a fault or to retire it. The control thread
    /// continues the teardown.
    Killed(Killed<Q::Connection, SharedBuffer>, Option<Fault>),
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
    /// The network device has been deleted.
    DeviceGone,
    /// The worker's queue on this rail has failed, and the worker continues without it.
    Broken(RailId, io::Error),
    /// The answer to [`WorkerCommand::Detach`].
    Detached(RailId, Option<Box<Q>>),
}
