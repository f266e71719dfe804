//! The text of `ibtun help`, made from the tables of commands, options and settings.

#[cfg(test)]
mod generated_files;

use super::grammar::{FLAGS, OBJECTS, Object, Verb};
use crate::config::{Mutability, Setting};

const LINE_WIDTH: usize = 80;
const MUTABILITIES: [Mutability; 3] = [Mutability::Live, Mutability::Restart, Mutability::Fixed];

/// The page of help for the object with this name. The page for `help` is the main page.
pub(super) fn text(name: &str) -> String {
    match OBJECTS.iter().find(|object| object.name() == name) {
        Some(object) if name != "help" => object_page(object),
        _ => main_page(),
    }
}

fn main_page() -> String {
    let mut page = String::from("Usage: ibtun [OPTIONS] OBJECT COMMAND ...\n\nObjects:\n");
    for object in OBJECTS {
        page += &wrap(&format!("  {:10}", object.name()), object.summary);
    }
    page += "\nOptions:\n";
    for flag in FLAGS {
        page += &wrap(&format!("  {:16}", flag.syntax), flag.summary);
    }
    page + "\n" + include_str!("main.txt")
}

fn object_page(object: &Object) -> String {
    let mut lines = vec![String::from("Usage:\n")];
    for verb in object.verbs {
        lines.push(format!("  {}\n", usage(object, verb)));
        lines.push(wrap("      ", verb.summary));
    }
    if !object.notes.is_empty() {
        lines.push(format!("\n{}", object.notes));
    }
    let applies =
        |setting: &Setting| object.verbs.iter().any(|verb| verb.settings.contains(setting));
    for mutability in MUTABILITIES {
        let settings: Vec<_> =
            settings_with(mutability).filter(|setting| applies(setting)).collect();
        if !settings.is_empty() {
            lines.push(format!("\n{}:\n", heading(mutability)));
        }
        for setting in settings {
            lines.push(format!("    {} {}\n", setting.name, setting.syntax));
            lines.push(wrap("        ", &describe(setting)));
        }
    }
    lines.concat()
}

/// The full syntax of a command.
fn usage(object: &Object, verb: &Verb) -> String {
    let mut parts = vec!["ibtun", object.name(), verb.name(), verb.arguments];
    parts.retain(|part| !part.is_empty());
    parts.join(" ")
}

fn settings_with(mutability: Mutability) -> impl Iterator<Item = &'static Setting> {
    Setting::documented().filter(move |setting| setting.mutability == mutability)
}

fn heading(mutability: Mutability) -> &'static str {
    match mutability {
        Mutability::Live => "Settings that can change while the link runs",
        Mutability::Restart => "Settings that only a restart can change",
        Mutability::Fixed => "Settings that are fixed when the link is added",
    }
}

/// The help text of a setting, with its default.
fn describe(setting: &Setting) -> String {
    let repeats = if setting.is_list { " It may be repeated." } else { "" };
    format!("{}{repeats} Default: {}.", setting.help, setting.describe_default())
}

/// Breaks `text` into lines. The first line begins with `prefix`, and the others are indented as far.
fn wrap(prefix: &str, text: &str) -> String {
    let mut lines = String::new();
    let mut line = prefix.to_owned();
    for word in text.split_whitespace() {
        if line.len() > prefix.len() {
            if line.len() + 1 + word.len() > LINE_WIDTH {
                lines = lines + &line + "\n";
                line = " ".repeat(prefix.len());
            } else {
                line.push(' ');
            }
        }
        line += word;
    }
    lines + &line + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_fits_a_terminal() {
        for object in OBJECTS {
            for line in text(object.name()).lines() {
                assert!(line.len() <= LINE_WIDTH, "{line}");
            }
        }
    }

    #[test]
    fn a_page_lists_only_the_settings_that_its_commands_take() {
        for name in crate::config::Settings::names() {
            assert!(text("link").contains(&format!("\n    {name} ")), "{name}");
        }
        assert!(
            text("selftest").contains("    txring N") && !text("selftest").contains("    mtu N")
        );
        assert!(!text("peer").contains("Settings"));
    }
}
