//! Everything that the state machine puts out: actions, notifications and discovery datagrams.
//!
//! The output queues also count the work that has been done, so that long jobs can be cut into
//! slices.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::neighbour::NeighbourView;
use super::paths::{Path, PathView};
use super::peer::PeerError;
use crate::rail::{ConnId, ConnectionParams, LaneId};
use crate::ring::RingId;
use crate::wire::{Hello, Welcome};
use crate::worker::Order;

/// The amount of work in one slice of a job. Visiting an entry, queueing an action and queueing a
/// notification each count as one unit.
pub const SLICE: u64 = 256;
/// The work that a datagram or a connection attempt counts as. Each costs a system call.
const MESSAGE_WORK: u64 = 4;
/// The work that verifying a certificate counts as.
const VERIFICATION_WORK: u64 = 64;
/// The limit on datagrams that wait to be sent. It has room for a request and a reply to every
/// peer.
pub const MAX_DATAGRAMS: usize = 16_384;

/// Something that the caller must do. Actions must be carried out in the order in which they are
/// queued.
#[derive(Debug)]
pub enum Action {
    /// Connect to this endpoint with this request. A failure is reported as an event.
    Connect(ConnId, SocketAddr, Vec<u8>, ConnectionParams),
    /// Accept with this reply, once the worker is ready. A failure is reported as an event.
    Accept(ConnId, Vec<u8>, ConnectionParams),
    /// Reject with this reply.
    Reject(ConnId, Vec<u8>),
    /// Open a ring with this many slots on the connection, and report the result to the link. A
    /// ping has no lane, and names the peer 0.
    Open(ConnId, LaneId, u16),
    /// Destroy this worker's ring, unless the worker has already begun to.
    Kill(usize, RingId),
    /// Move an inbound connection to the error state.
    Halt(ConnId),
    /// Destroy a connection that has no ring, and tell the link when that has finished.
    Destroy(ConnId),
    /// Send an order to this worker.
    Order(usize, Order),
}

/// A notification for those who monitor the link. It needs no response.
#[derive(Debug)]
pub enum Notice {
    /// A neighbour is new, or has changed.
    Neighbour(NeighbourView),
    /// A neighbour has been deleted.
    NeighbourDeleted(NeighbourView),
    /// A connection has opened or closed.
    Connection {
        /// The primary endpoint of the peer.
        endpoint: SocketAddr,
        /// Whether this link receives on the connection.
        inbound: bool,
        /// The local worker.
        queue: usize,
        /// True if the connection has opened, and false if it has closed.
        open: bool,
    },
    /// A path to the peer with this endpoint has come into use, has failed, or has recovered.
    Path(SocketAddr, PathView),
    /// An endpoint has a new error, with this code and this message.
    Fault(SocketAddr, &'static str, String),
    /// Packets were dropped because no connection could be made to the peer with this endpoint.
    Unreached(SocketAddr),
    /// The result of the [`ping`](super::Link::ping) with this ticket, to this endpoint.
    Pinged(u64, SocketAddr, Result<Welcome, PeerError>),
}

/// A discovery datagram to send.
#[derive(Clone, Debug)]
pub struct Outgoing {
    /// One of the link's own endpoints.
    pub from: SocketAddr,
    /// The destination, or `None` for the multicast group.
    pub to: Option<SocketAddr>,
    /// The UDP payload.
    pub bytes: Vec<u8>,
}

/// The budget of one slice of a job: the total of work at which the job must pause.
#[derive(Clone, Copy)]
pub struct Slice {
    end: u64,
}

pub struct Output {
    queues: usize,
    actions: VecDeque<Action>,
    notices: VecDeque<Notice>,
    datagrams: VecDeque<Outgoing>,
    /// The number of the last outbound connection.
    connections: u64,
    /// All the work that has been done so far.
    work: u64,
}

impl Output {
    pub fn new(queues: u16) -> Self {
        Self {
            queues: queues.into(),
            actions: VecDeque::new(),
            notices: VecDeque::new(),
            datagrams: VecDeque::new(),
            connections: 0,
            work: 0,
        }
    }

    pub fn act(&mut self, action: Action) {
        self.work += 1;
        self.actions.push_back(action);
    }

    pub fn order(&mut self, queue: usize, order: Order) {
        self.act(Action::Order(queue, order));
    }

    pub fn order_all(&mut self, order: impl Fn() -> Order) {
        for queue in 0..self.queues {
            self.order(queue, order());
        }
    }

    /// Queues a connection attempt, and returns the id of the new connection.
    pub fn connect(&mut self, path: Path, hello: &Hello, terms: ConnectionParams) -> ConnId {
        self.connections += 1;
        self.work += MESSAGE_WORK;
        let id = ConnId::outbound(self.connections).on(path.rail);
        tracing::debug!(to = %path.to, rail = path.rail.index(), queue = hello.queue, "connecting");
        self.actions.push_back(Action::Connect(id, path.to, hello.emit(), terms));
        id
    }

    pub fn notify(&mut self, notice: Notice) {
        if let Notice::Connection { endpoint, inbound, queue, open } = notice {
            let what = if open { "connected" } else { "closed" };
            tracing::debug!(peer = %endpoint, queue, inbound, "{what}");
        }
        self.work += 1;
        self.notices.push_back(notice);
    }

    /// Queues a datagram, or drops it if the queue is full. Discovery retries, as it does after any
    /// loss.
    pub fn send(&mut self, datagram: Outgoing) {
        self.work += MESSAGE_WORK;
        if self.datagrams.len() < MAX_DATAGRAMS {
            self.datagrams.push_back(datagram);
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        pop(&mut self.actions)
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        pop(&mut self.notices)
    }

    pub fn next_datagram(&mut self) -> Option<Outgoing> {
        pop(&mut self.datagrams)
    }

    /// Begins a slice of a job.
    pub fn slice(&self) -> Slice {
        Slice { end: self.work + SLICE }
    }

    /// Counts a visit to one entry. Returns false if the slice is used up.
    pub fn may_visit(&mut self, slice: Slice) -> bool {
        self.work += 1;
        self.work <= slice.end
    }

    /// Counts the verification of one certificate.
    pub fn count_verification(&mut self) {
        self.work += VERIFICATION_WORK;
    }

    /// Counts a visit to each lane of one peer.
    pub fn count_lanes(&mut self) {
        self.work += self.queues as u64;
    }

    /// Counts the work of choosing among this many paths for each lane of one peer.
    pub fn count_paths(&mut self, paths: usize) {
        self.work += (self.queues + paths) as u64;
    }

    #[cfg(test)]
    pub fn work(&self) -> u64 {
        self.work
    }
}

/// Takes the oldest item. An empty queue releases the memory that a burst made it allocate.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if queue.is_empty() {
        queue.shrink_to(64);
    }
    queue.pop_front()
}
