//! The order in which neighbours change, relative to the moment when the settings change.
//!
//! The endpoint of a permanent neighbour is allowed to connect. So an endpoint must never be listed
//! under a key or network id that neither the old nor the new settings give it. Otherwise additions
//! come before deletions, so that a peer keeps its connections if it stays listed in any way.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::control::Lladdr;
use crate::daemon::thread_messages::NeighbourChange;

pub(super) type PermanentNeighbours = BTreeMap<IpAddr, Lladdr>;

/// The changes that turn one table of permanent neighbours into another.
#[derive(Default)]
pub(super) struct NeighbourOrder {
    pub before_settings: Vec<NeighbourChange>,
    pub after_settings: Vec<NeighbourChange>,
}

impl NeighbourOrder {
    /// `credentials_change` is true if the keys or the network id change too.
    pub(super) fn new(
        old: &PermanentNeighbours,
        new: &PermanentNeighbours,
        credentials_change: bool,
    ) -> Self {
        let old_endpoints: BTreeSet<_> = old.values().flat_map(Lladdr::iter).collect();
        let mut order = Self::default();
        let mut deleted: Vec<_> = old.keys().filter(|it| !new.contains_key(it)).copied().collect();
        for (&address, lladdr) in new {
            if old.get(&address) == Some(lladdr) {
                continue;
            }
            let change = NeighbourChange { address, lladdr: Some(lladdr.clone()) };
            if !credentials_change || lladdr.iter().all(|it| old_endpoints.contains(it)) {
                order.before_settings.push(change);
            } else {
                // The new endpoints wait for the new credentials, and the old ones must not get them.
                order.after_settings.push(change);
                if old.contains_key(&address) {
                    deleted.push(address);
                }
            }
        }
        let deletions =
            deleted.into_iter().map(|address| NeighbourChange { address, lladdr: None });
        if credentials_change {
            order.before_settings.extend(deletions);
        } else {
            order.after_settings.extend(deletions);
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn table(rows: &[(u8, u16)]) -> PermanentNeighbours {
        let row =
            |&(n, port)| ([10, 9, 0, n].into(), SocketAddr::from(([192, 0, 2, 2], port)).into());
        rows.iter().map(row).collect()
    }

    /// Makes the changes, and returns the ports that are listed after each.
    fn listed(table: &mut PermanentNeighbours, changes: Vec<NeighbourChange>) -> Vec<Vec<u16>> {
        let make = |NeighbourChange { address, lladdr }| {
            match lladdr {
                Some(to) => table.insert(address, to),
                None => table.remove(&address),
            };
            table.values().map(|to| to.first.port()).collect()
        };
        changes.into_iter().map(make).collect()
    }

    #[test]
    fn no_endpoint_is_listed_under_the_keys_of_a_file_that_lacks_it() {
        // Port 1 moves to another address, 2 is deleted, 3 is replaced by 4, and 5 is added.
        let (mut now, new) = (table(&[(1, 1), (2, 2), (3, 3)]), table(&[(3, 4), (5, 5), (6, 1)]));
        let order = NeighbourOrder::new(&now, &new, true);
        let before = listed(&mut now, order.before_settings);
        assert_eq!(before, [vec![1, 2, 3, 1], vec![2, 3, 1], vec![3, 1], vec![1]]);
        assert_eq!(listed(&mut now, order.after_settings), [vec![4, 1], vec![4, 5, 1]]);
        assert_eq!(now, new);
    }

    #[test]
    fn under_the_same_keys_an_endpoint_stays_listed_until_the_settings_may_allow_it() {
        let mut now = table(&[(1, 1)]);
        let order = NeighbourOrder::new(&now, &table(&[(2, 2)]), false);
        assert_eq!(listed(&mut now, order.before_settings), [[1, 2]]);
        assert_eq!(listed(&mut now, order.after_settings), [[2]]);
    }
}
