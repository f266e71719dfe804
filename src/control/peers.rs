//! The table of peers, and how far each has caught up with the changes that concern them all.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::admission::Caller;
use super::changes::{Change, Changes, Generation};
use super::context::Context;
use super::error_log::Subject;
use super::neighbour::NeighbourError;
use super::neighbours::Neighbours;
use super::outbox::Outbox;
use super::peer::Peer;
use super::sweep::{Remaining, Sweep};
use crate::rail::PeerId;
use crate::worker::{Copies, Order};

/// The most peers on one link.
pub const MAX_PEERS: usize = 8192;

struct Entry {
    peer: Box<Peer>,
    reached: Generation,
    /// Those of its other endpoints that lead to it.
    aliases: Box<[SocketAddr]>,
    copies: Copies,
}

#[derive(Default)]
pub struct Peers {
    entries: BTreeMap<PeerId, Entry>,
    by_endpoint: BTreeMap<SocketAddr, PeerId>,
    by_alias: BTreeMap<SocketAddr, PeerId>,
    last_id: u64,
    changes: Changes,
    /// Visits every peer after a change.
    sweep: Sweep<PeerId>,
}

impl Peers {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Every peer, in the order of their endpoints.
    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.by_endpoint.values().filter_map(|&id| self.get(id))
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        Some(&self.entries.get(&id)?.peer)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        Some(&mut self.entries.get_mut(&id)?.peer)
    }

    /// The peer that has an endpoint.
    pub fn id_at(&self, endpoint: SocketAddr) -> Option<PeerId> {
        self.known_as(endpoint).or_else(|| self.by_alias.get(&endpoint).copied())
    }

    /// The one that is known by it.
    pub fn known_as(&self, endpoint: SocketAddr) -> Option<PeerId> {
        self.by_endpoint.get(&endpoint).copied()
    }

    /// Who it is that sends from an endpoint.
    pub fn caller(&self, endpoint: SocketAddr, neighbours: &Neighbours) -> Caller {
        let known_as =
            self.id_at(endpoint).and_then(|id| self.get(id)).map_or(endpoint, |peer| peer.endpoint);
        Caller { endpoint, known_as, is_listed: neighbours.is_listed(known_as) }
    }

    /// Has a peer's other endpoints lead to it, but for those that lead to another.
    pub fn update_aliases(&mut self, id: PeerId, cx: &mut Context) {
        let Some(peer) = self.get(id) else { return };
        let mut aliases = peer.paths().other_endpoints(peer.endpoint);
        aliases.retain(|&alias| self.id_at(alias).is_none_or(|owner| owner == id));
        for &alias in &aliases {
            cx.errors.forget_outsider(alias);
        }
        self.set_aliases(id, &aliases, &mut cx.outbox);
    }

    fn set_aliases(&mut self, id: PeerId, new: &[SocketAddr], outbox: &mut Outbox) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let old = std::mem::replace(&mut entry.aliases, new.into());
        for gone in old.iter().filter(|alias| !new.contains(alias)) {
            self.by_alias.remove(gone);
            outbox.order_all(|| Order::Host(gone.ip(), false));
        }
        for added in new.iter().filter(|alias| !old.contains(alias)) {
            self.by_alias.insert(*added, id);
            outbox.order_all(|| Order::Host(added.ip(), true));
        }
    }

    pub fn first_in(&self, range: Remaining<PeerId>) -> Option<PeerId> {
        self.entries.range(range).next().map(|(&id, _)| id)
    }

    /// Whom an error of this endpoint is about.
    pub fn subject(&mut self, endpoint: SocketAddr) -> Subject<'_> {
        match self.id_at(endpoint).and_then(|id| self.get_mut(id)) {
            Some(peer) => peer.subject(),
            None => Subject::Outsider(endpoint),
        }
    }

    /// Adds a peer at an endpoint that none is known by, and tells the workers.
    pub fn add(
        &mut self,
        endpoint: SocketAddr,
        cx: &mut Context,
    ) -> Result<PeerId, NeighbourError> {
        if self.entries.len() >= MAX_PEERS {
            cx.errors.count_peers_full();
            return Err(NeighbourError::Full(MAX_PEERS, "peers"));
        }
        self.last_id += 1;
        let id = PeerId(self.last_id);
        let peer = Box::new(Peer::new(id, endpoint, cx.config.queues));
        for (queue, traffic) in peer.traffic.iter().enumerate() {
            cx.outbox.order(queue, Order::AddPeer(id, endpoint.ip(), Arc::clone(traffic)));
        }
        cx.errors.forget_outsider(endpoint);
        self.by_endpoint.insert(endpoint, id);
        self.entries.insert(
            id,
            Entry {
                peer,
                reached: self.changes.current(),
                aliases: Box::default(),
                copies: Copies::None,
            },
        );
        if let Some(&owner) = self.by_alias.get(&endpoint) {
            self.update_aliases(owner, cx);
        }
        Ok(id)
    }

    /// Has at least this become of a peer's copies of broadcasts.
    pub fn raise_copies(&mut self, id: PeerId, copies: Copies, outbox: &mut Outbox) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.copies < copies) {
            entry.copies = copies;
            outbox.order_all(|| Order::Copies(id, copies));
        }
    }

    /// Whether a peer is listed, or has shown that it is no other's twin.
    pub fn is_confirmed(&self, id: PeerId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.copies == Copies::Sent)
    }

    /// Removes a peer whose lanes are closed, and tells the workers.
    pub fn remove(&mut self, id: PeerId, outbox: &mut Outbox) {
        self.set_aliases(id, &[], outbox);
        if let Some(Entry { peer, .. }) = self.entries.remove(&id) {
            self.by_endpoint.remove(&peer.endpoint);
            outbox.order_all(|| Order::RemovePeer(id, peer.endpoint.ip()));
        }
    }

    /// Records a change for every peer that there is now.
    pub fn change_all(&mut self, change: Change, now: Instant) {
        self.changes.record(change);
        self.sweep.start(now);
    }

    /// The changes that a peer has missed. The caller must apply them.
    pub fn take_changes(&mut self, id: PeerId) -> Vec<Change> {
        let Some(entry) = self.entries.get_mut(&id) else { return Vec::new() };
        self.changes.since(std::mem::replace(&mut entry.reached, self.changes.current()))
    }

    /// The next peer that may have missed a change.
    pub fn next_to_catch_up(&mut self) -> Option<PeerId> {
        self.sweep.next(|range| self.entries.range(range).next().map(|(&id, _)| id))
    }

    pub fn is_catching_up(&self) -> bool {
        self.sweep.is_running()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sweep.deadline()
    }
}
