//! Connections that we receive on: who may connect, and the order of their teardown.
//!
//! A shared receive queue loses buffers unless a connection is halted, reports its last receive,
//! has its completions drained and only then is destroyed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Action, Link, PathId, Peer};
use crate::datapath::{Order, PeerId};
use crate::fabric::{Circuit, ConnId};
use crate::wire::{Hello, Key, Mac, Purpose, Refusal, Reply, Tag, Welcome};

/// The most connections that have yet to say who they are. One more replaces the oldest.
pub(super) const MAX_STRANGERS: usize = 1024;
/// The most connections from one peer, closing ones included.
pub(super) const MAX_PER_PEER: usize = 256;
/// Some providers never report the last receive.
const FLUSH_WAIT: Duration = Duration::from_secs(1);
/// Later than a sender closes an idle ring, so that this ends only those whose sender is gone.
pub(super) const IDLE: Duration = Duration::from_mins(5);

#[derive(Clone, Copy)]
enum Stage {
    Accepted {
        deadline: Instant,
    },
    /// `since` is when the peer's packet count was first seen as it was last.
    Established {
        circuit: Option<Circuit>,
        seen: u64,
        since: Instant,
    },
    Halted {
        deadline: Instant,
    },
    Draining,
    Destroying,
}

struct Inbound {
    peer: PeerId,
    /// The sender's queue, and ours.
    lane: u16,
    queue: usize,
    tag: Tag,
    /// The key that it proved.
    key: Option<Key>,
    stage: Stage,
}

pub(super) struct Inbounds {
    strangers: BTreeMap<ConnId, Instant>,
    admitted: BTreeMap<ConnId, Inbound>,
    tags: BTreeSet<u32>,
    next_tag: u32,
    /// Queues that take no connection until they are rebuilt, and whether that has been ordered.
    rebuilding: BTreeMap<usize, bool>,
}

impl Inbounds {
    pub(super) fn new(first_tag: u32) -> Self {
        Self {
            strangers: BTreeMap::new(),
            admitted: BTreeMap::new(),
            tags: BTreeSet::new(),
            next_tag: first_tag,
            rebuilding: BTreeMap::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.strangers.len() + self.admitted.len()
    }

    /// Whether none has a deadline but the idle timeout.
    pub(super) fn is_quiet(&self) -> bool {
        let is_quiet = |each: &Inbound| matches!(each.stage, Stage::Established { .. });
        self.strangers.is_empty() && self.admitted.values().all(is_quiet)
    }

    pub(super) fn is_newcomer(&self, id: ConnId) -> bool {
        id.is_inbound() && !self.admitted.contains_key(&id)
    }

    fn new_tag(&mut self) -> Tag {
        loop {
            self.next_tag = self.next_tag.wrapping_add(1);
            if self.tags.insert(self.next_tag) {
                return Tag(self.next_tag);
            }
        }
    }

    /// The connections that came from this queue of the peer.
    fn lane(&self, peer: &Peer, lane: u16) -> impl Iterator<Item = (ConnId, Tag)> {
        let known = peer.inbound.iter().filter_map(|id| Some((*id, self.admitted.get(id)?)));
        known.filter(move |(_, each)| each.lane == lane).map(|(id, each)| (id, each.tag))
    }
}

impl Link {
    /// A peer's established connections to us: our queue, and the QP.
    pub fn inbound_of(&self, peer: &Peer) -> impl Iterator<Item = (usize, Option<Circuit>)> {
        peer.inbound.iter().filter_map(|id| match *self.inbound.admitted.get(id)? {
            Inbound { queue, stage: Stage::Established { circuit, .. }, .. } => {
                Some((queue, circuit))
            }
            _ => None,
        })
    }

    pub(super) fn arrived(&mut self, id: ConnId, now: Instant) {
        self.inbound.strangers.insert(id, now + self.config.peer_timeout);
        if self.inbound.strangers.len() > MAX_STRANGERS
            && let Some((oldest, _)) = self.inbound.strangers.pop_first()
        {
            self.refuse(oldest, Refusal::Busy);
        }
        self.start_ticking(now);
    }

    pub(super) fn requested(&mut self, id: ConnId, from: IpAddr, request: &[u8], now: Instant) {
        self.inbound.strangers.remove(&id);
        let Ok(hello) = Hello::parse(request) else { return self.refuse(id, Refusal::Version) };
        let endpoint = SocketAddr::new(from.to_canonical(), hello.port);
        if let Err(refusal) = self.admit(id, endpoint, hello, now) {
            self.note_refusal(endpoint, refusal, hello.network_id, now);
            self.refuse(id, refusal);
        }
    }

    pub(super) fn refuse_strangers(&mut self, now: Instant) {
        while let Some(&id) = self.inbound.strangers.keys().next() {
            self.close_inbound(id, now);
        }
    }

    fn refuse(&mut self, id: ConnId, refusal: Refusal) {
        self.actions.push_back(Action::Reject(id, Reply(Err(refusal)).emit()));
    }

    fn admit(
        &mut self,
        id: ConnId,
        endpoint: SocketAddr,
        hello: Hello,
        now: Instant,
    ) -> Result<(), Refusal> {
        let (version, key) = self.judge_hello(endpoint, &hello, now)?;
        if !self.up {
            return Err(Refusal::Down);
        }
        // One queue of a sender always meets the same worker, which can therefore order its
        // connections.
        let first = rustc_hash::FxBuildHasher.hash_one(endpoint).to_le_bytes()[0];
        let queue = (usize::from(first) + usize::from(hello.queue))
            % usize::from(self.config.queues.max(1));
        if self.inbound.rebuilding.contains_key(&queue) {
            return Err(Refusal::Busy);
        }
        let peer_id = self.peer_at(endpoint).map_err(|_| Refusal::Busy)?;
        let peer = self.peers.get_mut(&peer_id).filter(|peer| peer.inbound.len() < MAX_PER_PEER);
        let peer = peer.ok_or(Refusal::Busy)?;
        let traffic = Arc::clone(peer.traffic.get(queue).ok_or(Refusal::Busy)?);

        let tag = self.inbound.new_tag();
        let replaces = self.inbound.lane(peer, hello.queue).map(|(_, tag)| tag).collect();
        let stage = Stage::Accepted { deadline: now + self.config.peer_timeout };
        let inbound = Inbound { peer: peer_id, lane: hello.queue, queue, tag, key, stage };
        self.inbound.admitted.insert(id, inbound);
        peer.inbound.push(id);
        peer.terms = Some((version, hello.mtu));
        self.order(queue, Order::Admit { tag, peer: peer_id, traffic, replaces });
        let welcome = Welcome { version, tag, mtu: self.config.mtu, mac: Mac::default() };
        let reply = Reply(Ok(key.map_or(welcome, |key| welcome.signed(&key, &hello)))).emit();
        self.actions.push_back(Action::Accept(id, reply, self.config.terms(queue)));
        self.start_ticking(now);
        // It knows us and we do not know it, so we have probably been restarted.
        if self.discovers() && self.member_at(endpoint).is_none() {
            self.ask(Some(endpoint), Purpose::Seed, None, now);
        }
        Ok(())
    }

    pub(super) fn established(&mut self, id: ConnId, circuit: Option<Circuit>, now: Instant) {
        let Some(inbound) = self.inbound.admitted.get_mut(&id) else { return };
        let Stage::Accepted { .. } = inbound.stage else { return };
        inbound.stage = Stage::Established { circuit, seen: 0, since: now };
        let (peer_id, lane, queue) = (inbound.peer, inbound.lane, inbound.queue);
        self.tell(PathId { peer: peer_id, queue }, true, true);
        let Some(peer) = self.peers.get(&peer_id) else { return };
        let older = self.inbound.lane(peer, lane).map(|(id, _)| id).take_while(|&old| old != id);
        older.collect::<Vec<_>>().into_iter().for_each(|old| self.close_inbound(old, now));
        // It is plainly there, and is about to need answers.
        self.hasten(peer_id, now);
    }

    pub(super) fn close_inbound_of(&mut self, peer: PeerId, now: Instant) {
        let ids = self.peers.get(&peer).map(|peer| peer.inbound.clone()).unwrap_or_default();
        ids.into_iter().for_each(|id| self.close_inbound(id, now));
    }

    /// Closes the connections that did not prove one of the keys that we have now.
    pub(super) fn close_unproved(&mut self, now: Instant) {
        let keys = &self.membership.keys;
        let counts = |key: Option<Key>| key.map_or(keys.is_empty(), |key| keys.contains(&key));
        let void = self.inbound.admitted.iter().filter(|(_, each)| !counts(each.key));
        let void: Vec<_> = void.map(|(&id, _)| id).collect();
        void.into_iter().for_each(|id| self.close_inbound(id, now));
    }

    pub(super) fn close_inbound(&mut self, id: ConnId, now: Instant) {
        if self.inbound.strangers.remove(&id).is_some() {
            return self.refuse(id, Refusal::Busy);
        }
        let Some(inbound) = self.inbound.admitted.get_mut(&id) else { return };
        if let was @ (Stage::Accepted { .. } | Stage::Established { .. }) = inbound.stage {
            inbound.stage = Stage::Halted { deadline: now + FLUSH_WAIT };
            self.actions.push_back(Action::Halt(id));
            if let Stage::Established { .. } = was {
                let path = PathId { peer: inbound.peer, queue: inbound.queue };
                self.tell(path, true, false);
            }
            self.start_ticking(now);
        }
    }

    /// The connection is in the error state, by our doing or its own, and has let go of the queue.
    pub(super) fn flushed(&mut self, id: ConnId, now: Instant) {
        if self.inbound.admitted.contains_key(&id) {
            self.close_inbound(id, now);
        }
        let inbound = self.inbound.admitted.get_mut(&id);
        let Some(inbound @ Inbound { stage: Stage::Halted { .. }, .. }) = inbound else { return };
        inbound.stage = Stage::Draining;
        self.actions.push_back(Action::Order(inbound.queue, Order::Drain(id, inbound.tag)));
    }

    /// The worker has seen the last of a connection's completions.
    pub fn drained(&mut self, id: ConnId) {
        if let Some(inbound) = self.inbound.admitted.get_mut(&id) {
            inbound.stage = Stage::Destroying;
            self.actions.push_back(Action::Destroy(id));
        }
    }

    /// The answer to [`Action::Destroy`].
    pub fn destroyed(&mut self, id: ConnId, now: Instant) {
        let Some(inbound) = self.inbound.admitted.remove(&id) else { return };
        self.inbound.tags.remove(&inbound.tag.0);
        self.peers.entry(inbound.peer).and_modify(|peer| {
            peer.inbound.retain(|&each| each != id);
            // Left in place, each would pin a page that was its connection's.
            peer.inbound.shrink_to_fit();
        });
        self.review(inbound.peer, now);
        self.rebuild_if_unused(inbound.queue);
    }

    /// A worker's receive queue has lost buffers: close what uses it, then have it rebuilt.
    pub fn leaking(&mut self, queue: usize, now: Instant) {
        self.inbound.rebuilding.entry(queue).or_insert(false);
        let users = self.inbound.admitted.iter().filter(|(_, each)| each.queue == queue);
        let users: Vec<_> = users.map(|(&id, _)| id).collect();
        users.into_iter().for_each(|id| self.close_inbound(id, now));
        self.rebuild_if_unused(queue);
    }

    fn rebuild_if_unused(&mut self, queue: usize) {
        if let Some(ordered @ false) = self.inbound.rebuilding.get_mut(&queue)
            && self.inbound.admitted.values().all(|each| each.queue != queue)
        {
            *ordered = true;
            self.order(queue, Order::Rebuild);
        }
    }

    /// A worker's receive queue is new.
    pub fn rebuilt(&mut self, queue: usize) {
        self.inbound.rebuilding.remove(&queue);
    }

    /// The handshake deadline, the wait for the last receive, and the idle timeout.
    pub(super) fn watch_inbound(&mut self, now: Instant) {
        let late = self.inbound.strangers.iter().filter(|&(_, &deadline)| deadline <= now);
        let mut expired: Vec<_> = late.map(|(&id, _)| id).collect();
        let mut unflushed = Vec::new();
        for (&id, inbound) in &mut self.inbound.admitted {
            match &mut inbound.stage {
                Stage::Accepted { deadline } if *deadline <= now => expired.push(id),
                Stage::Halted { deadline } if *deadline <= now => unflushed.push(id),
                Stage::Established { seen, since, .. } => {
                    let peer = self.peers.get(&inbound.peer);
                    let traffic = peer.and_then(|peer| peer.traffic.get(inbound.queue));
                    let packets = traffic.map_or(0, |traffic| traffic.rx_packets.get());
                    if packets != *seen {
                        (*seen, *since) = (packets, now);
                    } else if now - *since >= IDLE {
                        expired.push(id);
                    }
                }
                _ => {}
            }
        }
        expired.into_iter().for_each(|id| self.close_inbound(id, now));
        unflushed.into_iter().for_each(|id| self.flushed(id, now));
    }
}
