//! Users' words inside the commands that messages suggest, so that each can be run as it stands.

use super::printable;

/// Names that the command line would take for one of its own words.
const KEYWORDS: [&str; 6] = ["dev", "name", "help", "up", "local", "config"];

/// A word as a shell must be given it. A word with characters that cannot be printed is written
/// with escapes, so that the command can be shown and still means the same.
pub fn quoted(word: &str) -> String {
    if printable::escape(word) == word {
        shlex::try_quote(word).unwrap_or_default().into()
    } else {
        format!("$'{}'", word.as_bytes().escape_ascii())
    }
}

/// A link's name, to follow `ibtun link add`.
pub fn new_link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("name {name}") } else { quoted(name) }
}

/// A link's name, to follow any other `ibtun link` command.
pub fn link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("dev {name}") } else { quoted(name) }
}
