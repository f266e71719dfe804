//! Decides which of two members keeps an address that both have derived: the one that took it first.
//!
//! A host checks that an address is free before it takes it. Two hosts can still both take it, if they
//! start together or cannot hear each other at that moment.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::wire::{MAX_DERIVED, Say};

/// The addresses that a link has derived, each with the time at which it took it, in nanoseconds
/// since 1970. Both members compare the same two numbers, so they agree even if a clock is wrong.
pub type Tenures = BTreeMap<IpAddr, u64>;

#[derive(Default)]
pub struct Tenure {
    own: Tenures,
    /// The addresses that must be given up, each with the member that took it earlier.
    lost: BTreeMap<IpAddr, SocketAddr>,
}

impl Tenure {
    /// Returns false if nothing has changed.
    pub fn set(&mut self, own: &Tenures) -> bool {
        let has_changed = self.own != *own;
        self.own.clone_from(own);
        has_changed
    }

    /// What goes with each of the link's answers, if it has derived any address.
    pub fn statement(&self) -> Option<Say> {
        let own = self.own.iter().take(MAX_DERIVED).map(|(&address, &since)| (address, since));
        (!self.own.is_empty()).then(|| Say::Derived(own.collect()))
    }

    /// Compares a member's statement with the link's own.
    pub fn compare(&mut self, member: SocketAddr, theirs: &[(IpAddr, u64)]) {
        for (address, since) in theirs {
            if self.own.get(address).is_some_and(|own| since < own) {
                self.lost.insert(*address, member);
            }
        }
    }

    pub fn next_lost(&mut self) -> Option<(IpAddr, SocketAddr)> {
        self.lost.pop_first()
    }
}
