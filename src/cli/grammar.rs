//! From words to a command. Options, objects and commands may be shortened; nothing else may.

use std::net::IpAddr;
use std::time::Duration;

use crate::daemon::{Changes, Endpoint, Failure, Launch, Request, Settings};

#[derive(Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub(super) struct Options {
    pub(super) statistics: bool,
    pub(super) details: bool,
    pub(super) json: bool,
    pub(super) pretty: bool,
    pub(super) brief: bool,
    /// Whether only IPv6 is wanted, or only IPv4.
    ipv6: Option<bool>,
    pub(super) netns: Option<String>,
}

impl Options {
    pub(super) fn wants(&self, address: IpAddr) -> bool {
        self.ipv6.is_none_or(|ipv6| ipv6 == address.is_ipv6())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    Help,
    Version,
    Daemon(Launch),
    AddLink(Launch),
    DeleteLink(String),
    WaitForLink(String, Option<Duration>),
    ShowLinks(Option<String>),
    ShowNeighbours(Option<String>, Option<IpAddr>),
    ShowPeers(Option<String>),
    Change(String, Request),
}

fn mistake(what: impl std::fmt::Display) -> Failure {
    Failure::mistake(format!("{what}; see `ibtun help`"))
}

/// The first of `choices` that begins with `word`.
fn expand<'a>(word: &str, kind: &str, choices: &[&'a str]) -> Result<&'a str, Failure> {
    let found = choices.iter().find(|choice| !word.is_empty() && choice.starts_with(word));
    found.copied().ok_or_else(|| mistake(format!("{word:?} is not {kind}")))
}

struct Words<'a>(&'a [String]);

impl<'a> Words<'a> {
    fn peek(&self) -> Option<&'a str> {
        self.0.first().map(String::as_str)
    }

    fn next(&mut self) -> Option<&'a str> {
        self.0.split_off_first().map(String::as_str)
    }

    fn need(&mut self, what: &str) -> Result<&'a str, Failure> {
        self.next().ok_or_else(|| mistake(format!("{what} is missing")))
    }

    fn value(&mut self, keyword: &str) -> Result<&'a str, Failure> {
        self.need(&format!("the value of `{keyword}`"))
    }

    /// An object's command, which is `show` if there is none.
    fn verb(&mut self, object: &str, verbs: &[&'static str]) -> Result<&'static str, Failure> {
        let choices = [verbs, &["show", "list", "ls", "help", "--help", "-h"]].concat();
        let kind = format!("a command of `{object}`");
        Ok(match self.next().map_or(Ok("show"), |word| expand(word, &kind, &choices))? {
            "list" | "ls" => "show",
            _ if matches!(self.peek(), Some("help" | "--help" | "-h")) && self.0.len() == 1 => {
                "help"
            }
            "--help" | "-h" => "help",
            verb => verb,
        })
    }

    /// A device's name, after `keyword` if that is there.
    fn name(&mut self, keyword: &str) -> Result<String, Failure> {
        if self.peek() == Some(keyword) {
            self.next();
        }
        device_name(self.need("the device's name")?)
    }

    fn end(&mut self) -> Result<(), Failure> {
        self.next().map_or(Ok(()), |word| Err(unexpected(word)))
    }
}

fn unexpected(word: &str) -> Failure {
    mistake(format!("{word:?} is not expected here"))
}

fn device_name(word: &str) -> Result<String, Failure> {
    if word.starts_with('-') {
        return Err(mistake(format!("{word:?} is not a device name, and options come first")));
    }
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
    if word.len() > 15 || matches!(word, "" | "." | "..") || word.contains(forbidden) {
        return Err(Failure::mistake(format!(
            "{word:?} is not a device name; give 1 to 15 bytes, with no space, `/`, `:` or `%`"
        )));
    }
    Ok(word.into())
}

pub(super) fn parse(words: &[String]) -> Result<(Options, Command), Failure> {
    const OPTIONS: [&str; 12] = [
        "-stats",
        "-statistics",
        "-details",
        "-json",
        "-pretty",
        "-brief",
        "-netns",
        "-4",
        "-6",
        "-Version",
        "-version",
        "-help",
    ];
    let (mut words, mut options) = (Words(words), Options::default());
    while let Some(word) = words.peek().filter(|word| word.starts_with('-') && word.len() > 1) {
        words.next();
        let short = word.strip_prefix('-').filter(|rest| rest.len() > 1 && rest.starts_with('-'));
        match expand(short.unwrap_or(word), "an option", &OPTIONS)? {
            "-stats" | "-statistics" => options.statistics = true,
            "-details" => options.details = true,
            "-json" => options.json = true,
            "-pretty" => options.pretty = true,
            "-brief" => options.brief = true,
            "-netns" => options.netns = Some(words.value("-n")?.into()),
            family @ ("-4" | "-6") => options.ipv6 = Some(family == "-6"),
            "-help" => return Ok((options, Command::Help)),
            _ => return Ok((options, Command::Version)),
        }
    }
    let objects = ["link", "neighbour", "neighbor", "peer", "daemon", "help"];
    let command = match expand(words.need("a command")?, "a command", &objects)? {
        "link" => link(&mut words)?,
        "neighbour" | "neighbor" => neighbour(&mut words)?,
        "peer" => peer(&mut words)?,
        "daemon" if !matches!(words.0, [word] if word == "help" || word == "--help") => {
            Command::Daemon(launch(&mut words)?)
        }
        _ => Command::Help,
    };
    if command != Command::Help {
        words.end()?;
    }
    Ok((options, command))
}

fn link(words: &mut Words<'_>) -> Result<Command, Failure> {
    Ok(match words.verb("link", &["add", "set", "delete", "wait"])? {
        "add" => Command::AddLink(launch(words)?),
        "set" => {
            let (name, mut up) = (words.name("dev")?, None);
            let changes = settings(words, |word, _| match word {
                "up" | "down" => {
                    up = Some(word == "up");
                    Ok(())
                }
                "name" => Err(Failure::mistake("a link is renamed with `ip link set`")),
                "netns" => Err(Failure::refused("`netns` can be given only to `ibtun link add`")),
                _ => Err(not_a_setting(word)),
            })?;
            if up.is_none() && changes.is_empty() {
                return Err(mistake("`up`, `down` or a setting is missing"));
            }
            Command::Change(name, Request::SetLink { changes, up })
        }
        "delete" => Command::DeleteLink(words.name("dev")?),
        "wait" => {
            let name = words.name("dev")?;
            let timeout = match words.next() {
                Some("timeout") => Some(seconds(words.value("timeout")?)?),
                Some(word) => return Err(unexpected(word)),
                None => None,
            };
            Command::WaitForLink(name, timeout)
        }
        "show" => Command::ShowLinks(words.peek().map(|_| words.name("dev")).transpose()?),
        _ => Command::Help,
    })
}

fn seconds(word: &str) -> Result<Duration, Failure> {
    let seconds = word.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| Failure::mistake(format!("timeout {word:?} is not valid; give seconds")))
}

fn not_a_setting(word: &str) -> Failure {
    mistake(format!("{word:?} is not a setting"))
}

fn launch(words: &mut Words<'_>) -> Result<Launch, Failure> {
    if let [first, second, ..] = words.0
        && first == "local"
        && second.parse::<IpAddr>().is_ok()
    {
        return Err(mistake("the device's name is missing"));
    }
    let (name, mut netns) = (words.name("name")?, None);
    let changes = settings(words, |word, words| match word {
        "netns" => words.value(word).map(|value| netns = Some(value.into())),
        _ => Err(not_a_setting(word)),
    })?;
    Ok(Launch { name, netns, changes })
}

/// The rest of the words as settings, each checked. `other` gets the words that are none.
fn settings<'a>(
    words: &mut Words<'a>,
    mut other: impl FnMut(&str, &mut Words<'a>) -> Result<(), Failure>,
) -> Result<Changes, Failure> {
    let mut changes = Changes::new();
    while let Some(word) = words.next() {
        if Settings::has(word) {
            changes.push((word.into(), words.value(word)?.into()));
        } else {
            other(word, words)?;
        }
    }
    Settings::default().with(&changes).map(|_| changes)
}

/// What `neigh` and `peer` take, in any order.
#[derive(Default)]
struct Arguments<'a> {
    subject: Option<&'a str>,
    dev: Option<String>,
    lladdr: Option<Endpoint>,
}

impl<'a> Arguments<'a> {
    fn parse(
        words: &mut Words<'a>,
        takes_subject: bool,
        takes_lladdr: bool,
    ) -> Result<Self, Failure> {
        let mut found = Self::default();
        while let Some(word) = words.next() {
            match word {
                "dev" if found.dev.is_none() => found.dev = Some(device_name(words.value(word)?)?),
                "lladdr" if takes_lladdr && found.lladdr.is_none() => {
                    found.lladdr = Some(words.value(word)?.parse()?);
                }
                "nud" if takes_lladdr && words.peek() == Some("permanent") => _ = words.next(),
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
    let verb = words.verb("neigh", &["add", "replace", "delete", "get", "flush"])?;
    if verb == "help" {
        return Ok(Command::Help);
    }
    let (adds, replace) = (matches!(verb, "add" | "replace"), verb == "replace");
    let given = Arguments::parse(words, !matches!(verb, "show" | "flush"), adds)?;
    let request = match verb {
        "show" => return Ok(Command::ShowNeighbours(given.dev, None)),
        "get" => {
            let address = given.address()?;
            return Ok(Command::ShowNeighbours(Some(given.dev()?), Some(address)));
        }
        "flush" => Request::FlushNeighbours,
        "delete" => Request::DeleteNeighbour { address: given.address()? },
        _ => Request::AddNeighbour {
            address: given.address()?,
            endpoint: given.lladdr.ok_or_else(|| mistake("`lladdr ENDPOINT` is missing"))?,
            replace,
        },
    };
    Ok(Command::Change(given.dev()?, request))
}

fn peer(words: &mut Words<'_>) -> Result<Command, Failure> {
    Ok(match words.verb("peer", &["reset"])? {
        "show" => Command::ShowPeers(Arguments::parse(words, false, false)?.dev),
        "reset" => {
            let given = Arguments::parse(words, true, false)?;
            let endpoint =
                given.subject.ok_or_else(|| mistake("the endpoint is missing"))?.parse()?;
            Command::Change(given.dev()?, Request::ResetPeer { endpoint })
        }
        _ => Command::Help,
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
            ("link add help", "--help"),
        ] {
            assert_eq!(line(short).unwrap(), line(long).unwrap(), "{short}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (words, named) in [
            ("", "a command is missing"),
            ("lnk", "\"lnk\" is not a command"),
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
            ("neigh add 10.9.0.2 lladdr host dev a", "not an endpoint"),
            ("neigh add 10.9.0.2 lladdr ::1", "`dev NAME` is missing"),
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
