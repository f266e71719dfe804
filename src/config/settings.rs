//! A link's settings. Commands, config files and saved state pass through the same checks.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Endpoint;
use crate::control::Config;
use crate::datapath::SendBuffers;
use crate::engine::Cpus;
use crate::failure::Failure;
use crate::packet::{IPV6_MIN_MTU, is_unicast};
use crate::wire::BUFFER_SIZE;

/// Settings by name, as they were typed.
pub type Changes = Vec<(String, String)>;

/// The most values of a setting that may repeat.
const MAX_LIST: usize = 8192;
const LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];

/// Every setting of a link, checked. The command reference describes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", try_from = "Map<String, Value>")]
#[expect(missing_docs, reason = "the command reference has them")]
pub struct Settings {
    pub local: IpAddr,
    pub port: u16,
    pub fabric: String,
    pub address: Vec<IpNet>,
    pub mtu: u32,
    pub queues: u16,
    pub txring: u16,
    pub rxring: u16,
    pub offload: bool,
    pub busy_poll: u32,
    pub cpus: Option<Cpus>,
    pub tos: u8,
    pub peer_timeout: u32,
    pub network_id: u32,
    pub discover: bool,
    pub seed: Vec<Endpoint>,
    pub allow: Vec<IpNet>,
    pub key_file: Option<PathBuf>,
    pub log: String,
}

/// A setter's error says what it expected.
type Setter = fn(&mut Settings, &str) -> Result<(), String>;

const SETTERS: [(&str, Setter); 19] = [
    ("local", |s, word| local(word).map(|value| s.local = value)),
    ("port", |s, word| number(word, 1..=u16::MAX).map(|value| s.port = value)),
    ("fabric", |s, word| choice(word, &["verbs", "tcp"]).map(|value| s.fabric = value)),
    ("address", |s, word| add(&mut s.address, word, address)),
    ("mtu", |s, word| number(word, 68..=65535).map(|value| s.mtu = value)),
    ("queues", |s, word| number(word, 1..=64).map(|value| s.queues = value)),
    ("txring", |s, word| ring_size(word).map(|value| s.txring = value)),
    ("rxring", |s, word| ring_size(word).map(|value| s.rxring = value)),
    ("offload", |s, word| switch(word).map(|value| s.offload = value)),
    ("busy-poll", |s, word| number(word, 0..=1_000_000).map(|value| s.busy_poll = value)),
    ("cpus", |s, word| {
        unless_none(word, |word| Ok(word.parse::<Cpus>()?)).map(|value| s.cpus = value)
    }),
    ("tos", |s, word| number(word, 0..=u8::MAX).map(|value| s.tos = value)),
    ("peer-timeout", |s, word| number(word, 1..=3600).map(|value| s.peer_timeout = value)),
    ("network-id", |s, word| number(word, 0..=u32::MAX).map(|value| s.network_id = value)),
    ("discover", |s, word| switch(word).map(|value| s.discover = value)),
    ("seed", |s, word| add(&mut s.seed, word, seed)),
    ("allow", |s, word| add(&mut s.allow, word, prefix)),
    ("key-file", |s, word| unless_none(word, file).map(|value| s.key_file = value)),
    ("log", |s, word| choice(word, &LEVELS).map(|value| s.log = value)),
];

impl Default for Settings {
    fn default() -> Self {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        Self {
            local: Ipv4Addr::UNSPECIFIED.into(),
            port: 4755,
            fabric: "verbs".into(),
            address: Vec::new(),
            mtu: 65520,
            queues: u16::try_from(CORES.min(4)).unwrap_or(1),
            txring: 128,
            rxring: 256,
            offload: true,
            busy_poll: 0,
            cpus: None,
            tos: 0,
            peer_timeout: 3,
            network_id: 0,
            discover: false,
            seed: Vec::new(),
            allow: Vec::new(),
            key_file: None,
            log: "info".into(),
        }
    }
}

impl Settings {
    /// The name of each.
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        SETTERS.iter().map(|&(name, _)| name)
    }

    /// Whether there is a setting of this name.
    pub fn has(name: &str) -> bool {
        Self::names().any(|known| known == name)
    }

    /// Whether it may repeat.
    pub fn is_list(name: &str) -> bool {
        matches!(name, "address" | "seed" | "allow")
    }

    /// These settings with `changes` made. A list that is among those is replaced.
    pub fn with(&self, changes: &[(String, String)]) -> Result<Self, Failure> {
        let mut new = self.clone();
        let lists = changes.iter().filter(|(name, _)| Self::is_list(name));
        let emptied = lists.map(|(name, _)| (name, "none"));
        for (name, word) in emptied.chain(changes.iter().map(|(name, word)| (name, &**word))) {
            let setter = SETTERS.iter().find(|(known, _)| known == name);
            let (_, set) =
                setter.ok_or_else(|| Failure::unknown(name, "a setting", Self::names()))?;
            set(&mut new, word).map_err(|expected| {
                Failure::mistake(format!("{name} {word:?} is not valid; give {expected}"))
            })?;
        }
        Ok(new)
    }

    /// The same for a link that is to run: it checks what only the settings as a whole can show.
    pub fn changed(&self, changes: &Changes) -> Result<Self, Failure> {
        let new = self.with(changes)?;
        if new.local.is_unspecified() {
            return Err(Failure::mistake("`local` is missing; give this host's underlay address"));
        }
        if new.discover && new.allow.is_empty() && new.key_file.is_none() {
            return Err(Failure::mistake(
                "`discover on` needs `allow` or `key-file`, or anyone could join",
            ));
        }
        if let Some(seed) =
            new.seed.iter().find(|it| it.or_port(0).is_ipv4() != new.local.is_ipv4())
        {
            return Err(Failure::mistake(format!(
                "seed {seed} cannot be reached from {}; give one of the same IP version",
                new.local
            )));
        }
        // An MTU that was set with `ip` is no reason to refuse other changes.
        let asked = changes.iter().any(|(name, _)| name == "mtu" || name == "address");
        if asked && new.possible_addresses().count() < new.address.len() {
            return Err(Failure::mistake(format!(
                "mtu {} is too small for an IPv6 address; give at least {IPV6_MIN_MTU}",
                new.mtu
            )));
        }
        Ok(new)
    }

    /// The addresses that a device with this MTU can have.
    pub fn possible_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.address
            .iter()
            .copied()
            .filter(|net| net.addr().is_ipv4() || self.mtu as usize >= IPV6_MIN_MTU)
    }

    /// The first setting that differs in `new` and cannot change while the daemon runs.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let fixed = [
            ("local", self.local == new.local),
            ("port", self.port == new.port),
            ("fabric", self.fabric == new.fabric),
            ("queues", self.queues == new.queues),
            ("txring", self.txring == new.txring),
            ("rxring", self.rxring == new.rxring),
            ("cpus", self.cpus == new.cpus),
        ];
        fixed.into_iter().find_map(|(name, same)| (!same).then_some(name))
    }

    /// The size of all of the link's buffers.
    pub fn buffer_bytes(&self) -> u64 {
        let each = u64::from(SendBuffers::count(self.txring)) + u64::from(self.rxring);
        u64::from(self.queues) * each * BUFFER_SIZE as u64
    }

    /// Where the link listens.
    pub fn endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.local, self.port)
    }

    /// The state machine's share of them.
    pub fn config(&self) -> Config {
        Config {
            local: self.endpoint(),
            queues: self.queues,
            txring: self.txring,
            mtu: self.mtu,
            network_id: self.network_id,
            tos: self.tos,
            peer_timeout: Duration::from_secs(self.peer_timeout.into()),
            timeout_after_stall: Duration::from_secs(self.peer_timeout.into()),
        }
    }

    /// The changes that would make these settings.
    pub fn words(&self) -> Changes {
        match serde_json::to_value(self) {
            Ok(Value::Object(map)) => words(map),
            _ => Changes::new(),
        }
    }
}

impl TryFrom<Map<String, Value>> for Settings {
    type Error = Failure;

    fn try_from(map: Map<String, Value>) -> Result<Self, Failure> {
        Self::default().with(&words(map))
    }
}

fn words(map: Map<String, Value>) -> Changes {
    let word = |value| match value {
        Value::String(word) => word,
        Value::Bool(on) => if on { "on" } else { "off" }.into(),
        other => other.to_string(),
    };
    let each = map.into_iter().flat_map(|(name, value)| {
        let values = match value {
            Value::Array(values) => values,
            Value::Null => Vec::new(),
            one => vec![one],
        };
        values.into_iter().map(move |value| (name.clone(), word(value)))
    });
    each.collect()
}

/// A decimal number, or a hexadecimal one after `0x`.
fn number<T>(word: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: TryFrom<u64> + PartialOrd + std::fmt::Display,
{
    let value = word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16));
    let value = value.ok().and_then(|value| T::try_from(value).ok());
    let expected = || format!("a number from {} to {}", range.start(), range.end());
    value.filter(|value| range.contains(value)).ok_or_else(expected)
}

fn ring_size(word: &str) -> Result<u16, String> {
    let size = number(word, 2..=8192_u16).ok().filter(|size| size.is_power_of_two());
    size.ok_or_else(|| "a power of two from 2 to 8192".into())
}

fn choice(word: &str, choices: &[&str]) -> Result<String, String> {
    if choices.contains(&word) {
        Ok(word.into())
    } else {
        Err(format!("one of {}", choices.join(", ")))
    }
}

fn local(word: &str) -> Result<IpAddr, String> {
    let address = IpAddr::from_str(word).map_err(|_| "an IP address, with no prefix or port")?;
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.is_unicast_link_local() => {
            Err("an address that is not link-local".into())
        }
        any if !is_unicast(any) => {
            Err("one address of this host, as peers know the link by it".into())
        }
        address => Ok(address),
    }
}

fn switch(word: &str) -> Result<bool, String> {
    choice(word, &["on", "off"]).map(|word| word == "on")
}

fn unless_none<T>(word: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    (word != "none").then(|| parse(word)).transpose()
}

/// Adds to a list, which `none` empties.
fn add<T: PartialEq>(
    list: &mut Vec<T>,
    word: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    match unless_none(word, parse)? {
        Some(new) if list.contains(&new) => {}
        Some(_) if list.len() >= MAX_LIST => return Err(format!("at most {MAX_LIST} in all")),
        Some(new) => list.push(new),
        None => list.clear(),
    }
    Ok(())
}

fn address(word: &str) -> Result<IpNet, String> {
    let net = IpNet::from_str(word).ok().filter(|net| is_unicast(net.addr()));
    net.ok_or_else(|| "a host's address with its prefix length, like 10.9.0.1/24".into())
}

fn prefix(word: &str) -> Result<IpNet, String> {
    let net = IpNet::from_str(word).or_else(|_| IpAddr::from_str(word).map(IpNet::from));
    net.map(|net| net.trunc()).map_err(|_| "an address or a prefix, like 192.0.2.0/24".into())
}

fn seed(word: &str) -> Result<Endpoint, String> {
    let is_one_host = |it: SocketAddr| is_unicast(it.ip()) && it.port() != 0;
    let endpoint = Endpoint::from_str(word).ok().filter(|it| is_one_host(it.or_port(1)));
    endpoint.ok_or_else(|| "the endpoint of one host, like 192.0.2.2 or 192.0.2.2:4756".into())
}

fn file(word: &str) -> Result<PathBuf, String> {
    let path = std::path::absolute(word).ok().filter(|path| path.to_str().is_some());
    path.ok_or_else(|| "the path of a file".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(words: &str) -> Result<Settings, Failure> {
        let words: Vec<_> = words.split(' ').collect();
        let changes = words.chunks(2).map(|pair| (pair[0].into(), pair[1].into())).collect();
        Settings::default().changed(&changes)
    }

    #[test]
    fn every_setting_survives_being_saved() {
        let settings = set("local 2001:db8::1 port 9 fabric tcp address 10.0.0.1/8 \
            address fd00::1/64 mtu 1500 queues 7 txring 2 rxring 8192 offload off busy-poll 50 \
            tos 0x68 peer-timeout 9 network-id 4294967295 cpus 0-2,5 discover on seed [2001:db8::2]:9 \
            allow 2001:db8::/32 key-file /a log debug")
        .unwrap();
        assert_eq!((settings.tos, settings.address.len(), settings.offload), (104, 2, false));
        assert_eq!(settings.words().len(), SETTERS.len() + 1);
        let saved = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&saved).unwrap(), settings);
    }

    #[test]
    fn a_list_is_replaced_and_none_empties_it() {
        let old = set("local 192.0.2.1 address 10.0.0.1/8").unwrap();
        let with = |word: &str| old.with(&[("address".into(), word.into())]).unwrap().address;
        assert_eq!(with("10.1.0.1/16"), ["10.1.0.1/16".parse().unwrap()]);
        assert_eq!(with("none"), []);
    }

    #[test]
    fn a_bad_value_is_named_with_what_would_do() {
        for (words, hint) in [
            ("local 192.0.2.300", "an IP address"),
            ("local 192.0.2.1/24", "no prefix"),
            ("local 0.0.0.0", "one address of this host"),
            ("local fe80::1", "not link-local"),
            ("port 0", "from 1 to 65535"),
            ("tos 256", "from 0 to 255"),
            ("txring 100", "a power of two"),
            ("address 10.9.0.1", "prefix length"),
            ("cpus 3-1", "a list of CPUs"),
            ("seed 224.0.0.1", "one host"),
            ("local ::1 seed 192.0.2.2", "the same IP version"),
            ("local ::1 discover on", "needs `allow` or `key-file`"),
            ("offload of", "one of on, off"),
            ("mtu 1500", "`local` is missing"),
            ("local ::1 mtu 1000 address fd00::1/64", "at least 1280"),
        ] {
            let failure = set(words).unwrap_err();
            assert!(failure.status == 1 && failure.message.contains(hint), "{words}: {failure}");
        }
    }
}
