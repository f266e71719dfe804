//! The whole configuration of a link. A config file is parsed into it, and a daemon saves it for the
//! next daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, json};

use super::networks::Networks;
use super::protection::{Protection, Waiver};
use super::{Changes, Endpoint, HostName, Settings};
use crate::control::{Lladdr, NeighbourError, check_endpoint};
use crate::netdev::{IpConfigItem, Local};
use crate::packet::is_unicast;
use crate::util::error::Failure;
use crate::wire::MAX_ENDS;

/// The version of the format of saved state that this release writes.
pub(super) const FORMAT: u32 = 2;

/// A link's settings and tables, and all else that a daemon needs in order to take the device over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    /// The version of this format.
    pub format: u32,
    /// The link's settings.
    #[serde(deserialize_with = "with_omitted_settings")]
    pub settings: Settings,
    /// The permanent neighbours, each with its endpoints. A row within a `subnet` may be that of the
    /// link itself.
    pub neighbours: BTreeMap<IpAddr, Lladdr<Endpoint>>,
    /// The routes from the config file, with their gateways.
    pub routes: BTreeMap<IpNet, IpAddr>,
    /// The device's namespace, as it was given.
    pub netns: Option<String>,
    /// The path of the config file.
    pub config: Option<PathBuf>,
    /// The lines of the config file that asked for less protection when the file was last read.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub waivers: BTreeSet<Waiver>,
    /// The addresses that the link has chosen in its `subnet`s.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taken: Vec<IpNet>,
    /// When the link took each of those addresses, in nanoseconds since 1970.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub taken_at: BTreeMap<IpAddr, u64>,
    /// The underlay address from which the link's MAC address is derived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac_source: Option<IpAddr>,
    /// The addresses that the host names in the configuration last resolved to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub found: BTreeMap<String, Vec<IpAddr>>,
}

/// Reads saved settings, of which an earlier release may have omitted some. In format 1, a missing
/// setting has the value that is listed here, even if its default has changed since.
///
/// A new setting needs no entry here, because it takes its default when it is missing.
fn with_omitted_settings<'de, D: Deserializer<'de>>(from: D) -> Result<Settings, D::Error> {
    let omitted = [
        ("standby", json!([])),
        ("mode", json!("ip")),
        ("adopt", json!(false)),
        ("mac", json!(null)),
        ("subnet", json!([])),
        ("receive", json!("auto")),
        ("merge-udp", json!(false)),
        ("busy-poll", json!("auto")),
        ("peer", json!([])),
        ("encrypt", json!("off")),
    ];
    let mut settings = Map::deserialize(from)?;
    for (name, value) in omitted {
        settings.entry(name).or_insert(value);
    }
    serde_json::from_value(settings.into()).map_err(serde::de::Error::custom)
}

/// Checks that a link with these settings can have this neighbour, as far as that is possible without
/// looking up names. Only a row within a `subnet` may be that of the link itself.
pub fn check_row(
    settings: &Settings,
    address: IpAddr,
    lladdr: &Lladdr<Endpoint>,
) -> Result<(), NeighbourError> {
    if lladdr.others.len() >= MAX_ENDS {
        return Err(NeighbourError::TooManyEndpoints);
    }
    for endpoint in lladdr.iter().filter_map(|it| it.socket(settings.port)) {
        if !settings.has_endpoint(endpoint) {
            check_endpoint(settings.endpoint(), endpoint)?;
        } else if !settings.subnet.iter().any(|subnet| subnet.contains(&address)) {
            return Err(NeighbourError::Own(endpoint));
        }
    }
    if is_unicast(address) { Ok(()) } else { Err(NeighbourError::NotUnicast(address)) }
}

impl Saved {
    /// A link with these settings and nothing else.
    pub fn new(settings: Settings) -> Self {
        Self {
            format: FORMAT,
            settings,
            neighbours: BTreeMap::new(),
            routes: BTreeMap::new(),
            netns: None,
            config: None,
            waivers: BTreeSet::new(),
            taken: Vec::new(),
            taken_at: BTreeMap::new(),
            mac_source: None,
            found: BTreeMap::new(),
        }
    }

    /// Copies the addresses that the link has chosen or looked up, which no config file holds.
    pub fn inherit(&mut self, old: &Self) {
        self.taken.clone_from(&old.taken);
        self.taken_at.clone_from(&old.taken_at);
        self.mac_source = old.mac_source;
        self.found.clone_from(&old.found);
    }

    /// The link's credential files and encryption, which a config file may remove only by asking for
    /// that explicitly.
    pub fn protection(&self) -> Protection {
        Protection::new(&self.settings, self.waivers.clone())
    }

    /// Adds to this config file any `protection` of the running link that the file has not asked to
    /// remove.
    #[must_use]
    pub fn keeping(mut self, protection: &Protection) -> Self {
        protection.keep_in(&mut self.settings, &self.waivers);
        self
    }

    /// The networks that the link would have with these settings.
    pub(super) fn networks(&self, settings: &Settings) -> Networks {
        Networks::new(settings, self.netns.is_none())
    }

    /// The addresses and routes that the device should have while it is up.
    pub fn items(&self) -> Vec<IpConfigItem> {
        self.items_with(&self.settings, &self.taken)
    }

    /// Like [`Self::items`], but for other settings and other chosen addresses.
    pub fn items_with(&self, settings: &Settings, taken: &[IpNet]) -> Vec<IpConfigItem> {
        let addresses = settings.address.iter().chain(taken).copied();
        let own: BTreeSet<IpAddr> = taken.iter().map(IpNet::addr).collect();
        let routes = self.routes.iter().filter(|(_, gateway)| !own.contains(gateway));
        let routes = routes.map(|(&prefix, &gateway)| IpConfigItem::Route(prefix, gateway));
        addresses
            .filter(|&it| settings.can_have(it))
            .map(IpConfigItem::Address)
            .chain(routes)
            .collect()
    }

    /// Every host name among the neighbours, seeds and peers.
    pub fn names(&self) -> BTreeSet<HostName> {
        let Settings { seed, peer, .. } = &self.settings;
        let all = self.neighbours.values().flat_map(Lladdr::iter).chain(seed).chain(peer);
        all.filter_map(Endpoint::name).cloned().collect()
    }

    /// Returns the settings with these changes applied. Fails if the result conflicts with the link's
    /// neighbours or routes.
    pub fn changed_settings(&self, changes: &Changes) -> Result<Settings, Failure> {
        self.settings.check_same_device(&self.settings.with(changes)?)?;
        let new = self.settings.changed(changes)?;
        if !new.networks().eq(self.settings.networks()) {
            let networks = self.networks(&new);
            for (&address, lladdr) in &self.neighbours {
                networks.check_neighbour(address, lladdr).map_err(|why| {
                    Failure::mistake(format!("the neighbour {address} would not fit: {why}"))
                })?;
            }
            for &gateway in self.routes.values() {
                let is_neighbour = self.neighbours.contains_key(&gateway);
                networks.check_gateway(gateway, is_neighbour).map_err(Failure::mistake)?;
            }
        }
        if (&new.local, &new.standby, new.port)
            != (&self.settings.local, &self.settings.standby, self.settings.port)
        {
            for (&address, lladdr) in &self.neighbours {
                check_row(&new, address, lladdr).map_err(|error| {
                    let endpoint = match error {
                        NeighbourError::Own(own) => own.into(),
                        _ => lladdr.first.clone(),
                    };
                    Failure::refused(format!(
                        "the neighbour {address} at {endpoint} does not suit this `local` and `port`; \
                         delete the neighbour before you change them, or delete the link with `ibtun link del`"
                    ))
                })?;
            }
        }
        Ok(new)
    }

    /// Refuses a neighbour whose endpoint is an address inside the link, or whose address is the link's
    /// own.
    pub fn check_for_mix_up(
        &self,
        settings: &Settings,
        address: IpAddr,
        lladdr: &Lladdr<Endpoint>,
    ) -> Result<(), String> {
        self.networks(settings).check_neighbour(address, lladdr)
    }

    /// Refuses an address inside the link where a peer's underlay address is needed.
    pub fn check_underlay(&self, settings: &Settings, underlay: IpAddr) -> Result<(), String> {
        self.networks(settings).check_underlay(underlay)
    }

    /// The name of the first setting or table that differs from `wanted`. If `wanted` does not set
    /// `queues`, any number matches.
    pub fn first_difference(&self, wanted: &Self) -> Option<String> {
        let queues = wanted.settings.queues.or(self.settings.queues);
        let (own, other) =
            (self.settings.by_name(), Settings { queues, ..wanted.settings.clone() });
        let setting =
            other.by_name().into_iter().find(|(name, value)| own.get(name) != Some(value));
        setting
            .map(|(name, _)| name)
            .or_else(|| (self.neighbours != wanted.neighbours).then(|| "[neigh]".into()))
            .or_else(|| (self.routes != wanted.routes).then(|| "[route]".into()))
    }

    /// The [warnings](Self::warnings) about this state that do not apply to the `earlier` state.
    pub fn warnings_since(&self, earlier: &Self) -> Vec<String> {
        let known = earlier.warnings();
        self.warnings().into_iter().filter(|warning| !known.contains(warning)).collect()
    }

    /// Describes probable mistakes in the settings that do not prevent the link from starting.
    pub fn warnings(&self) -> Vec<String> {
        let Settings { address, subnet, seed, peer, allow, .. } = &self.settings;
        let mut warnings = Vec::new();
        let is_inside =
            |local: &&Local| address.iter().any(|net| Some(net.addr()) == local.address());
        if let Some(local) = self.settings.locals().find(is_inside).filter(|_| self.netns.is_none())
        {
            warnings.push(format!(
                "{local} is both `local` and an `address`; give the link a subnet of its own"
            ));
        }
        let is_taken = |local: &&Local| match local {
            Local::Subnet(own) => subnet.iter().any(|net| net.contains(own) || own.contains(net)),
            _ => local.address().is_some_and(|own| subnet.iter().any(|net| net.contains(&own))),
        };
        if let Some(local) = self.settings.locals().find(is_taken).filter(|_| self.netns.is_none())
        {
            warnings.push(format!(
                "`local` {local} overlaps `subnet`; give the link a subnet of its own"
            ));
        }
        for net in subnet {
            let mut hosts = BTreeMap::new();
            let mut rows = self.neighbours.range(net.network()..=net.broadcast());
            let twice = rows
                .find_map(|(address, to)| Some((hosts.insert(&to.first, address)?, address, to)));
            if let Some((one, other, to)) = twice {
                let host = &to.first;
                warnings.push(format!(
                    "{host} has the rows {one} and {other}, and takes only the first"
                ));
            }
        }
        let is_ipv6 = self.settings.endpoint().is_ipv6();
        if !allow.is_empty() && allow.iter().all(|net| net.addr().is_ipv6() != is_ipv6) {
            let version = if is_ipv6 { 6 } else { 4 };
            warnings
                .push(format!("`local` stands for IPv{version} addresses, but `allow` has no IPv{version} prefix; add one"));
        }
        let networks = self.networks(&self.settings);
        for (name, endpoints) in [("seed", seed), ("peer", peer)] {
            let mut hosts = endpoints.iter().filter_map(Endpoint::address);
            if let Some(why) = hosts.find_map(|it| networks.check_underlay(it).err()) {
                warnings.push(format!("the {name} {why}"));
            }
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    fn warnings(file: &str) -> Vec<String> {
        crate::config::file::parse(file, "/a.toml".as_ref()).unwrap().warnings()
    }

    #[test]
    fn probable_mistakes_in_a_shared_file_cause_warnings() {
        let file =
            |local, rows| format!("local = '{local}'\nsubnet = '10.9.0.0/24'\n[neigh]\n{rows}");
        for local in ["10.9.0.0/24", "10.0.0.0/8", "10.9.0.7"] {
            assert!(warnings(&file(local, "")).concat().contains("overlaps `subnet`"), "{local}");
        }
        let rows = "'10.9.0.1' = 'one'\n'10.9.0.2' = 'two'\n'10.8.0.1' = 'one'\n";
        assert_eq!(warnings(&file("192.0.2.0/24", rows)), [""; 0]);
        let twice = warnings(&file("eth0", "'10.9.0.21' = 'one'\n'10.9.0.14' = 'one'"));
        assert_eq!(
            twice,
            ["one:4755 has the rows 10.9.0.14 and 10.9.0.21, and takes only the first"]
        );
    }
}
