//! Quotes a user's words for the commands that messages suggest, so that those can be pasted into a
//! shell.

use super::printable;

/// Link names that the command line would mistake for keywords.
const KEYWORDS: [&str; 6] = ["dev", "name", "help", "up", "local", "config"];

/// Quotes a word for a shell. Unprintable characters become escapes, so the command can be
/// displayed and still means the same.
pub fn quoted(word: &str) -> String {
    if printable::escape(word) == word {
        shlex::try_quote(word).unwrap_or_default().into()
    } else {
        format!("$'{}'", word.as_bytes().escape_ascii())
    }
}

/// A link's name as the argument of `ibtun link add`.
pub fn new_link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("name {name}") } else { quoted(name) }
}

/// A link's name as the argument of any other `ibtun link` command.
pub fn link(name: &str) -> String {
    if KEYWORDS.contains(&name) { format!("dev {name}") } else { quoted(name) }
}
