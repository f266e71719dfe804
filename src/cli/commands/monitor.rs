//! `monitor`: prints the events of every daemon, including daemons that start later.
//!
//! One reader thread for each daemon forwards its events to the main thread. The main thread prints
//! them, and scans for new daemons in between.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use crate::api::{EventKind, MonitorEvent, read_events};
use crate::cli::grammar::Options;
use crate::cli::target::{Target, netlink};
use crate::cli::{namespaces, output};
use crate::config::RuntimeFiles;
use crate::netdev::LinkInfo;
use crate::util::error::Failure;

/// The shortest interval between two scans for new daemons.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// The most that a slow scan adds to that interval.
const MAX_SCAN_BACKOFF: Duration = Duration::from_secs(2);

/// A message from a reader thread to the main thread.
struct ReaderMessage {
    /// Identifies the link, since names can change and can repeat in other namespaces.
    files: RuntimeFiles,
    received: Received,
}

/// What a reader thread has received from its daemon.
enum Received {
    Event(MonitorEvent),
    /// The daemon refused the subscription.
    Refusal(Failure),
    /// The daemon closed the socket. If it had answered before, it has exited. Otherwise it may only
    /// have evicted this client to make room for others.
    End {
        has_answered: bool,
    },
}

/// An event that is ready to be printed.
struct MonitorInput {
    event: MonitorEvent,
    netns: Option<String>,
    /// Whether the command ends after this event, because the only link that it follows is gone.
    is_last: bool,
}

struct EventStream<'a> {
    name: Option<&'a str>,
    options: &'a Options,
    /// The link that was named, which is followed even if it is renamed. With `-all` this is `None`,
    /// because links with that name may come and go in any namespace.
    only: Option<Target>,
    /// The links that have a reader thread.
    subscribed: BTreeMap<RuntimeFiles, Target>,
}

/// Prints events until the output is closed, or until the named link is deleted.
pub(in crate::cli) fn run(name: Option<&str>, options: &Options) -> Result<(), Failure> {
    let mut only = None;
    if name.is_some() {
        // Even with `-all`, the name must exist at the start.
        only = Target::select_in(name, options.all)?.pop().filter(|_| !options.all);
    }
    let mut monitor = EventStream { name, options, only, subscribed: BTreeMap::new() };

    // The channel has no buffer. Slow output therefore pushes back on the daemon, which counts the
    // events that it has to discard.
    let (sender, receiver) = mpsc::sync_channel(0);
    let mut next_scan = Instant::now();
    loop {
        if next_scan <= Instant::now() {
            let start = Instant::now();
            monitor.subscribe_to_new_daemons(&sender)?;
            // Searching every namespace can be slow, so slow scans are repeated less often.
            next_scan = start + SCAN_INTERVAL + (10 * start.elapsed()).min(MAX_SCAN_BACKOFF);
        }
        let notification = match receiver.recv_timeout(SCAN_INTERVAL) {
            Ok(message) => monitor.handle(message)?,
            Err(_) => monitor.check_for_deletion()?,
        };
        let Some(MonitorInput { event, netns, is_last }) = notification else { continue };

        if let Some(line) = output::event::line(&event, netns.as_deref(), options) {
            match writeln!(io::stdout(), "{line}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                other => other.map_err(Failure::cannot("write the output"))?,
            }
        }
        if is_last {
            return Ok(());
        }
    }
}

impl EventStream<'_> {
    fn is_wanted(&self, target: &Target) -> bool {
        match &self.only {
            Some(only) => only.files() == target.files(),
            None => self.name.is_none_or(|name| name == target.info().name),
        }
    }

    fn subscribe_to_new_daemons(
        &mut self,
        sender: &SyncSender<ReaderMessage>,
    ) -> Result<(), Failure> {
        for target in Target::select_in(None, self.options.all)? {
            if !self.is_wanted(&target) || self.subscribed.contains_key(target.files()) {
                continue;
            }
            let Some(socket) = target.client().subscribe()? else { continue };
            let files = target.files().clone();
            let sender = sender.clone();
            std::thread::Builder::new()
                .spawn(move || forward_events(&files, socket, &sender))
                .map_err(Failure::cannot("start a thread"))?;
            self.subscribed.insert(target.files().clone(), target);
        }
        Ok(())
    }

    fn handle(&mut self, message: ReaderMessage) -> Result<Option<MonitorInput>, Failure> {
        let target = self.subscribed.get(&message.files);
        let netns = target.and_then(Target::netns).map(String::from);
        match message.received {
            Received::Event(event) => Ok(Some(MonitorInput { event, netns, is_last: false })),
            Received::Refusal(failure) => {
                let dev = target.map_or("a link", |target| &target.info().name);
                Err(Failure::refused(format!("cannot monitor {dev}: {failure}")))
            }
            Received::End { has_answered } => {
                let Some(target) = self.subscribed.remove(&message.files) else { return Ok(None) };
                let device = current_device(&target)?;
                if !has_answered && device.is_some() {
                    // The daemon may still be running. The next scan subscribes again.
                    return Ok(None);
                }
                let event = daemon_gone(&target, device.as_ref());
                let is_last = device.is_none() && self.only.is_some();
                Ok(Some(MonitorInput { event, netns, is_last }))
            }
        }
    }

    /// Deleting a device normally shows as the exit of its daemon. If the named link has no daemon,
    /// its device has to be polled instead.
    fn check_for_deletion(&self) -> Result<Option<MonitorInput>, Failure> {
        let Some(only) = &self.only else { return Ok(None) };
        if !self.subscribed.is_empty() || current_device(only)?.is_some() {
            return Ok(None);
        }
        Ok(Some(MonitorInput { event: daemon_gone(only, None), netns: None, is_last: true }))
    }
}

/// The current state of a link's device, or `None` if the device has been deleted.
fn current_device(target: &Target) -> Result<Option<LinkInfo>, Failure> {
    let ask = || netlink()?.link(target.info().index).map_err(Failure::cannot("look up a device"));
    namespaces::within(target.netns(), ask).map(Option::flatten)
}

/// The event for a link that has no daemon to report its state.
fn daemon_gone(target: &Target, device: Option<&LinkInfo>) -> MonitorEvent {
    let state = if device.is_some() { "NO-DAEMON" } else { "DELETED" };
    let info = device.unwrap_or(target.info());
    MonitorEvent::now(&info.name, EventKind::Link { state: state.into(), mtu: info.mtu })
}

/// The body of a reader thread.
fn forward_events(files: &RuntimeFiles, socket: UnixStream, sender: &SyncSender<ReaderMessage>) {
    // Sending fails only while the program is exiting.
    let send = |received| drop(sender.send(ReaderMessage { files: files.clone(), received }));
    let mut has_answered = false;
    for event in read_events(socket) {
        has_answered = true;
        send(event.map_or_else(Received::Refusal, Received::Event));
    }
    send(Received::End { has_answered });
}
