//! Endpoints and host names in the form in which a user gives them.

use std::cmp::Ordering;
use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::packet::is_unicast;
use crate::util::error::Failure;

/// A host's name. It is shown as it was typed, and compared without regard to case, as in DNS.
#[derive(Clone, Debug)]
pub struct HostName {
    typed: Arc<str>,
    lowercase: Arc<str>,
}

impl PartialEq for HostName {
    fn eq(&self, other: &Self) -> bool {
        self.lowercase == other.lowercase
    }
}

impl Eq for HostName {}

impl PartialOrd for HostName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for HostName {
    fn cmp(&self, other: &Self) -> Ordering {
        self.lowercase.cmp(&other.lowercase)
    }
}

impl HostName {
    /// Returns `None` for a name that DNS does not allow, and for a word that looks like a mistyped IP
    /// address.
    fn new(word: &str) -> Option<Self> {
        let is_label = |label: &str| {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
            (1..64).contains(&label.len())
                && !label.starts_with('-')
                && label.chars().all(is_allowed)
        };
        let mut labels = word.strip_suffix('.').unwrap_or(word).split('.');
        let is_numeric = |label: &str| label.bytes().all(|it| it.is_ascii_digit());
        let is_address = labels.clone().take(3).all(is_numeric)
            || labels.clone().next_back().is_some_and(is_numeric);
        (word.len() < 255 && !is_address && labels.all(is_label))
            .then(|| Self { typed: word.into(), lowercase: word.to_ascii_lowercase().into() })
    }

    /// Whether it is the same name as `other`, ignoring case and a final dot.
    pub fn is(&self, other: &str) -> bool {
        self.typed.trim_end_matches('.').eq_ignore_ascii_case(other.trim_end_matches('.'))
    }

    /// Whether it is the same name as `other`, or differs only by the domain, as `node1` and
    /// `node1.example.org` do.
    pub fn matches(&self, other: &str) -> bool {
        let [one, other] = [&*self.typed, other].map(|name| name.trim_end_matches('.'));
        let is_short = |short: &str, long: &str| {
            long.split_once('.').is_some_and(|(host, _)| host.eq_ignore_ascii_case(short))
        };
        self.is(other) || is_short(one, other) || is_short(other, one)
    }

    /// Resolves the name, and returns the addresses that a link at `local` could reach. It is an error
    /// if there are none. This blocks for as long as the name server takes.
    pub fn look_up(&self, local: IpAddr) -> Result<Vec<IpAddr>, String> {
        let found = (&*self.typed, 0).to_socket_addrs().map_err(|error| error.to_string())?;
        let mut found: Vec<_> = found.map(|it| it.ip().to_canonical()).collect();
        // On many hosts, the host's own name resolves to a loopback address, which no other host can
        // use.
        found.retain(|&it| is_unicast(it) && it.is_loopback() == local.is_loopback());
        found.retain(|it| it.is_ipv6() == local.is_ipv6());
        found.sort();
        let version = if local.is_ipv6() { 6 } else { 4 };
        Some(found)
            .filter(|it| !it.is_empty())
            .ok_or(format!("it has no usable IPv{version} address"))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.typed.fmt(out)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Host {
    Address(IpAddr),
    Name(HostName),
}

/// An endpoint as it was typed. It has an IP address or a host name, and an optional port number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Endpoint {
    host: Host,
    port: Option<u16>,
}

impl Endpoint {
    /// Its port number, or `port` if it has none.
    pub fn port_or(&self, port: u16) -> u16 {
        self.port.unwrap_or(port)
    }

    /// Fills in `port` if it has no port number, and converts an IPv4-mapped address to IPv4.
    #[must_use]
    pub fn or_port(self, port: u16) -> Self {
        let host = self.address().map_or(self.host, Host::Address);
        Self { host, port: self.port.or(Some(port)) }
    }

    /// Its IP address, or `None` if it has a host name.
    pub fn address(&self) -> Option<IpAddr> {
        if let Host::Address(address) = self.host { Some(address.to_canonical()) } else { None }
    }

    /// Its socket address, with `port` as the default port number, or `None` if it has a host name.
    pub fn socket(&self, port: u16) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address()?, self.port_or(port)))
    }

    /// Its host name, or `None` if it has an IP address.
    pub fn name(&self) -> Option<&HostName> {
        if let Host::Name(name) = &self.host { Some(name) } else { None }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.port) {
            (Host::Address(address), Some(port)) => SocketAddr::new(*address, port).fmt(out),
            (Host::Address(address), None) => address.fmt(out),
            (Host::Name(name), Some(port)) => write!(out, "{name}:{port}"),
            (Host::Name(name), None) => name.fmt(out),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(full: SocketAddr) -> Self {
        Self { host: Host::Address(full.ip()), port: Some(full.port()) }
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl TryFrom<String> for Endpoint {
    type Error = Failure;

    fn try_from(word: String) -> Result<Self, Failure> {
        word.parse()
    }
}

impl FromStr for Endpoint {
    type Err = Failure;

    fn from_str(word: &str) -> Result<Self, Failure> {
        let bare = || Some(Self { host: Host::Address(word.parse().ok()?), port: None });
        let named = || {
            let (name, port) = match word.split_once(':') {
                Some((name, port)) => (name, Some(port.parse().ok().filter(|&port| port != 0)?)),
                None => (word, None),
            };
            Some(Self { host: Host::Name(HostName::new(name)?), port })
        };
        SocketAddr::from_str(word).ok().map(Self::from).or_else(bare).or_else(named).ok_or_else(|| {
            Failure::mistake(format!(
                "{word:?} is not an endpoint; give an IP address or a host name, with an optional port, as in 192.0.2.2:4756 or \
                 [2001:db8::2]:4756"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_kept_as_it_was_given_and_a_mistyped_address_is_no_name() {
        for word in ["node1", "Node-1.example.", "1st_node.example:4756", "[::1]:9", "192.0.2.1"] {
            assert_eq!(word.parse::<Endpoint>().unwrap().to_string(), word);
        }
        for word in ["", "192.0.2", "192.0.2.256", "192.0.2.1x", "a..b", "a:0", "a:b", "-a", "a/24"]
        {
            assert!(word.parse::<Endpoint>().is_err(), "{word}");
        }
    }

    #[test]
    fn a_name_matches_a_host_with_or_without_its_domain() {
        let matches = |name, host| HostName::new(name).unwrap().matches(host);
        assert!(matches("N1", "n1") && matches("n1.a.", "n1") && matches("n1", "n1.a"));
        assert!(!matches("n1.a", "n1.b") && !matches("n1", "n10"));
    }
}
