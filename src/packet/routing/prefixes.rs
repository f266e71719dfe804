//! Longest-prefix match, with one probe for each prefix length that is in use.

use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxHashMap;

/// A map from prefixes to values.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Prefixes<T> {
    /// For IPv4 and for IPv6, longest first: a mask, and the values by their prefixes' bits.
    families: [Vec<(u128, FxHashMap<u128, T>)>; 2],
}

impl<T> Default for Prefixes<T> {
    fn default() -> Self {
        Self { families: [Vec::new(), Vec::new()] }
    }
}

pub(super) fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl<T> Prefixes<T> {
    /// The value for exactly this prefix. If there is none yet, `make` provides it.
    pub(super) fn get_or_insert(
        &mut self,
        prefix: IpNet,
        make: impl FnOnce() -> T,
    ) -> Option<&mut T> {
        let ([v4, v6], mask) = (&mut self.families, bits(prefix.netmask()));
        let family = if prefix.addr().is_ipv4() { v4 } else { v6 };
        let place = family.binary_search_by(|(other, _)| mask.cmp(other)).unwrap_or_else(|place| {
            family.insert(place, (mask, FxHashMap::default()));
            place
        });
        let (_, values) = family.get_mut(place)?;
        Some(values.entry(bits(prefix.network())).or_insert_with(make))
    }

    /// The values of all prefixes that contain an address, longest first.
    #[inline]
    pub(super) fn matches(&self, address: IpAddr) -> impl Iterator<Item = &T> {
        let bits = bits(address);
        self.family(address).iter().filter_map(move |(mask, values)| values.get(&(bits & mask)))
    }

    pub(super) fn has(&self, prefix: IpNet) -> bool {
        let mut lengths = self.family(prefix.addr()).iter();
        let values = lengths.find(|(mask, _)| *mask == bits(prefix.netmask()));
        values.is_some_and(|(_, values)| values.contains_key(&bits(prefix.network())))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.families.iter().flatten().flat_map(|(_, values)| values.values())
    }

    #[inline]
    fn family(&self, address: IpAddr) -> &[(u128, FxHashMap<u128, T>)] {
        let [v4, v6] = &self.families;
        if address.is_ipv4() { v4 } else { v6 }
    }
}
