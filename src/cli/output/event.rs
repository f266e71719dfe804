//! The lines that `monitor` prints.

use std::net::IpAddr;

use serde_json::json;

use super::date::timestamp;
use super::neighbour::neighbour_line;
use super::peer::path_line;
use super::{optional, state_name};
use crate::api::{EventKind, MonitorEvent};
use crate::cli::grammar::Options;
use crate::control::{PathTraffic, PathView};
use crate::util::printable;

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
                traffic: PathTraffic::default(),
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
