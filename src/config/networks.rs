//! The networks inside a link, and the checks of neighbours and gateways against them.

use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

use super::{Endpoint, Settings};
use crate::control::Lladdr;
use crate::packet::{PrefixSet, is_link_local};

/// An index of a link's `address` and `subnet` settings. It makes the time to check one row of a table
/// independent of the number of addresses.
pub(super) struct Networks {
    own_addresses: FxHashSet<IpAddr>,
    prefixes: PrefixSet,
    /// Whether the device is in the underlay's namespace. If it is not, the link may use the same
    /// subnets as the underlay.
    shares_namespace: bool,
}

impl Networks {
    pub(super) fn new(settings: &Settings, shares_namespace: bool) -> Self {
        Self {
            own_addresses: settings.address.iter().map(IpNet::addr).collect(),
            prefixes: settings.networks().collect(),
            shares_namespace,
        }
    }

    pub(super) fn is_own(&self, address: IpAddr) -> bool {
        self.own_addresses.contains(&address)
    }

    /// Refuses a gateway that cannot be on the link.
    pub(super) fn check_gateway(&self, gateway: IpAddr, is_neighbour: bool) -> Result<(), String> {
        let is_on_link = is_neighbour
            || self.prefixes.is_empty()
            || self.prefixes.contains(gateway)
            || is_link_local(gateway);
        is_on_link.then_some(()).ok_or_else(|| {
            format!("the gateway {gateway} is in no `address` or `subnet` of the link; give a gateway inside the link, or list it under [neigh]")
        })
    }

    /// Refuses a neighbour that has the link's own address, or an endpoint inside the link.
    pub(super) fn check_neighbour(
        &self,
        address: IpAddr,
        lladdr: &Lladdr<Endpoint>,
    ) -> Result<(), String> {
        if self.is_own(address) {
            return Err(format!("{address} is this link's own address; give the peer's address"));
        }
        lladdr.iter().filter_map(Endpoint::address).try_for_each(|it| self.check_underlay(it))
    }

    /// Refuses an address inside the link that is given for a peer's `local` address.
    pub(super) fn check_underlay(&self, underlay: IpAddr) -> Result<(), String> {
        if self.shares_namespace && self.prefixes.contains(underlay) {
            return Err(format!("{underlay} is inside this link; give the peer's `local` address"));
        }
        Ok(())
    }
}
