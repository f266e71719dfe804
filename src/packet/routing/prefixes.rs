//! Maps and sets of IP prefixes. A lookup costs one hash probe for each prefix length that is in
//! use, however many prefixes there are.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::{FxHashMap, FxHashSet};

/// A map from prefixes to values, for longest-prefix match.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct PrefixMap<T> {
    /// For IPv4 and for IPv6, one entry for each prefix length, longest first. An entry has the
    /// netmask, and a map from network address to value.
    families: [Vec<(u128, FxHashMap<u128, T>)>; 2],
}

impl<T> Default for PrefixMap<T> {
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

impl<T> PrefixMap<T> {
    /// The value for exactly this prefix. If there is none yet, `make` provides it.
    pub(super) fn get_or_insert(
        &mut self,
        prefix: IpNet,
        make: impl FnOnce() -> T,
    ) -> Option<&mut T> {
        let ([v4, v6], mask) = (&mut self.families, bits(prefix.netmask()));
        let family = if prefix.addr().is_ipv4() { v4 } else { v6 };
        let position =
            family.binary_search_by(|(other, _)| mask.cmp(other)).unwrap_or_else(|position| {
                family.insert(position, (mask, FxHashMap::default()));
                position
            });
        let (_, values) = family.get_mut(position)?;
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

/// A set of prefixes.
#[derive(Default)]
pub struct PrefixSet {
    prefixes: FxHashSet<IpNet>,
    lengths: BTreeSet<u8>,
}

impl PrefixSet {
    /// Whether the address is in one of the prefixes.
    pub fn contains(&self, address: IpAddr) -> bool {
        let mut candidates = self.lengths.iter().filter_map(|&len| IpNet::new(address, len).ok());
        candidates.any(|prefix| self.prefixes.contains(&prefix.trunc()))
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty()
    }
}

impl FromIterator<IpNet> for PrefixSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(prefixes: I) -> Self {
        let prefixes: FxHashSet<_> = prefixes.into_iter().map(|it| it.trunc()).collect();
        Self { lengths: prefixes.iter().map(IpNet::prefix_len).collect(), prefixes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_of_any_length_and_family_match_however_they_are_written() {
        let prefixes = ["10.1.2.3/16", "192.0.2.7/32", "fd00::/64"].map(|it| it.parse().unwrap());
        let set = PrefixSet::from_iter(prefixes);
        let addresses = ["10.1.9.9", "192.0.2.7", "fd00::5", "10.2.0.1", "192.0.2.8", "fd01::5"];
        let found = addresses.map(|it| set.contains(it.parse().unwrap()));
        assert_eq!(found, [true, true, true, false, false, false]);
    }
}
