//! The config file. Its values become the words of a command, and pass the same checks.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use ipnet::IpNet;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::{Changes, Endpoint, Saved, Settings, text};
use crate::control::Link;
use crate::failure::Failure;
use crate::packet::is_unicast;

type Entry<'a> = (&'a Spanned<DeString<'a>>, &'a Spanned<DeValue<'a>>);

/// Reads and checks a file.
pub fn read(path: &Path) -> Result<Saved, Failure> {
    let absolute = std::path::absolute(path).map_err(|error| text::unreadable(path, &error))?;
    parse(&text::read_text(path)?.0, &absolute)
}

/// Checks the text of the file at `path`.
pub fn parse(text: &str, path: &Path) -> Result<Saved, Failure> {
    let source = Source { text, path };
    let table = DeTable::parse(text).map_err(|error| {
        let (span, words) = (error.span().unwrap_or_default(), error.message());
        let line = text.lines().nth(source.line(span.start) - 1).unwrap_or_default();
        // No more than a key is repeated, in case this is a file of secrets.
        let key = line.trim_end_matches('=').split_once('=').map(|(key, _)| key.trim());
        let key = key.map(|key| format!(", for {:?}", format!("{key:.60}"))).unwrap_or_default();
        let hint = match words {
            "duplicate key" => r#"give it once, and several values as ["a", "b"]"#,
            _ => r#"write KEY = VALUE, and put an address or other text in straight quotes, "so""#,
        };
        source.mistake(span.start, format!("{words}{key}; {hint}"))
    })?;
    let (mut changes, mut netns, mut tables) = (Changes::new(), None, Vec::new());
    for entry @ (key, value) in table.get_ref() {
        let at = |words: &dyn Display| source.mistake(key.span().start, words);
        match (&**key.get_ref(), value.get_ref()) {
            (name @ ("neigh" | "route"), DeValue::Table(table)) => tables.push((name, table)),
            (name @ ("neigh" | "route"), _) => {
                return Err(at(&format!("{name} is a table; write [{name}]")));
            }
            ("netns", _) => netns = Some(source.word(entry)?),
            (name, _) if !Settings::has(name) => {
                let names = Settings::names().chain(["netns", "neigh", "route"]);
                return Err(at(&Failure::unknown(name, "a key", names)));
            }
            _ => changes.extend(source.setting(entry)?),
        }
    }
    let settings = Settings::default().changed(&changes).map_err(|failure| {
        // The message begins with the key that it is about.
        let named = failure.message.split([' ', '`']).find(|word| !word.is_empty());
        let key = table.get_ref().keys().find(|key| Some(&**key.get_ref()) == named);
        source.mistake(key.map_or(0, |key| key.span().start), failure)
    })?;
    let mut saved = Saved::new(settings);
    (saved.netns, saved.config) = (netns, Some(path.into()));
    let mut trial = Link::new(saved.settings.config(), 0);
    tables.sort_by_key(|&(name, _)| name);
    for (name, table) in tables {
        for entry @ (key, _) in table {
            let (subject, word) = (key.get_ref(), source.word(entry)?);
            let added = match name {
                _ if Settings::has(subject) => Err(format!("settings go before [{name}]")),
                "neigh" => neighbour(&mut saved, &mut trial, subject, &word),
                _ => route(&mut saved, subject, &word),
            };
            added.map_err(|why| source.mistake(key.span().start, format!("{subject:?}: {why}")))?;
        }
    }
    Ok(saved)
}

struct Source<'a> {
    text: &'a str,
    path: &'a Path,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }

    fn mistake(&self, offset: usize, words: impl Display) -> Failure {
        let path = self.path.to_string_lossy();
        Failure::mistake(format!("{}:{}: {words}", path.escape_debug(), self.line(offset)))
    }

    /// A value as it would be typed.
    fn word(&self, (key, value): Entry<'_>) -> Result<String, Failure> {
        let name = key.get_ref();
        let why = match value.get_ref() {
            DeValue::String(text) => return Ok(text.to_string()),
            DeValue::Boolean(on) => return Ok(if *on { "on" } else { "off" }.into()),
            DeValue::Integer(number) => {
                let value = i128::from_str_radix(number.as_str(), number.radix());
                return Ok(value.map_or_else(|_| number.to_string(), |value| value.to_string()));
            }
            DeValue::Table(_) if name.parse::<u8>().is_ok() => {
                "begins an address, which needs quotes"
            }
            DeValue::Array(_) => "takes one value, not a list",
            _ => "takes text, a whole number, true or false",
        };
        Err(self.mistake(value.span().start, format!("{name:?} {why}")))
    }

    fn setting(&self, (key, value): Entry<'_>) -> Result<Changes, Failure> {
        let name = &**key.get_ref();
        let values = match value.get_ref() {
            DeValue::Array(values) if Settings::is_list(name) => values,
            _ => std::slice::from_ref(value),
        };
        let change = |value: &Spanned<DeValue<'_>>| {
            let mut word = self.word((key, value))?;
            if name == "key-file" && !matches!(&*word, "none" | "") {
                word = self.path.with_file_name("").join(word).to_string_lossy().into();
            }
            if Settings::is_list(name) && word.contains(',') {
                let why = format!(r#"{name:?} takes several values as ["a", "b"]"#);
                return Err(self.mistake(value.span().start, why));
            }
            let change = (name.to_owned(), word);
            let checked = Settings::default().with(std::slice::from_ref(&change));
            checked.map(|_| change).map_err(|failure| self.mistake(value.span().start, failure))
        };
        values.iter().map(change).collect()
    }
}

/// Adds an entry, unless it is this host's own in a table that a fleet shares.
fn neighbour(
    saved: &mut Saved,
    trial: &mut Link,
    address: &str,
    endpoint: &str,
) -> Result<(), String> {
    let address: IpAddr = address.parse().map_err(|_| "give an IP address, with no prefix")?;
    let endpoint = endpoint.parse::<Endpoint>().map_err(|failure| failure.message)?;
    let endpoint = endpoint.or_port(saved.settings.port);
    if endpoint != saved.settings.endpoint() {
        saved.check_for_mix_up(address, endpoint.ip())?;
        trial
            .set_neighbour(address, Some(endpoint), Instant::now())
            .map_err(|it| it.to_string())?;
        if saved.neighbours.insert(address, endpoint).is_some() {
            return Err("this address is listed twice".into());
        }
    }
    Ok(())
}

/// The same for a route.
fn route(saved: &mut Saved, prefix: &str, gateway: &str) -> Result<(), String> {
    let gateway = gateway.parse().ok().filter(|&gateway| is_unicast(gateway));
    let gateway: IpAddr = gateway.ok_or("give the gateway's IP address, with no prefix")?;
    let prefix = match prefix {
        "default" => IpNet::new(gateway, 0).ok().map(|all| all.trunc()),
        _ => prefix.parse().or_else(|_| prefix.parse::<IpAddr>().map(IpNet::from)).ok(),
    };
    let prefix = prefix.ok_or("give a prefix, like 10.20.0.0/16, or default")?;
    let own = &saved.settings.address;
    if prefix != prefix.trunc() {
        Err(format!("this has bits beyond its length; give {}", prefix.trunc()))
    } else if prefix.addr().is_ipv6() && gateway.is_ipv4() {
        Err("an IPv6 route needs an IPv6 gateway".into())
    } else if let Err(why) = saved.check_gateway(gateway) {
        Err(why)
    } else if own.iter().all(|net| net.addr() != gateway)
        && saved.routes.insert(prefix, gateway).is_some()
    {
        Err("this prefix is listed twice".into())
    } else {
        Ok(())
    }
}

/// The file that would make this link.
pub fn write(saved: &Saved) -> Result<String, toml::ser::Error> {
    let mut file = toml::Table::try_from(&saved.settings)?;
    file.retain(|_, value| value.as_array().is_none_or(|list| !list.is_empty()));
    file.extend(saved.netns.clone().map(|netns| ("netns".into(), netns.into())));
    let tables = [
        ("neigh", toml::Table::try_from(&saved.neighbours)?),
        ("route", toml::Table::try_from(&saved.routes)?),
    ];
    let tables = tables.into_iter().filter(|(_, table)| !table.is_empty());
    file.extend(tables.map(|(name, table)| (name.into(), table.into())));
    toml::to_string(&file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"local = "192.0.2.1"
address = ["10.9.0.1/24"]
mtu = 9000
offload = false
key-file = "ibt0.key"

[neigh]
"10.9.0.1" = "192.0.2.1"
"10.9.0.2" = "192.0.2.2"

[route]
"10.10.0.0/16" = "10.9.0.1"
"10.20.0.0/16" = "10.9.0.2"
"#;

    fn read(text: &str) -> Result<Saved, Failure> {
        parse(text, Path::new("/etc/ibtun/ibt0.toml"))
    }

    #[test]
    fn a_host_ignores_its_own_entries_and_its_link_prints_as_a_file_that_means_the_same() {
        let saved = read(FILE).unwrap();
        let json = serde_json::json!(saved);
        assert_eq!(json["neighbours"], serde_json::json!({"10.9.0.2": "192.0.2.2:4755"}));
        assert_eq!(json["routes"], serde_json::json!({"10.20.0.0/16": "10.9.0.2"}));
        assert_eq!(json["settings"]["key-file"], "/etc/ibtun/ibt0.key");
        assert_eq!((saved.settings.mtu, saved.settings.offload), (9000, false));
        assert_eq!(read(&write(&saved).unwrap()), Ok(saved));
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        for text in [
            FILE.replace('\n', "\r\n"),
            format!("\u{feff}{FILE}"),
            FILE.replace('\n', "\t# a comment\n"),
            FILE.replace(r#"["10.9.0.1/24"]"#, "'10.9.0.1/24'"),
            FILE.replace("9000", "\"9000\"").replace("false", "\"off\""),
            FILE.replace("9000", "0x23_28").trim_end().into(),
        ] {
            assert_eq!(read(&text), read(FILE), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_file_line_and_key() {
        for (good, bad, line, words) in [
            ("mtu", "mut", 3, r#""mut" is not a key; did you mean `mtu`?"#),
            ("key-file", "key_file", 5, "did you mean `key-file`?"),
            ("9000", "90000", 3, r#"mtu "90000" is not valid"#),
            ("9000", "[9000]", 3, r#""mtu" takes one value"#),
            (r#"["10.9.0.1/24"]"#, "'10.9.0.1/24, fd09::1/64'", 2, r#"values as ["a", "b"]"#),
            ("9000", "9000.0", 3, r#""mtu" takes text"#),
            ("offload = false", "mtu = 1500", 4, r#"duplicate key, for "mtu"; give it once"#),
            ("key-file = \"ibt0.key\"", "discover = true", 5, "needs `allow` or `key-file`"),
            ("local = \"192.0.2.1\"", "local = 192.0.2.1", 1, r#"for "local"; write KEY = VALUE"#),
            ("local = \"192.0.2.1\"", "", 1, "`local` is missing"),
            ("\"10.9.0.2\" =", "10.9.0.2 =", 9, "needs quotes"),
            ("\"10.9.0.2\" =", "tos =", 9, "settings go before [neigh]"),
            ("192.0.2.2", "2001:db8::2", 9, "one IP version"),
            ("10.20.0.0/16", "10.20.0.1/16", 13, "give 10.20.0.0/16"),
            ("= \"10.9.0.2\"", "= \"10.8.0.2\"", 13, "the gateway 10.8.0.2 is in no `address`"),
        ] {
            let Failure { status, message } = read(&FILE.replace(good, bad)).unwrap_err();
            let place = format!("/etc/ibtun/ibt0.toml:{line}: ");
            assert!(
                status == 1 && message.starts_with(&place) && message.contains(words),
                "{message}"
            );
        }
    }

    #[test]
    fn a_key_file_that_is_given_by_mistake_is_not_printed() {
        for text in ["5ec2e7\n", "5ec2e7==\n"] {
            assert!(!read(text).unwrap_err().message.contains("5ec2e7"));
        }
    }

    #[test]
    fn the_example_in_the_package_is_valid_and_names_every_setting() {
        let example = include_str!("../../packaging/ibt0.toml");
        read(example).unwrap();
        assert!(Settings::names().all(|name| example.contains(&format!("{name} = "))));
    }
}
