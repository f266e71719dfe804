//! The values of settings, from words. Each error says what would have been valid.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Endpoint;
use crate::packet::{Mode, is_unicast};
use crate::rail::{FabricKind, ReceiveChoice};
use crate::wire::Encryption;
use crate::worker::BusyPoll;

/// The most values of a setting that may repeat.
pub const MAX_LIST: usize = 8192;

/// The `fabric` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FabricChoice {
    /// RDMA.
    Verbs,
    /// TCP.
    Tcp,
    /// TCP, and RDMA wherever that works.
    Auto,
}

impl FabricChoice {
    /// Those on which each of the link's addresses has a rail.
    pub fn kinds(self) -> &'static [FabricKind] {
        match self {
            Self::Verbs => &[FabricKind::Verbs],
            Self::Tcp => &[FabricKind::Tcp],
            Self::Auto => &[FabricKind::Verbs, FabricKind::Tcp],
        }
    }
}

impl fmt::Display for FabricChoice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kinds() {
            [only] => only.fmt(out),
            _ => out.write_str("auto"),
        }
    }
}

/// How much is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "they are the usual levels")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

fn choice<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| *name == word);
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("one of {}", names.join(", "))
    })
}

pub(super) fn fabric(word: &str) -> Result<FabricChoice, String> {
    use FabricChoice::{Auto, Tcp, Verbs};
    choice(word, &[("verbs", Verbs), ("tcp", Tcp), ("auto", Auto)])
}

pub(super) fn mode(word: &str) -> Result<Mode, String> {
    choice(word, &[("ip", Mode::Ip), ("ethernet", Mode::Ethernet)])
}

pub(super) fn receive(word: &str) -> Result<ReceiveChoice, String> {
    use ReceiveChoice::{Auto, Own, Shared};
    choice(word, &[("auto", Auto), ("shared", Shared), ("own", Own)])
}

pub(super) fn busy_poll(word: &str) -> Result<BusyPoll, String> {
    match word {
        "auto" => Ok(BusyPoll::Auto),
        _ => number(word, 0..=1_000_000).map(BusyPoll::Fixed).map_err(|it| it + ", or auto"),
    }
}

pub(super) fn encryption(word: &str) -> Result<Encryption, String> {
    use Encryption::{Off, On, Prefer};
    choice(word, &[("off", Off), ("prefer", Prefer), ("on", On)])
}

pub(super) fn log_level(word: &str) -> Result<LogLevel, String> {
    use LogLevel::{Debug, Error, Info, Trace, Warn};
    choice(
        word,
        &[("error", Error), ("warn", Warn), ("info", Info), ("debug", Debug), ("trace", Trace)],
    )
}

pub(super) fn switch(word: &str) -> Result<bool, String> {
    choice(word, &[("on", true), ("off", false)])
}

/// A decimal number, or a hexadecimal one after `0x`.
pub(super) fn number<T>(word: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: TryFrom<u64> + PartialOrd + fmt::Display,
{
    let value = word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16));
    let value = value.ok().and_then(|value| T::try_from(value).ok());
    let expected = || format!("a number from {} to {}", range.start(), range.end());
    value.filter(|value| range.contains(value)).ok_or_else(expected)
}

pub(super) fn ring_size(word: &str) -> Result<u16, String> {
    let size = number(word, 2..=8192_u16).ok().filter(|size| size.is_power_of_two());
    size.ok_or_else(|| "a power of two from 2 to 8192".into())
}

pub(super) fn address(word: &str) -> Result<IpNet, String> {
    let net = IpNet::from_str(word).ok().filter(|net| is_unicast(net.addr()));
    net.ok_or_else(|| "a host's address with its prefix length, like 10.9.0.1/24".into())
}

pub(super) fn prefix(word: &str) -> Result<IpNet, String> {
    let net = IpNet::from_str(word).or_else(|_| IpAddr::from_str(word).map(IpNet::from));
    net.map(|net| net.trunc()).map_err(|_| "an address or a prefix, like 192.0.2.0/24".into())
}

pub(super) fn subnet(word: &str) -> Result<IpNet, String> {
    match IpNet::from_str(word) {
        Ok(net) if net != net.trunc() => Err(format!("{}, or use `address`", net.trunc())),
        Ok(net) if is_unicast(net.addr()) && net.prefix_len() + 2 <= net.max_prefix_len() => {
            Ok(net)
        }
        _ => Err("a subnet with room for hosts, like 10.9.0.0/24".into()),
    }
}

pub(super) fn endpoint(word: &str) -> Result<Endpoint, String> {
    let is_one_host = |it: SocketAddr| is_unicast(it.ip()) && it.port() != 0;
    let endpoint = Endpoint::from_str(word).ok().filter(|it| it.socket(1).is_none_or(is_one_host));
    endpoint.ok_or_else(|| "the endpoint of one host, like 192.0.2.2 or node2:4756".into())
}

pub(super) fn file(word: &str) -> Result<PathBuf, String> {
    match std::path::absolute(word) {
        Ok(path) if path.to_str().is_some() => Ok(path),
        Ok(path) => Err(format!("a file whose whole path is UTF-8 text, which {path:?} is not")),
        Err(_) => Err("the path of a file".into()),
    }
}

/// A value, or `none`.
pub(super) fn optional<T>(
    word: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    (word != "none").then(|| parse(word)).transpose()
}

/// Adds to a list, which `none` empties.
pub(super) fn add<T: PartialEq>(
    list: &mut Vec<T>,
    word: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    match optional(word, parse)? {
        Some(new) if list.contains(&new) => {}
        Some(_) if list.len() >= MAX_LIST => return Err(format!("at most {MAX_LIST} in all")),
        Some(new) => list.push(new),
        None => list.clear(),
    }
    Ok(())
}
