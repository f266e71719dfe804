//! Reads and writes the config file. Its values pass the same checks as the words of a command.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde_json::{Map, Value};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::networks::Networks;
use super::protection::Waiver;
use super::{Endpoint, MAX_LIST, Saved, Setting, Settings, check_row};
use crate::control::{Lladdr, MAX_NEIGHBOURS, MAX_PEERS, NeighbourError};
use crate::netdev::Local;
use crate::packet::is_unicast;
use crate::util::error::Failure;

/// The TOML parser allocates up to 150 bytes for each token, and more for each list or table, so a
/// limit on the size of the file is not enough. A row of a table has six tokens, so this allows 300,000
/// rows.
const MAX_TOKENS: usize = 2_000_000;
/// The limit on lists, tables and dotted keys. It lets each neighbour have a list of endpoints and a
/// dotted key.
const MAX_NESTED: usize = 2 * MAX_NEIGHBOURS + 1000;

/// The maximum size of a config file or a key file.
pub(super) const MAX_MEBIBYTES: u64 = 16;

type ConfigKey<'a> = Spanned<DeString<'a>>;

/// Reads and checks a config file.
pub fn read(path: &Path) -> Result<Saved, Failure> {
    let absolute = std::path::absolute(path).map_err(|error| unreadable(path, &error))?;
    if absolute.to_str().is_none() {
        return Err(Failure::mistake(format!(
            "the path {absolute:?} is not UTF-8 text; move the file, or rename its directory"
        )));
    }
    parse(&decode(path, read_bytes(path)?)?, &absolute)
}

/// Reads a config file without parsing it.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    Ok(RawFile::read(path, MAX_MEBIBYTES)?.bytes)
}

/// Parses and checks the text of a config file. `path` is used in errors, and to resolve relative
/// paths.
pub fn parse(text: &str, path: &Path) -> Result<Saved, Failure> {
    let source = Source { text, path };
    source.check_size()?;
    let file = DeTable::parse(text).map_err(|error| source.syntax_error(&error))?;
    let mut saved = Saved::new(Settings::default());
    saved.config = Some(path.into());
    let (mut neighbours, mut routes) = (None, None);
    for (key, value) in file.get_ref() {
        match (&**key.get_ref(), value.get_ref()) {
            ("neigh", DeValue::Table(table)) => neighbours = Some(table),
            ("route", DeValue::Table(table)) => routes = Some(table),
            (name @ ("neigh" | "route"), _) => {
                let words = format!("`{name}` must be a table; begin it with the line [{name}]");
                return Err(source.mistake(key.span().start, words));
            }
            ("netns", _) => saved.netns = Some(source.word(key, value)?),
            (name, _) if Settings::has(name) => source.setting(key, value, &mut saved.settings)?,
            (name, _) => {
                let names = Settings::names().chain(["netns", "neigh", "route"]);
                let unknown = Failure::unknown(name, "a key", names).with_help_on("config");
                return Err(source.mistake(key.span().start, unknown));
            }
        }
    }
    let has_key = |name: &str| file.get_ref().keys().any(|key| **key.get_ref() == *name);
    if !has_key("mtu") {
        saved.settings.mtu = saved.settings.default_mtu();
    }
    saved.waivers = Waiver::in_file(&saved.settings, has_key);
    saved.settings.check().and_then(|()| saved.settings.check_mtu()).map_err(|error| {
        let key = file.get_ref().keys().find(|key| **key.get_ref() == error.name);
        source.mistake(key.map_or(0, |key| key.span().start), error)
    })?;
    // The neighbours are read before the routes, because a gateway is valid if it is a neighbour.
    let (mut peers, networks) = (BTreeSet::new(), saved.networks(&saved.settings));
    source.table("neigh", neighbours, |address, endpoints| {
        add_neighbour(&mut saved, &networks, &mut peers, address, endpoints)
    })?;
    source.table("route", routes, |prefix, gateways| match gateways {
        [gateway] => add_route(&mut saved, &networks, prefix, gateway),
        _ => Err("give one gateway for each route".into()),
    })?;
    Ok(saved)
}

/// The contents of a config file or a credential file.
pub(super) struct RawFile {
    pub bytes: Vec<u8>,
    pub metadata: Metadata,
}

impl RawFile {
    pub(super) fn read(path: &Path, max_mebibytes: u64) -> Result<Self, Failure> {
        let max_bytes = max_mebibytes << 20;
        let unfit =
            || io::Error::other(format!("it is not a regular file of up to {max_mebibytes} MiB"));
        let read = || {
            let metadata = fs::metadata(path)?;
            // Reading from a pipe could block the daemon for ever.
            if !metadata.is_file() || metadata.len() > max_bytes {
                return Err(unfit());
            }
            // The file may have grown since, and a file in /proc does not tell its size.
            let mut bytes = Vec::new();
            let len = File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
            if len as u64 > max_bytes { Err(unfit()) } else { Ok(Self { bytes, metadata }) }
        };
        read().map_err(|error| unreadable(path, &error))
    }
}

/// Converts the contents of a file to text.
pub(super) fn decode(path: &Path, bytes: Vec<u8>) -> Result<String, Failure> {
    String::from_utf8(bytes).map_err(|error| {
        let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        let line = valid.filter(|&&byte| byte == b'\n').count() + 1;
        Failure::mistake(format!(
            "line {line} of {path:?} is not UTF-8 text; save the file in the UTF-8 encoding"
        ))
    })
}

fn unreadable(path: &Path, error: &io::Error) -> Failure {
    match error.kind() {
        // Root can be refused too, because the systemd service lacks the capability that overrides a
        // file's mode.
        io::ErrorKind::PermissionDenied if rustix::process::geteuid().is_root() => {
            Failure::mistake(format!("no permission to read {path:?}; make root its owner"))
        }
        io::ErrorKind::PermissionDenied => Failure::cannot_use("read", path)(error.kind().into()),
        _ => Failure::mistake(format!("cannot read {path:?}: {error}")),
    }
}

/// A config file that is being parsed. It gives each error the path and the line number.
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

    /// Refuses a file that would take too much memory to parse.
    fn check_size(&self) -> Result<(), Failure> {
        use TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};

        let mut nested = 0;
        for (count, token) in toml_parser::Source::new(self.text).lex().enumerate() {
            nested +=
                usize::from(matches!(token.kind(), LeftSquareBracket | LeftCurlyBracket | Dot));
            let excess = if count > MAX_TOKENS {
                "is too long; the limit is about 300,000 lines"
            } else if nested > MAX_NESTED {
                "has too many lists, tables or unquoted addresses"
            } else {
                continue;
            };
            return Err(self.mistake(token.span().start(), format!("the file {excess}")));
        }
        Ok(())
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Failure {
        let (start, words) = (error.span().unwrap_or_default().start, error.message());
        let line = self.text.lines().nth(self.line(start) - 1).unwrap_or_default();
        if let Some(cause) = pasting_error(line) {
            return self.mistake(start, cause);
        }
        // The error quotes only the key and never the value, in case a key file was given by mistake.
        let key = line.trim_end_matches('=').split_once('=').map(|(key, _)| key.trim());
        let hint = match words {
            "duplicate key" if key.is_some_and(Settings::is_list) => {
                r#"give it once, and several values as ["a", "b"]"#
            }
            "duplicate key" => "give it once",
            _ => r#"write KEY = VALUE, with text in straight quotes, as in local = "192.0.2.1""#,
        };
        let key = key.map(|key| format!(", for {:?}", format!("{key:.60}"))).unwrap_or_default();
        self.mistake(start, format!("{words}{key}; {hint}"))
    }

    /// Calls `add` with the key and the values of each row of a table.
    fn table(
        &self,
        name: &str,
        table: Option<&DeTable<'_>>,
        mut add: impl FnMut(&str, &[String]) -> Result<(), String>,
    ) -> Result<(), Failure> {
        for (key, value) in table.into_iter().flatten() {
            let values = match value.get_ref() {
                DeValue::Array(values) => values,
                _ => std::slice::from_ref(value),
            };
            let words = values.iter().map(|value| self.word(key, value));
            let (subject, words) = (key.get_ref(), words.collect::<Result<Vec<_>, _>>()?);
            let added = if Settings::has(subject) {
                Err(format!("this is a setting, and settings go before [{name}]"))
            } else {
                add(subject, &words)
            };
            added.map_err(|why| self.mistake(key.span().start, format!("{subject:?}: {why}")))?;
        }
        Ok(())
    }

    /// Converts a TOML value to the word that would be typed on the command line.
    fn word(&self, key: &ConfigKey<'_>, value: &Spanned<DeValue<'_>>) -> Result<String, Failure> {
        let name = key.get_ref();
        let why = match value.get_ref() {
            DeValue::String(text) => return Ok(text.to_string()),
            DeValue::Boolean(on) => return Ok(if *on { "on" } else { "off" }.into()),
            DeValue::Integer(number) => {
                let value = i128::from_str_radix(number.as_str(), number.radix());
                return Ok(value.map_or_else(|_| number.to_string(), |value| value.to_string()));
            }
            // No setting takes a fraction, but the setting's own error says best which values are
            // allowed.
            DeValue::Float(number) if Settings::has(name) => return Ok(number.to_string()),
            DeValue::Table(_) if name.parse::<u8>().is_ok() => {
                "is the start of an address, which needs quotes around it"
            }
            DeValue::Array(_) => "takes one value, not a list",
            _ => "takes text, a whole number, true or false",
        };
        Err(self.mistake(value.span().start, format!("{name:?} {why}")))
    }

    fn setting(
        &self,
        key: &ConfigKey<'_>,
        value: &Spanned<DeValue<'_>>,
        settings: &mut Settings,
    ) -> Result<(), Failure> {
        let name = &**key.get_ref();
        let values = match value.get_ref() {
            DeValue::Array(values) if Settings::is_list(name) => values,
            _ => std::slice::from_ref(value),
        };
        if values.len() > MAX_LIST {
            let why = format!("{name:?} may have at most {MAX_LIST} values");
            return Err(self.mistake(key.span().start, why));
        }
        let is_file = Setting::named(name).is_some_and(Setting::is_file);
        for value in values {
            let mut word = self.word(key, value)?;
            if is_file && !matches!(&*word, "none" | "") {
                // A relative path starts at the directory of the config file.
                word = self.path.with_file_name("").join(word).to_string_lossy().into();
            }
            if name == "encrypt" && word == "prefer" {
                // Earlier releases had this value, and their files must still open.
                word = "on".into();
            }
            if Settings::is_list(name) && word.contains(',') {
                let why = format!(r#"{name:?} takes several values as ["a", "b"]"#);
                return Err(self.mistake(value.span().start, why));
            }
            settings
                .change(name, &word)
                .map_err(|error| self.mistake(value.span().start, error))?;
        }
        Ok(())
    }
}

/// Explains a syntax error that comes from copying a web page, or from an editor.
fn pasting_error(line: &str) -> Option<String> {
    if line.contains('\r') {
        return Some("a line ends with CR alone; save the file with LF or CR LF".into());
    }
    if ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence)) {
        return Some("this line is a Markdown fence; delete it".into());
    }
    let is_invisible = |it: char| it.is_whitespace() || "\u{200b}\u{2060}\u{feff}".contains(it);
    let before_comment = line.trim_start_matches('\u{feff}').split('#').next()?;
    let odd = before_comment.chars().find(|&it| !it.is_ascii() && is_invisible(it))?;
    let name = if odd == '\u{a0}' { "a no-break space" } else { "an invisible character" };
    Some(format!("this line has {name}, U+{:04X}; type a plain space in its place", u32::from(odd)))
}

/// Adds a row of `[neigh]`. A file that a fleet shares also has a row for this host. That row is
/// skipped, unless it lies in a `subnet`, where it gives the link its address.
fn add_neighbour(
    saved: &mut Saved,
    networks: &Networks,
    peers: &mut BTreeSet<Endpoint>,
    address: &str,
    endpoints: &[String],
) -> Result<(), String> {
    let address: IpAddr = address
        .parse()
        .map_err(|_| "this is not an IP address; give an address with no prefix length")?;
    let endpoints =
        endpoints.iter().map(|word| Ok(word.parse::<Endpoint>()?.or_port(saved.settings.port)));
    let endpoints =
        endpoints.collect::<Result<Vec<_>, Failure>>().map_err(|failure| failure.message)?;
    let lladdr = Lladdr::new(&endpoints).ok_or("the list is empty; give an endpoint")?;
    // If `local` or the endpoint is a name, the underlay addresses cannot be compared. Then only the
    // address inside the link shows that the row is this host's own.
    let is_own = (saved.settings.locals().any(|it| it.address().is_none())
        || lladdr.iter().any(|it| it.name().is_some()))
        && networks.is_own(address);
    match check_row(&saved.settings, address, &lladdr) {
        _ if is_own => return Ok(()),
        Err(NeighbourError::Own(_)) => return Ok(()),
        checked => {
            networks.check_neighbour(address, &lladdr)?;
            checked.map_err(|error| error.to_string())?;
        }
    }
    peers.insert(lladdr.first.clone());
    if saved.neighbours.insert(address, lladdr).is_some() {
        Err("this address is listed twice".into())
    } else if saved.neighbours.len() > MAX_NEIGHBOURS {
        Err(NeighbourError::Full(MAX_NEIGHBOURS, "neighbours").to_string())
    } else if peers.len() > MAX_PEERS {
        Err(NeighbourError::Full(MAX_PEERS, "peers").to_string())
    } else {
        Ok(())
    }
}

/// Adds a row of `[route]`. A route whose gateway is this link itself is meant for the other hosts, and
/// is skipped.
fn add_route(
    saved: &mut Saved,
    networks: &Networks,
    prefix: &str,
    gateway: &str,
) -> Result<(), String> {
    let gateway = gateway.parse().ok().filter(|&gateway| is_unicast(gateway));
    let gateway: IpAddr = gateway.ok_or(
        "the gateway is not valid; give the IP address of one host, with no prefix length",
    )?;
    let prefix = match prefix {
        "default" => IpNet::new(gateway, 0).ok().map(|all| all.trunc()),
        _ => prefix.parse().or_else(|_| prefix.parse::<IpAddr>().map(IpNet::from)).ok(),
    };
    let prefix = prefix.ok_or("this is not a prefix; give one like 10.20.0.0/16, or `default`")?;
    if prefix != prefix.trunc() {
        Err(format!("this prefix has host bits set; give {}", prefix.trunc()))
    } else if prefix.addr().is_ipv6() && gateway.is_ipv4() {
        Err("an IPv6 route needs an IPv6 gateway".into())
    } else if let Err(why) =
        networks.check_gateway(gateway, saved.neighbours.contains_key(&gateway))
    {
        Err(why)
    } else if !networks.is_own(gateway) && saved.routes.insert(prefix, gateway).is_some() {
        Err("this prefix is listed twice".into())
    } else {
        Ok(())
    }
}

/// Writes the config file that would create this link.
pub fn write(saved: &Saved) -> Result<String, toml::ser::Error> {
    write_all_but(saved, &Map::new())
}

/// Like [`write()`], but leaves out the settings that have their default values.
pub fn write_briefly(saved: &Saved) -> Result<String, toml::ser::Error> {
    // If `local` is a subnet, the default of `queues` depends on how many ports are in it when the link
    // starts. The default is then unknown, so `queues` is always written.
    let local = saved.settings.local.clone();
    let is_known = !local.iter().any(Local::is_subnet);
    let queues = is_known.then(|| Settings { local, ..Settings::default() }.queue_count());
    let mtu = saved.settings.default_mtu();
    write_all_but(saved, &Settings { mtu, queues, ..Settings::default() }.by_name())
}

fn write_all_but(saved: &Saved, omitted: &Map<String, Value>) -> Result<String, toml::ser::Error> {
    let mut settings = saved.settings.by_name();
    settings.retain(|name, value| {
        !value.is_null()
            && value.as_array().is_none_or(|list| !list.is_empty())
            && omitted.get(name) != Some(value)
    });
    if let [only] = &saved.settings.local[..] {
        settings.insert("local".into(), only.to_string().into());
    }
    let mut file = toml::Table::try_from(settings)?;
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
    fn a_host_skips_its_own_rows_and_a_written_file_reads_back_the_same() {
        let saved = read(FILE).unwrap();
        let json = serde_json::json!(saved);
        assert_eq!(json["neighbours"], serde_json::json!({"10.9.0.2": "192.0.2.2:4755"}));
        assert_eq!(json["routes"], serde_json::json!({"10.20.0.0/16": "10.9.0.2"}));
        assert_eq!(json["settings"]["key-file"], "/etc/ibtun/ibt0.key");
        assert_eq!((saved.settings.mtu, saved.settings.offload), (9000, false));
        assert_eq!(read(&write(&saved).unwrap()), Ok(saved));
    }

    #[test]
    fn the_tls_files_are_relative_to_the_config_file() {
        let text = "local = '::1'\ntls-ca = 'a'\ntls-crl = 'a'\ntls-cert = 'a'\ntls-key = 'a'";
        let paths: Vec<_> = read(text).unwrap().settings.credential_paths().into_values().collect();
        assert_eq!(paths, [Path::new("/etc/ibtun/a"); 4]);
    }

    #[test]
    fn a_brief_file_lacks_the_defaults_but_keeps_queues_where_a_subnet_may_have_more_ports() {
        for (local, keeps_queues) in [("eth1", false), ("192.0.2.0/24", true)] {
            let given = format!("local = \"{local}\"\nmtu = 9000\n");
            let mut saved = read(&given).unwrap();
            saved.settings.choose_queues(1);
            let queues = format!("queues = {}\n", saved.settings.queue_count());
            let expected = if keeps_queues { given + &queues } else { given };
            assert_eq!(write_briefly(&saved).unwrap(), expected);
        }
    }

    #[test]
    fn a_neighbour_may_have_a_list_of_endpoints_and_any_of_them_shows_a_hosts_own_entry() {
        let text = FILE
            .replace(r#"1" = "192.0.2.1""#, r#"1" = ["198.51.100.1", "192.0.2.1"]"#)
            .replace(r#""192.0.2.2""#, r#"["192.0.2.2", "198.51.100.2:9"]"#);
        let saved = read(&text).unwrap();
        let json = serde_json::json!(saved);
        let expected = serde_json::json!({"10.9.0.2": ["192.0.2.2:4755", "198.51.100.2:9"]});
        assert_eq!(json["neighbours"], expected);
        assert_eq!(serde_json::from_value::<Saved>(json).unwrap(), saved);
        assert_eq!(read(&write(&saved).unwrap()), Ok(saved));
    }

    #[test]
    fn line_endings_comments_and_the_spelling_of_values_do_not_change_the_meaning() {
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
    fn an_error_names_the_file_the_line_and_the_key() {
        for (good, bad, line, words) in [
            ("mtu", "mut", 3, r#""mut" is not a key; did you mean `mtu`?"#),
            ("[neigh]", "[neighbours]", 7, "is not a key; see `ibtun config help`"),
            ("key-file", "key_file", 5, "did you mean `key-file`?"),
            ("9000", "90000", 3, r#"mtu "90000" is not valid"#),
            ("9000", "[9000]", 3, r#""mtu" takes one value"#),
            (r#"["10.9.0.1/24"]"#, "'10.9.0.1/24, fd09::1/64'", 2, r#"values as ["a", "b"]"#),
            ("9000", "9000.0", 3, r#"mtu "9000.0" is not valid; give a number from 68"#),
            ("mtu = 9000", "busy-poll = 1.5", 3, "give a number from 0 to 1000000, or auto"),
            ("offload = false", "mtu = 1500", 4, r#"duplicate key, for "mtu"; give it once"#),
            ("key-file = \"ibt0.key\"", "discover = true", 5, "needs `allow` or `key-file`"),
            ("local = \"192.0.2.1\"", "local = 192.0.2.1", 1, r#"for "local"; write KEY = VALUE"#),
            ("local = \"192.0.2.1\"", "", 1, "`local` is missing"),
            ("\"10.9.0.2\" =", "10.9.0.2 =", 9, "needs quotes"),
            ("\"10.9.0.2\" =", "tos =", 9, "settings go before [neigh]"),
            ("192.0.2.2", "2001:db8::2", 9, "one IP version"),
            ("\"192.0.2.2\"", "['192.0.2.2', '10.9.0.7']", 9, "10.9.0.7 is inside this link"),
            ("\"192.0.2.2\"", "[]", 9, "give an endpoint"),
            ("= \"10.9.0.2\"", "= ['10.9.0.2', '10.9.0.3']", 13, "give one gateway"),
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
    fn a_syntax_error_ends_with_advice_that_fits_its_cause() {
        for (text, line, advice) in [
            (FILE.replace("mtu ", "mtu\u{a0}"), 3, "U+00A0; type a plain space in its place"),
            (format!("```toml\n{FILE}```\n"), 1, "a Markdown fence; delete it"),
            (FILE.replace('\n', "\r"), 1, "CR alone; save the file with LF or CR LF"),
            (FILE.replace("offload", "mtu"), 4, r#"for "mtu"; give it once"#),
            (FILE.replace("offload", "address"), 4, r#"several values as ["a", "b"]"#),
        ] {
            let message = read(&text).unwrap_err().message;
            assert!(
                message.contains(&format!(":{line}: ")) && message.ends_with(advice),
                "{message}"
            );
        }
    }

    #[test]
    fn a_file_or_a_path_that_is_not_utf_8_is_named_as_such() {
        use std::os::unix::ffi::OsStrExt;

        let directory = tempfile::tempdir().unwrap();
        let error = |name: &[u8], bytes: &[u8]| {
            let path = directory.path().join(std::ffi::OsStr::from_bytes(name));
            std::fs::write(&path, bytes).unwrap();
            super::read(&path).unwrap_err().message
        };
        let message = error(b"a.toml", b"local = '::1'\n\n# caf\xe9\n");
        assert!(message.starts_with("line 3 of ") && message.contains("not UTF-8"), "{message}");
        let message = error(b"caf\xe9.toml", FILE.as_bytes());
        assert!(message.contains(r#"caf\xE9.toml" is not UTF-8 text"#), "{message}");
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
