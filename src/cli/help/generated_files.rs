//! Generates the checked-in files that list commands or settings, and tests that they are up to date.
//!
//! Each file is a template from `templates/`, with each `@NAME@` replaced. To rewrite the files, run
//! `IBTUN_REGENERATE=1 cargo test --lib generated_files`.

use std::fmt::Write;
use std::path::Path;

use super::{MUTABILITIES, describe, heading, settings_with, usage, wrap};
use crate::cli::grammar::{FLAGS, OBJECTS, SettingSet, Verb};
use crate::config::{Setting, Settings};

#[test]
fn the_generated_files_are_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let regenerate = std::env::var_os("IBTUN_REGENERATE").is_some_and(|value| value == "1");
    for (path, text) in [
        ("packaging/ibtun.8", man_page()),
        ("packaging/ibtun.bash", bash_completion()),
        ("packaging/ibt0.toml", example_config()),
        ("docs/settings.md", reference_page()),
    ] {
        if regenerate {
            std::fs::write(root.join(path), &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(root.join(path)).unwrap() == text,
            "{path} is out of date; run `IBTUN_REGENERATE=1 cargo test --lib generated_files`"
        );
    }
}

fn man_page() -> String {
    let item =
        |tag: &str, text: &str| format!(".TP\n\\fB{}\\fP\n{}", roff(tag), roff(&wrap("", text)));
    let mut commands = String::new();
    for object in OBJECTS {
        writeln!(commands, ".SS {}", object.name()).unwrap();
        for verb in object.verbs {
            let mut summary = verb.summary.to_owned();
            if let SettingSet::Only(names @ [_, ..]) = verb.settings {
                write!(summary, " It takes the settings `{}`.", names.join("`, `")).unwrap();
            }
            commands += &item(&usage(object, verb), &summary);
        }
        for paragraph in object.notes.split_terminator("\n\n") {
            // An indented paragraph is an example, whose lines must stay as they are.
            let text = roff(paragraph.trim_end());
            if paragraph.starts_with(' ') {
                writeln!(commands, ".PP\n.nf\n{text}\n.fi").unwrap();
            } else {
                writeln!(commands, ".PP\n{text}").unwrap();
            }
        }
    }
    let options: String = FLAGS.iter().map(|flag| item(flag.syntax, flag.summary)).collect();
    let mut settings = String::new();
    for mutability in MUTABILITIES {
        writeln!(settings, ".SS {}", heading(mutability)).unwrap();
        for setting in settings_with(mutability) {
            let tag = format!("{} {}", setting.name, setting.syntax);
            settings += &item(&tag, &format!("{} {}", describe(setting), setting.details));
        }
    }
    include_str!("templates/ibtun.8")
        .replace("@COMMANDS@\n", &commands)
        .replace("@OPTIONS@\n", &options)
        .replace("@SETTINGS@\n", &settings)
}

/// Escapes text for roff, and sets what is between backticks in bold.
fn roff(text: &str) -> String {
    let escaped = text.replace('\\', "\\e").replace('-', "\\-").replace("\n.", "\n\\&.");
    let mut out = String::new();
    for (index, part) in escaped.split('`').enumerate() {
        let is_code = index % 2 == 1;
        out.extend(if is_code { ["\\fB", part, "\\fP"] } else { ["", part, ""] });
    }
    out
}

fn bash_completion() -> String {
    let mut verbs = String::new();
    let mut arguments = String::new();
    for object in OBJECTS {
        let names = object.verbs.iter().map(Verb::name).collect::<Vec<_>>().join(" ");
        if !names.is_empty() {
            writeln!(verbs, "        {}) verbs='{}' ;;", object.name(), names.trim()).unwrap();
        }
        for verb in object.verbs {
            let pattern = format!("{}:{}", object.name(), verb.name());
            writeln!(arguments, "        {pattern}) {} ;;", completion_of(verb)).unwrap();
        }
    }
    let mut values = String::new();
    for setting in Setting::all() {
        let choices = if setting.is_file() { vec!["@files"] } else { keywords(setting.syntax) };
        writeln!(values, "        {}) choices='{}' ;;", setting.name, choices.join(" ")).unwrap();
    }
    let objects: Vec<_> = OBJECTS.iter().map(|object| object.names[0]).collect();
    let options =
        FLAGS.iter().map(|flag| flag.syntax.split(' ').next().unwrap().replace(['[', ']'], ""));
    include_str!("templates/ibtun.bash")
        .replace("@OBJECTS@", &objects.join(" "))
        .replace("@OPTIONS@", &options.collect::<Vec<_>>().join(" "))
        .replace("@VERBS@\n", &verbs)
        .replace("@ARGUMENTS@\n", &arguments)
        .replace("@VALUES@\n", &values)
}

/// Shell assignments that say what to offer as the first argument of a command, and as the later ones.
fn completion_of(verb: &Verb) -> String {
    let (first, rest) = match verb.arguments.split_once("] NAME") {
        Some(("[name", rest)) => (String::new(), rest),
        Some((_, rest)) => ("@links".into(), rest),
        None if ["FILE", "DIR"].iter().any(|path| verb.arguments.starts_with(path)) => {
            ("@files".into(), verb.arguments)
        }
        None => ("$later".into(), verb.arguments),
    };
    let mut later = keywords(rest);
    if rest.contains("SETTING") {
        later.retain(|keyword| !Settings::has(keyword));
        let settings = Setting::documented().filter(|setting| verb.settings.contains(setting));
        later.extend(settings.map(|setting| setting.name));
    }
    format!("later='{}'; first=\"{first}\"", later.join(" "))
}

/// The words of a syntax that are typed as they stand.
fn keywords(syntax: &str) -> Vec<&str> {
    let words = syntax.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    words.filter(|word| word.starts_with(|c: char| c.is_ascii_lowercase())).collect()
}

/// A commented-out line for each setting that the template does not set itself.
fn example_config() -> String {
    let template = include_str!("templates/ibt0.toml");
    let mut lines = String::new();
    for setting in Setting::documented() {
        if template.contains(&format!("\n{} = ", setting.name)) {
            continue;
        }
        let word = Settings::default().values_of(setting).pop().unwrap_or(setting.example.into());
        assert!(!word.is_empty(), "`{}` has no default, so it needs an example", setting.name);
        let value = match word.as_str() {
            _ if setting.is_list => format!("[{word:?}]"),
            _ if setting.syntax == "on|off" => (word == "on").to_string(),
            _ if word.parse::<u64>().is_ok() => word.clone(),
            _ => format!("{word:?}"),
        };
        let help = format!("{} Default: {}.", setting.help, setting.describe_default());
        let comment = wrap("# ", &help).replace("\n  ", "\n# ");
        writeln!(lines, "{comment}# {} = {value}\n", setting.name).unwrap();
    }
    template.replace("@SETTINGS@\n", &lines)
}

fn reference_page() -> String {
    let mut table = String::new();
    let mut sections = String::new();
    for mutability in MUTABILITIES {
        writeln!(sections, "## {}\n", heading(mutability)).unwrap();
        let mut links = Vec::new();
        for setting @ Setting { name, syntax, details, see, .. } in settings_with(mutability) {
            links.push(format!("[`{name}`](#{name})"));
            let page = see.split('#').next().unwrap();
            let more = if see.is_empty() { String::new() } else { format!("See [{page}]({see}).") };
            let text = format!(
                "### {name}\n\n`{name} {syntax}`\n\n{}\n\n{details} {more}",
                describe(setting)
            );
            writeln!(sections, "{}\n", text.replace("\n ", "\n").trim_end()).unwrap();
        }
        writeln!(table, "| {} | {} |", heading(mutability), links.join(", ")).unwrap();
    }
    include_str!("templates/settings.md")
        .replace("@INDEX@\n", &table)
        .replace("@SETTINGS@\n", &sections)
}
