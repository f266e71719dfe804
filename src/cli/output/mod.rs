//! Formats what the commands print: listings as text or JSON, events, metrics, warnings and errors.

#[cfg(test)]
mod counters_page;
mod date;
pub(super) mod event;
pub(super) mod link;
pub(super) mod metrics;
pub(super) mod neighbour;
pub(super) mod peer;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::IpAddr;

use serde_json::{Map, Value};

pub(super) use self::date::date;
use crate::api::{CertificateStatus, CounterValues};
use crate::cli::grammar::Options;
use crate::util::error::Failure;
use crate::util::printable;

/// The column at which a paragraph is wrapped.
const WIDTH: usize = 80;
/// What comes before each further line of a row.
const INDENT: &str = "    ";

/// One item of a listing, such as a link or a peer, both as text and as a JSON object.
///
/// In the text, control characters are escaped and very long values are shortened. The JSON is exact.
pub(super) struct Row {
    text: String,
    json: Map<String, Value>,
}

impl Row {
    /// A row with this first line, and an empty JSON object.
    pub(super) fn new(line: impl AsRef<str>) -> Self {
        Self::with_lines(&[line])
    }

    /// A row that begins with several lines, none of them indented.
    pub(super) fn with_lines(lines: &[impl AsRef<str>]) -> Self {
        let lines: Vec<_> = lines.iter().map(|line| printable::line(line.as_ref())).collect();
        Self { text: lines.join("\n"), json: Map::new() }
    }

    /// Adds the members of `object` to the JSON, except those that are null.
    pub(super) fn keys(&mut self, object: Value) {
        if let Value::Object(object) = object {
            self.json.extend(object.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }

    /// Adds an indented line to the text.
    pub(super) fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(["\n", INDENT, &printable::line(line.as_ref())]);
    }

    /// Adds an indented line that holds a shell command. It is never shortened, because that would
    /// change what the command does.
    pub(super) fn command(&mut self, line: &str) {
        self.text.extend(["\n", INDENT, &printable::escape(line)]);
    }

    /// Adds a paragraph with the counters that are not zero. If all are zero, nothing is added.
    fn counters(&mut self, heading: &str, values: &CounterValues) {
        let non_zero = values.iter().filter(|(_, value)| value.as_f64() != Some(0.0));
        let phrases: Vec<_> = non_zero.map(|(name, value)| format!("{name} {value}")).collect();
        if !phrases.is_empty() {
            self.paragraph(heading, phrases);
        }
    }

    /// Adds a paragraph with these addresses, unless there are none.
    fn addresses(&mut self, heading: &str, addresses: &[IpAddr]) {
        if !addresses.is_empty() {
            self.paragraph(heading, addresses.iter().map(IpAddr::to_string).collect());
        }
    }

    /// Adds a line with the name and the expiry of a certificate.
    fn certificate(&mut self, CertificateStatus { name, expires, .. }: &CertificateStatus) {
        self.line(format!("certificate {name} expires {}", date(*expires)));
    }

    /// Adds a heading and phrases to the text. Lines are wrapped only between phrases, and
    /// continuation lines are indented further.
    fn paragraph(&mut self, heading: &str, phrases: Vec<String>) {
        let mut line = String::from(heading);
        for phrase in phrases {
            if INDENT.len() + line.len() + 1 + phrase.len() > WIDTH {
                self.line(&line);
                line = "   ".into();
            }
            if !line.is_empty() {
                line.push(' ');
            }
            line.push_str(&phrase);
        }
        self.line(line);
    }
}

/// Formats a listing as text, or with `-j` as a JSON array.
pub(super) fn render(rows: Vec<Row>, options: &Options) -> String {
    if !options.json {
        return rows.into_iter().map(|row| row.text + "\n").collect();
    }
    let array: Value = rows.into_iter().map(|row| row.json).collect();
    if options.pretty { format!("{array:#}\n") } else { format!("{array}\n") }
}

/// The name that a state has in JSON, so that the text can use the same name.
pub(super) fn state_name(state: &impl serde::Serialize) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().into()
}

/// An optional part of a line: `prefix` and then the value, or nothing if there is no value.
fn optional(prefix: &str, value: Option<impl Display>) -> String {
    value.map(|value| format!("{prefix}{value}")).unwrap_or_default()
}

/// Writes to standard output. A closed pipe, as in `ibtun link | head -1`, is not an error.
pub(super) fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.map_err(Failure::cannot("write the output")),
    }
}

/// Writes each warning to standard error. Warnings do not change the exit status.
pub(super) fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        print_error(format_args!("warning: {warning}"));
    }
}

/// Writes one line to standard error.
pub(super) fn print_error(message: impl Display) {
    // If this fails, there is nowhere left to report the failure.
    let _ = writeln!(io::stderr(), "ibtun: {}", printable::line(&message.to_string()));
}
