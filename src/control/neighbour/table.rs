//! The neighbour table, which says which peer has each address. Each change is sent to the workers,
//! which keep copies of the table.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::{Lladdr, NeighbourError, NeighbourState, NeighbourView};
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::peer::Peer;
use crate::control::scan::KeyRange;
use crate::packet::{is_link_local, is_unicast};
use crate::rail::PeerId;
use crate::wire::MAX_ENDS;
use crate::worker::Order;

/// The limit on neighbours of one link.
pub const MAX_NEIGHBOURS: usize = 65536;
/// An entry or a member that was confirmed within this time has missed no discovery round.
pub const FRESH: Duration = Duration::from_secs(35);

#[derive(Clone, Copy)]
struct NeighbourEntry {
    peer: PeerId,
    /// The peer to which the workers send the packets. This is `None` if the certificate of a
    /// permanent entry's peer does not name the address.
    carrier: Option<PeerId>,
    /// `None` for a permanent entry.
    learned: Option<Confirmation>,
}

/// The last time that a peer claimed an address.
#[derive(Clone, Copy)]
struct Confirmation {
    at: Instant,
    /// Orders confirmations, including those with the same time.
    serial: u64,
}

/// A key that sorts the learned entries by peer, and each peer's from the oldest to the newest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LearnedKey {
    peer: PeerId,
    serial: u64,
}

/// A learned entry, as discovery and snapshots read it.
pub struct LearnedEntry {
    pub address: IpAddr,
    pub endpoint: SocketAddr,
    pub confirmed: Instant,
}

/// A peer that entries point to. This record outlives the peer until its last entry has been
/// purged.
struct Owner {
    endpoint: SocketAddr,
    entries: usize,
    /// For each additional endpoint, the number of those entries that list it.
    others: BTreeMap<SocketAddr, usize>,
}

/// The deletion of one peer's learned entries, of which there may be too many for one call.
struct Purge {
    /// The entries with serials up to and including this one are deleted.
    last_serial: u64,
    started: Instant,
}

#[derive(Default)]
pub struct NeighbourTable {
    entries: BTreeMap<IpAddr, NeighbourEntry>,
    learned: BTreeMap<LearnedKey, IpAddr>,
    /// The permanent entries, by peer.
    permanent: BTreeSet<(PeerId, IpAddr)>,
    last_serial: u64,
    owners: BTreeMap<PeerId, Owner>,
    /// For each endpoint, the number of permanent entries that name it.
    listed: BTreeMap<SocketAddr, usize>,
    /// The endpoints that the `peer` setting lists, each with the other endpoints of its host name.
    listed_peers: BTreeMap<SocketAddr, Box<[SocketAddr]>>,
    /// The additional endpoints of the few permanent entries that have more than one.
    others: BTreeMap<IpAddr, Box<[SocketAddr]>>,
    purges: BTreeMap<PeerId, Purge>,
}

impl NeighbourTable {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.entries.contains_key(&address)
    }

    /// The peer of an entry that gets no packets, because that peer is not certified for the address.
    pub fn withheld_from(&self, address: IpAddr) -> Option<PeerId> {
        self.entries.get(&address).filter(|entry| entry.carrier.is_none()).map(|entry| entry.peer)
    }

    /// The addresses of a peer's permanent entries, and then those of its learned entries.
    pub fn addresses_of(&self, peer: PeerId) -> impl Iterator<Item = IpAddr> {
        let permanent = self.permanent.range((peer, IpAddr::from([0; 4]))..);
        let learned = self.learned.range(LearnedKey { peer, serial: 0 }..);
        let permanent = permanent.take_while(move |it| it.0 == peer).map(|it| it.1);
        permanent.chain(learned.take_while(move |it| it.0.peer == peer).map(|it| *it.1))
    }

    /// Updates a peer's entries after a change of its certified addresses, or of the peer that carries
    /// its packets. Returns an address that the peer may not have any more, if there is one.
    pub fn refresh(&mut self, peer: &Peer, cx: &mut Context) -> Option<IpAddr> {
        let mut withdrawn = None;
        for address in self.addresses_of(peer.id()).collect::<Vec<_>>() {
            let carrier = peer.carrier_of(address);
            let entry = self.entries.get_mut(&address).filter(|entry| entry.carrier != carrier);
            let Some(entry) = entry else { continue };
            if carrier.is_none() {
                withdrawn = Some(address);
            }
            if entry.learned.is_some() {
                self.delete(address, cx);
            } else {
                entry.carrier = carrier;
                cx.output.order_all(|| Order::Neighbour(address, carrier));
            }
        }
        withdrawn
    }

    /// Whether a permanent entry or the `peer` setting names this endpoint.
    pub fn is_listed(&self, endpoint: SocketAddr) -> bool {
        self.has_permanent_entry(endpoint) || self.listed_peers.contains_key(&endpoint)
    }

    pub fn has_permanent_entry(&self, endpoint: SocketAddr) -> bool {
        self.listed.contains_key(&endpoint)
    }

    pub fn set_listed_peer(&mut self, Lladdr { first, others }: Lladdr, is_listed: bool) {
        let all = &mut self.listed_peers;
        _ = if is_listed { all.insert(first, others) } else { all.remove(&first) };
    }

    /// The additional endpoints that are listed for a peer, up to [`MAX_ENDS`] of them.
    pub fn others_of(&self, peer: &Peer) -> Box<[SocketAddr]> {
        let listed = self.owners.get(&peer.id()).into_iter().flat_map(|owner| owner.others.keys());
        let alone = self.listed_peers.get(&peer.endpoint).into_iter().flatten();
        let all: BTreeSet<_> = listed.take(MAX_ENDS).chain(alone).copied().collect();
        all.into_iter().take(MAX_ENDS).collect()
    }

    pub fn views(&self, now: Instant) -> impl Iterator<Item = NeighbourView> {
        self.entries.keys().filter_map(move |&address| self.view(address, now))
    }

    pub fn view(&self, address: IpAddr, now: Instant) -> Option<NeighbourView> {
        let entry = self.entries.get(&address)?;
        let state = match entry.learned {
            None => NeighbourState::Permanent,
            Some(confirmation) if now - confirmation.at < FRESH => NeighbourState::Reachable,
            Some(_) => NeighbourState::Stale,
        };
        let endpoint = self.owners.get(&entry.peer)?.endpoint;
        let others = self.others.get(&address).cloned().unwrap_or_default();
        Some(NeighbourView { dst: address, lladdr: Some(endpoint), others, state })
    }

    /// The endpoint from which an address was learned, unless the entry is about to be purged.
    pub fn learned_from(&self, address: IpAddr) -> Option<SocketAddr> {
        let entry = self.entries.get(&address)?;
        let serial = entry.learned?.serial;
        if self.purges.get(&entry.peer).is_some_and(|purge| serial <= purge.last_serial) {
            return None;
        }
        Some(self.owners.get(&entry.peer)?.endpoint)
    }

    /// A number that grows whenever an entry is learned or confirmed.
    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn learned_count(&self) -> usize {
        self.learned.len()
    }

    pub fn first_learned_in(&self, range: KeyRange<LearnedKey>) -> Option<LearnedKey> {
        self.learned.range(range).next().map(|(&key, _)| key)
    }

    pub fn learned(&self, key: LearnedKey) -> Option<LearnedEntry> {
        let address = *self.learned.get(&key)?;
        let confirmed = self.entries.get(&address)?.learned?.at;
        Some(LearnedEntry { address, endpoint: self.owners.get(&key.peer)?.endpoint, confirmed })
    }

    /// Checks that the table can take an entry for this address, and counts a refusal if not.
    pub fn check_room(&self, address: IpAddr, cx: &mut Context) -> Result<(), NeighbourError> {
        if self.entries.len() >= MAX_NEIGHBOURS && !self.contains(address) {
            cx.errors.count_neighbours_full();
            return Err(NeighbourError::Full(MAX_NEIGHBOURS, "neighbours"));
        }
        Ok(())
    }

    /// Adds or replaces a permanent entry, and returns the peer that had the address. The caller
    /// must have called [`Self::check_room`].
    pub fn set_permanent(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        others: &[SocketAddr],
        cx: &mut Context,
    ) -> Option<PeerId> {
        self.set(address, peer, others, None, cx)
    }

    /// Adds or confirms a learned entry. Returns false if the address has a permanent entry, is not
    /// a unicast address, may not be the peer's, or does not fit in the table.
    pub fn learn(&mut self, address: IpAddr, peer: &Peer, cx: &mut Context) -> bool {
        self.learn_at(address, peer, cx.now, cx)
    }

    /// Like [`Self::learn`], for an entry that counts as confirmed at an earlier time.
    pub fn learn_at(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        at: Instant,
        cx: &mut Context,
    ) -> bool {
        let is_permanent = self.entries.get(&address).is_some_and(|entry| entry.learned.is_none());
        // No certificate says whose a link-local address is, so it stays with its first user.
        let is_taken = peer.allowed_addresses.is_some()
            && is_link_local(address)
            && self.learned_from(address).is_some_and(|holder| holder != peer.endpoint);
        if is_permanent || is_taken || !is_unicast(address) || !peer.may_own(address) {
            return false;
        }
        if self.check_room(address, cx).is_err() {
            return false;
        }
        let confirmation = self.confirmation(at);
        self.set(address, peer, &[], Some(confirmation), cx);
        true
    }

    fn confirmation(&mut self, at: Instant) -> Confirmation {
        self.last_serial += 1;
        Confirmation { at, serial: self.last_serial }
    }

    fn set(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        others: &[SocketAddr],
        learned: Option<Confirmation>,
        cx: &mut Context,
    ) -> Option<PeerId> {
        let at = learned.map_or(cx.now, |confirmation| confirmation.at);
        let before = self.view(address, at);
        let old = self.take(address);
        let carrier = peer.carrier_of(address);
        self.insert(address, NeighbourEntry { peer: peer.id(), carrier, learned }, peer.endpoint);
        self.list_others(address, peer.id(), others);
        if old.and_then(|old| old.carrier) != carrier {
            cx.output.order_all(|| Order::Neighbour(address, carrier));
        }
        if let Some(after) = self.view(address, at).filter(|after| Some(after) != before.as_ref()) {
            cx.output.notify(Notice::Neighbour(after));
        }
        old.map(|old| old.peer)
    }

    /// Deletes a permanent or learned entry, and returns its peer.
    pub fn delete(&mut self, address: IpAddr, cx: &mut Context) -> Option<PeerId> {
        let before = self.view(address, cx.now)?;
        let old = self.take(address)?;
        cx.output.order_all(|| Order::Neighbour(address, None));
        cx.output.notify(Notice::NeighbourDeleted(before));
        Some(old.peer)
    }

    /// Puts an entry for a new address into the table and its indexes.
    fn insert(&mut self, address: IpAddr, entry: NeighbourEntry, endpoint: SocketAddr) {
        self.entries.insert(address, entry);
        let new_owner = Owner { endpoint, entries: 0, others: BTreeMap::new() };
        self.owners.entry(entry.peer).or_insert(new_owner).entries += 1;
        if let Some(Confirmation { serial, .. }) = entry.learned {
            self.learned.insert(LearnedKey { peer: entry.peer, serial }, address);
        } else {
            self.permanent.insert((entry.peer, address));
            *self.listed.entry(endpoint).or_default() += 1;
        }
    }

    fn list_others(&mut self, address: IpAddr, peer: PeerId, others: &[SocketAddr]) {
        if let Some(owner) = self.owners.get_mut(&peer).filter(|_| !others.is_empty()) {
            self.others.insert(address, others.into());
            for &other in others {
                *owner.others.entry(other).or_default() += 1;
            }
        }
    }

    /// Takes an entry out of the table and its indexes.
    fn take(&mut self, address: IpAddr) -> Option<NeighbourEntry> {
        let entry = self.entries.remove(&address)?;
        let owner = self.owners.get_mut(&entry.peer)?;
        let endpoint = owner.endpoint;
        for other in self.others.remove(&address).unwrap_or_default() {
            count_down(&mut owner.others, other);
        }
        owner.entries -= 1;
        if owner.entries == 0 {
            self.owners.remove(&entry.peer);
        }
        if let Some(Confirmation { serial, .. }) = entry.learned {
            self.learned.remove(&LearnedKey { peer: entry.peer, serial });
        } else {
            self.permanent.remove(&(entry.peer, address));
            count_down(&mut self.listed, endpoint);
        }
        Some(entry)
    }

    /// Deletes the entries that have been learned from a peer so far, except the addresses in
    /// `keep`. What does not fit into one slice is left to [`Self::advance`].
    pub fn purge(&mut self, peer: &Peer, keep: &[IpAddr], cx: &mut Context) {
        let purge = Purge { last_serial: self.last_serial, started: cx.now };
        // A new serial puts an entry beyond the reach of this purge.
        for &address in keep {
            if self.learned_from(address) == Some(peer.endpoint)
                && let Some(old) = self.take(address)
            {
                let learned = old.learned.map(|confirmation| self.confirmation(confirmation.at));
                self.insert(address, NeighbourEntry { learned, ..old }, peer.endpoint);
            }
        }
        self.purges.insert(peer.id(), purge);
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) && self.purge_one(peer.id(), cx) {}
    }

    /// Deletes one entry of a peer's purge. If none is left, ends the purge and returns false.
    fn purge_one(&mut self, peer: PeerId, cx: &mut Context) -> bool {
        let Some(purge) = self.purges.get(&peer) else { return false };
        let range = LearnedKey { peer, serial: 0 }..=LearnedKey { peer, serial: purge.last_serial };
        let Some((_, &address)) = self.learned.range(range).next() else {
            self.purges.remove(&peer);
            return false;
        };
        self.delete(address, cx);
        true
    }

    /// Does one slice of the purges that are left.
    pub fn advance(&mut self, cx: &mut Context) {
        let slice = cx.output.slice();
        while let Some(&peer) = self.purges.keys().next()
            && cx.output.may_visit(slice)
        {
            self.purge_one(peer, cx);
        }
    }

    pub fn is_purging(&self) -> bool {
        !self.purges.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.purges.values().next().map(|purge| purge.started)
    }
}

/// Decrements an endpoint's count, and removes the endpoint when the count reaches zero.
fn count_down(counts: &mut BTreeMap<SocketAddr, usize>, endpoint: SocketAddr) {
    if let Some(count @ 2..) = counts.remove(&endpoint) {
        counts.insert(endpoint, count - 1);
    }
}
