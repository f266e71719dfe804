//! From words to a command. Options, objects and commands may be shortened; nothing else may.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::options::Options;
use super::words::{Words, device_name, expand, mistake, unexpected};
use super::{help, limits};
use crate::api::Request;
use crate::config::{Changes, Endpoint, Settings};
use crate::control::{Lladdr, NeighbourError};
use crate::daemon::Launch;
use crate::util::failure::Failure;
use crate::wire::MAX_ENDS;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    /// On this object.
    Help(&'static str),
    Version,
    Daemon(Launch),
    /// And whether to set it up.
    AddLink(Launch, bool),
    /// And whether to set it up or down, if either was said.
    EnsureLink(Launch, Option<bool>),
    DeleteLink(String),
    WaitForLink(String, Option<Duration>),
    /// And whether only those that are up.
    ShowLinks(Option<String>, bool),
    ShowConfig(String),
    /// With the file that says which namespace it is in.
    Reload(String, Option<PathBuf>),
    Restart(String, Changes),
    ShowNeighbours(Option<String>, Option<IpAddr>),
    GetNeighbour(String, IpAddr),
    ShowFdb(Option<String>),
    FlushFdb(Option<String>),
    ShowPeers(Option<String>),
    ResetPeer(String, Endpoint),
    /// And the size of a probe to send.
    PingPeer(String, Endpoint, Option<u16>),
    Change(String, Request),
    Monitor(Option<String>),
    Metrics(Option<String>),
    /// For this link alone, or for a new one with these values of `local`.
    Doctor(Option<String>, Changes),
    SelfTest(Changes),
    CheckConfig(PathBuf),
    GenerateKey,
}

impl Command {
    fn takes_all(&self) -> bool {
        matches!(self, Self::ShowLinks(..) | Self::Metrics(_) | Self::Monitor(_) | Self::Doctor(..))
    }
}

const OBJECTS: [&str; 13] = [
    "link",
    "neighbour",
    "neighbor",
    "peer",
    "fdb",
    "daemon",
    "doctor",
    "monitor",
    "metrics",
    "config",
    "genkey",
    "selftest",
    "help",
];

pub(super) fn parse(words: &[String]) -> Result<(Options, Command), Failure> {
    const OPTIONS: [&str; 13] = [
        "-stats",
        "-statistics",
        "-details",
        "-json",
        "-pretty",
        "-brief",
        "-netns",
        "-all",
        "-4",
        "-6",
        "-Version",
        "-version",
        "-help",
    ];
    let (mut words, mut options) = (Words::new(words), Options::default());
    while let Some(word) = words.peek().filter(|word| word.starts_with('-') && word.len() > 1) {
        words.next();
        let short = word.strip_prefix('-').filter(|rest| rest.len() > 1 && rest.starts_with('-'));
        match expand(short.unwrap_or(word), "an option", &OPTIONS)? {
            "-stats" | "-statistics" => options.statistics = true,
            "-details" => options.details = true,
            "-json" => options.json = true,
            "-pretty" => options.pretty = true,
            "-brief" => options.brief = true,
            "-netns" => options.netns = Some(words.single_value("-n")?.into()),
            "-all" => options.all = true,
            family @ ("-4" | "-6") => options.ipv6 = Some(family == "-6"),
            "-help" => return Ok((options, Command::Help("help"))),
            _ => return Ok((options, Command::Version)),
        }
    }
    let object = expand(words.need("a command")?, "a command", &OBJECTS)?;
    let with_help = |failure| help::point_to_page(failure, object);
    let command = match object {
        "help" => {
            let topic = words.next().map(|word| if word == "settings" { "link" } else { word });
            let topic = topic.map(|word| expand(word, "a command", &OBJECTS));
            return Ok((options, Command::Help(topic.unwrap_or(Ok("help"))?)));
        }
        _ if words.want_help() => return Ok((options, Command::Help(object))),
        "link" => link(&mut words).map_err(with_help)?,
        "neighbour" | "neighbor" => neighbour(&mut words).map_err(with_help)?,
        "peer" => peer(&mut words).map_err(with_help)?,
        "fdb" => fdb(&mut words).map_err(with_help)?,
        "daemon" => Command::Daemon(launch(&mut words).map_err(with_help)?.0),
        "doctor" => doctor(&mut words).map_err(with_help)?,
        "selftest" => selftest(&mut words).map_err(with_help)?,
        "monitor" => Command::Monitor(words.any_name()?),
        "metrics" => Command::Metrics(words.any_name()?),
        "config" => {
            expand(words.need("`check FILE`")?, "a command of `config`", &["check"])?;
            Command::CheckConfig(words.need("the file")?.into())
        }
        _ => Command::GenerateKey,
    };
    options.warnings = words.end().map_err(with_help)?;
    if options.all && (options.netns.is_some() || !command.takes_all()) {
        return Err(mistake(
            "-all is for `link show`, `metrics`, `monitor` and `doctor`, without -n",
        ));
    }
    Ok((options, command))
}

fn link(words: &mut Words<'_>) -> Result<Command, Failure> {
    Ok(
        match words.verb(
            "link",
            &["add", "set", "delete"],
            &["wait", "showconf", "reload", "restart", "ensure"],
        )? {
            "add" => {
                launch(words).map(|(launch, up)| Command::AddLink(launch, up == Some(true)))?
            }
            "ensure" => launch(words).map(|(launch, up)| Command::EnsureLink(launch, up))?,
            "set" => {
                let (name, mut up) = (words.name("dev")?, None);
                let changes = settings(words, |word, words| match word {
                    "up" | "down" => {
                        words.note_value("the state", word);
                        up = Some(word == "up");
                        Ok(())
                    }
                    _ => Err(not_a_setting(word)),
                })?;
                if up.is_none() && changes.is_empty() {
                    return Err(mistake("`up`, `down` or a setting is missing"));
                }
                Command::Change(name, Request::SetLink { changes, up })
            }
            "restart" => Command::Restart(
                words.name("dev")?,
                settings(words, |word, _| Err(not_a_setting(word)))?,
            ),
            "reload" => {
                Command::Reload(words.name("dev")?, words.option("config")?.map(PathBuf::from))
            }
            "showconf" => Command::ShowConfig(words.name("dev")?),
            "delete" => Command::DeleteLink(words.name("dev")?),
            "wait" => Command::WaitForLink(
                words.name("dev")?,
                words.option("timeout")?.map(seconds).transpose()?,
            ),
            _ => {
                let (up, name) = (words.skip("up"), words.any_name()?);
                Command::ShowLinks(name, up || words.skip("up"))
            }
        },
    )
}

fn doctor(words: &mut Words<'_>) -> Result<Command, Failure> {
    let mut locals = Changes::new();
    while let Some(word) = words.option("local")? {
        locals.push(("local".into(), word.into()));
    }
    limits::check(&locals)?;
    Settings::default().with(&locals)?;
    let name = if locals.is_empty() { words.any_name()? } else { None };
    Ok(Command::Doctor(name, locals))
}

fn selftest(words: &mut Words<'_>) -> Result<Command, Failure> {
    const SETTINGS: [&str; 6] = ["local", "fabric", "receive", "queues", "txring", "rxring"];
    let refuse = |word: &str| Failure::unknown(word, "a setting of `selftest`", SETTINGS);
    let changes = settings(words, |word, _| Err(refuse(word)))?;
    match changes.iter().find(|(name, _)| !SETTINGS.contains(&name.as_str())) {
        Some((name, _)) => Err(refuse(name)),
        None => Ok(Command::SelfTest(changes)),
    }
}

fn seconds(word: &str) -> Result<Duration, Failure> {
    let seconds = word.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| Failure::mistake(format!("timeout {word:?} is not valid; give seconds")))
}

fn not_a_setting(word: &str) -> Failure {
    match word {
        "name" => Failure::mistake("a link is renamed with `ip link set`"),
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

/// What to start, and whether `up` or `down` was said.
fn launch(words: &mut Words<'_>) -> Result<(Launch, Option<bool>), Failure> {
    if let [first, second, ..] = words.rest()
        && (first == "local" && second.parse::<IpAddr>().is_ok()
            || first == "config" && second.contains(['.', '/']))
    {
        return Err(mistake("the device's name is missing"));
    }
    words.skip("dev");
    let (name, mut netns, mut config, mut up) = (words.name("name")?, None, None, None);
    let changes = settings(words, |word, words| match word {
        "netns" => words.single_value(word).map(|value| netns = Some(value.into())),
        "config" => words.single_value(word).map(|value| config = Some(value.into())),
        "up" | "down" => {
            words.note_value("the state", word);
            up = Some(word == "up");
            Ok(())
        }
        _ => Err(not_a_setting(word)),
    })?;
    if let (Some(_), Some((setting, _))) = (&config, changes.first()) {
        return Err(Failure::mistake(format!(
            "`{setting}` cannot go with `config`; put it in the file"
        )));
    }
    Ok((Launch { name, netns, config, changes }, up))
}

/// The rest of the words as settings, each checked. `other` gets the words that are none.
fn settings<'a>(
    words: &mut Words<'a>,
    mut other: impl FnMut(&str, &mut Words<'a>) -> Result<(), Failure>,
) -> Result<Changes, Failure> {
    let mut changes = Changes::new();
    while let Some(word) = words.next() {
        if Settings::is_list(word) {
            changes.push((word.into(), words.value(word)?.into()));
        } else if Settings::has(word) {
            changes.push((word.into(), words.single_value(word)?.into()));
        } else {
            other(word, words)?;
        }
    }
    limits::check(&changes)?;
    let checked = Settings::default().with(&changes)?;
    // The daemon has another working directory.
    if let Some(path) = checked.key_file {
        changes.retain(|(name, _)| name != "key-file");
        changes.push(("key-file".into(), path.to_string_lossy().into()));
    }
    Ok(changes)
}

/// What `neigh` and `peer` take, in any order.
#[derive(Default)]
struct Arguments<'a> {
    subject: Option<&'a str>,
    dev: Option<String>,
    lladdr: Vec<Endpoint>,
    size: Option<&'a str>,
}

impl<'a> Arguments<'a> {
    /// `keyword` is the one that the command takes besides `dev`, if any.
    fn parse(words: &mut Words<'a>, takes_subject: bool, keyword: &str) -> Result<Self, Failure> {
        let mut found = Self::default();
        while let Some(word) = words.next() {
            match word {
                "dev" if found.dev.is_none() => found.dev = Some(device_name(words.value(word)?)?),
                "size" if keyword == word => found.size = Some(words.single_value(word)?),
                "lladdr" if found.lladdr.len() >= MAX_ENDS => {
                    return Err(Failure::mistake(NeighbourError::TooManyEndpoints));
                }
                "lladdr" if keyword == word => found.lladdr.push(words.value(word)?.parse()?),
                "nud" if keyword == "lladdr" && words.skip("permanent") => {}
                "to" if takes_subject && found.subject.is_none() => {}
                _ if takes_subject && found.subject.is_none() => found.subject = Some(word),
                _ => return Err(unexpected(word)),
            }
        }
        Ok(found)
    }

    fn dev(self) -> Result<String, Failure> {
        self.dev.ok_or_else(|| mistake("`dev NAME` is missing"))
    }

    fn address(&self) -> Result<IpAddr, Failure> {
        let word = self.subject.ok_or_else(|| mistake("the neighbour's address is missing"))?;
        word.parse().map_err(|_| {
            Failure::mistake(format!(
                "{word:?} is not an IP address; give one with no prefix or port"
            ))
        })
    }
}

fn neighbour(words: &mut Words<'_>) -> Result<Command, Failure> {
    let verb = words.verb("neigh", &["add", "replace", "delete", "get", "flush"], &["change"])?;
    let (adds, replace) = (matches!(verb, "add" | "replace" | "change"), verb != "add");
    let given = Arguments::parse(words, verb != "flush", if adds { "lladdr" } else { "" })?;
    let request = match verb {
        "show" => {
            let only = given.subject.map(|_| given.address()).transpose()?;
            return Ok(Command::ShowNeighbours(given.dev, only));
        }
        "get" => {
            let address = given.address()?;
            return Ok(Command::GetNeighbour(given.dev()?, address));
        }
        "flush" => Request::FlushNeighbours,
        "delete" => Request::DeleteNeighbour { address: given.address()? },
        _ => Request::AddNeighbour {
            address: given.address()?,
            endpoint: Lladdr::new(&given.lladdr)
                .ok_or_else(|| mistake("`lladdr ENDPOINT` is missing"))?,
            replace,
        },
    };
    Ok(Command::Change(given.dev()?, request))
}

fn fdb(words: &mut Words<'_>) -> Result<Command, Failure> {
    let (verb, name) = (words.verb("fdb", &["flush"], &[])?, words.any_name()?);
    Ok(if verb == "flush" { Command::FlushFdb(name) } else { Command::ShowFdb(name) })
}

fn peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    let verb = words.verb("peer", &["reset", "ping", "add", "delete"], &[])?;
    if verb == "show" {
        return words.any_name().map(Command::ShowPeers);
    }
    let given = Arguments::parse(words, true, if verb == "ping" { "size" } else { "" })?;
    let size = given.size.map(|word| {
        word.parse().map_err(|_| {
            Failure::mistake(format!("size {word:?} is not valid; give up to 65535 bytes"))
        })
    });
    let size = size.transpose()?;
    let endpoint = given.subject.ok_or_else(|| mistake("the endpoint is missing"))?.parse()?;
    Ok(match verb {
        "add" => Command::Change(given.dev()?, Request::AddPeer { endpoint }),
        "delete" => Command::Change(given.dev()?, Request::DeletePeer { endpoint }),
        "reset" => Command::ResetPeer(given.dev()?, endpoint),
        _ => Command::PingPeer(given.dev()?, endpoint, size),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn line(text: &str) -> Result<(Options, Command), Failure> {
        parse(&text.split_whitespace().map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn short_and_long_forms_mean_the_same() {
        for (short, long) in [
            ("l", "link show"),
            ("l ls ibt0", "link show dev ibt0"),
            ("l s ibt0 up", "link set dev ibt0 up"),
            ("l a ibt0 local ::1", "link add name ibt0 local ::1"),
            ("n sh", "neighbor show"),
            ("n a ::2 dev a lladdr ::3 nud permanent", "neigh add ::2 lladdr ::3 dev a"),
            (
                "-s -d -j -p -br -n x p",
                "--statistics -details --json -pretty -brief --netns x peer show",
            ),
            ("link add help", "help link"),
            ("n h", "neighbour add --help"),
            ("l sh a up", "link show up dev a"),
            ("l showc a", "link showconf dev a"),
            ("mo a", "monitor dev a"),
            ("doc a", "doctor dev a"),
            ("-h", "help"),
        ] {
            assert_eq!(line(short).unwrap(), line(long).unwrap(), "{short}");
        }
    }

    #[test]
    fn a_value_that_replaces_another_gets_a_warning_that_names_both() {
        let warnings = |text| line(text).unwrap().0.warnings;
        assert_eq!(
            warnings("link add a port 1 mtu 9000 port 2"),
            [r#"`port` is given twice; "2" is used, and "1" is not"#]
        );
        assert_eq!(warnings("-n x -n y link add a netns x netns y up down").len(), 3);
        assert_eq!(warnings("link set a up down tos 1 tos 2").len(), 2);
        assert_eq!(warnings("link set a tos 1 tos 1 address 10.0.0.1/8 address ::2/64").len(), 0);
    }

    #[test]
    fn a_link_can_be_named_in_advice_whatever_its_name() {
        for name in ["ibt0", "dev", "name", "help", "up", "down", "local", "config", "mtu", "a;b'c"]
        {
            let parsed = |text: String| parse(&shlex::split(&text).unwrap()).unwrap().1;
            let (new, old) =
                (crate::util::shell_quote::new_link(name), crate::util::shell_quote::link(name));
            let Command::AddLink(launch, _) = parsed(format!("link add {new} netns x")) else {
                panic!("{name}")
            };
            assert_eq!(launch.name, name);
            assert!(matches!(parsed(format!("link add {new}")), Command::AddLink(..)));
            assert_eq!(parsed(format!("link del {old}")), Command::DeleteLink(name.into()));
            assert_eq!(
                parsed(format!("link show {old}")),
                Command::ShowLinks(Some(name.into()), false)
            );
            assert!(
                matches!(parsed(format!("link set {old} up")), Command::Change(it, _) if it == name)
            );
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (words, named) in [
            ("", "a command is missing"),
            ("lnk", "\"lnk\" is not a command; did you mean `link`?"),
            ("link sohw", "did you mean `show`?"),
            ("link set a mut 1500", "did you mean `mtu`?"),
            ("link set a quickly", "is not a setting; see `ibtun link help`"),
            ("link set a mtu=9000", "write a space in place of `=`"),
            ("link add ibt1 a.toml", "given as `config FILE`"),
            ("daemon a quickly", "see `ibtun daemon help`"),
            ("neigh add 10.9.0.7 198.51.100.7 dev x", "see `ibtun neigh help`"),
            ("peer ping dev a", "see `ibtun peer help`"),
            ("link add a config a.toml mtu 1500", "put it in the file"),
            ("doctor local 192.0.2", "an IP address"),
            ("selftest port 4755", "\"port\" is not a setting of `selftest`"),
            ("selftest fabrik tcp", "did you mean `fabric`?"),
            ("-all link del a", "-all is for"),
            ("-x link", "\"-x\" is not an option"),
            ("link add local 192.0.2.1", "name is missing"),
            ("link add a/b local ::1", "not a device name"),
            ("link add sixteen-bytes-xx local ::1", "not a device name"),
            ("link add a local", "the value of `local` is missing"),
            ("link add a loc ::1", "\"loc\" is not a setting"),
            ("link set a", "a setting is missing"),
            ("link show -j", "options come first"),
            ("link del a b", "\"b\" is not expected"),
            ("link wait a timeout -1", "give seconds"),
            ("neigh add 10.9.0.2/24 lladdr ::1 dev a", "not an IP address"),
            ("neigh add 10.9.0.2 lladdr 192.0.2 dev a", "not an endpoint"),
            ("neigh add 10.9.0.2 lladdr ::1", "`dev NAME` is missing"),
            ("peer ping ::1 dev a size 65536", "up to 65535"),
            ("peer reset dev a", "the endpoint is missing"),
        ] {
            let failure = line(words).unwrap_err();
            assert!(failure.status == 1 && failure.message.contains(named), "{words}: {failure}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_words_give_a_command_or_one_line(
            words in prop::collection::vec("link|n|peer|add|set|dev|mtu|lladdr|-n|a|(?s).{0,6}", 0..7),
        ) {
            prop_assert!(parse(&words).err().is_none_or(|failure| !failure.message.contains('\n')));
        }
    }
}
