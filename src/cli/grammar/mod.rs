//! Parses the words of a command line into a [`Command`].
//!
//! A command line has options, an object, a verb and arguments, as in `ibtun -j link show ibt0`. As in
//! `ip`, the first three may be abbreviated. Arguments may not.

mod arguments;
mod commands;
mod options;
mod words;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use commands::SHOW;
#[cfg(test)]
pub(super) use commands::SettingSet;
pub(super) use commands::{OBJECTS, Object, Verb};
pub(super) use options::{FLAGS, Options};
use words::{Words, expand};

use crate::api::Request;
use crate::cli::commands::cert::CertCommand;
use crate::config::{Changes, Endpoint};
use crate::daemon::Launch;
use crate::util::error::Failure;

/// A parsed command. Each `String` is the name of a link. Where that is optional, `None` means all links.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    /// Prints the page of help for the object with this name.
    Help(&'static str),
    Version,
    Daemon(Launch),
    /// The flag says whether to bring the link up.
    AddLink(Launch, bool),
    /// The flag is `Some` if `up` or `down` was given, and true for `up`.
    EnsureLink(Launch, Option<bool>),
    DeleteLink(String),
    /// The duration is the timeout.
    WaitForLink(String, Option<Duration>),
    /// The flag limits the listing to links that are up.
    ShowLinks(Option<String>, bool),
    ShowConfig(String),
    /// The path is a config file for the link to use. It may also say which namespace the link is in.
    Reload(String, Option<PathBuf>),
    Restart(String, Changes),
    /// The address limits the listing to one entry.
    ShowNeighbours(Option<String>, Option<IpAddr>),
    GetNeighbour(String, IpAddr),
    ShowFdb(Option<String>),
    FlushFdb(Option<String>),
    ShowPeers(Option<String>),
    /// The second word selects a peer. If no link is named, it may be the name of a link instead.
    ShowPeer(Option<String>, String),
    DeletePeer(String, Endpoint),
    ResetPeer(String, Endpoint),
    /// The number is the size of a probe to send after the handshake.
    PingPeer(String, Endpoint, Option<u16>),
    /// Sends a request that changes the link, and prints nothing.
    Change(String, Request),
    Monitor(Option<String>),
    Metrics(Option<String>),
    ServeMetrics(SocketAddr),
    Doctor(DoctorSubject),
    SelfTest(Changes),
    CheckConfig(PathBuf),
    Cert(CertCommand),
    GenerateKey,
}

/// What `doctor` checks, besides the host.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum DoctorSubject {
    /// The link with this name, or all links.
    Links(Option<String>),
    /// The settings of a link that does not exist yet.
    Settings(Changes),
    /// The config file of such a link.
    Config(PathBuf),
}

impl Command {
    /// Whether the option `-all` applies to it.
    fn takes_all(&self) -> bool {
        matches!(
            self,
            Self::ShowLinks(..)
                | Self::Metrics(_)
                | Self::ServeMetrics(_)
                | Self::Monitor(_)
                | Self::Doctor(..)
        )
    }
}

/// Parses a command line, without the name of the program.
pub(super) fn parse(words: &[String]) -> Result<(Options, Command), Failure> {
    let mut words = Words::new(words);
    let mut options = Options::default();
    if let Some(command) = options.parse(&mut words)? {
        return Ok((options, command));
    }
    let object = find_object(words.require("a command")?)?;
    if object.name() == "help" {
        // Any words after the topic are ignored, so `ibtun help link add` works.
        return Ok((options, help_topic(&mut words)?));
    }
    if words.ask_for_help() {
        return Ok((options, Command::Help(object.name())));
    }

    let with_help = |failure: Failure| failure.with_help_on(object.name());
    let verb = take_verb(object, &mut words).map_err(with_help)?;
    let command = (verb.parse)(&mut words).map_err(with_help)?;
    options.warnings = words.end().map_err(with_help)?;
    if options.all && (options.netns.is_some() || !command.takes_all()) {
        return Err(Failure::usage(
            "-all is for `link show`, `metrics`, `monitor` and `doctor` only, and cannot be used with -n",
        ));
    }
    Ok((options, command))
}

fn find_object(word: &str) -> Result<&'static Object, Failure> {
    expand(word, "a command", OBJECTS, |object| object.names)
}

fn help_topic(words: &mut Words<'_>) -> Result<Command, Failure> {
    Ok(Command::Help(match words.next() {
        None => "help",
        Some("settings") => "link",
        Some(word) => find_object(word)?.name(),
    }))
}

/// Finds which of an object's commands is meant, and takes its verb from the words.
fn take_verb(object: &Object, words: &mut Words<'_>) -> Result<&'static Verb, Failure> {
    let verbs = object.verbs;
    if let Some(unnamed) = verbs.iter().find(|verb| verb.names.is_empty()) {
        // The next word may be a link's name, so it counts as a verb only if it is written in full.
        let named = verbs.iter().find(|verb| verb.names.iter().any(|name| words.skip(name)));
        return Ok(named.unwrap_or(unnamed));
    }
    let kind = format!("a command of `{}`", object.name());
    match verbs.iter().find(|verb| verb.names == SHOW) {
        Some(show) if words.peek().is_none() => Ok(show),
        _ => expand(words.require(&kind)?, &kind, verbs, |verb| verb.names),
    }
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
            ("l r a", "link reload a"),
            ("l dele a", "link del a"),
            ("d a", "daemon a"),
            ("m", "monitor"),
            ("me listen [::1]:9", "metrics listen [0::1]:9"),
            ("me listen [127.0.0.1]:9", "metrics listen 127.0.0.1:9"),
            ("c c a", "config check a"),
            ("ce i d", "cert init d"),
            ("ce is a ca d days 9 address ::1", "cert issue a address ::1 ca d days 9"),
            ("p s dev a node2", "peer show node2 dev a"),
            ("doctor config", "doctor dev config"),
            ("n c ::2 lladdr ::3 dev a", "neigh replace ::2 lladdr ::3 dev a"),
            ("help settings", "link help"),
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
    fn a_suggested_command_parses_whatever_the_name_of_the_link() {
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
    fn the_error_names_the_mistake() {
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
            ("link set a", "give `up`, `down` or a setting"),
            ("link show -j", "options come first"),
            ("link del a b", "\"b\" is not expected"),
            ("link wait a timeout -1", "give seconds"),
            ("neigh add 10.9.0.2/24 lladdr ::1 dev a", "not an IP address"),
            ("neigh add 10.9.0.2 lladdr 192.0.2 dev a", "not an endpoint"),
            ("neigh add 10.9.0.2 lladdr ::1", "`dev NAME` is missing"),
            ("peer ping ::1 dev a size 65536", "up to 65535"),
            ("cert issue a address ::1", "`ca DIR` is missing"),
            ("cert issue a ca d address 10.9.0.1/24", "not an IP address"),
            ("cert issue a ca d days 0", "days \"0\" is not valid"),
            ("cert revoke a ca d days 1", "\"days\" is not expected"),
            ("doctor local ::1 mtu 1500", "\"mtu\" is not a setting of `doctor`"),
            ("metrics listen", "the address is missing"),
            ("metrics listen 9755", "such as 127.0.0.1:9755"),
            ("metrics listen :9755", "0.0.0.0:9755"),
            ("metrics listen ::1:9755", "[::1]:9755"),
            ("daemon a local ::1 watch", "needs `config FILE`"),
            ("link add a config a.toml watch", "only `ibtun daemon`"),
            ("peer reset dev a", "the endpoint is missing"),
        ] {
            let failure = line(words).unwrap_err();
            assert!(failure.status == 1 && failure.message.contains(named), "{words}: {failure}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_words_give_a_command_or_a_one_line_error(
            words in prop::collection::vec("link|n|peer|add|set|dev|mtu|lladdr|-n|a|(?s).{0,6}", 0..7),
        ) {
            prop_assert!(parse(&words).err().is_none_or(|failure| !failure.message.contains('\n')));
        }
    }
}
