//! Rows as text or JSON.

use serde_json::{Map, Value};

use super::options::Options;
use crate::api::Numbers;
use crate::util::printable;

const WIDTH: usize = 80;

/// One thing to show, in both forms. Its text is made printable, and its JSON stays exact.
pub(super) struct Row {
    text: String,
    json: Map<String, Value>,
}

impl Row {
    /// A row with this first line, and no keys yet.
    pub(super) fn new(line: impl AsRef<str>) -> Self {
        Self::with_lines(&[line])
    }

    /// The same with several lines that are not indented.
    pub(super) fn with_lines(lines: &[impl AsRef<str>]) -> Self {
        let lines: Vec<_> = lines.iter().map(|line| printable::line(line.as_ref())).collect();
        Self { text: lines.join("\n"), json: Map::new() }
    }

    /// Adds the keys of an object to the JSON, but for those that are null.
    pub(super) fn keys(&mut self, object: Value) {
        if let Value::Object(object) = object {
            self.json.extend(object.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }

    /// Adds an indented line to the text.
    pub(super) fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(["\n    ", &printable::line(line.as_ref())]);
    }

    /// Adds an indented line with a command. It is never shortened, as that would change its meaning.
    pub(super) fn command(&mut self, line: &str) {
        self.text.extend(["\n    ", &printable::escape(line)]);
    }

    /// Adds the counters that are not zero to the text, if there are any.
    pub(super) fn counters(&mut self, head: &str, numbers: &Numbers) {
        let counted = numbers.iter().filter(|(_, value)| value.as_f64() != Some(0.0));
        let phrases: Vec<_> = counted.map(|(name, value)| format!("{name} {value}")).collect();
        if !phrases.is_empty() {
            self.paragraph(head, phrases);
        }
    }

    /// Adds phrases to the text, on as many lines as they need.
    pub(super) fn paragraph(&mut self, head: &str, phrases: impl IntoIterator<Item = String>) {
        let mut line = String::from(head);
        for phrase in phrases {
            if 4 + line.len() + 1 + phrase.len() > WIDTH {
                self.line(std::mem::replace(&mut line, "   ".into()));
            }
            line.extend([if line.is_empty() { "" } else { " " }, &phrase]);
        }
        self.line(line);
    }
}

/// The word that stands for a state in JSON.
pub(super) fn word(state: &impl serde::Serialize) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().into()
}

pub(super) fn render(rows: Vec<Row>, options: &Options) -> String {
    if !options.json {
        return rows.into_iter().map(|row| row.text + "\n").collect();
    }
    let array: Value = rows.into_iter().map(|row| row.json).collect();
    if options.pretty { format!("{array:#}\n") } else { format!("{array}\n") }
}
