//! Rows as text or JSON.

use serde_json::{Map, Value};

use super::options::Options;
use crate::api::Numbers;

const WIDTH: usize = 80;

/// One thing to show, in both forms.
pub(super) struct Row {
    text: String,
    json: Map<String, Value>,
}

impl Row {
    /// A row with this first line, and no keys yet.
    pub(super) fn new(text: String) -> Self {
        Self { text, json: Map::new() }
    }

    /// Adds the keys of an object to the JSON, but for those that are null.
    pub(super) fn keys(&mut self, object: Value) {
        if let Value::Object(object) = object {
            self.json.extend(object.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }

    /// Adds an indented line to the text.
    pub(super) fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(["\n    ", line.as_ref()]);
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

pub(super) fn phrases(numbers: &Numbers) -> impl Iterator<Item = String> {
    numbers.iter().map(|(name, value)| format!("{name} {value}"))
}

pub(super) fn render(rows: Vec<Row>, options: &Options) -> String {
    if !options.json {
        return rows.into_iter().map(|row| row.text + "\n").collect();
    }
    let array: Value = rows.into_iter().map(|row| row.json).collect();
    if options.pretty { format!("{array:#}\n") } else { format!("{array}\n") }
}
