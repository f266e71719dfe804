//! A link's settings, and the checks that commands, config files and saved state all pass.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Endpoint, FabricKind, LogLevel, values};
use crate::control::Config;
use crate::datapath::SendBuffers;
use crate::engine::Cpus;
use crate::fabric::{Plan, Receive, ReceiveChoice, Sizes};
use crate::failure::Failure;
use crate::packet::IPV6_MIN_MTU;

/// Settings by name, as they were typed.
pub type Changes = Vec<(String, String)>;

/// Where a path drops large packets without a word, TCP tries smaller ones after three seconds or
/// more, if `tcp_mtu_probing` lets it. A connection that is given up before then never gets through.
const TCP_MTU_PROBING: Duration = Duration::from_secs(15);

const NAMES: [&str; 20] = [
    "local",
    "port",
    "fabric",
    "address",
    "mtu",
    "queues",
    "txring",
    "rxring",
    "receive",
    "offload",
    "busy-poll",
    "cpus",
    "tos",
    "peer-timeout",
    "network-id",
    "discover",
    "seed",
    "allow",
    "key-file",
    "log",
];

/// What is wrong with one setting.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SettingError {
    /// Its name.
    pub name: String,
    message: String,
}

impl SettingError {
    fn new(name: &str, message: impl Into<String>) -> Self {
        Self { name: name.into(), message: message.into() }
    }
}

impl From<SettingError> for Failure {
    fn from(error: SettingError) -> Self {
        Self::mistake(error)
    }
}

/// Every setting of a link, checked. The command reference describes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default, deny_unknown_fields, remote = "Self")]
#[expect(missing_docs, reason = "the command reference has them")]
pub struct Settings {
    pub local: IpAddr,
    pub port: u16,
    pub fabric: FabricKind,
    pub address: Vec<IpNet>,
    pub mtu: u32,
    pub queues: u16,
    pub txring: u16,
    pub rxring: u16,
    pub receive: ReceiveChoice,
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
    pub log: LogLevel,
}

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let settings = Self::deserialize(deserializer)?;
        settings.check_ranges().map_err(serde::de::Error::custom)?;
        Ok(settings)
    }
}

impl Default for Settings {
    fn default() -> Self {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        Self {
            local: Ipv4Addr::UNSPECIFIED.into(),
            port: 4755,
            fabric: FabricKind::Verbs,
            address: Vec::new(),
            mtu: 65520,
            queues: u16::try_from(CORES.min(4)).unwrap_or(1),
            txring: 128,
            rxring: 256,
            receive: ReceiveChoice::Auto,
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
            log: LogLevel::Info,
        }
    }
}

impl Settings {
    /// The name of each.
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        NAMES.into_iter()
    }

    /// Whether there is a setting of this name.
    pub fn has(name: &str) -> bool {
        NAMES.contains(&name)
    }

    /// Whether it may repeat.
    pub fn is_list(name: &str) -> bool {
        matches!(name, "address" | "seed" | "allow")
    }

    /// Changes one, or adds to it if it is a list. The error says what would have been valid.
    fn set(&mut self, name: &str, word: &str) -> Result<(), String> {
        match name {
            "local" => self.local = values::local(word)?,
            "port" => self.port = values::number(word, 1..=u16::MAX)?,
            "fabric" => self.fabric = values::fabric(word)?,
            "address" => values::add(&mut self.address, word, values::address)?,
            "mtu" => self.mtu = values::number(word, 68..=65535)?,
            "queues" => self.queues = values::number(word, 1..=64)?,
            "txring" => self.txring = values::ring_size(word)?,
            "rxring" => self.rxring = values::ring_size(word)?,
            "receive" => self.receive = values::receive(word)?,
            "offload" => self.offload = values::switch(word)?,
            "busy-poll" => self.busy_poll = values::number(word, 0..=1_000_000)?,
            "cpus" => self.cpus = values::optional(word, |word| Ok(word.parse::<Cpus>()?))?,
            "tos" => self.tos = values::number(word, 0..=u8::MAX)?,
            "peer-timeout" => self.peer_timeout = values::number(word, 1..=3600)?,
            "network-id" => self.network_id = values::number(word, 0..=u32::MAX)?,
            "discover" => self.discover = values::switch(word)?,
            "seed" => values::add(&mut self.seed, word, values::seed)?,
            "allow" => values::add(&mut self.allow, word, values::prefix)?,
            "key-file" => self.key_file = values::optional(word, values::file)?,
            "log" => self.log = values::log_level(word)?,
            _ => return Err("the name of a setting".into()),
        }
        Ok(())
    }

    /// Changes one setting, or adds to it if it is a list.
    pub fn change(&mut self, name: &str, word: &str) -> Result<(), SettingError> {
        if !Self::has(name) {
            return Err(SettingError::new(
                name,
                Failure::unknown(name, "a setting", NAMES).message,
            ));
        }
        self.set(name, word).map_err(|expected| {
            SettingError::new(name, format!("{name} {word:?} is not valid; give {expected}"))
        })
    }

    /// These settings with `changes` made. A list that is among those is replaced.
    pub fn with(&self, changes: &[(String, String)]) -> Result<Self, SettingError> {
        let mut new = self.clone();
        for (name, _) in changes.iter().filter(|(name, _)| Self::is_list(name)) {
            new.change(name, "none")?;
        }
        for (name, word) in changes {
            new.change(name, word)?;
        }
        Ok(new)
    }

    /// The same for a link that is to run, so it is checked as a whole too.
    pub fn changed(&self, changes: &Changes) -> Result<Self, SettingError> {
        let new = self.with(changes)?;
        new.check()?;
        // An MTU that was set with `ip` is no reason to refuse other changes.
        if changes.iter().any(|(name, _)| name == "mtu" || name == "address") {
            new.check_mtu()?;
        }
        Ok(new)
    }

    /// Checks what only the settings as a whole can show.
    pub(super) fn check(&self) -> Result<(), SettingError> {
        let local = self.local;
        if local.is_unspecified() {
            let message = "`local` is missing; give this host's underlay address";
            return Err(SettingError::new("local", message));
        }
        if self.discover && self.allow.is_empty() && self.key_file.is_none() {
            let message = "`discover on` needs `allow` or `key-file`, or anyone could join";
            return Err(SettingError::new("discover", message));
        }
        match self.seed.iter().find(|seed| seed.or_port(0).is_ipv4() != local.is_ipv4()) {
            Some(seed) => Err(SettingError::new(
                "seed",
                format!(
                    "seed {seed} cannot be reached from {local}; give one of the same IP version"
                ),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check_mtu(&self) -> Result<(), SettingError> {
        if self.possible_addresses().count() == self.address.len() {
            return Ok(());
        }
        let mtu = self.mtu;
        let message =
            format!("mtu {mtu} is too small for an IPv6 address; give at least {IPV6_MIN_MTU}");
        Err(SettingError::new("mtu", message))
    }

    /// Checks the numbers whose types hold more than is allowed.
    fn check_ranges(&self) -> Result<(), SettingError> {
        let numbers = [
            ("port", self.port.into()),
            ("mtu", self.mtu),
            ("queues", self.queues.into()),
            ("txring", self.txring.into()),
            ("rxring", self.rxring.into()),
            ("busy-poll", self.busy_poll),
            ("peer-timeout", self.peer_timeout),
        ];
        let mut trial = Self::default();
        numbers.iter().try_for_each(|(name, number)| trial.change(name, &number.to_string()))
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
            ("receive", self.receive == new.receive),
            ("cpus", self.cpus == new.cpus),
        ];
        fixed.into_iter().find_map(|(name, same)| (!same).then_some(name))
    }

    /// The size of all of the link's buffers, unless `receive auto` turns out to mean `own`.
    pub fn buffer_bytes(&self) -> u64 {
        let is_own = self.fabric == FabricKind::Verbs && self.receive == ReceiveChoice::Own;
        self.buffer_bytes_with(if is_own { Receive::Own } else { Receive::Shared })
    }

    /// The same with receive queues of this form.
    pub fn buffer_bytes_with(&self, receive: Receive) -> u64 {
        let each = Sizes::new(receive, self.rxring).bytes(SendBuffers::count(self.txring));
        u64::from(self.queues) * each
    }

    /// A plan that makes no queue, for asking an adapter whether it can serve these settings with
    /// buffers of at most so many bytes in all.
    pub fn trial_plan(&self, max_bytes: u64) -> Plan {
        let Self { txring, rxring, receive, .. } = *self;
        let (sends, max_bytes) = (SendBuffers::count(txring), max_bytes / u64::from(self.queues));
        Plan { transmit: Vec::new(), sends, txring, rxring, receive, max_bytes }
    }

    /// Where the link listens.
    pub fn endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.local, self.port)
    }

    /// The state machine's share of them.
    pub fn config(&self) -> Config {
        let peer_timeout = Duration::from_secs(self.peer_timeout.into());
        Config {
            local: self.endpoint(),
            queues: self.queues,
            txring: self.txring,
            mtu: self.mtu,
            network_id: self.network_id,
            tos: self.tos,
            peer_timeout,
            timeout_after_stall: match self.fabric {
                FabricKind::Tcp => peer_timeout.max(TCP_MTU_PROBING),
                FabricKind::Verbs => peer_timeout,
            },
        }
    }

    /// The changes that would make these settings, for showing them.
    pub fn words(&self) -> Changes {
        use serde_json::Value;

        let Ok(Value::Object(map)) = serde_json::to_value(self) else { return Changes::new() };
        let mut words = Changes::new();
        for (name, value) in map {
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            for value in values {
                let word = match value {
                    Value::Null => continue,
                    Value::String(word) => word,
                    Value::Bool(on) => if on { "on" } else { "off" }.into(),
                    number => number.to_string(),
                };
                words.push((name.clone(), word));
            }
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(words: &str) -> Result<Settings, Failure> {
        let words: Vec<_> = words.split(' ').collect();
        let changes = words.chunks(2).map(|pair| (pair[0].into(), pair[1].into())).collect();
        Ok(Settings::default().changed(&changes)?)
    }

    #[test]
    fn every_setting_survives_being_saved() {
        let settings = set("local 2001:db8::1 port 9 fabric tcp address 10.0.0.1/8 \
            address fd00::1/64 mtu 1500 queues 7 txring 2 rxring 8192 receive own offload off busy-poll 50 \
            tos 0x68 peer-timeout 9 network-id 4294967295 cpus 0-2,5 discover on seed [2001:db8::2]:9 \
            allow 2001:db8::/32 key-file /a log debug")
        .unwrap();
        assert_eq!((settings.tos, settings.address.len(), settings.offload), (104, 2, false));
        assert_eq!(settings.words().len(), NAMES.len() + 1);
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
