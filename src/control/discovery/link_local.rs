//! The link-local sources of peers' packets. Such addresses are seldom known beforehand, so they are
//! learnt even from a peer that takes no part in discovery.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::rail::PeerId;
use crate::worker::MAX_LINK_LOCAL;

/// How many of the peers that have used one address are considered as its owner.
const MAX_CANDIDATES: usize = 64;

#[derive(Default)]
pub struct LinkLocalSources {
    /// Each peer's, oldest first.
    by_peer: BTreeMap<PeerId, Vec<IpAddr>>,
    by_address: BTreeSet<(IpAddr, PeerId)>,
}

impl LinkLocalSources {
    /// Makes an address a peer's newest, and returns the one that had to make way.
    pub fn record(&mut self, peer: PeerId, address: IpAddr) -> Option<IpAddr> {
        let sources = self.by_peer.entry(peer).or_default();
        sources.retain(|&known| known != address);
        sources.push(address);
        self.by_address.insert((address, peer));
        if sources.len() <= MAX_LINK_LOCAL {
            return None;
        }
        let oldest = sources.remove(0);
        self.by_address.remove(&(oldest, peer));
        Some(oldest)
    }

    pub fn remove_peer(&mut self, peer: PeerId) {
        for address in self.by_peer.remove(&peer).unwrap_or_default() {
            self.by_address.remove(&(address, peer));
        }
    }

    /// The peers that have used an address.
    pub fn users(&self, address: IpAddr) -> impl Iterator<Item = PeerId> {
        let users = self.by_address.range((address, PeerId(0))..=(address, PeerId(u64::MAX)));
        users.map(|&(_, peer)| peer).take(MAX_CANDIDATES)
    }
}
