//! All that a user has said about a link: what a config file holds, and what a daemon saves for
//! the next one.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Instant;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Changes, Settings};
use crate::control::Link;
use crate::failure::Failure;

const FORMAT: u32 = 1;

/// What a daemon needs in order to take a device over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    /// The version of this format.
    pub format: u32,
    /// The link's settings.
    pub settings: Settings,
    /// Its permanent neighbours.
    pub neighbours: BTreeMap<IpAddr, SocketAddr>,
    /// The routes from its config file, with their gateways.
    #[serde(default)]
    pub routes: BTreeMap<IpNet, IpAddr>,
    /// The device's namespace, as it was given.
    pub netns: Option<String>,
    /// Its config file.
    pub config: Option<PathBuf>,
}

impl Saved {
    /// A link with these settings and nothing else.
    pub fn new(settings: Settings) -> Self {
        let (neighbours, routes) = Default::default();
        Self { format: FORMAT, settings, neighbours, routes, netns: None, config: None }
    }

    pub(super) fn parse(bytes: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        match serde_json::from_slice::<Header>(bytes)?.format {
            FORMAT => Ok(serde_json::from_slice(bytes)?),
            later => Err(io::Error::other(format!("format {later} is from a later ibtun"))),
        }
    }

    /// A state machine with these settings and neighbours, if they suit each other.
    pub fn link(&self, seed: u128) -> Result<Link, Failure> {
        let (mut link, now) = (Link::new(self.settings.config(), seed), Instant::now());
        for (&address, &endpoint) in &self.neighbours {
            link.set_neighbour(address, Some(endpoint), now).map_err(|_| {
                Failure::refused(format!(
                    "the neighbour {address} at {endpoint} does not suit this `local` and `port`; \
                     delete it while the link has the old ones, or use `ibtun link del`"
                ))
            })?;
        }
        Ok(link)
    }

    /// Adds, replaces or deletes a neighbour, and returns its old endpoint.
    pub fn set_neighbour(&mut self, address: IpAddr, to: Option<SocketAddr>) -> Option<SocketAddr> {
        match to {
            Some(endpoint) => self.neighbours.insert(address, endpoint),
            None => self.neighbours.remove(&address),
        }
    }

    /// With these changes to its settings, if it would still pass as a config file.
    pub fn changed(&self, changes: &Changes) -> Result<Self, Failure> {
        let new = Self { settings: self.settings.changed(changes)?, ..self.clone() };
        let mut neighbours = new.neighbours.iter();
        neighbours
            .try_for_each(|(&address, to)| {
                let checked = new.check_for_mix_up(address, to.ip());
                checked.map_err(|why| format!("the neighbour {address} would not fit: {why}"))
            })
            .map_err(Failure::mistake)?;
        if new.settings.address != self.settings.address {
            let mut gateways = new.routes.values();
            gateways.try_for_each(|&it| new.check_gateway(it)).map_err(Failure::mistake)?;
        }
        Ok(new)
    }

    pub(super) fn check_gateway(&self, gateway: IpAddr) -> Result<(), String> {
        let own = &self.settings.address;
        let is_on_link = own.is_empty()
            || own.iter().any(|net| net.contains(&gateway))
            || self.neighbours.contains_key(&gateway)
            || matches!(gateway, IpAddr::V6(v6) if v6.is_unicast_link_local());
        is_on_link.then_some(()).ok_or_else(|| {
            format!("the gateway {gateway} is in no `address` of the link, nor under [neigh]")
        })
    }

    /// Catches an address inside the link that is given for one underneath, or for a peer's.
    pub fn check_for_mix_up(&self, address: IpAddr, underlay: IpAddr) -> Result<(), String> {
        let own = &self.settings.address;
        if own.iter().any(|net| net.addr() == address) {
            return Err(format!("{address} is this link's own address; give the peer's"));
        }
        if self.netns.is_none() && own.iter().any(|net| net.contains(&underlay)) {
            return Err(format!("{underlay} is inside this link; give the peer's `local` address"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"format": 1, "settings": {"local": "192.0.2.1", "port": 4756,
        "fabric": "tcp", "address": ["10.9.0.1/24"], "mtu": 9000, "queues": 3, "txring": 64,
        "rxring": 32, "offload": false, "busy-poll": 5, "cpus": "0-3,8", "tos": 104,
        "peer-timeout": 7, "network-id": 12, "discover": true, "seed": ["192.0.2.3", "192.0.2.4:9"],
        "allow": ["192.0.2.0/24"], "key-file": "/etc/ibtun/a.key", "log": "warn"},
        "neighbours": {"10.9.0.2": "192.0.2.2:4755"}, "routes": {"10.20.0.0/16": "10.9.0.2"},
        "netns": "c1", "config": "/etc/ibtun/a.toml"}"#;

    #[test]
    fn format_1_opens_whole() {
        let again = serde_json::to_value(Saved::parse(FORMAT_1.as_bytes()).unwrap()).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(FORMAT_1).unwrap());
    }

    #[test]
    fn a_later_format_or_a_bad_value_is_named() {
        let error = |text: &str| Saved::parse(text.as_bytes()).unwrap_err().to_string();
        assert_eq!(error(r#"{"format": 2, "settings": 5}"#), "format 2 is from a later ibtun");
        assert!(
            error(&FORMAT_1.replace("\"queues\": 3", "\"queues\": 0")).contains("queues \"0\"")
        );
    }
}
