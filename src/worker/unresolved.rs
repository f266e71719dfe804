//! Frames whose next hop is not a neighbour yet. They have a budget of their own, so that a scan
//! takes nothing from the neighbours that exist.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::backlog::{Backlog, Budget};

/// The most addresses that one queue waits for, and the most bytes.
const MAX_ADDRESSES: usize = 4096;
const MAX_BYTES: usize = 2 << 20;

pub(super) struct Unresolved {
    /// An address is here from its report until the answer.
    asked: FxHashMap<IpAddr, Backlog>,
    /// Frames to look at again, before any from the device. The last go first: what is released
    /// has passed through here already, and so is older than the rest of its flow.
    released: Vec<Backlog>,
    budget: Budget,
}

impl Unresolved {
    pub(super) fn new() -> Self {
        Self { asked: FxHashMap::default(), released: Vec::new(), budget: Budget::new(MAX_BYTES) }
    }

    /// Keeps a frame, if there is room. `ask` is called for an address that is new.
    pub(super) fn hold(&mut self, address: IpAddr, frame: &[u8], ask: impl FnOnce()) -> bool {
        let is_full = self.asked.len() >= MAX_ADDRESSES;
        let backlog = match self.asked.entry(address) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return false,
            Entry::Vacant(entry) => {
                ask();
                entry.insert(Backlog::default())
            }
        };
        backlog.push(frame, &mut self.budget)
    }

    /// The address has become a neighbour.
    pub(super) fn release(&mut self, address: IpAddr) {
        self.released.extend(self.asked.remove(&address).filter(|frames| !frames.is_empty()));
    }

    /// The routes have changed, and any frame may now have another next hop.
    pub(super) fn release_all(&mut self) {
        let all = self.asked.values_mut().map(std::mem::take);
        self.released.extend(all.filter(|frames| !frames.is_empty()));
    }

    /// Nobody has the address: drops its frames, and shows each to `dropped`.
    pub(super) fn give_up(&mut self, address: IpAddr, mut dropped: impl FnMut(&[u8])) {
        let mut backlog = self.asked.remove(&address).unwrap_or_default();
        while let Some(frame) = backlog.front() {
            dropped(frame);
            backlog.pop(&mut self.budget);
        }
    }

    /// Gives the next released frame to `take`. False if there is none.
    #[inline]
    pub(super) fn take_released(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let Some(backlog) = self.released.last_mut() else { return false };
        let Some(frame) = backlog.front() else { return false };
        take(frame);
        backlog.pop(&mut self.budget);
        self.released.pop_if(|backlog| backlog.is_empty());
        true
    }

    pub(super) fn bytes(&self) -> usize {
        self.budget.used()
    }
}
