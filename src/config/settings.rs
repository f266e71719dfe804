//! A link's settings, and the checks that commands, config files and saved state all pass.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Endpoint, FabricChoice, LogLevel, values};
use crate::control::Config;
use crate::netdev::{LinkInfo, Local};
use crate::packet::{IPV6_MIN_MTU, MacAddress, Mode};
use crate::rail::{MAX_RAILS, Plan, RailId, Receive, ReceiveChoice, Sizes};
use crate::util::failure::Failure;
use crate::wire::{Encryption, Key};
use crate::worker::Cpus;
use crate::worker::{BusyPoll, SendBuffers};

/// Settings by name, as they were typed.
pub type Changes = Vec<(String, String)>;

/// Where a path drops large packets without a word, TCP tries smaller ones after three seconds or
/// more, if `tcp_mtu_probing` lets it. A connection that is given up before then never gets through.
const TCP_MTU_PROBING: Duration = Duration::from_secs(15);

const DEFAULT_MTU: u32 = 65520;
/// A bridge drops a frame that is too large for one of its ports, and sends no error. So the default in
/// Ethernet mode is the MTU that VMs and containers have by default.
const DEFAULT_ETHERNET_MTU: u32 = 1500;
/// A TAP device counts its header against the 65,535 bytes.
const MAX_ETHERNET_MTU: u32 = 65521;

const NAMES: [&str; 28] = [
    "local",
    "standby",
    "port",
    "fabric",
    "mode",
    "adopt",
    "mac",
    "address",
    "subnet",
    "mtu",
    "queues",
    "txring",
    "rxring",
    "receive",
    "offload",
    "merge-udp",
    "busy-poll",
    "cpus",
    "tos",
    "peer-timeout",
    "network-id",
    "discover",
    "seed",
    "peer",
    "allow",
    "key-file",
    "encrypt",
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
#[expect(clippy::struct_excessive_bools, reason = "each is an independent setting")]
pub struct Settings {
    pub local: Vec<Local>,
    pub standby: Vec<Local>,
    pub port: u16,
    pub fabric: FabricChoice,
    pub mode: Mode,
    pub adopt: bool,
    pub mac: Option<MacAddress>,
    pub address: Vec<IpNet>,
    pub subnet: Vec<IpNet>,
    pub mtu: u32,
    /// `None` until a daemon has chosen.
    pub queues: Option<u16>,
    pub txring: u16,
    pub rxring: u16,
    pub receive: ReceiveChoice,
    pub offload: bool,
    pub merge_udp: bool,
    pub busy_poll: BusyPoll,
    pub cpus: Option<Cpus>,
    pub tos: u8,
    pub peer_timeout: u32,
    pub network_id: u32,
    pub discover: bool,
    pub seed: Vec<Endpoint>,
    pub peer: Vec<Endpoint>,
    pub allow: Vec<IpNet>,
    pub key_file: Option<PathBuf>,
    /// `None` unless it was given. [`Self::encryption`] fills in the default.
    pub encrypt: Option<Encryption>,
    pub log: LogLevel,
}

/// Scripts rely on the type of each JSON key. So `local` is always one value, and `locals` has all
/// if there are more. `busy-poll` is always a number, and `auto` is a 0 with `busy-poll-auto`.
/// `encrypt` is always the value in force, and `encrypt-default` says that none was given.
impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = self.by_name();
        map.insert("local".into(), self.local.first().map(Local::to_string).into());
        if self.local.len() > 1 {
            map.insert("locals".into(), self.local.iter().map(Local::to_string).collect());
        }
        map.insert("busy-poll".into(), self.busy_poll.microseconds().into());
        map.insert("busy-poll-auto".into(), (self.busy_poll == BusyPoll::Auto).into());
        map.insert("encrypt".into(), serde_json::json!(self.encryption()));
        map.insert("encrypt-default".into(), self.encrypt.is_none().into());
        map.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut map = Map::deserialize(deserializer)?;
        let first = map.shift_remove("local").filter(|first| !first.is_null());
        let all = map.shift_remove("locals").unwrap_or_else(|| first.into_iter().collect());
        map.insert("local".into(), all);
        if map.shift_remove("busy-poll-auto") == Some(true.into()) {
            map.shift_remove("busy-poll");
        }
        if map.shift_remove("encrypt-default") == Some(true.into()) {
            map.shift_remove("encrypt");
        }
        let settings = Self::deserialize(map).map_err(serde::de::Error::custom)?;
        settings.check_ranges().map_err(serde::de::Error::custom)?;
        Ok(settings)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            local: Vec::new(),
            standby: Vec::new(),
            port: 4755,
            fabric: FabricChoice::Verbs,
            mode: Mode::Ip,
            adopt: false,
            mac: None,
            address: Vec::new(),
            subnet: Vec::new(),
            mtu: DEFAULT_MTU,
            queues: None,
            txring: 128,
            rxring: 256,
            receive: ReceiveChoice::Auto,
            offload: true,
            merge_udp: false,
            busy_poll: BusyPoll::Auto,
            cpus: None,
            tos: 0,
            peer_timeout: 3,
            network_id: 0,
            discover: false,
            seed: Vec::new(),
            peer: Vec::new(),
            allow: Vec::new(),
            key_file: None,
            encrypt: None,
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
        matches!(name, "local" | "standby" | "address" | "subnet" | "seed" | "peer" | "allow")
    }

    /// Changes one, or adds to it if it is a list. The error says what would have been valid.
    fn set(&mut self, name: &str, word: &str) -> Result<(), String> {
        match name {
            "local" => values::add(&mut self.local, word, str::parse)?,
            "standby" => values::add(&mut self.standby, word, str::parse)?,
            "port" => self.port = values::number(word, 1..=u16::MAX)?,
            "fabric" => self.fabric = values::fabric(word)?,
            "mode" => self.mode = values::mode(word)?,
            "adopt" => self.adopt = values::switch(word)?,
            "mac" => self.mac = values::optional(word, str::parse)?,
            "address" => values::add(&mut self.address, word, values::address)?,
            "subnet" => values::add(&mut self.subnet, word, values::subnet)?,
            "mtu" => self.mtu = values::number(word, 68..=65535)?,
            "queues" => self.queues = Some(values::number(word, 1..=64)?),
            "txring" => self.txring = values::ring_size(word)?,
            "rxring" => self.rxring = values::ring_size(word)?,
            "receive" => self.receive = values::receive(word)?,
            "offload" => self.offload = values::switch(word)?,
            "merge-udp" => self.merge_udp = values::switch(word)?,
            "busy-poll" => self.busy_poll = values::busy_poll(word)?,
            "cpus" => self.cpus = values::optional(word, |word| Ok(word.parse::<Cpus>()?))?,
            "tos" => self.tos = values::number(word, 0..=u8::MAX)?,
            "peer-timeout" => self.peer_timeout = values::number(word, 1..=3600)?,
            "network-id" => self.network_id = values::number(word, 0..=u32::MAX)?,
            "discover" => self.discover = values::switch(word)?,
            "seed" => values::add(&mut self.seed, word, values::endpoint)?,
            "peer" => values::add(&mut self.peer, word, values::endpoint)?,
            "allow" => values::add(&mut self.allow, word, values::prefix)?,
            "key-file" => self.key_file = values::optional(word, values::file)?,
            "encrypt" => self.encrypt = Some(values::encryption(word)?),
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
        if new.mode != self.mode && changes.iter().all(|(name, _)| name != "mtu") {
            new.mtu = new.default_mtu();
        }
        Ok(new)
    }

    /// The MTU of a link that was given none. For an adopted device, [`Self::fit_to`] then replaces it.
    pub(super) fn default_mtu(&self) -> u32 {
        if self.mode == Mode::Ethernet && !self.adopt { DEFAULT_ETHERNET_MTU } else { DEFAULT_MTU }
    }

    /// The `encrypt` setting, which by default is on for a link that has a key.
    pub fn encryption(&self) -> Encryption {
        let default = if self.key_file.is_some() { Encryption::On } else { Encryption::Off };
        self.encrypt.unwrap_or(default)
    }

    /// What the link asks of its peers while it has these keys. The line `none` admits peers that have
    /// no key and so cannot encrypt. Only an `encrypt on` that was given overrides that.
    pub fn encryption_with(&self, keys: &[Option<Key>]) -> Encryption {
        match self.encrypt {
            None if keys.contains(&None) => Encryption::Prefer,
            _ => self.encryption(),
        }
    }

    /// The same for a link that is to run, so it is checked as a whole too.
    pub fn changed(&self, changes: &Changes) -> Result<Self, SettingError> {
        let new = self.with(changes)?;
        new.check()?;
        // An MTU that was set with `ip` is no reason to refuse other changes.
        if changes.iter().any(|(name, _)| ["mtu", "address", "subnet"].contains(&name.as_str())) {
            new.check_mtu()?;
        }
        Ok(new)
    }

    /// Checks what only the settings as a whole can show.
    pub(super) fn check(&self) -> Result<(), SettingError> {
        let Some(local) = self.local.first() else {
            let message = "`local` is missing; give this host's underlay address";
            return Err(SettingError::new("local", message));
        };
        if self.locals().count() * self.fabric.kinds().len() > MAX_RAILS {
            let message = format!(
                "`local` and `standby` may have {MAX_RAILS} values in all, or half as many with \
                 `fabric auto`, which gives each address two rails"
            );
            return Err(SettingError::new("local", message));
        }
        if self.locals().filter_map(Local::is_ipv6).any(|is_ipv6| is_ipv6 != self.is_ipv6()) {
            let message = "`local` and `standby` mix IPv4 and IPv6; give them one IP version";
            return Err(SettingError::new("local", message));
        }
        if self.mac.is_some() && self.mode != Mode::Ethernet {
            return Err(SettingError::new("mac", "`mac` needs `mode ethernet`"));
        }
        if self.discover && self.allow.is_empty() && self.key_file.is_none() {
            let message = "`discover on` needs `allow` or `key-file`, or anyone could join";
            return Err(SettingError::new("discover", message));
        }
        if self.encryption() != Encryption::Off && self.key_file.is_none() {
            let message = "`encrypt` needs `key-file`; `ibtun genkey` makes a secret for one";
            return Err(SettingError::new("encrypt", message));
        }
        let is_foreign =
            |it: &&Endpoint| it.address().is_some_and(|it| it.is_ipv6() != self.is_ipv6());
        for (name, endpoints) in [("seed", &self.seed), ("peer", &self.peer)] {
            if let Some(other) = endpoints.iter().find(is_foreign) {
                let message = format!(
                    "{name} {other} cannot be reached from {local}; give one of the same IP version"
                );
                return Err(SettingError::new(name, message));
            }
        }
        Ok(())
    }

    pub(super) fn check_mtu(&self) -> Result<(), SettingError> {
        if self.mode == Mode::Ethernet && self.mtu > MAX_ETHERNET_MTU {
            let message = format!("`mode ethernet` allows an mtu of up to {MAX_ETHERNET_MTU}");
            return Err(SettingError::new("mtu", message));
        }
        if self.networks().all(|net| self.can_have(net)) {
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
            ("queues", self.queues.unwrap_or(1).into()),
            ("txring", self.txring.into()),
            ("rxring", self.rxring.into()),
            ("busy-poll", self.busy_poll.microseconds()),
            ("peer-timeout", self.peer_timeout),
        ];
        let mut trial = Self::default();
        numbers.iter().try_for_each(|(name, number)| trial.change(name, &number.to_string()))
    }

    /// The networks inside the link: its `address`es and its `subnet`s.
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.address.iter().chain(&self.subnet).copied()
    }

    /// Whether a device with this MTU can have an address.
    pub fn can_have(&self, address: IpNet) -> bool {
        address.addr().is_ipv4() || self.mtu as usize >= IPV6_MIN_MTU
    }

    /// Refuses `new` settings that need another device.
    pub fn check_same_device(&self, new: &Self) -> Result<(), Failure> {
        let fixed = [("mode", self.mode == new.mode), ("adopt", self.adopt == new.adopt)];
        fixed.into_iter().find(|(_, is_same)| !is_same).map_or(Ok(()), |(name, _)| {
            Err(Failure::refused(format!(
                "`{name}` cannot change; delete the link and add it again"
            )))
        })
    }

    /// With `adopt on`, takes the defaults of `mtu` and `queues` from the device, and checks that it fits.
    pub fn fit_to(&mut self, LinkInfo { name, mtu, tun, .. }: &LinkInfo) -> Result<(), Failure> {
        if !self.adopt {
            return Ok(());
        }
        let mistake = |why: String| Err(Failure::mistake(format!("cannot adopt {name}, {why}")));
        let Some(kind) = tun else { return mistake("which is no TUN or TAP device".into()) };
        if kind.mode != self.mode {
            return mistake(format!("whose kind needs `mode {}`", kind.mode));
        }
        if !kind.is_multi_queue && *self.queues.get_or_insert(1) != 1 {
            return mistake(
                "which has one queue; give `queues 1`, or make it with `multi_queue`".into(),
            );
        }
        if self.mtu == DEFAULT_MTU {
            self.mtu = *mtu;
        }
        Ok(())
    }

    /// The first setting that differs in `new` and cannot change while the daemon runs.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let fixed = [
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

    /// The values of `local`, and then those of `standby`.
    pub fn locals(&self) -> impl Iterator<Item = &Local> {
        self.local.iter().chain(&self.standby)
    }

    fn is_ipv6(&self) -> bool {
        self.locals().find_map(Local::is_ipv6).unwrap_or(false)
    }

    /// How many workers there are, unless a daemon has yet to find more rails than that.
    pub fn queue_count(&self) -> u16 {
        self.queues.unwrap_or_else(|| default_queues(self.local.len()))
    }

    /// Makes the default of `queues` definite, for `local` values that stand for so many addresses.
    pub fn choose_queues(&mut self, addresses: usize) {
        self.queues.get_or_insert(default_queues(addresses.max(self.local.len())));
    }

    /// The size of all of the link's buffers, unless `receive auto` turns out to mean `own`.
    pub fn buffer_bytes(&self) -> u64 {
        let is_own = self.fabric != FabricChoice::Tcp && self.receive == ReceiveChoice::Own;
        self.bytes(if is_own { Receive::Own } else { Receive::Shared }, 1)
    }

    /// How much of the locked-memory limit it takes with receive queues of this form. That counts the
    /// transmit buffers once for each rail.
    pub fn locked_bytes_with(&self, receive: Receive) -> u64 {
        self.bytes(receive, self.rail_count())
    }

    fn rail_count(&self) -> u16 {
        u16::try_from(self.locals().count().max(1)).unwrap_or(u16::MAX)
    }

    fn bytes(&self, receive: Receive, transmit_copies: u16) -> u64 {
        let (rails, queues) = (self.rail_count(), self.queue_count());
        let sizes = Sizes::on_one_of(rails, queues, receive, self.rxring);
        let transmit = sizes.bytes(SendBuffers::count(self.txring)) - sizes.bytes(0);
        u64::from(queues)
            * (u64::from(transmit_copies) * transmit + u64::from(rails) * sizes.bytes(0))
    }

    /// A plan that makes no queue, for asking an adapter whether it can serve these settings with
    /// buffers of at most so many bytes in all.
    pub fn trial_plan(&self, max_bytes: u64) -> Plan {
        let Self { txring, rxring, receive, .. } = *self;
        let (sends, max_bytes) =
            (SendBuffers::count(txring), max_bytes / u64::from(self.queue_count()));
        let (rail, transmit) = (RailId::default(), Vec::new());
        Plan { rail, rails: 1, transmit, sends, txring, rxring, receive, max_bytes }
    }

    /// Where the link listens first. If its address was not given as one, this has a wildcard.
    pub fn endpoint(&self) -> SocketAddr {
        let any = if self.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        };
        SocketAddr::new(self.local.first().and_then(Local::address).unwrap_or(any), self.port)
    }

    /// The MAC address of a link whose first `local` stands for this address. An adopted device keeps
    /// its own, unless another is given.
    pub fn mac_address(&self, first: Option<IpAddr>) -> Option<MacAddress> {
        let derive = |first| MacAddress::derive(&SocketAddr::new(first, self.port).to_string());
        let given = || self.local.first()?.address();
        self.mac
            .or(first.or_else(given).filter(|_| !self.adopt).map(derive))
            .filter(|_| self.mode == Mode::Ethernet)
    }

    /// Whether it listens at an endpoint, as far as the settings tell.
    pub fn has_endpoint(&self, endpoint: SocketAddr) -> bool {
        endpoint.port() == self.port && self.locals().any(|it| it.address() == Some(endpoint.ip()))
    }

    /// How long a ping may take. It ends before a client of the control socket gives up.
    pub fn ping_timeout(&self) -> Duration {
        Duration::from_secs(self.peer_timeout.min(8).into())
    }

    /// The state machine's share of them.
    pub fn config(&self) -> Config {
        let peer_timeout = Duration::from_secs(self.peer_timeout.into());
        Config {
            local: self.endpoint(),
            mode: self.mode,
            queues: self.queue_count(),
            txring: self.txring,
            mtu: self.mtu,
            network_id: self.network_id,
            tos: self.tos,
            peer_timeout,
            timeout_after_stall: TCP_MTU_PROBING,
        }
    }

    /// Each setting under its name, with a list for one that may repeat.
    pub(super) fn by_name(&self) -> Map<String, Value> {
        match Self::serialize(self, serde_json::value::Serializer) {
            Ok(Value::Object(map)) => map,
            _ => Map::new(),
        }
    }

    /// The changes that would make these settings, for showing them.
    pub fn words(&self) -> Changes {
        let mut words = Changes::new();
        for (name, value) in (Self { encrypt: Some(self.encryption()), ..self.clone() }).by_name() {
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

/// As many as there are cores, up to four, but at least one for each rail.
fn default_queues(rails: usize) -> u16 {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    u16::try_from(CORES.min(4).max(rails.min(MAX_RAILS))).unwrap_or(1)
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
        let settings = set("local 2001:db8::1 local eth1 standby 2001:db8:1::/48 port 9 fabric tcp address 10.0.0.1/8 \
            address fd00::1/64 mtu 1500 queues 7 txring 2 rxring 8192 receive own offload off busy-poll 50 \
            tos 0x68 peer-timeout 9 network-id 4294967295 cpus 0-2,5 discover on seed [2001:db8::2]:9 \
            allow 2001:db8::/32 key-file /a log debug mode ethernet mac 2:0:0:0:0:1 \
            subnet 10.1.0.0/16 peer node1 adopt on encrypt prefer")
        .unwrap();
        assert_eq!((settings.tos, settings.address.len(), settings.offload), (104, 2, false));
        assert_eq!(settings.words().len(), NAMES.len() + 2);
        let saved = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&saved).unwrap(), settings);
    }

    #[test]
    fn json_has_the_first_local_on_its_own_and_there_is_a_queue_for_each() {
        let many = |count, rest| {
            let locals: Vec<_> = (1..=count).map(|n| format!("local 192.0.2.{n}")).collect();
            set(&format!("{} {rest}", locals.join(" ")))
        };
        let json = serde_json::json!(many(2, "port 1").unwrap());
        assert_eq!(
            (&json["local"], &json["locals"][1]),
            (&"192.0.2.1".into(), &"192.0.2.2".into())
        );
        assert_eq!(many(16, "port 1").unwrap().queue_count(), 16);
        assert!(many(17, "port 1").is_err() && many(9, "fabric auto").is_err());
    }

    #[test]
    fn busy_poll_is_a_number_in_json_and_zero_is_not_auto() {
        for (word, is_auto) in [("auto", true), ("0", false)] {
            let settings = set(&format!("local ::1 busy-poll {word}")).unwrap();
            let json = serde_json::json!(settings);
            assert!(json["busy-poll"] == 0 && json["busy-poll-auto"] == is_auto);
            assert!(settings.words().contains(&("busy-poll".into(), word.into())));
            assert_eq!(serde_json::from_value::<Settings>(json).unwrap(), settings);

            let saved = serde_json::json!(crate::config::Saved::new(settings.clone()));
            assert_eq!(
                serde_json::from_value::<Settings>(saved["settings"].clone()).unwrap(),
                settings
            );
        }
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
            ("local 192.0.2.1:4755", "with no port"),
            ("local 192.0.2.1 standby 2001:db8::/32", "one IP version"),
            ("port 0", "from 1 to 65535"),
            ("tos 256", "from 0 to 255"),
            ("txring 100", "a power of two"),
            ("address 10.9.0.1", "prefix length"),
            ("cpus 3-1", "a list of CPUs"),
            ("seed 224.0.0.1", "one host"),
            ("local ::1 seed 192.0.2.2", "the same IP version"),
            ("local ::1 discover on", "needs `allow` or `key-file`"),
            ("local ::1 encrypt on", "needs `key-file`"),
            ("local ::1 mac 2:0:0:0:0:1", "needs `mode ethernet`"),
            ("local ::1 mode ethernet mtu 65522", "up to 65521"),
            ("subnet 10.9.0.1/24", "10.9.0.0/24"),
            ("local ::1 peer 192.0.2.2", "the same IP version"),
            ("offload of", "one of on, off"),
            ("mtu 1500", "`local` is missing"),
            ("local ::1 mtu 1000 address fd00::1/64", "at least 1280"),
        ] {
            let failure = set(words).unwrap_err();
            assert!(failure.status == 1 && failure.message.contains(hint), "{words}: {failure}");
        }
    }
}
