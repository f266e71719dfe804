//! Settings as JSON, for saved state and `link show`, and as the words of a command.
//!
//! Scripts rely on the type of each JSON key, so three settings differ from their fields:
//!
//! - `local` is always one value. If there are several, `locals` has them all.
//! - `busy-poll` is always a number. `auto` is written as 0, with `busy-poll-auto` set.
//! - `encrypt` is always the value in force. `encrypt-default` says that none was given.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Changes, Setting, SettingError, Settings};
use crate::netdev::Local;
use crate::worker::BusyPoll;

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = self.by_name();
        map.insert("local".into(), self.local.first().map(Local::to_string).into());
        if self.local.len() > 1 {
            map.insert("locals".into(), self.local.iter().map(Local::to_string).collect());
        }
        map.insert("busy-poll".into(), self.busy_poll.microseconds().into());
        map.insert("busy-poll-auto".into(), (self.busy_poll == BusyPoll::Auto).into());
        map.insert("encrypt".into(), serde_json::json!(self.encryption()));
        map.insert("encrypt-default".into(), self.encrypt.is_none().into());
        map.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut map = Map::deserialize(deserializer)?;
        let first = map.shift_remove("local").filter(|first| !first.is_null());
        let all = map.shift_remove("locals").unwrap_or_else(|| first.into_iter().collect());
        map.insert("local".into(), all);
        if map.shift_remove("busy-poll-auto") == Some(true.into()) {
            map.shift_remove("busy-poll");
        }
        if map.shift_remove("encrypt-default") == Some(true.into()) {
            map.shift_remove("encrypt");
        }
        let settings = Self::deserialize(map).map_err(serde::de::Error::custom)?;
        settings.check_ranges().map_err(serde::de::Error::custom)?;
        Ok(settings)
    }
}

impl Settings {
    /// Passes each number through its setting's parser, since a field's type can hold values that the
    /// setting does not allow.
    fn check_ranges(&self) -> Result<(), SettingError> {
        let mut scratch = Self::default();
        for (name, value) in self.by_name() {
            if value.is_number() {
                scratch.change(&name, &value.to_string())?;
            }
        }
        Ok(())
    }

    /// Each field under its setting's name, without the three exceptions that JSON output has.
    pub(in crate::config) fn by_name(&self) -> Map<String, Value> {
        match Self::serialize(self, serde_json::value::Serializer) {
            Ok(Value::Object(map)) => map,
            _ => Map::new(),
        }
    }

    /// The names and values that a command would need in order to make these settings.
    pub fn words(&self) -> Changes {
        let in_force = Self { encrypt: Some(self.encryption()), ..self.clone() };
        let mut words = Changes::new();
        for (name, value) in in_force.by_name() {
            for word in to_words(value) {
                words.push((name.clone(), word));
            }
        }
        words
    }

    /// The values of one setting as they would be typed. There are none if it is not set.
    pub fn values_of(&self, setting: &Setting) -> Vec<String> {
        self.by_name().shift_remove(setting.name).map(to_words).unwrap_or_default()
    }
}

fn to_words(value: Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(values) => values.into_iter().flat_map(to_words).collect(),
        Value::String(word) => vec![word],
        Value::Bool(true) => vec!["on".into()],
        Value::Bool(false) => vec!["off".into()],
        number => vec![number.to_string()],
    }
}
