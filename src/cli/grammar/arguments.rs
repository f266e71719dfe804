//! Parsers for the arguments of the commands that need more than a line in the table.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use super::commands::{DOCTOR_SETTINGS, SELFTEST_SETTINGS};
use super::words::{Words, device_name, unexpected};
use super::{Command, DoctorSubject};
use crate::api::{MAX_REQUEST, Request, request_too_large};
use crate::cli::commands::cert::CertCommand;
use crate::config::{Changes, Endpoint, MAX_LIST, Setting, Settings};
use crate::control::{Lladdr, NeighbourError};
use crate::daemon::Launch;
use crate::rail::MAX_RAILS;
use crate::util::error::Failure;
use crate::wire::MAX_ENDS;

/// The arguments of `link add`, `link ensure` and `daemon`.
pub(super) struct NewLink {
    pub launch: Launch,
    /// `Some` if `up` or `down` was given, and true for `up`.
    pub up: Option<bool>,
}

pub(super) fn daemon(words: &mut Words<'_>) -> Result<Command, Failure> {
    let launch = link_or_daemon(words)?.launch;
    if launch.watch && launch.config.is_none() {
        return Err(Failure::usage("`watch` needs `config FILE`"));
    }
    Ok(Command::Daemon(launch))
}

pub(super) fn new_link(words: &mut Words<'_>) -> Result<NewLink, Failure> {
    let link = link_or_daemon(words)?;
    if link.launch.watch {
        return Err(Failure::usage("only `ibtun daemon` takes `watch`"));
    }
    Ok(link)
}

fn link_or_daemon(words: &mut Words<'_>) -> Result<NewLink, Failure> {
    // A link may be named `local` or `config`, so only the second word shows that the name was forgotten.
    if let [first, second, ..] = words.rest()
        && (first == "local" && second.parse::<IpAddr>().is_ok()
            || first == "config" && second.contains(['.', '/']))
    {
        return Err(Failure::usage("the device's name is missing"));
    }
    words.skip("dev");
    let name = words.device_after("name")?;
    let (mut netns, mut config, mut up, mut watch) = (None, None, None, false);
    let changes = settings(words, |word, words| {
        match word {
            "netns" => netns = Some(words.single_value(word)?.into()),
            "config" => config = Some(words.single_value(word)?.into()),
            "watch" => watch = true,
            _ => up = Some(up_or_down(word, words)?),
        }
        Ok(())
    })?;
    if config.is_some()
        && let Some((setting, _)) = changes.first()
    {
        return Err(Failure::mistake(format!(
            "`{setting}` cannot be given together with `config`; put it in the file"
        )));
    }
    Ok(NewLink { launch: Launch { name, netns, config, changes, watch }, up })
}

pub(super) fn set_link(words: &mut Words<'_>) -> Result<Command, Failure> {
    let name = words.device()?;
    let mut up = None;
    let changes = settings(words, |word, words| {
        up = Some(up_or_down(word, words)?);
        Ok(())
    })?;
    if up.is_none() && changes.is_empty() {
        return Err(Failure::usage("there is nothing to change; give `up`, `down` or a setting"));
    }
    Ok(Command::Change(name, Request::SetLink { changes, up }))
}

pub(super) fn restart_link(words: &mut Words<'_>) -> Result<Command, Failure> {
    let name = words.device()?;
    let changes = settings(words, |word, _| Err(not_a_setting(word)))?;
    Ok(Command::Restart(name, changes))
}

pub(super) fn show_links(words: &mut Words<'_>) -> Result<Command, Failure> {
    let up_came_first = words.skip("up");
    let name = words.optional_device()?;
    Ok(Command::ShowLinks(name, up_came_first || words.skip("up")))
}

pub(super) fn wait_for_link(words: &mut Words<'_>) -> Result<Command, Failure> {
    let name = words.device()?;
    let timeout = words.option("timeout")?.map(seconds).transpose()?;
    Ok(Command::WaitForLink(name, timeout))
}

pub(super) fn doctor(words: &mut Words<'_>) -> Result<Command, Failure> {
    Ok(Command::Doctor(match words.rest() {
        [first, _, ..] if first == "config" => {
            words.next();
            DoctorSubject::Config(words.value("config")?.into())
        }
        // A single word is the name of a link, unless it is `local`.
        [first, rest @ ..] if first == "local" || Settings::has(first) && !rest.is_empty() => {
            DoctorSubject::Settings(settings_among(words, "doctor", DOCTOR_SETTINGS)?)
        }
        _ => DoctorSubject::Links(words.optional_device()?),
    }))
}

pub(super) fn selftest(words: &mut Words<'_>) -> Result<Command, Failure> {
    settings_among(words, "selftest", SELFTEST_SETTINGS).map(Command::SelfTest)
}

/// Parses the settings of a command that takes only those in `names`.
fn settings_among(
    words: &mut Words<'_>,
    command: &str,
    names: &[&'static str],
) -> Result<Changes, Failure> {
    let kind = format!("a setting of `{command}`");
    let refuse = |word: &str| Failure::unknown(word, &kind, names.iter().copied());
    let changes = settings(words, |word, _| Err(refuse(word)))?;
    match changes.iter().find(|(name, _)| !names.contains(&name.as_str())) {
        Some((name, _)) => Err(refuse(name)),
        None => Ok(changes),
    }
}

pub(super) fn serve_metrics(words: &mut Words<'_>) -> Result<Command, Failure> {
    let word = words.require("the address")?;
    // Brackets are allowed around an IPv4 address too, so that one template suits both IP versions.
    let bracketed = || {
        let (address, port) = word.strip_prefix('[')?.split_once("]:")?;
        Some(SocketAddr::new(address.parse().ok()?, port.parse().ok()?))
    };
    word.parse().ok().or_else(bracketed).map(Command::ServeMetrics).ok_or_else(|| {
        Failure::mistake(format!(
            "{word:?} is not an IP address with a port; give one such as 127.0.0.1:9755 or \
             [::1]:9755, or 0.0.0.0:9755 for all IPv4 addresses"
        ))
    })
}

pub(super) fn issue_certificate(words: &mut Words<'_>) -> Result<Command, Failure> {
    let name = words.require("the host's name")?.into();
    let (mut addresses, mut dir, mut days) = (Vec::new(), None, None);
    while let Some(word) = words.next() {
        match word {
            "address" => addresses.push(ip_address(words.value(word)?)?),
            "ca" => dir = Some(words.single_value(word)?),
            "days" => days = Some(day_count(words.single_value(word)?)?),
            _ => return Err(unexpected(word)),
        }
    }
    Ok(Command::Cert(CertCommand::Issue { name, addresses, dir: authority(dir)?, days }))
}

pub(super) fn revoke_certificate(words: &mut Words<'_>) -> Result<Command, Failure> {
    let name = words.require("the host's name")?.into();
    Ok(Command::Cert(CertCommand::Revoke { name, dir: authority(words.option("ca")?)? }))
}

fn authority(dir: Option<&str>) -> Result<PathBuf, Failure> {
    dir.map(Into::into).ok_or_else(|| Failure::usage("`ca DIR` is missing"))
}

fn day_count(word: &str) -> Result<u32, Failure> {
    word.parse().ok().filter(|&days| days > 0).ok_or_else(|| {
        Failure::mistake(format!("days {word:?} is not valid; give a whole number of 1 or more"))
    })
}

fn ip_address(word: &str) -> Result<IpAddr, Failure> {
    word.parse().map_err(|_| {
        Failure::mistake(format!(
            "{word:?} is not an IP address; give an address with no prefix length or port"
        ))
    })
}

fn seconds(word: &str) -> Result<Duration, Failure> {
    let seconds = word.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| {
        Failure::mistake(format!(
            "timeout {word:?} is not valid; give seconds as a number of 0 or more"
        ))
    })
}

/// Returns true for `up` and false for `down`. Any other word is taken for a mistyped setting.
fn up_or_down(word: &str, words: &mut Words<'_>) -> Result<bool, Failure> {
    if word != "up" && word != "down" {
        return Err(not_a_setting(word));
    }
    words.record_value("the state", word);
    Ok(word == "up")
}

/// The error for a word that stands where a setting should, with a hint for the common mistakes.
fn not_a_setting(word: &str) -> Failure {
    match word {
        "name" => Failure::mistake("`name` is not a setting; rename a link with `ip link set`"),
        "netns" => Failure::refused("`netns` can be given only to `ibtun link add`"),
        "config" => Failure::refused(
            "`config` can be given only to `ibtun link add`, `ensure` and `reload`, and to `ibtun daemon`",
        ),
        _ if word.split_once('=').is_some_and(|(name, _)| Settings::has(name)) => {
            Failure::mistake(format!("{word:?} is not a setting; write a space in place of `=`"))
        }
        _ if word.contains(".toml") => Failure::mistake(format!(
            "{word:?} is not a setting; a config file is given as `config FILE`"
        )),
        _ => Failure::unknown(
            word,
            "a setting",
            Settings::names().chain(["netns", "config", "up", "down"]),
        ),
    }
}

/// Parses all remaining words as settings, and checks each value. `other` is called for each word that
/// is not the name of a setting.
fn settings<'a>(
    words: &mut Words<'a>,
    mut other: impl FnMut(&str, &mut Words<'a>) -> Result<(), Failure>,
) -> Result<Changes, Failure> {
    let mut changes = Changes::new();
    while let Some(word) = words.next() {
        match Setting::named(word) {
            Some(setting) if setting.is_list => {
                changes.push((word.into(), words.value(word)?.into()));
            }
            Some(_) => changes.push((word.into(), words.single_value(word)?.into())),
            None => other(word, words)?,
        }
    }
    check_limits(&changes)?;
    let checked = Settings::default().with(&changes)?;
    // The daemon has another working directory, so it is sent the absolute paths that parsing has made.
    for setting in Setting::all().filter(|setting| setting.is_file()) {
        let paths = checked.values_of(setting);
        if !paths.is_empty() {
            changes.retain(|(name, _)| name != setting.name);
            changes.extend(paths.into_iter().map(|path| (setting.name.into(), path)));
        }
    }
    Ok(changes)
}

/// Refuses a command with too many settings. This runs before any value is parsed, so that a command
/// which is far too large fails at once.
fn check_limits(changes: &Changes) -> Result<(), Failure> {
    for list in Settings::names().filter(|name| Settings::is_list(name)) {
        let limit = if matches!(list, "local" | "standby") { MAX_RAILS } else { MAX_LIST };
        let count = changes.iter().filter(|(name, value)| name == list && value != "none").count();
        if count > limit {
            return Err(Failure::mistake(format!(
                "`{list}` is given {count} times; give at most {limit} values in total"
            )));
        }
    }
    let bytes: usize = changes.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > MAX_REQUEST { Err(request_too_large()) } else { Ok(()) }
}

/// What a `neigh` or `peer` command takes besides `dev NAME`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Takes {
    Nothing,
    Subject,
    SubjectAndLladdr,
    SubjectAndSize,
}

/// The arguments of a `neigh` or `peer` command, which may come in any order.
#[derive(Default)]
struct TableArguments<'a> {
    /// The neighbour's address, or the peer's endpoint.
    subject: Option<&'a str>,
    dev: Option<String>,
    lladdr: Vec<Endpoint>,
    size: Option<&'a str>,
}

impl<'a> TableArguments<'a> {
    fn parse(words: &mut Words<'a>, takes: Takes) -> Result<Self, Failure> {
        let takes_lladdr = takes == Takes::SubjectAndLladdr;
        let mut found = Self::default();
        while let Some(word) = words.next() {
            let needs_subject = takes != Takes::Nothing && found.subject.is_none();
            match word {
                "dev" if found.dev.is_none() => found.dev = Some(device_name(words.value(word)?)?),
                "size" if takes == Takes::SubjectAndSize => {
                    found.size = Some(words.single_value(word)?);
                }
                "lladdr" if found.lladdr.len() >= MAX_ENDS => {
                    return Err(Failure::mistake(NeighbourError::TooManyEndpoints));
                }
                "lladdr" if takes_lladdr => found.lladdr.push(words.value(word)?.parse()?),
                // `ip neigh` has these two, so they are accepted and ignored.
                "nud" if takes_lladdr && words.skip("permanent") => {}
                "to" if needs_subject => {}
                _ if needs_subject => found.subject = Some(word),
                _ => return Err(unexpected(word)),
            }
        }
        Ok(found)
    }

    fn dev(self) -> Result<String, Failure> {
        self.dev.ok_or_else(|| Failure::usage("`dev NAME` is missing"))
    }

    fn address(&self) -> Result<IpAddr, Failure> {
        ip_address(
            self.subject.ok_or_else(|| Failure::usage("the neighbour's address is missing"))?,
        )
    }

    fn endpoint(&self) -> Result<Endpoint, Failure> {
        self.subject.ok_or_else(|| Failure::usage("the endpoint is missing"))?.parse()
    }
}

pub(super) fn add_neighbour(words: &mut Words<'_>, replace: bool) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::SubjectAndLladdr)?;
    let address = given.address()?;
    let endpoint =
        Lladdr::new(&given.lladdr).ok_or_else(|| Failure::usage("`lladdr ENDPOINT` is missing"))?;
    Ok(Command::Change(given.dev()?, Request::AddNeighbour { address, endpoint, replace }))
}

pub(super) fn delete_neighbour(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let address = given.address()?;
    Ok(Command::Change(given.dev()?, Request::DeleteNeighbour { address }))
}

pub(super) fn get_neighbour(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let address = given.address()?;
    Ok(Command::GetNeighbour(given.dev()?, address))
}

pub(super) fn show_neighbours(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let only = if given.subject.is_some() { Some(given.address()?) } else { None };
    Ok(Command::ShowNeighbours(given.dev, only))
}

pub(super) fn flush_neighbours(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Nothing)?;
    Ok(Command::Change(given.dev()?, Request::FlushNeighbours))
}

pub(super) fn show_peers(words: &mut Words<'_>) -> Result<Command, Failure> {
    let leading = if words.peek() == Some("dev") { None } else { words.next() };
    let dev = words.option("dev")?.map(device_name).transpose()?;
    Ok(match leading.or_else(|| words.next()) {
        Some(peer) => Command::ShowPeer(dev, peer.into()),
        None => Command::ShowPeers(dev),
    })
}

pub(super) fn add_peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let endpoint = given.endpoint()?;
    Ok(Command::Change(given.dev()?, Request::AddPeer { endpoint }))
}

pub(super) fn delete_peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let endpoint = given.endpoint()?;
    Ok(Command::DeletePeer(given.dev()?, endpoint))
}

pub(super) fn reset_peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::Subject)?;
    let endpoint = given.endpoint()?;
    Ok(Command::ResetPeer(given.dev()?, endpoint))
}

pub(super) fn ping_peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    let given = TableArguments::parse(words, Takes::SubjectAndSize)?;
    let size = given.size.map(probe_size).transpose()?;
    let endpoint = given.endpoint()?;
    Ok(Command::PingPeer(given.dev()?, endpoint, size))
}

fn probe_size(word: &str) -> Result<u16, Failure> {
    word.parse().map_err(|_| {
        Failure::mistake(format!("size {word:?} is not valid; give up to 65535 bytes"))
    })
}
