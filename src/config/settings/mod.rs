//! A link's settings, and the checks that commands, config files and saved state all pass through.
//!
//! Each setting is declared once, in `table.rs`.

mod declaration;
mod derived;
mod json;
mod table;
mod values;

pub use declaration::{Mutability, Setting};
pub use table::Settings;
use values::Input;
pub use values::{Encryption, FabricChoice, LogLevel, MAX_LIST};

use crate::netdev::{LinkInfo, Local};
use crate::packet::{IPV6_MIN_MTU, Mode};
use crate::rail::MAX_RAILS;
use crate::util::error::Failure;

/// Pairs of a setting's name and a value, as they were typed. They cross the control socket in this
/// form, so that a daemon of any release parses them by its own rules.
pub type Changes = Vec<(String, String)>;

const DEFAULT_MTU: u32 = 65520;
/// A bridge silently drops a frame that is too large for one of its ports. So the default in Ethernet
/// mode is the MTU that VMs and containers have by default.
const DEFAULT_ETHERNET_MTU: u32 = 1500;
/// A TAP device counts the Ethernet header against the limit of 65,535 bytes.
const MAX_ETHERNET_MTU: u32 = 65521;

/// An error that concerns one setting.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SettingError {
    /// The setting's name, by which the error is traced to a line of the config file.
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

impl Settings {
    /// The names of all settings.
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        Setting::all().map(|setting| -> &'a str { setting.name })
    }

    /// Whether a setting with this name exists.
    pub fn has(name: &str) -> bool {
        Setting::named(name).is_some()
    }

    /// Whether the setting with this name may be given several times.
    pub fn is_list(name: &str) -> bool {
        Setting::named(name).is_some_and(|setting| setting.is_list)
    }

    /// Changes one setting, or appends to it if it is a list.
    pub fn change(&mut self, name: &str, word: &str) -> Result<(), SettingError> {
        let Some(setting) = Setting::named(name) else {
            let unknown = Failure::unknown(name, "a setting", Self::names());
            return Err(SettingError::new(name, unknown.message));
        };
        (setting.assign)(self, Input { word, syntax: setting.syntax }).map_err(|expected| {
            SettingError::new(name, format!("{name} {word:?} is not valid; give {expected}"))
        })
    }

    /// Returns a copy with `changes` applied. A list that they name is replaced, not extended. Only the
    /// single values are checked.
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

    /// The MTU of a link for which none was given. For an adopted device, [`Self::fit_to`] later
    /// replaces it.
    pub(super) fn default_mtu(&self) -> u32 {
        if self.mode == Mode::Ethernet && !self.adopt { DEFAULT_ETHERNET_MTU } else { DEFAULT_MTU }
    }

    /// Like [`Self::with`], but also checks that a link can run with the resulting settings.
    pub fn changed(&self, changes: &Changes) -> Result<Self, SettingError> {
        let new = self.with(changes)?;
        new.check()?;
        // The MTU may have been set with `ip`. That must not make unrelated changes fail.
        if changes.iter().any(|(name, _)| ["mtu", "address", "subnet"].contains(&name.as_str())) {
            new.check_mtu()?;
        }
        Ok(new)
    }

    /// Checks the rules that involve several settings.
    pub(super) fn check(&self) -> Result<(), SettingError> {
        let Some(local) = self.local.first() else {
            let message = "`local` is missing; give this host's underlay address";
            return Err(SettingError::new("local", message));
        };
        if self.locals().count() * self.fabric.kinds().len() > MAX_RAILS {
            let message = format!(
                "`local` and `standby` have too many values; give at most {MAX_RAILS} in total, or half \
                 as many with `fabric auto`, which gives each address two rails"
            );
            return Err(SettingError::new("local", message));
        }
        if self.locals().filter_map(Local::is_ipv6).any(|is_ipv6| is_ipv6 != self.is_ipv6()) {
            let message = "`local` and `standby` mix IPv4 and IPv6; give them one IP version";
            return Err(SettingError::new("local", message));
        }
        if self.mac.is_some() && self.mode != Mode::Ethernet {
            return Err(SettingError::new(
                "mac",
                "`mac` needs `mode ethernet`, because a device in IP mode has no MAC address",
            ));
        }
        self.check_credentials()?;
        for (name, endpoints) in [("seed", &self.seed), ("peer", &self.peer)] {
            for endpoint in endpoints {
                if endpoint.address().is_some_and(|address| address.is_ipv6() != self.is_ipv6()) {
                    let message = format!(
                        "{name} {endpoint} cannot be reached from {local}; give an endpoint of the same IP version"
                    );
                    return Err(SettingError::new(name, message));
                }
            }
        }
        Ok(())
    }

    /// Checks that each credential file, and each setting that needs one, has what it needs.
    fn check_credentials(&self) -> Result<(), SettingError> {
        let refuse = |name, why: &str| Err(SettingError::new(name, why));
        if self.tls_cert.is_some() && self.tls_key.is_none() {
            return refuse("tls-cert", "`tls-cert` needs `tls-key`; give both, or neither");
        }
        if self.tls_key.is_some() && self.tls_cert.is_none() {
            return refuse("tls-key", "`tls-key` needs `tls-cert`; give both, or neither");
        }
        for (name, path) in [("tls-cert", &self.tls_cert), ("tls-crl", &self.tls_crl)] {
            if path.is_some() && self.tls_ca.is_none() {
                let why = format!("`{name}` needs `tls-ca`; give the certificate of the authority");
                return refuse(name, &why);
            }
        }
        if self.has_credentials() {
            return Ok(());
        }
        if self.tls_ca.is_some() {
            return refuse(
                "tls-ca",
                "`tls-ca` needs a certificate or `key-file`, because this host must authenticate \
                 itself too; give `tls-cert` and `tls-key`",
            );
        }
        if self.discover && self.allow.is_empty() {
            return refuse(
                "discover",
                "`discover on` needs `allow` or `key-file` or `tls-cert`, because otherwise any host \
                 could join",
            );
        }
        if self.encryption() == Encryption::On {
            return refuse(
                "encrypt",
                "`encrypt` needs `key-file` or `tls-cert`; run `ibtun genkey` to make a secret for a \
                 key file",
            );
        }
        Ok(())
    }

    /// Checks that the MTU suits the mode and the addresses.
    pub(super) fn check_mtu(&self) -> Result<(), SettingError> {
        if self.mode == Mode::Ethernet && self.mtu > MAX_ETHERNET_MTU {
            let message = format!(
                "mtu {} is too large for `mode ethernet`; give up to {MAX_ETHERNET_MTU}",
                self.mtu
            );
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

    /// Refuses `new` settings that would need another device.
    pub fn check_same_device(&self, new: &Self) -> Result<(), Failure> {
        match self.first_changed(new, Mutability::Fixed) {
            None => Ok(()),
            Some(name) => Err(Failure::refused(format!(
                "`{name}` cannot change on an existing link; delete the link and add it again"
            ))),
        }
    }

    /// The name of the first setting that differs in `new`, and that only a restart can change.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        self.first_changed(new, Mutability::Restart)
    }

    fn first_changed(&self, new: &Self, mutability: Mutability) -> Option<&'static str> {
        let mut candidates = Setting::all().filter(|setting| setting.mutability == mutability);
        candidates.find(|setting| (setting.differs)(self, new)).map(|setting| setting.name)
    }

    /// With `adopt on`, checks that the existing device suits the settings, and takes the defaults of
    /// `mtu` and `queues` from that device.
    pub fn fit_to(&mut self, LinkInfo { name, mtu, tun, .. }: &LinkInfo) -> Result<(), Failure> {
        if !self.adopt {
            return Ok(());
        }
        let mistake = |why: String| Err(Failure::mistake(format!("cannot adopt {name}: {why}")));
        let Some(kind) = tun else { return mistake("it is not a TUN or TAP device".into()) };
        if kind.mode != self.mode {
            return mistake(format!("this kind of device needs `mode {}`", kind.mode));
        }
        if !kind.is_multi_queue && *self.queues.get_or_insert(1) != 1 {
            return mistake(
                "it has only one queue; give `queues 1`, or create it with `multi_queue`".into(),
            );
        }
        if self.mtu == DEFAULT_MTU {
            self.mtu = *mtu;
        }
        Ok(())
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
        let mut settings = set("local 2001:db8::1 local eth1 standby 2001:db8:1::/48 port 9 fabric tcp address 10.0.0.1/8 \
            address fd00::1/64 mtu 1500 queues 7 txring 2 rxring 8192 receive own offload off busy-poll 50 \
            tos 0x68 peer-timeout 9 network-id 4294967295 cpus 0-2,5 discover on seed [2001:db8::2]:9 \
            allow 2001:db8::/32 key-file /a log debug mode ethernet mac 2:0:0:0:0:1 \
            subnet 10.1.0.0/16 peer node1 adopt on encrypt off")
        .unwrap();
        assert_eq!((settings.tos, settings.address.len(), settings.offload), (104, 2, false));
        for setting in Setting::all().filter(|setting| !setting.example.is_empty()) {
            if settings.values_of(setting).is_empty() {
                settings.change(setting.name, setting.example).unwrap();
            }
        }
        assert_eq!(settings.words().len(), Settings::names().count() + 2);
        let saved = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&saved).unwrap(), settings);
    }

    #[test]
    fn json_lists_the_first_local_separately_and_each_local_gets_a_queue() {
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
    fn each_keyword_in_the_syntax_of_a_setting_is_accepted_and_reads_back() {
        for setting in Setting::all() {
            for keyword in setting.syntax.split('|').filter(|word| *word == word.to_lowercase()) {
                let mut settings = Settings::default();
                settings.change(setting.name, keyword).unwrap();
                assert_eq!(settings.values_of(setting), [keyword]);
            }
        }
    }

    #[test]
    fn mutability_decides_whether_a_change_needs_a_restart_or_another_device() {
        let old = set("local ::1").unwrap();
        let new = |words| set(&format!("local ::1 {words}")).unwrap();
        assert_eq!(old.needs_restart(&new("tos 4 txring 16 cpus 0")), Some("txring"));
        assert_eq!(old.needs_restart(&new("tos 4 adopt on")), None);
        assert!(old.check_same_device(&new("tos 4 txring 16")).is_ok());
        assert!(old.check_same_device(&new("adopt on")).unwrap_err().message.contains("`adopt`"));
    }

    #[test]
    fn a_certificate_allows_discovery_and_turns_encryption_on() {
        let settings = set("local ::1 tls-ca /a tls-cert /b tls-key /c discover on").unwrap();
        assert_eq!(settings.encryption(), Encryption::On);
    }

    #[test]
    fn the_line_none_admits_peers_without_tls_unless_encrypt_on_was_given() {
        use crate::control::EncryptionPolicy::{Off, Required, WithTls};
        use crate::wire::{Credentials, SharedKey};

        let key = Some(SharedKey::from_bytes([1; 32]));
        for (words, keys, policy) in [
            ("tos 0", vec![key], Required),
            ("tos 0", vec![key, None], WithTls),
            ("encrypt on", vec![key, None], Required),
            ("encrypt off", vec![key, None], Off),
        ] {
            let settings = set(&format!("local ::1 key-file /a {words}")).unwrap();
            assert_eq!(settings.encryption_policy(&Credentials::from_keys(keys)), policy);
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
    fn the_error_for_a_bad_value_says_what_is_valid() {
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
            ("local ::1 key-file /a encrypt prefer", "give `on`, which has replaced it"),
            ("local ::1 tls-ca /a tls-cert /a", "needs `tls-key`"),
            ("local ::1 tls-ca /a tls-key /a", "needs `tls-cert`"),
            ("local ::1 tls-cert /a tls-key /a", "`tls-cert` needs `tls-ca`"),
            ("local ::1 key-file /a tls-crl /a", "`tls-crl` needs `tls-ca`"),
            ("local ::1 tls-ca /a", "needs a certificate or `key-file`"),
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
