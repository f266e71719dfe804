//! An endpoint as a user gives it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// An endpoint as it was typed: the port may be left to the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Endpoint(IpAddr, Option<u16>);

impl Endpoint {
    /// With `port`, if it has none.
    pub fn or_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.0.to_canonical(), self.1.unwrap_or(port))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(port) => SocketAddr::new(self.0, port).fmt(out),
            None => self.0.fmt(out),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(full: SocketAddr) -> Self {
        Self(full.ip(), Some(full.port()))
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
        let full = SocketAddr::from_str(word).map(Self::from);
        full.or_else(|_| word.parse().map(|address| Self(address, None))).map_err(|_| {
            Failure::mistake(format!(
                "{word:?} is not an endpoint; give an IP address, 192.0.2.2:4756 or [2001:db8::2]:4756"
            ))
        })
    }
}
