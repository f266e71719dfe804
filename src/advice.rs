//! Users' words inside the commands that messages suggest, so that each can be run as it stands.

/// Names that the command line would take for one of its own words.
const KEYWORDS: [&str; 6] = ["dev", "name", "help", "up", "local", "config"];

/// A word as a shell must be given it.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

/// A link's name, to follow `ibtun link add`.
pub fn new_link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("name {name}") } else { quoted(name) }
}

/// A link's name, to follow any other `ibtun link` command.
pub fn link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("dev {name}") } else { quoted(name) }
}
