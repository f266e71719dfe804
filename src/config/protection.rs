//! Ensures that a link loses its key or its encryption only if someone explicitly asks for that.
//!
//! A reload, a restart and a takeover all apply the link's config file. A file that does not mention
//! the key has not asked to remove it. Nor does a line count as a request if it was already in the file
//! when a command gave the link more protection.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Settings;
use crate::wire::Encryption;

/// A line of a config file that asks for less than full protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Waiver {
    /// `key-file = "none"`.
    NoKey,
    /// `encrypt = "off"` or `encrypt = "prefer"`.
    Encrypt(Encryption),
}

impl Waiver {
    /// The waivers in a config file with these settings. `names_key_file` says whether the file has a
    /// `key-file` line.
    pub(super) fn in_file(settings: &Settings, names_key_file: bool) -> BTreeSet<Self> {
        let no_key = (names_key_file && settings.key_file.is_none()).then_some(Self::NoKey);
        let encrypt = settings.encrypt.filter(|&it| it != Encryption::On).map(Self::Encrypt);
        no_key.into_iter().chain(encrypt).collect()
    }
}

/// The key and the encryption that a running link has.
#[derive(Clone, PartialEq, Eq)]
pub struct Protection {
    key_file: Option<PathBuf>,
    encrypt: Option<Encryption>,
    encryption: Encryption,
    /// The waivers that the link's config file had when it was last read.
    known: BTreeSet<Waiver>,
}

impl Protection {
    pub(super) fn new(settings: &Settings, known: BTreeSet<Waiver>) -> Self {
        let (key_file, encrypt) = (settings.key_file.clone(), settings.encrypt);
        Self { key_file, encrypt, encryption: settings.encryption(), known }
    }

    /// Copies the link's key and encryption into the settings of a config file that would weaken them,
    /// unless the file has a new waiver that asks for it.
    pub fn keep_in(&self, file: &mut Settings, waivers: &BTreeSet<Waiver>) {
        let asks_for = |waiver| waivers.contains(&waiver) && !self.known.contains(&waiver);
        if file.key_file.is_none() {
            // The file has no key, so its `encrypt` line was not written with this key in mind and is
            // overridden too.
            if self.key_file.is_some() && !asks_for(Waiver::NoKey) {
                (file.key_file, file.encrypt) = (self.key_file.clone(), self.encrypt);
            }
            return;
        }
        let is_dropped_unasked = match file.encrypt {
            Some(given) => given < self.encryption && !asks_for(Waiver::Encrypt(given)),
            // While the key file has the line `none`, the default is `prefer`, which is weaker than an
            // explicit `on`.
            None => self.encrypt == Some(Encryption::On),
        };
        if is_dropped_unasked {
            file.encrypt = self.encrypt;
        }
    }
}

/// Describes any protection that a running link has and its config file lacks. Saved state does not
/// survive a reboot, so the link would then start without that protection.
pub fn missing_from_file(running: &Settings, file: &Settings) -> Option<String> {
    let what = match &running.key_file {
        Some(path) if file.key_file.is_none() => format!("`key-file` {path:?}"),
        _ if file.encryption() < running.encryption() => "encryption".into(),
        _ => return None,
    };
    Some(format!(
        "the link keeps its {what}, which its config file lacks; add that to the file, or the link \
         will start without it after a reboot"
    ))
}

/// A warning for each protection that the link had with the `old` settings and lacks now.
pub fn lost(old: &Settings, new: &Settings) -> Vec<String> {
    let keys = old.key_file.as_ref().filter(|_| new.key_file.is_none()).map(|path| {
        format!("the link no longer has the `key-file` {path:?}, so peers need no key")
    });
    let encryption = match new.encryption() {
        same_or_more if same_or_more >= old.encryption() => None,
        Encryption::Off => Some("the link no longer has `encrypt`, so its traffic is in the clear"),
        _ => Some("the link no longer has `encrypt on`, so a peer may talk to it in the clear"),
    };
    keys.into_iter().chain(encryption.map(String::from)).collect()
}
