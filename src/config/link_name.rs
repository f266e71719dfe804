//! The names that a link may have.

use crate::util::error::Failure;

/// Linux treats this byte as a space, even if it is part of a character such as `à`.
const NO_BREAK_SPACE: u8 = 0xa0;

/// Refuses a word that cannot be the name of a link in any command.
pub fn check(name: &str) -> Result<(), Failure> {
    // The replacement character stands for bytes in the kernel's name that are not UTF-8.
    let is_forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%\u{fffd}".contains(c);
    let why = if name.starts_with('-') {
        return Err(Failure::usage(format!(
            "{name:?} is not a device name; options come first, before the command"
        )));
    } else if name.len() > 15 || matches!(name, "" | "." | "..") || name.contains(is_forbidden) {
        "give 1 to 15 bytes of printable text, with no space, `/`, `:` or `%`"
    } else if name.as_bytes().contains(&NO_BREAK_SPACE) {
        "Linux reads one of its bytes as a space, so use ASCII characters"
    } else {
        return Ok(());
    };
    Err(Failure::mistake(format!("{name:?} is not a device name; {why}")))
}

/// Refuses a reserved name for a device that is about to be created. A device that was renamed to such
/// a name with `ip` can still be managed.
pub fn check_new(name: &str) -> Result<(), Failure> {
    let why = match name {
        "all" | "default" => "Linux reserves it for the settings of all devices",
        "help" => "commands would take it for a request for help",
        _ => return Ok(()),
    };
    Err(Failure::mistake(format!(
        "a link cannot be named `{name}`, because {why}; choose another name"
    )))
}
