//! The table of peers, and the log of the changes that apply to all of them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::error_log::ErrorSubject;
use super::{Identity, Peer};
use crate::control::admission::RemoteLink;
use crate::control::context::Context;
use crate::control::neighbour::{NeighbourError, NeighbourTable};
use crate::control::scan::{KeyRange, Scan};
use crate::rail::{PeerId, RailId};
use crate::worker::{Copies, Order};

/// The most peers on one link.
pub const MAX_PEERS: usize = 8192;

struct PeerEntry {
    peer: Box<Peer>,
    /// The last link-wide change that has been applied to this peer.
    reached: ChangeNumber,
    /// The secondary endpoints under which `by_alias` has this peer.
    aliases: Box<[SocketAddr]>,
    /// What the workers have been told to do with this peer's copies of broadcasts.
    copies: Copies,
}

#[derive(Default)]
pub struct PeerTable {
    entries: BTreeMap<PeerId, PeerEntry>,
    /// The peers that have been met. The others are only endpoints at which a link is expected.
    by_identity: BTreeMap<Identity, PeerId>,
    by_endpoint: BTreeMap<SocketAddr, PeerId>,
    by_alias: BTreeMap<SocketAddr, PeerId>,
    last_id: u64,
    changes: ChangeLog,
    /// Visits every peer after a change.
    scan: Scan<PeerId>,
}

impl PeerTable {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Every peer, in the order of their endpoints.
    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.by_endpoint.values().filter_map(|&id| self.get(id)).filter(|it| it.same_as.is_none())
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        Some(&self.entries.get(&id)?.peer)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        Some(&mut self.entries.get_mut(&id)?.peer)
    }

    /// The peer that has this endpoint, as its primary endpoint or as an alias.
    pub fn id_at(&self, endpoint: SocketAddr) -> Option<PeerId> {
        match self.known_as(endpoint) {
            Some(id) => Some(self.get(id)?.same_as.unwrap_or(id)),
            None => self.by_alias.get(&endpoint).copied(),
        }
    }

    pub fn with_identity(&self, identity: &Identity) -> Option<PeerId> {
        self.by_identity.get(identity).copied()
    }

    /// Sets or clears a peer's identity. No other peer may have that identity.
    pub fn set_identity(&mut self, id: PeerId, identity: Option<Identity>) {
        let Some(peer) = self.get_mut(id) else { return };
        if let Some(old) = std::mem::replace(&mut peer.identity, identity.clone()) {
            self.by_identity.remove(&old);
        }
        self.by_identity.extend(identity.map(|identity| (identity, id)));
    }

    /// The entries that are further listed endpoints of a peer. Each is one of the peer's ends.
    pub fn entries_merged_into(&self, id: PeerId) -> Vec<PeerId> {
        let ends = self.get(id).map(|peer| peer.paths().ends()).unwrap_or_default();
        let entries = ends.iter().filter_map(|end| self.get(self.known_as(end.endpoint)?));
        entries.filter(|entry| entry.same_as == Some(id)).map(Peer::id).collect()
    }

    /// The peer whose primary endpoint this is.
    pub fn known_as(&self, endpoint: SocketAddr) -> Option<PeerId> {
        self.by_endpoint.get(&endpoint).copied()
    }

    /// Identifies the sender of a request or a datagram from this endpoint.
    pub fn caller(&self, endpoint: SocketAddr, neighbours: &NeighbourTable) -> RemoteLink {
        let known_as =
            self.id_at(endpoint).and_then(|id| self.get(id)).map_or(endpoint, |peer| peer.endpoint);
        RemoteLink { endpoint, known_as, is_listed: neighbours.is_listed(known_as) }
    }

    /// Registers a peer's secondary endpoints as its aliases, except those that belong to another
    /// peer.
    pub fn update_aliases(&mut self, id: PeerId, cx: &mut Context) {
        let Some(peer) = self.get(id) else { return };
        let mut aliases = peer.paths().other_endpoints(peer.endpoint);
        aliases.retain(|&alias| self.id_at(alias).is_none_or(|owner| owner == id));
        for &alias in &aliases {
            cx.errors.forget_outsider(alias);
        }
        self.set_aliases(id, &aliases, cx);
    }

    fn set_aliases(&mut self, id: PeerId, new: &[SocketAddr], cx: &mut Context) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let old = std::mem::replace(&mut entry.aliases, new.into());
        for gone in old.iter().filter(|alias| !new.contains(alias)) {
            self.by_alias.remove(gone);
            cx.output.order_all(|| Order::UnderlayAddress(gone.ip(), false));
        }
        for added in new.iter().filter(|alias| !old.contains(alias)) {
            self.by_alias.insert(*added, id);
            cx.output.order_all(|| Order::UnderlayAddress(added.ip(), true));
        }
    }

    pub fn first_in(&self, range: KeyRange<PeerId>) -> Option<PeerId> {
        self.entries.range(range).next().map(|(&id, _)| id)
    }

    /// Where an error of this endpoint is recorded.
    pub fn subject(&mut self, endpoint: SocketAddr) -> ErrorSubject<'_> {
        match self.id_at(endpoint).and_then(|id| self.get_mut(id)) {
            Some(peer) => peer.subject(),
            None => ErrorSubject::Outsider(endpoint),
        }
    }

    /// Adds a peer, and tells the workers. No other peer may have this primary endpoint.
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
            cx.output.order(queue, Order::AddPeer(id, endpoint.ip(), Arc::clone(traffic)));
        }
        cx.errors.forget_outsider(endpoint);
        self.by_endpoint.insert(endpoint, id);
        self.entries.insert(
            id,
            PeerEntry {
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

    /// Raises what the workers do with a peer's copies of broadcasts to at least `copies`.
    pub fn raise_copies(&mut self, id: PeerId, copies: Copies, cx: &mut Context) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.copies < copies)
            && entry.peer.same_as.is_none()
        {
            entry.copies = copies;
            cx.output.order_all(|| Order::Copies(id, copies));
        }
    }

    /// Discards a peer's copies of broadcasts, because its link gets them as another peer.
    pub fn stop_copies(&mut self, id: PeerId, cx: &mut Context) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.copies = Copies::None;
            cx.output.order_all(|| Order::Copies(id, Copies::None));
        }
    }

    /// Whether a peer is listed, or has shown that it is not another peer under a second endpoint.
    pub fn is_confirmed(&self, id: PeerId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.copies == Copies::Sent)
    }

    /// Removes a peer whose lanes are closed, and tells the workers.
    pub fn remove(&mut self, id: PeerId, cx: &mut Context) {
        self.set_aliases(id, &[], cx);
        self.set_identity(id, None);
        if let Some(PeerEntry { peer, .. }) = self.entries.remove(&id) {
            self.by_endpoint.remove(&peer.endpoint);
            cx.output.order_all(|| Order::RemovePeer(id, peer.endpoint.ip()));
        }
    }

    /// Records a change for every existing peer.
    pub fn change_all(&mut self, change: LinkWideChange, now: Instant) {
        self.changes.record(change);
        self.scan.start(now);
    }

    /// Takes the changes that a peer has not had yet. The caller must apply them.
    pub fn take_changes(&mut self, id: PeerId) -> Vec<LinkWideChange> {
        let Some(entry) = self.entries.get_mut(&id) else { return Vec::new() };
        self.changes.since(std::mem::replace(&mut entry.reached, self.changes.current()))
    }

    /// The next peer that may have changes pending.
    pub fn next_with_pending_changes(&mut self) -> Option<PeerId> {
        self.scan.next(|range| self.entries.range(range).next().map(|(&id, _)| id))
    }

    pub fn has_pending_changes(&self) -> bool {
        self.scan.is_running()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.scan.deadline()
    }
}

/// A change that applies to every peer, such as the link going down or getting a new key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkWideChange {
    /// Close every connection.
    Disconnect,
    /// Close the connections on one rail, and notify the peer if it has a connection to this link.
    RailLost(RailId),
    /// Greet the peer again, because the set of local rails has changed.
    Ends,
    /// Review the paths to the peer.
    Paths,
    /// Close the connections whose proof is not accepted any more, and remove a peer that is not
    /// admitted any more. Retry the other peers without back-off.
    Membership,
    /// Replace the outbound connections, which were authenticated with the link's previous proof.
    OwnProof,
    /// Forget which peers have replied to discovery.
    ForgetMembers,
    /// Delete the learned neighbours.
    FlushNeighbours,
}

impl LinkWideChange {
    /// Whether this change may leave a peer unused, so that it must be removed.
    pub fn may_remove_peers(self) -> bool {
        matches!(self, Self::Disconnect | Self::Membership | Self::OwnProof | Self::ForgetMembers)
    }
}

/// The number of changes that had been recorded at some moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeNumber(u64);

/// The link-wide changes, which are applied to the peers lazily.
///
/// There may be too many peers to apply a change to all of them in one call. So a change is only
/// recorded here under a new number, and each peer remembers the number that it has reached. A peer
/// catches up when the scan of the table reaches it, or earlier if an event concerns it. Each peer
/// thus gets every change, however quickly changes follow each other, and no change affects a
/// connection or an address that was created after it.
#[derive(Default)]
pub struct ChangeLog {
    current: ChangeNumber,
    /// When each kind of change was last made. Applying a change twice has the same effect as
    /// applying it once, so only the latest is kept.
    latest: BTreeMap<LinkWideChange, ChangeNumber>,
}

impl ChangeLog {
    pub fn record(&mut self, change: LinkWideChange) {
        self.current.0 += 1;
        self.latest.insert(change, self.current);
    }

    pub fn current(&self) -> ChangeNumber {
        self.current
    }

    /// The changes that were made after the one with this number.
    pub fn since(&self, reached: ChangeNumber) -> Vec<LinkWideChange> {
        let missed = self.latest.iter().filter(|&(_, &generation)| generation > reached);
        missed.map(|(&change, _)| change).collect()
    }
}
