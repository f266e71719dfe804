//! `monitor`: the events of every daemon, those that start later included.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::options::Options;
use super::output::word;
use super::rail_output::path_line;
use super::target::Target;
use super::target::netlink;
use super::{namespaces, timestamp};
use crate::api::{Change, Event, read_events};
use crate::config::Files;
use crate::control::PathView;
use crate::netdev::LinkInfo;
use crate::util::failure::Failure;
use crate::util::printable;

/// How often new daemons are looked for.
const PATROL: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(2);

/// What a link's reader has heard.
enum News {
    Event(Event),
    Refused(Failure),
    /// A daemon that has answered closes the connection only when it ends. Before that, it may also
    /// close it to make room for other clients.
    Closed {
        has_answered: bool,
    },
}

pub(super) fn run(name: Option<&str>, options: &Options) -> Result<(), Failure> {
    let named = name.map(|name| Target::select_by(Some(name), options)).transpose()?;
    // With -all, a name may come and go in any namespace.
    let only = named.and_then(|mut named| named.pop()).filter(|_| !options.all);
    let is_wanted = |target: &Target| match &only {
        Some(only) => only.files() == target.files(),
        None => name.is_none_or(|name| name == target.info().name),
    };
    // Without a buffer, so that a slow reader is felt by the daemon, which counts what it drops.
    let (post, news) = mpsc::sync_channel(0);
    let (mut watched, mut next_patrol) = (BTreeMap::new(), Instant::now());
    loop {
        if next_patrol <= Instant::now() {
            let began = Instant::now();
            for target in Target::select_by(None, options)?.into_iter().filter(is_wanted) {
                if !watched.contains_key(target.files())
                    && let Some(socket) = target.client().subscribe()?
                {
                    let (files, post) = (target.files().clone(), post.clone());
                    let reader =
                        std::thread::Builder::new().spawn(move || read(&files, socket, &post));
                    reader.map_err(Failure::cannot("start a thread"))?;
                    watched.insert(target.files().clone(), target);
                }
            }
            // To search every namespace can take a while.
            next_patrol = began + PATROL + (10 * began.elapsed()).min(LONGEST_REST);
        }
        let (event, netns, is_last) = match (news.recv_timeout(PATROL), &only) {
            (Ok((files, News::Event(event))), _) => {
                (event, watched.get(&files).and_then(Target::netns).map(String::from), false)
            }
            (Ok((files, News::Refused(failure))), _) => {
                let dev = watched.get(&files).map_or("a link", |target| &target.info().name);
                return Err(Failure::refused(format!("cannot monitor {dev}: {failure}")));
            }
            (Ok((files, News::Closed { has_answered })), _) => {
                let Some(was) = watched.remove(&files) else { continue };
                let now = look_up(&was)?;
                if !has_answered && now.is_some() {
                    continue;
                }
                let is_last = now.is_none() && only.is_some();
                (without_daemon(&was, now.as_ref()), was.netns().map(String::from), is_last)
            }
            // No daemon is there to end with the device.
            (Err(_), Some(only)) if watched.is_empty() && look_up(only)?.is_none() => {
                (without_daemon(only, None), None, true)
            }
            (Err(_), _) => continue,
        };
        match print(&event, netns.as_deref(), options) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            Ok(()) if is_last => return Ok(()),
            other => other.map_err(Failure::cannot("write the output"))?,
        }
    }
}

/// How a link's device stands now, unless it is gone.
fn look_up(target: &Target) -> Result<Option<LinkInfo>, Failure> {
    let ask = || netlink()?.link(target.info().index).map_err(Failure::cannot("look up a device"));
    namespaces::within(target.netns(), ask).map(Option::flatten)
}

fn without_daemon(was: &Target, now: Option<&LinkInfo>) -> Event {
    let (state, info) = now.map_or(("DELETED", was.info()), |info| ("NO-DAEMON", info));
    Event::now(&info.name, Change::Link { state: state.into(), mtu: info.mtu })
}

fn read(files: &Files, socket: UnixStream, post: &mpsc::SyncSender<(Files, News)>) {
    // This fails only as the program ends.
    let send = |news| drop(post.send((files.clone(), news)));
    let mut has_answered = false;
    for event in read_events(socket) {
        has_answered = true;
        send(event.map_or_else(News::Refused, News::Event));
    }
    send(News::Closed { has_answered });
}

fn print(
    event @ Event { time, dev, change }: &Event,
    netns: Option<&str>,
    options: &Options,
) -> io::Result<()> {
    let (about, text) = match change {
        Change::Link { state, mtu } => (None, format!("[LINK] {dev} state {state} mtu {mtu}")),
        Change::Rail { local, fabric, state, waiting_for, deleted } => {
            let (deleted, state) = (if *deleted { "Deleted " } else { "" }, word(state));
            let why = waiting_for.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            (
                local.address(),
                format!("[RAIL] {deleted}{local} dev {dev} fabric {fabric} state {state}{why}"),
            )
        }
        Change::Path { peer, local, endpoint, fabric, state, cause } => {
            let (local, endpoint, fabric, state) = (*local, *endpoint, *fabric, *state);
            let path = PathView {
                local,
                endpoint,
                fabric,
                state,
                cause: cause.clone(),
                held_back: false,
                tx_bytes: 0,
            };
            (Some(peer.ip()), format!("[PATH] {peer} dev {dev} {}", path_line(&path, false)))
        }
        Change::Neigh { dst, lladdr, state: [state], deleted } => {
            let entry = super::neighbour::text(dev, *dst, lladdr.as_slice(), &word(state));
            (Some(*dst), format!("[NEIGH] {}{entry}", if *deleted { "Deleted " } else { "" }))
        }
        Change::Connection { endpoint, direction, queue, state } => (
            Some(endpoint.ip()),
            format!("[PEER] {endpoint} dev {dev} {direction} queue {queue} {state}"),
        ),
        Change::Error { endpoint, message, .. } => {
            (Some(endpoint.ip()), format!("[ERROR] {endpoint} dev {dev}: {message}"))
        }
        Change::Lost { count } => {
            (None, format!("[LOST] {dev}: {count} events were not read in time"))
        }
    };
    if about.is_some_and(|address| !options.wants(address)) {
        return Ok(());
    }
    let (mut object, mut text) = (json!(event), text);
    if let Some((netns, keys)) = netns.zip(object.as_object_mut()) {
        keys.insert("netns".into(), netns.into());
        text = format!("[netns {netns}]{text}");
    }
    if options.json {
        writeln!(io::stdout(), "{object}")
    } else {
        writeln!(io::stdout(), "{} {}", timestamp::text(*time), printable::line(&text))
    }
}
