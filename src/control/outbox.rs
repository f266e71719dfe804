//! The queues of actions, notices and datagrams, and the measure of work by which long jobs are cut
//! into slices.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::action::{Action, Notice};
use super::paths::Path;
use crate::rail::{ConnId, Terms};
use crate::wire::Hello;
use crate::worker::Order;

/// The work in one slice of a job. A visit to an entry, an action and a notice each count as one.
pub const SLICE: u64 = 256;
/// What a datagram or a connection attempt counts as, since each takes a MAC and a system call.
const MESSAGE_WORK: u64 = 4;
/// The most datagrams that wait to be sent: room for a question and an answer to every peer.
pub const MAX_DATAGRAMS: usize = 16_384;

/// A datagram that is to be sent.
#[derive(Clone, Debug)]
pub struct Outgoing {
    /// One of the link's own endpoints.
    pub from: SocketAddr,
    /// `None` for the multicast group.
    pub to: Option<SocketAddr>,
    /// All of it.
    pub bytes: Vec<u8>,
}

/// The amount of work at which a job must stop for now.
#[derive(Clone, Copy)]
pub struct Slice {
    end: u64,
}

pub struct Outbox {
    queues: usize,
    actions: VecDeque<Action>,
    notices: VecDeque<Notice>,
    datagrams: VecDeque<Outgoing>,
    /// How many outbound connections have been named.
    connections: u64,
    /// All the work that has been done so far.
    work: u64,
}

impl Outbox {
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

    /// Has a connection made, and returns its name.
    pub fn connect(&mut self, path: Path, hello: &Hello, terms: Terms) -> ConnId {
        self.connections += 1;
        self.work += MESSAGE_WORK;
        let id = ConnId::outbound(self.connections).on(path.rail);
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

    /// Queues a datagram, if there is room. Like any that is lost, it is made up for by the next.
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

    /// Counts a visit to one entry, and says whether the slice has room for it.
    pub fn may_visit(&mut self, slice: Slice) -> bool {
        self.work += 1;
        self.work <= slice.end
    }

    /// Counts a visit to each lane of one peer.
    pub fn count_lanes(&mut self) {
        self.work += self.queues as u64;
    }

    /// Counts a choice among so many paths for each lane of one peer.
    pub fn count_paths(&mut self, paths: usize) {
        self.work += (self.queues + paths) as u64;
    }

    #[cfg(test)]
    pub fn work(&self) -> u64 {
        self.work
    }
}

/// The oldest in a queue. An empty one gives back the room that a burst took.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if queue.is_empty() {
        queue.shrink_to(64);
    }
    queue.pop_front()
}
