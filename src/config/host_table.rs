//! Interprets a config file that a whole fleet shares, from the point of view of this host.
//!
//! Such a file has a row under `[neigh]` for every host, often by host name. This module keeps the
//! results of name lookups, recognises which row is this host's own, and chooses the link's address in
//! each `subnet`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::{Endpoint, HostName, Saved, Settings};
use crate::control::Lladdr;
use crate::packet::is_unicast;
use crate::wire::MAX_ENDS;

/// How many of the link's past and present underlay addresses are remembered.
const MAX_FORMER: usize = 256;

/// This host's name and underlay addresses, and the addresses that other hosts' names resolve to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostTable {
    host_name: String,
    /// The link's current underlay addresses.
    own: Vec<IpNet>,
    /// Every underlay address that the link has had, in the order in which they appeared.
    ever_own: Vec<IpNet>,
    /// Whether a value of `local` or `standby` stands for no address at present.
    lacks_ports: bool,
    /// The underlay address from which the link's MAC address is derived.
    mac_source: Option<IpAddr>,
    /// For each name, the result of its last successful lookup, or the error if no lookup has
    /// succeeded.
    names: BTreeMap<HostName, Result<Vec<IpAddr>, String>>,
    /// The names that resolve only to addresses inside the link, each with one such address.
    inside: BTreeMap<HostName, IpAddr>,
}

/// How the link gets its own address in a `subnet`, according to the rows in that subnet.
#[derive(Debug, PartialEq, Eq)]
pub enum SubnetAddress {
    /// The address of this host's row, or the address that the link already has and keeps.
    Address(IpAddr),
    /// No row is this host's own, so the address is formed from the host part of its underlay address.
    HostPart,
    /// It is too early to say: a row whose name is still being looked up may be this host's own.
    AwaitsNames,
    /// It is too early to say: a row may refer to a port of this host that has no address yet.
    AwaitsPorts,
}

/// Which link a list of endpoints belongs to.
#[derive(Debug, PartialEq, Eq)]
pub enum EndpointLocation {
    /// They are this link's own.
    Here,
    /// They belong to another link, which has these socket addresses.
    At(Lladdr),
    /// None of their host names resolves.
    Unknown,
}

impl EndpointLocation {
    /// The endpoints, if they are another link's.
    pub fn other(self) -> Option<Lladdr> {
        if let Self::At(lladdr) = self { Some(lladdr) } else { None }
    }
}

impl HostTable {
    /// Creates an empty table for a host with this name.
    pub fn new(host_name: String) -> Self {
        Self { host_name, ..Self::default() }
    }

    /// Records the link's current underlay addresses, and whether some `local` or `standby` value has
    /// none.
    pub fn set_underlay(&mut self, own: Vec<IpNet>, lacks_ports: bool) {
        for net in &own {
            if self.ever_own.len() < MAX_FORMER && !self.ever_own.contains(net) {
                self.ever_own.push(*net);
            }
        }
        (self.own, self.lacks_ports) = (own, lacks_ports);
    }

    /// Whether the link has ever had an underlay address.
    pub fn has_underlay(&self) -> bool {
        !self.ever_own.is_empty()
    }

    /// The underlay address from which the link's MAC address is derived, once it has been chosen.
    pub fn mac_source(&self) -> Option<IpAddr> {
        self.mac_source
    }

    /// Records the address from which the MAC address is derived. Later changes to the underlay do not
    /// affect it.
    pub fn set_mac_source(&mut self, address: IpAddr) {
        self.mac_source = Some(address);
    }

    /// Records the result of a lookup. A failure does not replace an earlier success. Addresses in the
    /// link's own `networks` are ignored, because the link cannot carry its own connections.
    pub fn set_name(
        &mut self,
        name: HostName,
        mut found: Result<Vec<IpAddr>, String>,
        networks: &[IpNet],
    ) {
        if let Ok(addresses) = &mut found {
            let first = addresses.first().copied();
            addresses.retain(|&it| !self.is_inside(it, networks));
            self.inside.remove(&name);
            if let Some(address) = first.filter(|_| addresses.is_empty()) {
                self.inside.insert(name.clone(), address);
                found = Err(only_inside(address));
            }
        }
        if found.is_ok() || self.names.get(&name).is_none_or(Result::is_err) {
            self.names.insert(name, found);
        }
    }

    /// Whether [`Self::set_name`] would certainly change nothing. That is the usual case, since most
    /// lookups repeat the previous result.
    pub fn knows(&self, name: &HostName, found: &[IpAddr], networks: &[IpNet]) -> bool {
        let outside = found.iter().filter(|&&it| !self.is_inside(it, networks));
        let known = self.names.get(name).and_then(|known| known.as_ref().ok());
        known.is_some_and(|known| outside.eq(known)) && !self.inside.contains_key(name)
    }

    /// Whether an address is inside the link and not on the underlay. If a network of the link overlaps
    /// a subnet of the underlay, the longer prefix wins.
    fn is_inside(&self, address: IpAddr, networks: &[IpNet]) -> bool {
        let longest = |nets: &[IpNet]| {
            nets.iter().filter(|net| net.contains(&address)).map(IpNet::prefix_len).max()
        };
        longest(networks) > longest(&self.ever_own)
    }

    /// Forgets all names but these.
    pub fn retain(&mut self, names: &BTreeSet<HostName>) {
        self.names.retain(|name, _| names.contains(name));
        self.inside.retain(|name, _| names.contains(name));
    }

    /// The names that resolve to this address.
    pub fn names_of(&self, address: IpAddr) -> impl Iterator<Item = &HostName> {
        let has_it = move |found: &Vec<_>| found.contains(&address);
        self.names.iter().filter(move |(_, found)| found.as_ref().is_ok_and(has_it)).map(|it| it.0)
    }

    /// Every address that some name resolves to.
    pub fn named_hosts(&self) -> BTreeSet<IpAddr> {
        self.names.values().flatten().flatten().copied().collect()
    }

    /// The resolved names with their addresses, to be saved for the next daemon.
    pub fn found(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let names = self.names.iter();
        names.filter_map(|(name, found)| Some((name.to_string(), found.clone().ok()?))).collect()
    }

    /// The names that do not resolve, each with the reason. This host's own name is left out.
    pub fn unresolved(&self, saved: &Saved) -> BTreeMap<String, String> {
        let failed = self.names.iter().filter_map(|(name, it)| Some((name, it.clone().err()?)));
        let inside = self.inside.iter().map(|(name, &address)| (name, only_inside(address)));
        let own_rows = saved.taken.iter().filter_map(|net| saved.neighbours.get(&net.addr()));
        let is_own = |name| {
            let mut own_names = own_rows.clone().flat_map(Lladdr::iter).map(Endpoint::name);
            self.is_own_name(name)
                && (own_rows.clone().next().is_none() || own_names.any(|it| it == Some(name)))
        };
        let others = failed.chain(inside).filter(|&(name, _)| !is_own(name));
        others.map(|(name, why)| (name.to_string(), why)).collect()
    }

    /// The socket addresses that an endpoint resolves to. Those in a subnet of the link's ports come
    /// first. A peer is identified by its first address, so the order must not change when such a
    /// subnet disappears and returns. That is why past subnets count too.
    pub fn sockets(&self, endpoint: &Endpoint, settings: &Settings) -> Vec<SocketAddr> {
        let found = endpoint.name().and_then(|name| self.names.get(name)?.clone().ok());
        let mut addresses = found.unwrap_or_else(|| Vec::from_iter(endpoint.address()));
        let rank = |it: &IpAddr| self.ever_own.iter().position(|net| net.contains(it));
        addresses.sort_by_key(|it| (rank(it).unwrap_or(usize::MAX), *it));
        addresses.dedup();
        addresses
            .into_iter()
            .map(|it| SocketAddr::new(it, endpoint.port_or(settings.port)))
            .collect()
    }

    /// Finds whether the endpoints of one link are those of this link or of another.
    pub fn locate(&self, lladdr: &Lladdr<Endpoint>, settings: &Settings) -> EndpointLocation {
        let found = self.lladdr(lladdr, settings);
        // If some name resolves to this host, then a name that resolves elsewhere is not this host's,
        // even if it equals the host name.
        let is_named = || self.own.iter().any(|net| self.names_of(net.addr()).next().is_some());
        if self.leads_to(lladdr, &self.own, settings)
            || self.has_own_name(lladdr, settings) && (found.is_none() || !is_named())
        {
            return EndpointLocation::Here;
        }
        found.map_or(EndpointLocation::Unknown, EndpointLocation::At)
    }

    fn lladdr(&self, lladdr: &Lladdr<Endpoint>, settings: &Settings) -> Option<Lladdr> {
        let all = lladdr.iter().flat_map(|endpoint| self.sockets(endpoint, settings));
        Lladdr::new(&all.take(MAX_ENDS).collect::<Vec<_>>())
    }

    /// Whether any of the endpoints has this link's port, and an address that is in `own` or in the
    /// settings.
    fn leads_to(&self, lladdr: &Lladdr<Endpoint>, own: &[IpNet], settings: &Settings) -> bool {
        let mut sockets = lladdr.iter().flat_map(|endpoint| self.sockets(endpoint, settings));
        sockets.any(|socket| {
            let is_own = own.iter().any(|net| net.addr() == socket.ip());
            is_own && socket.port() == settings.port || settings.has_endpoint(socket)
        })
    }

    fn has_own_name(&self, lladdr: &Lladdr<Endpoint>, settings: &Settings) -> bool {
        names_on_port(lladdr, settings).any(|name| self.is_own_name(name))
    }

    /// Whether a name in the config file means this host. A host name is weaker evidence than an
    /// address, because a cloned machine has the name of the original. So the name does not count if it
    /// resolves to another host in a subnet of the link's ports.
    fn is_own_name(&self, name: &HostName) -> bool {
        if !name.matches(&self.host_name) {
            return false;
        }
        let found = self.names.get(name).and_then(|found| found.as_deref().ok());
        let found = found.unwrap_or_default();
        if self.ever_own.iter().any(|net| found.contains(&net.addr())) {
            return name.is(&self.host_name);
        }
        let is_elsewhere = found.iter().any(|it| self.ever_own.iter().any(|net| net.contains(it)));
        // A name also matches if it differs from the host's only by the domain. Hosts in two domains
        // may share a short name, so such a match counts only while the name does not resolve.
        (name.is(&self.host_name) || found.is_empty()) && !is_elsewhere
    }

    /// The permanent neighbours with their socket addresses, without this host's own rows and the rows
    /// that do not resolve.
    pub fn neighbours(&self, saved: &Saved) -> BTreeMap<IpAddr, Lladdr> {
        let settings = &saved.settings;
        let is_own = |row| self.leads_to(row, &self.own, settings);
        let has_own_row = saved.neighbours.values().any(is_own);
        let other = |(&address, row)| {
            let is_here = is_own(row) || !has_own_row && self.has_own_name(row, settings);
            Some((address, self.lladdr(row, settings).filter(|_| !is_here)?))
        };
        saved.neighbours.iter().filter_map(other).collect()
    }

    /// The other links in the `peer` setting that resolve, each under its first socket address.
    pub fn peers(&self, settings: &Settings) -> BTreeMap<SocketAddr, Lladdr> {
        let other = |it: &Endpoint| self.locate(&it.clone().into(), settings).other();
        settings.peer.iter().filter_map(other).map(|it| (it.first, it)).collect()
    }

    /// The socket addresses of the seeds. They may include this link's own, which discovery skips.
    pub fn seeds(&self, settings: &Settings) -> Vec<SocketAddr> {
        settings.seed.iter().flat_map(|seed| self.sockets(seed, settings)).collect()
    }

    /// Chooses the link's address in a subnet from the rows under `[neigh]`.
    ///
    /// `held` is the address that the link has there at present, and `old_row` is the row that it came
    /// from, if any. While `is_patient` is set, the choice waits for any lookup or port that could
    /// change it.
    pub fn choose_subnet_address(
        &self,
        subnet: IpNet,
        saved: &Saved,
        settings: &Settings,
        held: Option<IpAddr>,
        old_row: Option<&Lladdr<Endpoint>>,
        is_patient: bool,
    ) -> SubnetAddress {
        let rows = saved.neighbours.range(subnet.network()..=subnet.broadcast());
        let held_row = held.and_then(|address| saved.neighbours.get(&address));
        let still_own = held_row.is_some_and(|row| self.leads_to(row, &self.ever_own, settings));
        let by_address = rows.clone().find(|(_, row)| self.leads_to(row, &self.own, settings));
        if let Some(address) = held.filter(|_| still_own).or(by_address.map(|(&it, _)| it)) {
            return SubnetAddress::Address(address);
        }
        let by_name = rows.clone().find(|(_, row)| self.has_own_name(row, settings));
        let is_kept = match held_row {
            None => old_row.is_none() && by_name.is_none(),
            // The row does not lead to this link, but it may just be out of date, or refer to a port
            // that is absent for the moment.
            Some(row) => {
                names_on_port(row, settings).any(|name| name.is(&self.host_name))
                    || self.lladdr(row, settings).is_none()
                    || self.lacks_ports && old_row == Some(row)
            }
        };
        if let Some(address) = held.filter(|_| is_kept) {
            return SubnetAddress::Address(address);
        }
        let mut names = rows.clone().flat_map(|(_, row)| names_on_port(row, settings));
        if names.any(|name| !self.names.contains_key(name)) && (is_patient || by_name.is_none()) {
            SubnetAddress::AwaitsNames
        } else if self.lacks_ports && is_patient && rows.clone().next().is_some() {
            SubnetAddress::AwaitsPorts
        } else {
            by_name.map_or(SubnetAddress::HostPart, |(&address, _)| SubnetAddress::Address(address))
        }
    }
}

/// The host names of those endpoints that have the link's own port number.
fn names_on_port<'a>(
    lladdr: &'a Lladdr<Endpoint>,
    settings: &'a Settings,
) -> impl Iterator<Item = &'a HostName> {
    lladdr.iter().filter(|it| it.port_or(settings.port) == settings.port).filter_map(Endpoint::name)
}

fn only_inside(address: IpAddr) -> String {
    format!("it resolves only to {address}, which is inside this link and not on the underlay")
}

/// The address in `subnet` that has the same host part as `local`. Returns `None` if that is not a
/// valid address for a host.
pub fn with_host_part(subnet: IpNet, local: IpNet) -> Option<IpAddr> {
    let bits = |address| match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()),
        IpAddr::V6(v6) => v6.to_bits(),
    };
    // An address such as a /32 or a /31 has no real host part, so all of its bits are used.
    let mask = Some(bits(local.hostmask())).filter(|&mask| mask > 1).unwrap_or(u128::MAX);
    let whole = bits(subnet.network()) | bits(local.addr()) & mask & bits(subnet.hostmask());
    let address = match subnet {
        IpNet::V4(_) => Ipv4Addr::from_bits(whole.try_into().ok()?).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(whole).into(),
    };
    let is_broadcast = subnet.addr().is_ipv4() && address == subnet.broadcast();
    (address != subnet.network() && !is_broadcast && is_unicast(address)).then_some(address)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const FILE: &str = r#"local = "eth0"
subnet = ["10.9.0.0/24", "fd09::/64"]
peer = ["one", "two", "192.0.2.7:9"]
[neigh]
"10.9.0.101" = "one"
"10.9.0.102" = "two"
"10.9.0.8" = "192.0.2.3"
"#;

    fn host(name: &str, own: &str) -> (HostTable, Saved) {
        let (mut directory, own) = (HostTable::new(name.into()), own.parse().unwrap());
        directory.set_underlay(vec![own], false);
        (directory, crate::config::file::parse(FILE, Path::new("/a.toml")).unwrap())
    }

    fn resolve(directory: &mut HostTable, name: &str, addresses: &[[u8; 4]]) {
        let name = name.parse::<Endpoint>().unwrap().name().unwrap().clone();
        let found = addresses.iter().map(|&it| it.into()).collect();
        let found = if addresses.is_empty() { Err("no".into()) } else { Ok(found) };
        directory.set_name(name, found, &["10.9.0.0/24".parse().unwrap()]);
    }

    /// The choice in 10.9.0.0/24 of a link that has the address 10.9.0.`held` so far.
    fn choice((directory, saved): &(HostTable, Saved), held: Option<u8>) -> SubnetAddress {
        let held = held.map(|it| IpAddr::from([10, 9, 0, it]));
        let old_row = held.and_then(|it| saved.neighbours.get(&it));
        directory.choose_subnet_address(
            saved.settings.subnet[0],
            saved,
            &saved.settings,
            held,
            old_row,
            true,
        )
    }

    fn address(last: u8) -> SubnetAddress {
        SubnetAddress::Address([10, 9, 0, last].into())
    }

    #[test]
    fn a_host_takes_the_address_of_its_row_whether_that_has_its_name_or_its_address() {
        let mut by_name = host("two.example", "192.0.2.2/24");
        assert_eq!(choice(&by_name, None), SubnetAddress::AwaitsNames);
        for name in ["one", "two"] {
            resolve(&mut by_name.0, name, &[]);
        }
        assert_eq!(choice(&by_name, None), address(102));

        let mut by_address = host("other", "192.0.2.3/24");
        assert_eq!(choice(&by_address, None), address(8));
        by_address.0.set_underlay(Vec::new(), true);
        assert_eq!(choice(&by_address, Some(8)), address(8));

        let mut by_lookup = host("other", "192.0.2.1/24");
        assert_eq!(choice(&by_lookup, None), SubnetAddress::AwaitsNames);
        resolve(&mut by_lookup.0, "one", &[[192, 0, 2, 1]]);
        assert_eq!(choice(&by_lookup, None), address(101));
    }

    #[test]
    fn a_host_without_a_row_keeps_its_address_or_takes_its_host_part() {
        let mut host = host("other", "192.0.2.7/24");
        for name in ["one", "two"] {
            resolve(&mut host.0, name, &[]);
        }
        assert_eq!(choice(&host, None), SubnetAddress::HostPart);
        assert_eq!(choice(&host, Some(6)), address(6));
        assert_eq!(choice(&host, Some(101)), address(101));
        assert_eq!(choice(&host, Some(8)), SubnetAddress::HostPart);

        let derive = |subnet: &str, local: &str| {
            with_host_part(subnet.parse().unwrap(), local.parse().unwrap()).map(|it| it.to_string())
        };
        assert_eq!(derive("10.9.0.0/24", "192.0.2.7/24").unwrap(), "10.9.0.7");
        assert_eq!(derive("10.9.0.0/24", "192.0.2.255/16"), None);
        assert_eq!(derive("fd09::/64", "192.0.2.255/16").unwrap(), "fd09::2ff");
        assert_eq!(derive("fd09::/64", "192.0.2.7/32").unwrap(), "fd09::c000:207");
    }

    #[test]
    fn a_cloned_host_does_not_take_the_row_of_the_original() {
        for (own, expected) in [
            ("192.0.2.2/24", address(102)),
            ("192.0.2.3/32", address(8)),
            ("192.0.2.7/24", SubnetAddress::HostPart),
        ] {
            let mut clone = host("one", own);
            resolve(&mut clone.0, "one", &[[192, 0, 2, 1]]);
            resolve(&mut clone.0, "two", &[[192, 0, 2, 2]]);
            assert_eq!(choice(&clone, None), expected);
            assert!(clone.0.neighbours(&clone.1).contains_key(&[10, 9, 0, 101].into()));
        }
    }

    #[test]
    fn a_name_that_moves_inside_the_link_is_reported_and_keeps_its_underlay_address() {
        let (mut directory, saved) = host("one", "192.0.2.1/24");
        resolve(&mut directory, "two", &[[10, 9, 0, 102], [192, 0, 2, 2]]);
        let before = directory.neighbours(&saved);
        assert!(directory.unresolved(&saved).is_empty());
        resolve(&mut directory, "two", &[[10, 9, 0, 102]]);
        assert!(directory.unresolved(&saved)["two"].contains("10.9.0.102"));
        assert_eq!(directory.neighbours(&saved), before);
    }

    #[test]
    fn a_short_name_that_resolves_elsewhere_is_not_the_hosts_own() {
        let mut host = host("one.b.example", "192.0.2.2/24");
        resolve(&mut host.0, "one", &[[192, 0, 2, 1]]);
        resolve(&mut host.0, "two", &[[192, 0, 2, 2]]);
        assert_eq!(choice(&host, None), address(102));
        assert!(host.0.neighbours(&host.1).contains_key(&[10, 9, 0, 101].into()));
    }

    #[test]
    fn a_named_peer_stays_the_same_while_the_links_addresses_come_and_go() {
        let (mut directory, saved) = host("one", "192.0.2.1/24");
        resolve(&mut directory, "two", &[[10, 0, 0, 2], [192, 0, 2, 2]]);
        let before = directory.neighbours(&saved);
        for own in [&["10.0.0.1/24", "192.0.2.1/24"][..], &["10.0.0.1/24"], &[]] {
            directory.set_underlay(own.iter().map(|it| it.parse().unwrap()).collect(), false);
            assert_eq!(directory.neighbours(&saved), before);
        }
    }

    #[test]
    fn only_other_links_are_listed_and_a_name_keeps_its_addresses_while_lookups_fail() {
        let (mut directory, saved) = host("one", "192.0.2.7/24");
        resolve(&mut directory, "one", &[]);
        resolve(&mut directory, "two", &[[10, 0, 0, 2], [192, 0, 2, 2]]);
        resolve(&mut directory, "two", &[]);
        let expected = serde_json::json!({
            "10.9.0.8": "192.0.2.3:4755", "10.9.0.102": ["192.0.2.2:4755", "10.0.0.2:4755"],
        });
        assert_eq!(serde_json::json!(directory.neighbours(&saved)), expected);
        let peers = format!("{:?}", directory.peers(&saved.settings).keys());
        assert_eq!(
            (&*peers, directory.unresolved(&saved).len()),
            ("[192.0.2.2:4755, 192.0.2.7:9]", 0)
        );
    }
}
