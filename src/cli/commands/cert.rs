//! `cert`: a certificate authority in a directory, for operators who have none.

mod directory;
mod index;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::json;

use self::directory::{Directory, PRIVATE, PUBLIC, read, unusable};
use crate::api::unix_seconds;
use crate::cli::grammar::Options;
use crate::cli::output::{Row, date, print_warnings, render};
use crate::util::error::Failure;
use crate::wire::{Authority, CertificateFields, HostKey};

const DEFAULT_DAYS: u32 = 365;

/// A `cert` command.
#[derive(Debug, PartialEq, Eq)]
pub enum CertCommand {
    /// `cert init DIR`
    Init { dir: PathBuf },
    /// `cert issue NAME {address ADDR}... ca DIR [days N]`
    Issue { name: String, addresses: Vec<IpAddr>, dir: PathBuf, days: Option<u32> },
    /// `cert revoke NAME ca DIR`
    Revoke { name: String, dir: PathBuf },
    /// `cert show FILE`
    Show { file: PathBuf },
}

/// Runs a command, and returns its output.
pub(in crate::cli) fn run(command: CertCommand, options: &Options) -> Result<String, Failure> {
    let now = SystemTime::now();
    match command {
        CertCommand::Init { dir } => Directory::create(&dir, now)?,
        CertCommand::Issue { name, addresses, dir, days } => {
            print_warnings(&issue(&dir, &name, &addresses, days.unwrap_or(DEFAULT_DAYS), now)?);
        }
        CertCommand::Revoke { name, dir } => revoke(&dir, &name, now)?,
        CertCommand::Show { file } => return show(&file, options, now),
    }
    Ok(String::new())
}

/// Issues or renews a host's certificate, and returns any warnings.
fn issue(
    dir: &Path,
    name: &str,
    addresses: &[IpAddr],
    days: u32,
    now: SystemTime,
) -> Result<Vec<String>, Failure> {
    check_name(name)?;
    if days == 0 {
        return Err(Failure::mistake("a certificate for 0 days is never valid; use 1 or more"));
    }
    let directory = Directory::open(dir)?;
    let previous = directory.current_certificate(name);
    let mut index = directory.read_index(name)?;

    // With the same key, a renewal replaces one file, so a host never sees a mismatched pair. A
    // revoked key may have been stolen, and must not be certified again.
    let key_file = format!("{name}.key");
    let old_key = directory.read(&key_file)?.map(|file| HostKey::read(&file)).transpose();
    let old_key = old_key.map_err(|message| unusable(&dir.join(&key_file), &message))?;
    let kept_key = old_key.filter(|key| !index.has_revoked(&key.public_key()));
    let is_new_key = kept_key.is_none();
    let key = kept_key.map_or_else(HostKey::generate, Ok).map_err(Failure::refused)?;

    let lifetime = Duration::from_hours(24 * u64::from(days));
    let authority = directory.authority();
    let issued =
        authority.issue_for(&key, name, addresses, now, lifetime).map_err(Failure::mistake)?;
    // The index comes first, so that no certificate exists which `cert revoke` would miss.
    index.add(name, issued.serial, &key.public_key());
    directory.write_index(&index)?;
    if is_new_key {
        directory.replace(&key_file, &issued.key_pem, PRIVATE)?;
    }
    directory.replace(&format!("{name}.crt"), &issued.cert_pem, PUBLIC)?;

    let mut warnings = Vec::new();
    for address in previous.iter().flat_map(|it| &it.addresses) {
        if !addresses.contains(address) {
            warnings.push(format!(
                "the new certificate of {name} no longer names {address}; \
                 if the host still uses it, issue again with `address {address}`"
            ));
        }
    }
    if now + lifetime > authority.not_after() {
        warnings.push(format!(
            "the authority expires at {}, before this certificate; replace the authority by then",
            date(unix_seconds(authority.not_after()))
        ));
    }
    Ok(warnings)
}

/// Revokes every certificate that was issued for a name.
fn revoke(dir: &Path, name: &str, now: SystemTime) -> Result<(), Failure> {
    check_name(name)?;
    let directory = Directory::open(dir)?;
    let mut index = directory.read_index(name)?;
    if !index.revoke_name(name) {
        let kind = format!("a name that the authority in {dir:?} has issued a certificate for");
        return Err(Failure::unknown(name, &kind, index.names()).with_help_on("cert"));
    }
    let list = directory.authority().revocation_list(&index.revoked_serials(), now);
    let list = list.map_err(Failure::refused)?;
    directory.write_index(&index)?;
    directory.replace(directory::CRL, &list, PUBLIC)
}

fn check_name(name: &str) -> Result<(), Failure> {
    if name.eq_ignore_ascii_case("ca") {
        let message = format!("{name:?} names the authority's own files; choose another name");
        return Err(Failure::mistake(message));
    }
    Authority::check_name(name).map_err(Failure::mistake)
}

/// Lists the certificates in a file, without verifying them.
fn show(path: &Path, options: &Options, now: SystemTime) -> Result<String, Failure> {
    let file = read(path)?
        .ok_or_else(|| Failure::mistake(format!("{path:?} does not exist; check the path")))?;
    let all = CertificateFields::read_all(&file).map_err(|message| unusable(path, &message))?;
    Ok(render(all.iter().map(|fields| row(fields, now)).collect(), options))
}

fn row(fields: &CertificateFields, now: SystemTime) -> Row {
    let is_authority = fields.is_authority == Some(true);
    let (starts, expires) = (unix_seconds(fields.not_before), unix_seconds(fields.not_after));
    let name = fields.name.as_deref().unwrap_or("(no name)");
    let kind = if is_authority { "authority" } else { "certificate" };
    let state = if now >= fields.not_after {
        " (expired)".into()
    } else if now < fields.not_before {
        format!(" (not valid before {})", date(starts))
    } else {
        String::new()
    };

    let mut row = Row::new(format!("{kind} {name} expires {}{state}", date(expires)));
    if !fields.addresses.is_empty() {
        let addresses: Vec<_> = fields.addresses.iter().map(IpAddr::to_string).collect();
        row.line(format!("addresses {}", addresses.join(" ")));
    }
    let serial = hex(&fields.serial);
    row.line(format!("issuer {}", fields.issuer_name));
    row.line(format!("serial {serial}"));
    row.keys(json!({
        "name": fields.name,
        "addresses": fields.addresses,
        "starts": starts,
        "expires": expires,
        "issuer": fields.issuer_name,
        "serial": serial,
        "authority": is_authority,
    }));
    row
}

fn hex(bytes: &[u8]) -> String {
    let mut text = String::new();
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}
