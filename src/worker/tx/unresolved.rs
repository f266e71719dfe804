//! Frames that wait for the address of their next hop to be resolved. They have a budget of their
//! own, so that an address scan takes no room from the neighbours that exist.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::backlog::{Backlog, ByteBudget};

/// The most addresses that one worker waits for.
const MAX_ADDRESSES: usize = 4096;
/// The most bytes that wait for all of those addresses together.
const MAX_BYTES: usize = 2 << 20;

pub struct Unresolved {
    /// The addresses that have been reported to the control thread and not answered yet, with their
    /// frames.
    asked: FxHashMap<IpAddr, Backlog>,
    /// Frames to look up again before any is read from the device. The last backlog is taken first:
    /// it may hold frames that have come from this list once already, and are therefore older than
    /// the rest of their flow.
    released: Vec<Backlog>,
    budget: ByteBudget,
}

impl Unresolved {
    pub fn new() -> Self {
        Self {
            asked: FxHashMap::default(),
            released: Vec::new(),
            budget: ByteBudget::new(MAX_BYTES),
        }
    }

    /// Keeps a frame, or returns false if there is no room. `ask` is called if the address is new.
    pub fn hold(&mut self, address: IpAddr, frame: &[u8], ask: impl FnOnce()) -> bool {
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

    /// Releases the frames that wait for an address, because its neighbour entry has changed.
    pub fn release(&mut self, address: IpAddr) {
        self.released.extend(self.asked.remove(&address).filter(|frames| !frames.is_empty()));
    }

    /// Releases all frames, because the routes have changed and any frame may have another next
    /// hop.
    pub fn release_all(&mut self) {
        let all = self.asked.values_mut().map(std::mem::take);
        self.released.extend(all.filter(|frames| !frames.is_empty()));
    }

    /// Drops the frames that wait for an address that no peer has, and calls `dropped` with each.
    pub fn give_up(&mut self, address: IpAddr, mut dropped: impl FnMut(&[u8])) {
        let mut backlog = self.asked.remove(&address).unwrap_or_default();
        while let Some(frame) = backlog.front() {
            dropped(frame);
            backlog.pop(&mut self.budget);
        }
    }

    /// Passes the next released frame to `take`. Returns false if there is none.
    #[inline]
    pub fn take_released(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let Some(backlog) = self.released.last_mut() else { return false };
        let Some(frame) = backlog.front() else { return false };
        take(frame);
        backlog.pop(&mut self.budget);
        self.released.pop_if(|backlog| backlog.is_empty());
        true
    }

    pub fn bytes(&self) -> usize {
        self.budget.used()
    }
}
