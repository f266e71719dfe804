//! The lines that `monitor` prints.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::json;

use super::neighbour::neighbour_line;
use super::peer::path_line;
use super::{optional, state_name};
use crate::api::{EventKind, MonitorEvent};
use crate::cli::grammar::Options;
use crate::control::PathView;
use crate::util::printable;

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
/// The Gregorian calendar repeats after 400 years.
const DAYS_PER_400_YEARS: u64 = 146_097;

/// The event as text or JSON, without a newline. Returns `None` if `-4` or `-6` excludes the event.
pub(in crate::cli) fn line(
    event: &MonitorEvent,
    netns: Option<&str>,
    options: &Options,
) -> Option<String> {
    if subject_address(&event.change).is_some_and(|address| !options.wants(address)) {
        return None;
    }
    if options.json {
        let mut object = json!(event);
        if let Some((netns, members)) = netns.zip(object.as_object_mut()) {
            members.insert("netns".into(), netns.into());
        }
        return Some(object.to_string());
    }
    let netns = netns.map(|netns| format!("[netns {netns}]")).unwrap_or_default();
    let text = netns + &describe(&event.dev, &event.change);
    Some(format!("{} {}", timestamp(event.time), printable::line(&text)))
}

/// The address that an event is about, if it is about an address.
fn subject_address(change: &EventKind) -> Option<IpAddr> {
    match change {
        EventKind::Link { .. } | EventKind::Lost { .. } => None,
        EventKind::Rail { local, .. } => local.address(),
        EventKind::Path { peer, .. } => Some(peer.ip()),
        EventKind::Neigh { dst, .. } => Some(*dst),
        EventKind::Connection { endpoint, .. } | EventKind::Error { endpoint, .. } => {
            Some(endpoint.ip())
        }
    }
}

fn describe(dev: &str, change: &EventKind) -> String {
    let deleted_mark = |deleted: bool| if deleted { "Deleted " } else { "" };
    match change {
        EventKind::Link { state, mtu } => format!("[LINK] {dev} state {state} mtu {mtu}"),
        EventKind::Rail { local, fabric, state, waiting_for, deleted } => format!(
            "[RAIL] {}{local} dev {dev} fabric {fabric} state {}{}",
            deleted_mark(*deleted),
            state_name(state),
            optional(": ", waiting_for.as_ref()),
        ),
        EventKind::Path { peer, local, endpoint, fabric, state, cause } => {
            let path = PathView {
                local: *local,
                endpoint: *endpoint,
                fabric: *fabric,
                state: *state,
                cause: cause.clone(),
                held_back: false,
                tx_bytes: 0,
            };
            format!("[PATH] {peer} dev {dev} {}", path_line(&path, false))
        }
        EventKind::Neigh { dst, lladdr, state: [state], deleted } => {
            let entry = neighbour_line(dev, *dst, lladdr.as_slice(), *state);
            format!("[NEIGH] {}{entry}", deleted_mark(*deleted))
        }
        EventKind::Connection { endpoint, direction, queue, state } => {
            format!("[PEER] {endpoint} dev {dev} {direction} queue {queue} {state}")
        }
        EventKind::Error { endpoint, message, .. } => {
            format!("[ERROR] {endpoint} dev {dev}: {message}")
        }
        EventKind::Lost { count } => format!("[LOST] {dev}: {count} events were not read in time"),
    }
}

/// Formats seconds since 1970 as RFC 3339 in UTC. The log uses the same format, so events can be
/// compared with its lines.
fn timestamp(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let date = date(time.as_secs() / SECONDS_PER_DAY);
    let second_of_day = time.as_secs() % SECONDS_PER_DAY;
    let hour = second_of_day / 3600;
    let minute = second_of_day / 60 % 60;
    let second = second_of_day % 60;
    format!("{date}T{hour:02}:{minute:02}:{second:02}.{:06}Z", time.subsec_micros())
}

/// Formats the date that is this many days after 1 January 1970.
fn date(days_since_1970: u64) -> String {
    let mut year = 1970 + days_since_1970 / DAYS_PER_400_YEARS * 400;
    let mut days = days_since_1970 % DAYS_PER_400_YEARS;
    loop {
        let is_leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let month_lengths = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        for (month, length) in (1..).zip(month_lengths) {
            if days < length {
                return format!("{year}-{month:02}-{:02}", days + 1);
            }
            days -= length;
        }
        year += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_handle_leap_years_fractions_and_invalid_times() {
        assert_eq!(timestamp(951_868_799.5), "2000-02-29T23:59:59.500000Z");
        assert_eq!(timestamp(4_107_542_400.0), "2100-03-01T00:00:00.000000Z");
        assert_eq!(timestamp(f64::NAN), "1970-01-01T00:00:00.000000Z");
    }
}
