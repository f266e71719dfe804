//! Resolves a conflict between two members that have derived the same address: the member that took
//! ownership first keeps it.
//!
//! A host checks that an address is free before it takes it. Two hosts can still both take it, if
//! they start together or cannot hear each other at that moment.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::wire::{DatagramBody, MAX_DERIVED};

/// The addresses that a link has derived, each with the time at which the link took ownership, in
/// nanoseconds since 1970. Both members compare the same two numbers, so they agree even if a clock
/// is wrong.
pub type OwnershipTimes = BTreeMap<IpAddr, u64>;

/// A derived address that the link must give up.
#[derive(Clone, Copy, Debug)]
pub struct LostAddress {
    /// The address inside the link.
    pub address: IpAddr,
    /// The endpoint of the member that has owned it for longer.
    pub member: SocketAddr,
}

#[derive(Default)]
pub struct DerivedAddresses {
    own: OwnershipTimes,
    /// The addresses that must be given up, each with the member that took it earlier.
    lost: BTreeMap<IpAddr, SocketAddr>,
}

impl DerivedAddresses {
    /// Returns false if nothing has changed.
    pub fn set(&mut self, own: &OwnershipTimes) -> bool {
        let has_changed = self.own != *own;
        self.own.clone_from(own);
        has_changed
    }

    /// The ownership times that follow each of the link's replies, if it has derived any address.
    pub fn statement(&self) -> Option<DatagramBody> {
        let own = self.own.iter().take(MAX_DERIVED).map(|(&address, &since)| (address, since));
        (!self.own.is_empty()).then(|| DatagramBody::Derived(own.collect()))
    }

    /// Compares a member's ownership times with the link's own, and notes the addresses that the
    /// link must give up.
    pub fn compare(&mut self, member: SocketAddr, theirs: &[(IpAddr, u64)]) {
        for (address, since) in theirs {
            if self.own.get(address).is_some_and(|own| since < own) {
                self.lost.insert(*address, member);
            }
        }
    }

    pub fn next_lost(&mut self) -> Option<LostAddress> {
        let (address, member) = self.lost.pop_first()?;
        Some(LostAddress { address, member })
    }
}
