//! What a worker and the control thread say to each other.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use super::counters::{Loss, Traffic};
use super::polling::BusyPoll;
use crate::packet::Offloads;
use crate::packet::routing::Routes;
use crate::pool::Buffer;
use crate::rail::PeerId;
use crate::rail::Unconfirmed;
use crate::rail::{Attachment, ConnId, Fault, Queue, RailId};
use crate::ring::{Killed, RingId};
use crate::wire::{Goodbye, Greeted, Introduction, Tag};

/// What a worker goes by.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// The work that may be left to the device. The worker does the rest before it writes a packet.
    pub offloads: Offloads,
    /// The super-packets that the worker may make of a peer's plain ones.
    pub merges: Offloads,
    /// The device's MTU.
    pub mtu: u16,
    /// How long to spin before sleeping.
    pub busy_poll: BusyPoll,
    /// The link's underlay addresses, if the device is in the same namespace.
    pub underlay: Vec<IpAddr>,
}

/// An inbound connection that has been let in.
#[derive(Debug)]
pub struct Admitted {
    /// Its name.
    pub id: ConnId,
    /// What its messages begin with.
    pub tag: Tag,
    /// Whose it is.
    pub peer: PeerId,
    /// Which of that peer's queues it serves.
    pub sender_queue: u16,
    /// Where its traffic is counted.
    pub traffic: Arc<Traffic>,
    /// Older connections from the same queue of the same peer.
    pub replaces: Vec<Tag>,
    /// For its greeting.
    pub introduction: Box<Introduction>,
}

/// A ring that has been opened for a peer.
#[derive(Debug)]
pub struct NewRing {
    /// Its name.
    pub ring: RingId,
    /// The rail that its connection is on.
    pub rail: RailId,
    /// What each of its messages is to begin with.
    pub tag: Tag,
    /// For its greeting.
    pub introduction: Box<Introduction>,
}

/// From the control thread to a worker.
pub enum Mail<Q: Queue> {
    /// Something that the state machine has decided.
    Order(Order),
    /// A rail has started: use this queue.
    Attach(RailId, Box<Attachment<Q>>),
    /// The rail has made the QP of a connection that was admitted: say when it can be accepted.
    Inlet(ConnId, Q::Inlet),
    /// A rail is stopping, and has no connection left: give its queue back.
    Detach(RailId),
    /// Return from the loop.
    Stop,
}

/// What becomes of a peer's copies of broadcasts. Until it has greeted it may be another peer's link
/// under a new endpoint, and that would get each twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Copies {
    /// It has none. Any that were held are forgotten, as the other peer has them.
    None,
    /// They make it connect, and wait.
    Held,
    /// They are sent.
    Sent,
}

/// What a worker is to do or to know, whichever queue it has.
#[derive(Debug)]
pub enum Order {
    /// There is a new peer, at this underlay address, whose traffic is counted here.
    AddPeer(PeerId, IpAddr, Arc<Traffic>),
    /// This becomes of the peer's copies of broadcasts from now on.
    Copies(PeerId, Copies),
    /// Forget the peer at this one.
    RemovePeer(PeerId, IpAddr),
    /// Whether a peer has this underlay address too.
    Host(IpAddr, bool),
    /// Packets for this address go to this peer, or nowhere.
    Neighbour(IpAddr, Option<PeerId>),
    /// Nobody has this address: drop what waits for it.
    Unresolvable(IpAddr),
    /// These are the routes now.
    Routes(Arc<Routes>),
    /// The answer to [`Report::Wanted`]: use this ring.
    Connected(PeerId, NewRing),
    /// The other answer: drop what waits.
    GiveUp(PeerId, Loss),
    /// Whether this peer has failed, so that a route with another gateway is to use that.
    Failed(PeerId, bool),
    /// Let this ring finish what it has, and then kill it.
    Retire(PeerId, RingId),
    /// The same for one that is in use: wait a while for its peer to say that all has arrived.
    Replace(PeerId, RingId),
    /// Whether this peer has other paths, so that a silent one is worth reporting early.
    Watch(PeerId, bool),
    /// Deliver this connection's messages. The first of them ends the connections that it replaces.
    Admit(Box<Admitted>),
    /// This connection is halted: deliver what it has left, forget its tag, and say so.
    Drain(ConnId, Tag),
    /// These messages were in a ring that has been halted: send them again, or count them as lost.
    Unconfirmed(PeerId, RingId, Vec<Unconfirmed>),
    /// These buffers were in a ring that has been destroyed.
    Reclaimed(Vec<Buffer>),
    /// A QP has been halted. Some providers flush it only when they are polled, and wake nobody.
    Poll,
    /// A connection has been destroyed before it had returned its buffers: take them back.
    Reclaim,
    /// No connection uses this rail's shared receive queue: replace it.
    Rebuild(RailId),
    /// Say so, once, when a ring has a mapped slot.
    Alert,
    /// The daemon is ending. Report no more packets as unreachable, since the next daemon may deliver
    /// their retransmissions.
    MuteUnreachable,
    /// Go by this from now on.
    Configure(Tuning),
}

/// From a worker to the control thread. Each awaits its answer, or is limited for each connection,
/// so that neither mailbox can grow with the traffic.
pub enum Report<Q: Queue> {
    /// Packets wait for this peer.
    Wanted(PeerId),
    /// This peer has greeted on this ring, which can now carry them.
    Greeted(PeerId, RingId, Box<Greeted>),
    /// The sender on this inbound connection has greeted.
    Met(ConnId, Box<Greeted>),
    /// The path of this ring seems to have gone silent. It comes once a second while that lasts.
    Suspect(PeerId, RingId),
    /// Packets wait to learn who has this address.
    Unresolved(IpAddr),
    /// A packet from this peer came from this link-local address.
    Heard(PeerId, IpAddr),
    /// The worker has killed a ring, for a fault or to retire it. The control thread does the rest.
    Killed(Killed<Q::Connection, Buffer>, Option<Fault>),
    /// The answer to [`Mail::Inlet`].
    Ready(ConnId),
    /// This inbound connection has failed, or is over for this reason.
    Ended(ConnId, Option<Goodbye>),
    /// The answer to [`Order::Drain`].
    Drained(ConnId),
    /// Receive buffers have been lost, and the queue should be rebuilt.
    Leaking(RailId),
    /// The answer to [`Order::Rebuild`].
    Rebuilt(RailId),
    /// The answer to [`Order::Alert`].
    Sending,
    /// The network device has been deleted.
    DeviceGone,
    /// The queue is beyond use, and the worker goes on without it.
    Broken(RailId, io::Error),
    /// The answer to [`Mail::Detach`].
    Detached(RailId, Option<Box<Q>>),
}
