//! One value of the setting `local` or `standby`, and which of the host's addresses it selects.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::netdev::Address;
use crate::packet::{is_link_local, is_unicast};

/// One or more ports of the underlay, as a user names them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Local {
    /// This address.
    Address(IpAddr),
    /// The primary address of the device with this name.
    Device(String),
    /// The primary address of each device in this subnet.
    Subnet(IpNet),
}

impl Local {
    /// The address, if the value is an explicit address.
    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    /// Whether the value is a subnet, which can select any number of ports.
    pub fn is_subnet(&self) -> bool {
        matches!(self, Self::Subnet(_))
    }

    /// Whether the value is this address, or a subnet that can select this address.
    pub(super) fn covers(&self, address: IpAddr) -> bool {
        match self {
            Self::Address(own) => *own == address,
            Self::Subnet(subnet) => {
                subnet.contains(&address) && (!address.is_loopback() || subnet.addr().is_loopback())
            }
            Self::Device(_) => false,
        }
    }

    /// Whether the value is IPv6, or `None` for a device name.
    pub fn is_ipv6(&self) -> Option<bool> {
        match self {
            Self::Address(address) => Some(address.is_ipv6()),
            Self::Subnet(subnet) => Some(subnet.addr().is_ipv6()),
            Self::Device(_) => None,
        }
    }
}

/// The primary address of each device among these addresses, sorted by interface index.
///
/// A device's primary address is its oldest usable one. A deprecated address counts only if the
/// device has no other.
pub(super) fn primary_addresses<'a>(addresses: impl Iterator<Item = &'a Address>) -> Vec<Address> {
    let mut by_device = std::collections::BTreeMap::new();
    for address in addresses.filter(|it| it.is_usable && it.can_be_chosen()) {
        let best = by_device.entry(address.index).or_insert(*address);
        // The kernel lists the oldest IPv4 address first, and the oldest IPv6 address last.
        let is_older = address.net.addr().is_ipv6();
        if (address.is_deprecated, !is_older) < (best.is_deprecated, true) {
            *best = *address;
        }
    }
    by_device.into_values().collect()
}

impl FromStr for Local {
    type Err = String;

    /// The error says what would have been valid.
    fn from_str(word: &str) -> Result<Self, String> {
        if let Ok(address) = IpAddr::from_str(word) {
            return match address.to_canonical() {
                any if is_link_local(any) => Err("an address that is not link-local".into()),
                any if !is_unicast(any) => {
                    Err("one address of this host, because peers connect to that address".into())
                }
                address => Ok(Self::Address(address)),
            };
        }
        if let Ok(net) = IpNet::from_str(word) {
            return match net.trunc() {
                subnet if subnet == net => Ok(Self::Subnet(subnet)),
                subnet => Err(format!("{} with no prefix, or the subnet {subnet}", net.addr())),
            };
        }
        let is_forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%,".contains(c);
        let is_numeric = word.chars().all(|c| c.is_ascii_digit() || c == '.');
        if word.len() >= libc::IFNAMSIZ || is_numeric || word.contains(is_forbidden) {
            return Err("an IP address with no port, a subnet, or the name of a device".into());
        }
        Ok(Self::Device(word.into()))
    }
}

impl fmt::Display for Local {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Device(name) => name.fmt(out),
            Self::Subnet(subnet) => subnet.fmt(out),
        }
    }
}

impl TryFrom<String> for Local {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        word.parse().map_err(|expected| format!("{word:?} is not {expected}"))
    }
}

impl From<Local> for String {
    fn from(local: Local) -> Self {
        local.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_keeps_its_oldest_address_of_either_family() {
        let address = |(index, net): (u32, &str)| {
            let is_temporary = net.contains("dead");
            let (net, is_deprecated) = (net.parse().unwrap(), net.contains("01d"));
            Address {
                index,
                net,
                is_usable: true,
                is_temporary,
                is_deprecated,
                ..Address::default()
            }
        };
        let listed = [
            (3, "192.0.2.9/24"),
            (3, "192.0.2.1/24"),
            (2, "2001:db8::1/64"),
            (2, "2001:db8::9/64"),
            (2, "2001:db8::dead/64"),
            (2, "2001:db8::01d/64"),
            (2, "fe80::1/64"),
        ];
        let found = primary_addresses(listed.map(address).iter());
        let found: Vec<_> = found.iter().map(|it| it.net.to_string()).collect();
        assert_eq!(found, ["2001:db8::9/64", "192.0.2.9/24"]);
    }
}
