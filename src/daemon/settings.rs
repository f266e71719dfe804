//! A link's settings. Commands and saved state pass through the same checks.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Failure;
use crate::control::Config;

/// Settings by name, as they were typed.
pub type Changes = Vec<(String, String)>;

const LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];
const IPV6_MIN_MTU: u32 = 1280;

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
    pub tos: u8,
    pub peer_timeout: u32,
    pub network_id: u32,
    pub log: String,
}

/// A setter's error says what it expected.
type Setter = fn(&mut Settings, &str) -> Result<(), String>;

const SETTERS: [(&str, Setter); 14] = [
    ("local", |s, word| local(word).map(|value| s.local = value)),
    ("port", |s, word| number(word, 1..=u16::MAX).map(|value| s.port = value)),
    ("fabric", |s, word| choice(word, &["verbs", "tcp"]).map(|value| s.fabric = value)),
    ("address", |s, word| {
        address(word).map(|new| s.address.extend(new.filter(|it| !s.address.contains(it))))
    }),
    ("mtu", |s, word| number(word, 68..=65535).map(|value| s.mtu = value)),
    ("queues", |s, word| number(word, 1..=64).map(|value| s.queues = value)),
    ("txring", |s, word| ring_size(word).map(|value| s.txring = value)),
    ("rxring", |s, word| ring_size(word).map(|value| s.rxring = value)),
    ("offload", |s, word| choice(word, &["on", "off"]).map(|value| s.offload = value == "on")),
    ("busy-poll", |s, word| number(word, 0..=1_000_000).map(|value| s.busy_poll = value)),
    ("tos", |s, word| number(word, 0..=u8::MAX).map(|value| s.tos = value)),
    ("peer-timeout", |s, word| number(word, 1..=3600).map(|value| s.peer_timeout = value)),
    ("network-id", |s, word| number(word, 0..=u32::MAX).map(|value| s.network_id = value)),
    ("log", |s, word| choice(word, &LEVELS).map(|value| s.log = value)),
];

impl Default for Settings {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            local: Ipv4Addr::UNSPECIFIED.into(),
            port: 4755,
            fabric: "verbs".into(),
            address: Vec::new(),
            mtu: 65520,
            queues: u16::try_from(cores.min(4)).unwrap_or(1),
            txring: 128,
            rxring: 256,
            offload: true,
            busy_poll: 0,
            tos: 0,
            peer_timeout: 3,
            network_id: 0,
            log: "info".into(),
        }
    }
}

impl Settings {
    /// Whether there is a setting of this name.
    pub fn has(name: &str) -> bool {
        SETTERS.iter().any(|(known, _)| *known == name)
    }

    /// These settings with `changes` made. Addresses among those replace the list.
    pub fn with(&self, changes: &Changes) -> Result<Self, Failure> {
        let mut new = self.clone();
        if changes.iter().any(|(name, _)| name == "address") {
            new.address.clear();
        }
        for (name, word) in changes {
            let (_, set) = SETTERS.iter().find(|(known, _)| known == name).ok_or_else(|| {
                Failure::mistake(format!("{name:?} is not a setting; see `ibtun help`"))
            })?;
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
        self.address.iter().copied().filter(|net| net.addr().is_ipv4() || self.mtu >= IPV6_MIN_MTU)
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
        ];
        fixed.into_iter().find_map(|(name, same)| (!same).then_some(name))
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
        let values = if let Value::Array(values) = value { values } else { vec![value] };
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
        any if any.is_unspecified() || any.is_multicast() || any == Ipv4Addr::BROADCAST => {
            Err("one address of this host, as peers know the link by it".into())
        }
        address => Ok(address),
    }
}

fn address(word: &str) -> Result<Option<IpNet>, String> {
    if word == "none" {
        return Ok(None);
    }
    let net = IpNet::from_str(word).ok();
    let net = net.filter(|net| !net.addr().is_unspecified() && !net.addr().is_multicast());
    net.map(Some).ok_or_else(|| "a host's address with its prefix length, like 10.9.0.1/24".into())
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
            tos 0x68 peer-timeout 9 network-id 4294967295 log debug")
        .unwrap();
        assert_eq!((settings.tos, settings.address.len(), settings.offload), (104, 2, false));
        assert_eq!(settings.words().len(), SETTERS.len() + 1);
        let saved = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&saved).unwrap(), settings);
    }

    #[test]
    fn a_list_is_replaced_and_none_empties_it() {
        let old = set("local 192.0.2.1 address 10.0.0.1/8").unwrap();
        let with = |word: &str| old.with(&vec![("address".into(), word.into())]).unwrap().address;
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
            ("offload of", "one of on, off"),
            ("mtu 1500", "`local` is missing"),
            ("local ::1 mtu 1000 address fd00::1/64", "at least 1280"),
        ] {
            let failure = set(words).unwrap_err();
            assert!(failure.status == 1 && failure.message.contains(hint), "{words}: {failure}");
        }
    }
}
