//! Reads and writes the file of saved state.
//!
//! The file holds a [`Saved`] in JSON, followed by one [`Amendment`] for each small change since then.
//! Appending an amendment costs the same however large the tables are. Once the amendments take as much
//! space as the rest, the file is rewritten atomically. It is not needed after a reboot, so it is never
//! synced.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::protection::Waiver;
use super::saved::FORMAT;
use super::{Endpoint, RuntimeFiles, Saved, Settings};
use crate::control::Lladdr;
use crate::util::error::Failure;

/// At least this many bytes of amendments may be appended before the file is rewritten.
const MIN_APPEND_BYTES: usize = 16 << 10;

/// One small change.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Amendment {
    /// Replaces the settings.
    Settings(Box<Settings>),
    /// Sets a neighbour's endpoints, or with `None` deletes the neighbour.
    Neighbour(IpAddr, Option<Lladdr<Endpoint>>),
    /// Replaces the settings, and the addresses that were chosen in their subnets.
    Subnets(Box<Settings>, Vec<IpNet>),
}

impl Amendment {
    fn apply(self, saved: &mut Saved) {
        match self {
            Self::Settings(settings) => saved.settings = *settings,
            Self::Subnets(settings, taken) => (saved.settings, saved.taken) = (*settings, taken),
            Self::Neighbour(address, Some(lladdr)) => _ = saved.neighbours.insert(address, lladdr),
            Self::Neighbour(address, None) => _ = saved.neighbours.remove(&address),
        }
    }
}

/// Reads a link's saved state.
pub fn load(files: &RuntimeFiles) -> Result<Saved, Failure> {
    let path = files.saved_state();
    fs::read(&path).and_then(|bytes| parse(&bytes)).map_err(|error| {
        Failure::refused(format!("cannot read the link's saved state in {path:?}: {error}"))
    })
}

fn parse(bytes: &[u8]) -> io::Result<Saved> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let Header { format } = Header::deserialize(&mut serde_json::Deserializer::from_slice(bytes))?;
    if !(1..=FORMAT).contains(&format) {
        return Err(io::Error::other(format!("format {format} is from a later ibtun")));
    }
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let mut saved = Saved::deserialize(&mut reader)?;
    for amendment in reader.into_iter::<Amendment>() {
        match amendment {
            Ok(amendment) => amendment.apply(&mut saved),
            // The last amendment is incomplete. Either it is still being written, or the write failed
            // and the change was refused.
            Err(error) if error.is_eof() => break,
            Err(error) => return Err(error.into()),
        }
    }
    if format == 1 {
        migrate_from_format_1(&mut saved);
    }
    Ok(saved)
}

/// Format 1 does not record whether `encrypt off` was given or was the default. A link that has a key
/// keeps `off`, because its peers may be unable to encrypt. A link without a key had no choice, so it
/// gets the current default if a key is added later.
fn migrate_from_format_1(saved: &mut Saved) {
    saved.format = FORMAT;
    // Record the waivers as known, so that rereading a config file which agrees with this state does
    // not count as a new request for less protection.
    saved.waivers = Waiver::in_file(&saved.settings, |_| false);
    if saved.settings.key_file.is_none() {
        saved.settings.encrypt = None;
    }
}

/// A link's saved state, kept in step with its file. A change that cannot be written is not made.
pub struct Store {
    files: RuntimeFiles,
    saved: Saved,
    /// How many more bytes may be appended. It is zero if the file might end with an incomplete
    /// amendment, which forces a rewrite.
    room: usize,
}

impl Store {
    /// Saves the state of a link that is starting. Nothing is written if it equals the state that was
    /// `loaded` from the file.
    pub fn new(files: RuntimeFiles, saved: Saved, loaded: Option<&Saved>) -> Result<Self, Failure> {
        let room = if loaded == Some(&saved) { 0 } else { write(&files, &saved)? };
        Ok(Self { files, saved, room })
    }

    /// The current state.
    pub fn saved(&self) -> &Saved {
        &self.saved
    }

    /// Appends a small change to the file, and then applies it.
    pub fn amend(&mut self, amendment: Amendment) -> Result<(), Failure> {
        let path = self.files.saved_state();
        let unwritten = Failure::cannot_use("write", &path);
        let mut line = b"\n".to_vec();
        serde_json::to_writer(&mut line, &amendment).map_err(|error| unwritten(error.into()))?;
        if self.room < line.len() {
            self.room = write(&self.files, &self.saved)?;
        }
        let room = std::mem::take(&mut self.room);
        let appended = File::options().append(true).open(&path);
        appended.and_then(|mut file| file.write_all(&line)).map_err(unwritten)?;
        self.room = room.saturating_sub(line.len());
        amendment.apply(&mut self.saved);
        Ok(())
    }

    /// Saves new settings and chosen addresses, if they differ from the current ones.
    pub fn set(&mut self, settings: Settings, taken: Vec<IpNet>) -> Result<(), Failure> {
        if taken != self.saved.taken {
            self.amend(Amendment::Subnets(Box::new(settings), taken))
        } else if settings != self.saved.settings {
            self.amend(Amendment::Settings(Box::new(settings)))
        } else {
            Ok(())
        }
    }

    /// Records an MTU that another program has set on the device. A failure to save it is ignored,
    /// because the next daemon reads the MTU from the device.
    pub fn follow_mtu(&mut self, mtu: u32) {
        self.saved.settings.mtu = mtu;
        let _ = self.amend(Amendment::Settings(Box::new(self.saved.settings.clone())));
    }

    /// Replaces the state, and returns the old one.
    pub fn replace(&mut self, saved: Saved) -> Result<Saved, Failure> {
        if saved != self.saved {
            self.room = write(&self.files, &saved)?;
        }
        Ok(std::mem::replace(&mut self.saved, saved))
    }

    /// Saves the addresses that the host names resolve to, as the daemon stops. If that fails, the old
    /// file is still valid.
    pub fn close(mut self, found: BTreeMap<String, Vec<IpAddr>>) {
        if found != self.saved.found {
            self.saved.found = found;
            let _ = write(&self.files, &self.saved);
        }
    }
}

/// Rewrites the file atomically, and returns how many bytes may be appended to it.
fn write(files: &RuntimeFiles, saved: &Saved) -> Result<usize, Failure> {
    let (draft, path) = (files.draft(), files.saved_state());
    let write = || {
        let bytes = serde_json::to_vec_pretty(saved)?;
        fs::write(&draft, &bytes)?;
        fs::rename(&draft, &path).map(|()| bytes.len().max(MIN_APPEND_BYTES))
    };
    write().map_err(|error| {
        // The disk may be full, and a partial file would only waste space.
        let _ = fs::remove_file(&draft);
        Failure::cannot_use("write", &path)(error)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const FORMAT_1: &str = r#"{"format": 1, "settings": {"local": "192.0.2.1", "port": 4756,
        "fabric": "tcp", "address": ["10.9.0.1/24"], "mtu": 9000, "queues": 3, "txring": 64,
        "rxring": 32, "offload": false, "busy-poll": 5, "cpus": "0-3,8", "tos": 104,
        "peer-timeout": 7, "network-id": 12, "discover": true, "seed": ["192.0.2.3", "192.0.2.4:9"],
        "allow": ["192.0.2.0/24"], "key-file": "/etc/ibtun/a.key", "log": "warn"},
        "neighbours": {"10.9.0.2": "192.0.2.2:4755"}, "routes": {"10.20.0.0/16": "10.9.0.2"},
        "netns": "c1", "config": "/etc/ibtun/a.toml"}"#;

    #[test]
    fn every_setting_is_written_even_if_it_has_its_default() {
        let written = serde_json::json!(parse(FORMAT_1.as_bytes()).unwrap());
        for name in Settings::names() {
            assert!(written["settings"].get(name).is_some(), "{name}");
        }
    }

    #[test]
    fn format_1_keeps_a_link_with_a_key_in_the_clear_also_once_it_is_written_as_format_2() {
        use crate::config::Encryption::{Off, On};

        let keyless = FORMAT_1.replace(r#""/etc/ibtun/a.key""#, "null");
        for (text, with_new_key) in [(FORMAT_1, Off), (&keyless, On)] {
            let written = serde_json::json!(parse(text.as_bytes()).unwrap());
            assert_eq!(written["format"], 2);
            let settings = parse(written.to_string().as_bytes()).unwrap().settings;
            assert_eq!(settings.encryption(), Off);
            let changed = settings.with(&[("key-file".into(), "/new.key".into())]).unwrap();
            assert_eq!(changed.encryption(), with_new_key);
        }
    }

    #[test]
    fn an_old_encrypt_off_in_the_file_does_not_undo_a_command_after_the_upgrade() {
        let mut saved = parse(FORMAT_1.as_bytes()).unwrap();
        saved.settings.change("encrypt", "on").unwrap();
        let text = "local = '192.0.2.1'\nkey-file = 'a.key'\nencrypt = 'off'";
        let file = crate::config::file::parse(text, "/etc/ibtun/a.toml".as_ref()).unwrap();
        assert_eq!(file.keeping(&saved.protection()).settings.encrypt, saved.settings.encrypt);
    }

    #[test]
    fn a_later_format_or_a_bad_value_is_named() {
        let error = |text: &str| parse(text.as_bytes()).unwrap_err().to_string();
        assert_eq!(error(r#"{"format": 3, "settings": 5}"#), "format 3 is from a later ibtun");
        assert!(
            error(&FORMAT_1.replace("\"queues\": 3", "\"queues\": 0")).contains("queues \"0\"")
        );
    }

    #[test]
    fn an_incomplete_amendment_is_ignored() {
        let text = format!("{FORMAT_1}\n{{\"neighbour\":[\"10.9.0.2\",null]}}");
        for cut in FORMAT_1.len()..=text.len() {
            let neighbours = parse(&text.as_bytes()[..cut]).unwrap().neighbours;
            assert_eq!(neighbours.is_empty(), cut == text.len(), "{cut}");
        }
    }

    #[test]
    fn ten_thousand_neighbours_are_each_saved_at_once_and_the_file_is_seldom_rewritten() {
        let directory = tempfile::tempdir().unwrap();
        let files = RuntimeFiles::at(directory.path().into(), 1, 1);
        let mut store =
            Store::new(files.clone(), parse(FORMAT_1.as_bytes()).unwrap(), None).unwrap();
        let file = || fs::metadata(files.saved_state()).unwrap();
        let mut written = 0;
        for n in 0..10_000_u32 {
            let (before, endpoint) = (file(), "192.0.2.2:4755".parse::<Endpoint>().unwrap().into());
            store.amend(Amendment::Neighbour(n.to_be_bytes().into(), Some(endpoint))).unwrap();
            written += file().len() - if file().ino() == before.ino() { before.len() } else { 0 };
        }
        assert!(written < 10_000 * 150, "{written}");
        let saved = store.saved().clone();
        assert_eq!((saved.neighbours.len(), &load(&files).unwrap()), (10_001, &saved));

        let found = BTreeMap::from([("node2".into(), vec![[192, 0, 2, 2].into()])]);
        store.close(found.clone());
        assert_eq!(load(&files).unwrap(), Saved { found, ..saved });
    }
}
