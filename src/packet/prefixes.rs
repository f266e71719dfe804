//! A set of IP prefixes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

/// A lookup is one probe for each prefix length, however many prefixes there are.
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

    /// Whether it has no prefix.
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
