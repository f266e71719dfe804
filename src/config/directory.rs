//! What a file that a fleet shares comes to on this host: the addresses behind its names, which of its
//! entries are the host's own, and the host's address in each `subnet`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::{Endpoint, HostName, Saved, Settings};
use crate::control::Lladdr;
use crate::packet::is_unicast;
use crate::wire::MAX_ENDS;

/// How many of the link's past addresses are remembered.
const MAX_FORMER: usize = 256;

/// All that is known of this host and of the names of others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directory {
    host_name: String,
    /// The link's underlay addresses now, and all so far in the order in which they came.
    own: Vec<IpNet>,
    ever_own: Vec<IpNet>,
    /// Whether a value of `local` or `standby` stands for no address at present.
    lacks_ports: bool,
    /// The address from which the link's MAC address is made.
    first: Option<IpAddr>,
    /// What the last good lookup of each name has found, or why none has been good.
    names: BTreeMap<HostName, Result<Vec<IpAddr>, String>>,
    /// The names that resolve only to addresses inside the link, each with one such address.
    inside: BTreeMap<HostName, IpAddr>,
}

/// What the rows in a `subnet` say about the link's own address there.
#[derive(Debug, PartialEq, Eq)]
pub enum Choice {
    /// It is that of the host's row, or the one that the link has and keeps.
    Address(IpAddr),
    /// No row is the host's own, so the address ends in the host part of its underlay address.
    HostPart,
    /// A row whose name is being looked up may be the host's own.
    AwaitsNames,
    /// A row may name a port that has no address yet.
    AwaitsPorts,
}

/// Whom some endpoints stand for.
#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    /// This link.
    Here,
    /// Another.
    At(Lladdr),
    /// None of their names has an address.
    Unknown,
}

impl Place {
    /// The endpoints, if they are another link's.
    pub fn other(self) -> Option<Lladdr> {
        if let Self::At(lladdr) = self { Some(lladdr) } else { None }
    }
}

impl Directory {
    /// For a host with this name.
    pub fn new(host_name: String) -> Self {
        Self { host_name, ..Self::default() }
    }

    /// Takes the link's underlay addresses, and whether some `local` or `standby` still has none.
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

    /// The address from which the link's MAC address is made, once that has been chosen.
    pub fn first(&self) -> Option<IpAddr> {
        self.first
    }

    /// Takes that address. It stays, whatever the underlay does later.
    pub fn set_first(&mut self, address: IpAddr) {
        self.first = Some(address);
    }

    /// Takes the end of a lookup. One that has failed does not undo one that has not. Addresses in the
    /// link's own `networks` do not count, since the link cannot carry its own connections.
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

    /// Whether [`Self::set_name`] would certainly change nothing. Most lookups find what the last did.
    pub fn knows(&self, name: &HostName, found: &[IpAddr], networks: &[IpNet]) -> bool {
        let outside = found.iter().filter(|&&it| !self.is_inside(it, networks));
        let known = self.names.get(name).and_then(|known| known.as_ref().ok());
        known.is_some_and(|known| outside.eq(known)) && !self.inside.contains_key(name)
    }

    /// Of a network of the link and a subnet of the underlay that overlap, the longer prefix wins.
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

    /// The names that have this address.
    pub fn names_of(&self, address: IpAddr) -> impl Iterator<Item = &HostName> {
        let has_it = move |found: &Vec<_>| found.contains(&address);
        self.names.iter().filter(move |(_, found)| found.as_ref().is_ok_and(has_it)).map(|it| it.0)
    }

    /// Every address that a name has.
    pub fn named_hosts(&self) -> BTreeSet<IpAddr> {
        self.names.values().flatten().flatten().copied().collect()
    }

    /// The names that have addresses, for the next daemon.
    pub fn found(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let names = self.names.iter();
        names.filter_map(|(name, found)| Some((name.to_string(), found.clone().ok()?))).collect()
    }

    /// The names of other hosts that have no address, with the reason.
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

    /// What an endpoint stands for. Addresses in a subnet of the link's come first. A peer is known by
    /// the first, so the order does not change when one of those subnets goes and returns.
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

    /// Whom the endpoints of one link stand for.
    pub fn place(&self, lladdr: &Lladdr<Endpoint>, settings: &Settings) -> Place {
        let found = self.lladdr(lladdr, settings);
        // If one name resolves to this host, another that resolves elsewhere is not the host's.
        let is_named = || self.own.iter().any(|net| self.names_of(net.addr()).next().is_some());
        if self.leads_to(lladdr, &self.own, settings)
            || self.has_own_name(lladdr, settings) && (found.is_none() || !is_named())
        {
            return Place::Here;
        }
        found.map_or(Place::Unknown, Place::At)
    }

    fn lladdr(&self, lladdr: &Lladdr<Endpoint>, settings: &Settings) -> Option<Lladdr> {
        let all = lladdr.iter().flat_map(|endpoint| self.sockets(endpoint, settings));
        Lladdr::new(&all.take(MAX_ENDS).collect::<Vec<_>>())
    }

    /// Whether some endpoints lead to this link, at one of the addresses in `own` or in its settings.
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

    /// A host's name is weaker evidence than its address, as a cloned image has the name of the original.
    /// So the name does not count if it resolves to another host in a subnet of the link's ports.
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
        // Hosts in two domains may share a short name, so that counts only while it does not resolve.
        (name.is(&self.host_name) || found.is_empty()) && !is_elsewhere
    }

    /// The permanent neighbours that are other links, and can be found.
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

    /// The same for the `peer` setting, each under its first endpoint.
    pub fn peers(&self, settings: &Settings) -> BTreeMap<SocketAddr, Lladdr> {
        let other = |it: &Endpoint| self.place(&it.clone().into(), settings).other();
        settings.peer.iter().filter_map(other).map(|it| (it.first, it)).collect()
    }

    /// The same for the seeds, of which the link passes over its own.
    pub fn seeds(&self, settings: &Settings) -> Vec<SocketAddr> {
        settings.seed.iter().flat_map(|seed| self.sockets(seed, settings)).collect()
    }

    /// Decides by the rows which address the link has in a subnet. It has `held` there so far, which
    /// came from `old_row`, if from a row. While it `is_patient`, it waits for any lookup or port that
    /// could change the answer.
    pub fn choose(
        &self,
        subnet: IpNet,
        saved: &Saved,
        settings: &Settings,
        held: Option<IpAddr>,
        old_row: Option<&Lladdr<Endpoint>>,
        is_patient: bool,
    ) -> Choice {
        let rows = saved.neighbours.range(subnet.network()..=subnet.broadcast());
        let held_row = held.and_then(|address| saved.neighbours.get(&address));
        let still_own = held_row.is_some_and(|row| self.leads_to(row, &self.ever_own, settings));
        let by_address = rows.clone().find(|(_, row)| self.leads_to(row, &self.own, settings));
        if let Some(address) = held.filter(|_| still_own).or(by_address.map(|(&it, _)| it)) {
            return Choice::Address(address);
        }
        let by_name = rows.clone().find(|(_, row)| self.has_own_name(row, settings));
        let is_kept = match held_row {
            None => old_row.is_none() && by_name.is_none(),
            // The row may only be out of date, or name a port that is away.
            Some(row) => {
                names_on_port(row, settings).any(|name| name.is(&self.host_name))
                    || self.lladdr(row, settings).is_none()
                    || self.lacks_ports && old_row == Some(row)
            }
        };
        if let Some(address) = held.filter(|_| is_kept) {
            return Choice::Address(address);
        }
        let mut names = rows.clone().flat_map(|(_, row)| names_on_port(row, settings));
        if names.any(|name| !self.names.contains_key(name)) && (is_patient || by_name.is_none()) {
            Choice::AwaitsNames
        } else if self.lacks_ports && is_patient && rows.clone().next().is_some() {
            Choice::AwaitsPorts
        } else {
            by_name.map_or(Choice::HostPart, |(&address, _)| Choice::Address(address))
        }
    }
}

/// The names among some endpoints that have the link's own port.
fn names_on_port<'a>(
    lladdr: &'a Lladdr<Endpoint>,
    settings: &'a Settings,
) -> impl Iterator<Item = &'a HostName> {
    lladdr.iter().filter(|it| it.port_or(settings.port) == settings.port).filter_map(Endpoint::name)
}

fn only_inside(address: IpAddr) -> String {
    format!("it resolves only to {address}, which is inside this link and not on the underlay")
}

/// The address in a subnet that ends like `local`, if a host can have that.
pub fn with_host_part(subnet: IpNet, local: IpNet) -> Option<IpAddr> {
    let bits = |address| match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()),
        IpAddr::V6(v6) => v6.to_bits(),
    };
    // A routed host's address is all prefix, or all but one bit.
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

    fn host(name: &str, own: &str) -> (Directory, Saved) {
        let (mut directory, own) = (Directory::new(name.into()), own.parse().unwrap());
        directory.set_underlay(vec![own], false);
        (directory, crate::config::file::parse(FILE, Path::new("/a.toml")).unwrap())
    }

    fn resolve(directory: &mut Directory, name: &str, addresses: &[[u8; 4]]) {
        let name = name.parse::<Endpoint>().unwrap().name().unwrap().clone();
        let found = addresses.iter().map(|&it| it.into()).collect();
        let found = if addresses.is_empty() { Err("no".into()) } else { Ok(found) };
        directory.set_name(name, found, &["10.9.0.0/24".parse().unwrap()]);
    }

    /// The choice in 10.9.0.0/24 of a link that has the address 10.9.0.`held` so far.
    fn choice((directory, saved): &(Directory, Saved), held: Option<u8>) -> Choice {
        let held = held.map(|it| IpAddr::from([10, 9, 0, it]));
        let old_row = held.and_then(|it| saved.neighbours.get(&it));
        directory.choose(saved.settings.subnet[0], saved, &saved.settings, held, old_row, true)
    }

    fn address(last: u8) -> Choice {
        Choice::Address([10, 9, 0, last].into())
    }

    #[test]
    fn a_host_takes_the_address_of_its_row_whether_that_has_its_name_or_its_address() {
        let mut by_name = host("two.example", "192.0.2.2/24");
        assert_eq!(choice(&by_name, None), Choice::AwaitsNames);
        ["one", "two"].iter().for_each(|name| resolve(&mut by_name.0, name, &[]));
        assert_eq!(choice(&by_name, None), address(102));

        let mut by_address = host("other", "192.0.2.3/24");
        assert_eq!(choice(&by_address, None), address(8));
        by_address.0.set_underlay(Vec::new(), true);
        assert_eq!(choice(&by_address, Some(8)), address(8));

        let mut by_lookup = host("other", "192.0.2.1/24");
        assert_eq!(choice(&by_lookup, None), Choice::AwaitsNames);
        resolve(&mut by_lookup.0, "one", &[[192, 0, 2, 1]]);
        assert_eq!(choice(&by_lookup, None), address(101));
    }

    #[test]
    fn a_host_without_a_row_keeps_its_address_or_takes_its_host_part() {
        let mut host = host("other", "192.0.2.7/24");
        ["one", "two"].iter().for_each(|name| resolve(&mut host.0, name, &[]));
        assert_eq!(choice(&host, None), Choice::HostPart);
        assert_eq!(choice(&host, Some(6)), address(6));
        assert_eq!(choice(&host, Some(101)), address(101));
        assert_eq!(choice(&host, Some(8)), Choice::HostPart);

        let derive = |subnet: &str, local: &str| {
            with_host_part(subnet.parse().unwrap(), local.parse().unwrap()).map(|it| it.to_string())
        };
        assert_eq!(derive("10.9.0.0/24", "192.0.2.7/24").unwrap(), "10.9.0.7");
        assert_eq!(derive("10.9.0.0/24", "192.0.2.255/16"), None);
        assert_eq!(derive("fd09::/64", "192.0.2.255/16").unwrap(), "fd09::2ff");
        assert_eq!(derive("fd09::/64", "192.0.2.7/32").unwrap(), "fd09::c000:207");
    }

    #[test]
    fn a_clone_does_not_take_the_row_of_the_name_that_it_was_left_with() {
        for (own, expected) in [
            ("192.0.2.2/24", address(102)),
            ("192.0.2.3/32", address(8)),
            ("192.0.2.7/24", Choice::HostPart),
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
    fn a_name_that_leads_elsewhere_is_not_the_hosts_own_for_lacking_its_domain() {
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
