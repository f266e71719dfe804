//! The limits on the settings of one command. They are checked before any value is parsed, so that a
//! command which is far too large is refused at once.

use crate::api::{MAX_REQUEST, request_too_large};
use crate::config::{Changes, MAX_LIST, Settings};
use crate::rail::MAX_RAILS;
use crate::util::failure::Failure;

pub(super) fn check(changes: &Changes) -> Result<(), Failure> {
    for list in Settings::names().filter(|name| Settings::is_list(name)) {
        let most = if matches!(list, "local" | "standby") { MAX_RAILS } else { MAX_LIST };
        let count = changes.iter().filter(|(name, value)| name == list && value != "none").count();
        if count > most {
            return Err(Failure::mistake(format!(
                "`{list}` is given {count} times; give at most {most} values in all"
            )));
        }
    }
    let bytes: usize = changes.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > MAX_REQUEST { Err(request_too_large()) } else { Ok(()) }
}
