//! Parsers for the values of settings.
//!
//! Each error describes a valid value, and completes the message "... is not valid; give ...".

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::Endpoint;
use crate::packet::is_unicast;
use crate::rail::FabricKind;
use crate::worker::BusyPoll;

/// The maximum number of values in a setting that is a list.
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
    /// The fabrics on which each of the link's addresses has a rail.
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

/// The `encrypt` setting, from the weaker value to the stronger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encryption {
    /// A connection is encrypted only if the peer asks for that.
    Off,
    /// Connections are encrypted. The saved state of an earlier release may call this `prefer`.
    #[serde(alias = "prefer")]
    On,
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

type Parser<T> = fn(&str) -> Result<T, String>;

/// A word that was given for a setting. Each method stores it in a field of one kind, and can be named
/// after `parse:` in the table of settings.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub word: &'a str,
    pub syntax: &'static str,
}

impl Input<'_> {
    /// Stores one of the keywords in the setting's syntax. They are the serde names of an enum.
    pub(super) fn keyword<T: DeserializeOwned>(self, field: &mut T) -> Result<(), String> {
        *field = serde_json::from_value(self.word.into()).map_err(|_| self.list_keywords())?;
        Ok(())
    }

    /// Stores `on` or `off`.
    pub(super) fn switch(self, field: &mut bool) -> Result<(), String> {
        *field = match self.word {
            "on" => true,
            "off" => false,
            _ => return Err(self.list_keywords()),
        };
        Ok(())
    }

    /// Stores a number within a range.
    pub(super) fn number<T>(self, field: &mut T, range: RangeInclusive<T>) -> Result<(), String>
    where
        T: TryFrom<u64> + PartialOrd + fmt::Display,
    {
        *field = number(self.word, range)?;
        Ok(())
    }

    /// Stores the result of any parser.
    pub(super) fn single<T>(self, field: &mut T, parse: Parser<T>) -> Result<(), String> {
        *field = parse(self.word)?;
        Ok(())
    }

    /// Stores a value, or clears the field for the word `none`.
    pub(super) fn optional<T>(self, field: &mut Option<T>, parse: Parser<T>) -> Result<(), String> {
        *field = if self.word == "none" { None } else { Some(parse(self.word)?) };
        Ok(())
    }

    /// Appends a value unless the list has it already, or empties the list for the word `none`.
    pub(super) fn list<T: PartialEq>(
        self,
        list: &mut Vec<T>,
        parse: Parser<T>,
    ) -> Result<(), String> {
        if self.word == "none" {
            list.clear();
            return Ok(());
        }
        let value = parse(self.word)?;
        if !list.contains(&value) {
            if list.len() >= MAX_LIST {
                return Err(format!("at most {MAX_LIST} values in total"));
            }
            list.push(value);
        }
        Ok(())
    }

    fn list_keywords(self) -> String {
        format!("one of {}", self.syntax.replace('|', ", "))
    }
}

pub(super) fn encryption(word: &str) -> Result<Encryption, String> {
    match word {
        "on" => Ok(Encryption::On),
        "off" => Ok(Encryption::Off),
        "prefer" => {
            Err("`on`, which has replaced it and also works with peers that have `off`".into())
        }
        _ => Err("one of on, off".into()),
    }
}

pub(super) fn busy_poll(word: &str) -> Result<BusyPoll, String> {
    match word {
        "auto" => Ok(BusyPoll::Auto),
        _ => number(word, 0..=1_000_000).map(BusyPoll::Fixed).map_err(|range| range + ", or auto"),
    }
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
        Ok(net) if net != net.trunc() => {
            Err(format!("the subnet {}, or use `address` for the address of one host", net.trunc()))
        }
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
        Ok(path) => Err(format!("a file whose full path is UTF-8 text, unlike {path:?}")),
        Err(_) => Err("the path of a file".into()),
    }
}
