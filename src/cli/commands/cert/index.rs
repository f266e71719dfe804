//! The record of what an authority has issued and revoked.
//!
//! A renewal overwrites a host's certificate, but the earlier one stays valid until it expires.
//! Only this record lets `cert revoke` find it. The file has one line for each certificate:
//!
//! ```text
//! valid|revoked  SERIAL  NAME  HASH-OF-THE-PUBLIC-KEY
//! ```

use std::fmt;

use super::hex;

/// Stands for the name and the key of a certificate that is known only from the revocation list.
const UNKNOWN: &str = "-";

#[derive(Default)]
pub(super) struct Index(Vec<Entry>);

struct Entry {
    is_revoked: bool,
    serial: Vec<u8>,
    name: String,
    key_hash: String,
}

impl Index {
    /// Reads the file. An error completes the words "the file".
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut entries = Vec::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let damaged = || format!("is damaged in line {number}; restore it from a backup");
            entries.push(Entry::parse(line).ok_or_else(damaged)?);
        }
        Ok(Self(entries))
    }

    /// Records a certificate, unless it is recorded already.
    pub(super) fn add(&mut self, name: &str, serial: Vec<u8>, public_key: &[u8]) {
        if self.0.iter().all(|entry| entry.serial != serial) {
            let (name, key_hash) = (name.to_ascii_lowercase(), key_hash(public_key));
            self.0.push(Entry { is_revoked: false, serial, name, key_hash });
        }
    }

    /// Marks one certificate as revoked.
    pub(super) fn revoke_serial(&mut self, serial: Vec<u8>) {
        if let Some(entry) = self.0.iter_mut().find(|entry| entry.serial == serial) {
            entry.is_revoked = true;
        } else {
            let (name, key_hash) = (UNKNOWN.into(), UNKNOWN.into());
            self.0.push(Entry { is_revoked: true, serial, name, key_hash });
        }
    }

    /// Marks all certificates of a name as revoked. Returns false if there are none.
    pub(super) fn revoke_name(&mut self, name: &str) -> bool {
        let mut is_known = false;
        for entry in self.0.iter_mut().filter(|entry| entry.name.eq_ignore_ascii_case(name)) {
            entry.is_revoked = true;
            is_known = true;
        }
        is_known
    }

    /// Whether any certificate for this key has been revoked.
    pub(super) fn has_revoked(&self, public_key: &[u8]) -> bool {
        let key_hash = key_hash(public_key);
        self.0.iter().any(|entry| entry.is_revoked && entry.key_hash == key_hash)
    }

    pub(super) fn revoked_serials(&self) -> Vec<Vec<u8>> {
        self.0.iter().filter(|entry| entry.is_revoked).map(|entry| entry.serial.clone()).collect()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|entry| entry.name.as_str()).filter(|name| *name != UNKNOWN)
    }
}

impl fmt::Display for Index {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Entry { is_revoked, serial, name, key_hash } in &self.0 {
            let state = if *is_revoked { "revoked" } else { "valid" };
            writeln!(out, "{state} {} {name} {key_hash}", hex(serial))?;
        }
        Ok(())
    }
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [state @ ("valid" | "revoked"), serial, name, key_hash] = *words else { return None };
        let byte = |at: usize| u8::from_str_radix(serial.get(at..at + 2)?, 16).ok();
        Some(Self {
            is_revoked: state == "revoked",
            serial: (0..serial.len()).step_by(2).map(byte).collect::<Option<_>>()?,
            name: name.into(),
            key_hash: key_hash.into(),
        })
    }
}

fn key_hash(public_key: &[u8]) -> String {
    blake3::hash(public_key).to_string()
}
