//! The neighbour table: which peer has each address. The workers' copies follow it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::Lladdr;
use super::action::Notice;
use super::context::Context;
use super::neighbour::{NeighbourError, NeighbourState, NeighbourView};
use super::outbox::Outbox;
use super::peer::Peer;
use super::sweep::Remaining;
use crate::packet::is_unicast;
use crate::rail::PeerId;
use crate::wire::MAX_ENDS;
use crate::worker::Order;

/// The most neighbours on one link.
pub const MAX_NEIGHBOURS: usize = 65536;
/// What was confirmed this recently has missed no roll call.
pub const FRESH: Duration = Duration::from_secs(35);

#[derive(Clone, Copy)]
struct Entry {
    peer: PeerId,
    /// `None` if it is permanent.
    learnt: Option<Confirmation>,
}

/// The last time that a peer said that it has an address.
#[derive(Clone, Copy)]
struct Confirmation {
    at: Instant,
    /// It is greater for each later one, even at the same instant.
    serial: u64,
}

/// Orders the learnt entries by peer, and each peer's from the oldest to the newest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LearntKey {
    peer: PeerId,
    serial: u64,
}

/// A learnt entry, for the roll call to check.
pub struct Learnt {
    pub address: IpAddr,
    pub endpoint: SocketAddr,
    pub confirmed: Instant,
}

/// A peer that entries point to. It outlasts the peer until the last of them has been purged.
struct Owner {
    endpoint: SocketAddr,
    entries: usize,
    /// How many of those list each other endpoint.
    others: BTreeMap<SocketAddr, usize>,
}

/// The deletion of one peer's learnt entries, of which there may be too many for one call.
struct Purge {
    /// It deletes those with serials up to this.
    last_serial: u64,
    started: Instant,
}

#[derive(Default)]
pub struct Neighbours {
    entries: BTreeMap<IpAddr, Entry>,
    learnt: BTreeMap<LearntKey, IpAddr>,
    last_serial: u64,
    owners: BTreeMap<PeerId, Owner>,
    /// How many permanent entries name each endpoint.
    listed: BTreeMap<SocketAddr, usize>,
    /// The endpoints that are listed with no entry, each with the others of its host name.
    listed_alone: BTreeMap<SocketAddr, Box<[SocketAddr]>>,
    /// The endpoints after the first, of the few permanent entries that have any.
    others: BTreeMap<IpAddr, Box<[SocketAddr]>>,
    purges: BTreeMap<PeerId, Purge>,
}

impl Neighbours {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.entries.contains_key(&address)
    }

    /// Whether a permanent entry or the `peer` setting names this endpoint.
    pub fn is_listed(&self, endpoint: SocketAddr) -> bool {
        self.has_permanent_entry(endpoint) || self.listed_alone.contains_key(&endpoint)
    }

    pub fn has_permanent_entry(&self, endpoint: SocketAddr) -> bool {
        self.listed.contains_key(&endpoint)
    }

    pub fn set_listed_alone(&mut self, Lladdr { first, others }: Lladdr, is_listed: bool) {
        let all = &mut self.listed_alone;
        _ = if is_listed { all.insert(first, others) } else { all.remove(&first) };
    }

    /// The other endpoints that are listed for a peer, as far as a link can have so many.
    pub fn others_of(&self, peer: &Peer) -> Box<[SocketAddr]> {
        let listed = self.owners.get(&peer.id()).into_iter().flat_map(|owner| owner.others.keys());
        let alone = self.listed_alone.get(&peer.endpoint).into_iter().flatten();
        let all: BTreeSet<_> = listed.take(MAX_ENDS).chain(alone).copied().collect();
        all.into_iter().take(MAX_ENDS).collect()
    }

    pub fn views(&self, now: Instant) -> impl Iterator<Item = NeighbourView> {
        self.entries.keys().filter_map(move |&address| self.view(address, now))
    }

    pub fn view(&self, address: IpAddr, now: Instant) -> Option<NeighbourView> {
        let entry = self.entries.get(&address)?;
        let state = match entry.learnt {
            None => NeighbourState::Permanent,
            Some(confirmation) if now - confirmation.at < FRESH => NeighbourState::Reachable,
            Some(_) => NeighbourState::Stale,
        };
        let endpoint = self.owners.get(&entry.peer)?.endpoint;
        let others = self.others.get(&address).cloned().unwrap_or_default();
        Some(NeighbourView { dst: address, lladdr: Some(endpoint), others, state })
    }

    /// The endpoint from which an address was learnt, unless the entry is about to be purged.
    pub fn learnt_from(&self, address: IpAddr) -> Option<SocketAddr> {
        let entry = self.entries.get(&address)?;
        let serial = entry.learnt?.serial;
        if self.purges.get(&entry.peer).is_some_and(|purge| serial <= purge.last_serial) {
            return None;
        }
        Some(self.owners.get(&entry.peer)?.endpoint)
    }

    /// A value that changes whenever an entry is learnt, confirmed or deleted.
    pub fn learnt_revision(&self) -> (u64, usize) {
        (self.last_serial, self.learnt.len())
    }

    pub fn first_learnt_in(&self, range: Remaining<LearntKey>) -> Option<LearntKey> {
        self.learnt.range(range).next().map(|(&key, _)| key)
    }

    pub fn learnt(&self, key: LearntKey) -> Option<Learnt> {
        let address = *self.learnt.get(&key)?;
        let confirmed = self.entries.get(&address)?.learnt?.at;
        Some(Learnt { address, endpoint: self.owners.get(&key.peer)?.endpoint, confirmed })
    }

    /// Checks that the table can take an entry for this address, and counts a refusal if not.
    pub fn check_room(&self, address: IpAddr, cx: &mut Context) -> Result<(), NeighbourError> {
        if self.entries.len() >= MAX_NEIGHBOURS && !self.contains(address) {
            cx.errors.count_neighbours_full();
            return Err(NeighbourError::Full(MAX_NEIGHBOURS, "neighbours"));
        }
        Ok(())
    }

    /// Adds or replaces an entry for which there is room. Returns the peer that had the address.
    pub fn set_permanent(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        others: &[SocketAddr],
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<PeerId> {
        self.set(address, (peer, others), None, outbox, now)
    }

    /// Adds or confirms a learnt entry. False if the address has a permanent one, or cannot be added.
    pub fn learn(&mut self, address: IpAddr, peer: &Peer, cx: &mut Context, now: Instant) -> bool {
        let is_permanent = self.entries.get(&address).is_some_and(|entry| entry.learnt.is_none());
        if is_permanent || !is_unicast(address) || self.check_room(address, cx).is_err() {
            return false;
        }
        let confirmation = self.confirmation(now);
        self.set(address, (peer, &[]), Some(confirmation), &mut cx.outbox, now);
        true
    }

    fn confirmation(&mut self, at: Instant) -> Confirmation {
        self.last_serial += 1;
        Confirmation { at, serial: self.last_serial }
    }

    fn set(
        &mut self,
        address: IpAddr,
        (peer, others): (&Peer, &[SocketAddr]),
        learnt: Option<Confirmation>,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<PeerId> {
        let before = self.view(address, now);
        let old_peer = self.take(address).map(|old| old.peer);
        self.insert(address, Entry { peer: peer.id(), learnt }, peer.endpoint);
        self.list_others(address, peer.id(), others);
        if old_peer != Some(peer.id()) {
            outbox.order_all(|| Order::Neighbour(address, Some(peer.id())));
        }
        if let Some(after) = self.view(address, now).filter(|after| Some(after) != before.as_ref())
        {
            outbox.notify(Notice::Neighbour(after));
        }
        old_peer
    }

    /// Deletes an entry of any kind, and returns its peer.
    pub fn delete(&mut self, address: IpAddr, outbox: &mut Outbox, now: Instant) -> Option<PeerId> {
        let before = self.view(address, now)?;
        let old = self.take(address)?;
        outbox.order_all(|| Order::Neighbour(address, None));
        outbox.notify(Notice::NeighbourDeleted(before));
        Some(old.peer)
    }

    /// Puts an entry for a new address into the table and its indexes.
    fn insert(&mut self, address: IpAddr, entry: Entry, endpoint: SocketAddr) {
        self.entries.insert(address, entry);
        let new_owner = Owner { endpoint, entries: 0, others: BTreeMap::new() };
        self.owners.entry(entry.peer).or_insert(new_owner).entries += 1;
        if let Some(Confirmation { serial, .. }) = entry.learnt {
            self.learnt.insert(LearntKey { peer: entry.peer, serial }, address);
        } else {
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
    fn take(&mut self, address: IpAddr) -> Option<Entry> {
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
        if let Some(Confirmation { serial, .. }) = entry.learnt {
            self.learnt.remove(&LearntKey { peer: entry.peer, serial });
        } else {
            count_down(&mut self.listed, endpoint);
        }
        Some(entry)
    }

    /// Deletes what has been learnt from a peer so far, except for the addresses in `keep`. What
    /// does not fit into a slice is left to [`Self::advance`].
    pub fn purge(&mut self, peer: &Peer, keep: &[IpAddr], outbox: &mut Outbox, now: Instant) {
        let purge = Purge { last_serial: self.last_serial, started: now };
        for &address in keep {
            if self.learnt_from(address) == Some(peer.endpoint)
                && let Some(old) = self.take(address)
            {
                let learnt = old.learnt.map(|confirmation| self.confirmation(confirmation.at));
                self.insert(address, Entry { learnt, ..old }, peer.endpoint);
            }
        }
        self.purges.insert(peer.id(), purge);
        let slice = outbox.slice();
        while outbox.may_visit(slice) && self.purge_one(peer.id(), outbox, now) {}
    }

    /// Deletes one entry of a peer's purge, or else ends the purge and returns false.
    fn purge_one(&mut self, peer: PeerId, outbox: &mut Outbox, now: Instant) -> bool {
        let Some(purge) = self.purges.get(&peer) else { return false };
        let range = LearntKey { peer, serial: 0 }..=LearntKey { peer, serial: purge.last_serial };
        let Some((_, &address)) = self.learnt.range(range).next() else {
            self.purges.remove(&peer);
            return false;
        };
        self.delete(address, outbox, now);
        true
    }

    /// Does one slice of the purges that are left.
    pub fn advance(&mut self, outbox: &mut Outbox, now: Instant) {
        let slice = outbox.slice();
        while let Some(&peer) = self.purges.keys().next()
            && outbox.may_visit(slice)
        {
            self.purge_one(peer, outbox, now);
        }
    }

    pub fn is_purging(&self) -> bool {
        !self.purges.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.purges.values().next().map(|purge| purge.started)
    }
}

/// Takes one from an endpoint's count, and forgets it at zero.
fn count_down(counts: &mut BTreeMap<SocketAddr, usize>, endpoint: SocketAddr) {
    if let Some(count @ 2..) = counts.remove(&endpoint) {
        counts.insert(endpoint, count - 1);
    }
}
