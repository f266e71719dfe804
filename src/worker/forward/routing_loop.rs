//! Detects the link's own underlay packets when a wrong route leads them back into the link.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct RoutingLoopCheck {
    /// The link's underlay addresses. It is empty if its connections cannot be routed into the
    /// device.
    underlay: Vec<IpAddr>,
    /// How many peers there are at each underlay address.
    hosts: FxHashMap<IpAddr, usize>,
}

impl RoutingLoopCheck {
    #[inline]
    pub fn is_loop(&self, source: IpAddr, destination: IpAddr) -> bool {
        self.underlay.contains(&source) && self.hosts.contains_key(&destination)
    }

    pub fn set_underlay(&mut self, underlay: Vec<IpAddr>) {
        self.underlay = underlay;
    }

    pub fn add_host(&mut self, host: IpAddr) {
        *self.hosts.entry(host).or_default() += 1;
    }

    pub fn remove_host(&mut self, host: IpAddr) {
        if let Some(peers @ 2..) = self.hosts.remove(&host) {
            self.hosts.insert(host, peers - 1);
        }
    }
}
