//! Telling the link's own packets to a peer, which a wrong route can lead back into the link.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct LoopCheck {
    /// The link's underlay addresses, if its own connections could be routed into the device.
    underlay: Vec<IpAddr>,
    /// How many peers there are at each underlay address.
    hosts: FxHashMap<IpAddr, usize>,
}

impl LoopCheck {
    #[inline]
    pub(super) fn is_loop(&self, (source, destination): (IpAddr, IpAddr)) -> bool {
        self.underlay.contains(&source) && self.hosts.contains_key(&destination)
    }

    pub(super) fn set_underlay(&mut self, underlay: Vec<IpAddr>) {
        self.underlay = underlay;
    }

    pub(super) fn add_host(&mut self, host: IpAddr) {
        *self.hosts.entry(host).or_default() += 1;
    }

    pub(super) fn remove_host(&mut self, host: IpAddr) {
        if let Some(peers @ 2..) = self.hosts.remove(&host) {
            self.hosts.insert(host, peers - 1);
        }
    }
}
