//! From a claimed interface to a daemon that is ready for its loop.
//!
//! This does all that can fail. Until it has, a new device would go with the process.
//!
//! After a restart the device has carrier throughout. So the link stays down and the workers wait until
//! it knows its neighbours, members and routes. Packets wait in the device's queues meanwhile.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::configurator::Configurator;
use super::control_loop::{ControlLoop, Inputs};
use super::derivation::Derivation;
use super::discovery::Discovery;
use super::engine::{Layout, Threads};
use super::housekeeping::Housekeeping;
use super::interface::{Claim, Interface, Required};
use super::launch::Mode;
use super::learnt_file::{Contents, LearntFile};
use super::limits::max_buffer_bytes;
use super::logging::Log;
use super::messages::ControlThread;
use super::proxies::ProxyReader;
use super::reconfigure::{self, Configured, neighbour_failure};
use super::running::RunningLink;
use crate::api::{RailStatus, Server};
use crate::config::store::Store;
use crate::config::{Directory, Saved, Settings, keys, protection};
use crate::netdev::{LinkInfo, Netlink, RouteMirror, Underlay, UnderlayWatcher};
use crate::packet;
use crate::rail::OpenError;
use crate::util::failure::Failure;
use crate::util::mailbox::{self, Bell, mailbox};
use crate::wire::Keys;
use crate::worker::Fdb;

/// How long the start waits for the first reading of the routes.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);

/// A daemon's parts.
pub(super) struct Daemon {
    pub control: ControlLoop,
    pub configurator: Configurator,
}

pub(super) fn start(
    claim: Claim,
    keys: Result<Keys, String>,
    mode: Mode,
    log: &Log,
) -> Result<Daemon, Failure> {
    let (Claim { mut interface, mut saved, loaded }, now) = (claim, Instant::now());
    let failed = Failure::cannot("set up the daemon");
    let bell = Bell::new().map_err(&failed)?;
    let (own_device, settings) = (interface.index_in_underlay(), &saved.settings);
    let watcher =
        UnderlayWatcher::open(settings.locals().cloned().collect(), own_device).map_err(&failed)?;
    let underlay = watcher.underlay().clone();
    if let Some(local) = settings.local.first().filter(|_| underlay.all_ports().next().is_none()) {
        mode.tolerate(&OpenError::absence_of(local, underlay.unusable(local)))?;
    }
    let mut directory = directory(&underlay);
    if let Some(loaded) = &loaded {
        recall_names(&mut directory, &saved, loaded, own_device.is_some());
    }
    let derivation = Derivation::start(&interface, &mut directory, &mut saved, loaded.as_ref());
    let settings = &saved.settings;
    let configured = interface.configure(settings, &directory);

    let engine = Threads::start(layout(settings, now)?, interface.tun().queues(), &bell)
        .map_err(Failure::cannot("start workers with rings this large"))?;
    let applied = reconfigure::applied(&interface, &saved, &directory, &derivation, keys.clone());
    let seed = u128::from_ne_bytes(keys::random()?);
    let mut link = RunningLink::new(engine, applied, (LinkInfo::default(), underlay), seed);
    let neighbours =
        directory.neighbours(&saved).into_iter().map(|(address, to)| (address, Some(to)));
    let mut refused = link.set_neighbours(neighbours, now);
    refused.extend(link.set_peers(directory.peers(settings).into_values(), true, now));
    match refused.first() {
        // A name's saved address may no longer suit the settings, and its lookup will replace it.
        Some((_, error)) if loaded.is_some() => tracing::warn!("{error}"),
        Some((_, error)) => return Err(neighbour_failure(error)),
        None => {}
    }
    if mode == Mode::Resumed {
        // The RDMA device must not be opened while it is still being removed.
        link.hold_rails_back(now);
    } else {
        await_rails(&mut link, &bell, mode)?;
    }
    let (ports, mut discovery) = (link.ports(), Discovery::default());
    if settings.discover {
        discovery.open(&ports, settings.port).or_else(|error| mode.tolerate(&error))?;
    }
    link.set_discovery(discovery.clone());

    let socket = interface.files().socket();
    let server = Server::bind(&socket).map_err(Failure::cannot_use("listen at", &socket))?;
    let detach = mode.prepare_log(interface.files())?;
    if mode.is_successor() {
        log.set_level(settings.log);
    }
    match configured.and_then(|()| assign(&mut interface, &saved, mode)) {
        // The link was working without whatever this is.
        Err(failure) if mode.is_successor() => tracing::warn!("{failure}"),
        other => other?,
    }
    let (level, warnings) = (settings.log, saved.warnings());
    let losses = loaded
        .as_ref()
        .map(|old| protection::lost(&old.settings, &saved.settings))
        .unwrap_or_default();
    let store = Store::new(interface.files().clone(), saved, loaded.as_ref())?;
    interface.prune(&store.saved().items());
    interface.mark_key(store.saved().settings.key_file.is_some());

    let (inputs, control) =
        follow_kernel(&interface, store.saved().settings.mode, watcher, bell).map_err(&failed)?;
    let learnt = loaded.and_then(|_| Contents::read(interface.files()));
    bring_up(&mut link, interface.info().clone(), learnt, &inputs, mode)?;
    let housekeeping = Housekeeping::start(Arc::clone(interface.tun()), &link).map_err(&failed)?;
    let learnt = LearntFile::start(interface.files().clone()).map_err(&failed)?;
    interface.files().mark_restart(false);
    let keep = interface.keeper();
    let configured = Configured::new(
        interface,
        store,
        keys,
        (discovery.clone(), ports),
        directory,
        derivation,
        control,
    );
    let configurator = Configurator::start(configured).map_err(&failed)?;

    let rails = if link.waiting_for().is_none() { link.rails() } else { Vec::new() };
    let idle_rails: Vec<_> = rails.iter().filter_map(RailStatus::warning).collect();
    detach(&[&warnings[..], &idle_rails].concat(), keep);
    log.set_level(level);
    for warning in warnings.iter().chain(&losses) {
        tracing::warn!("{warning}");
    }
    discovery.warn(&Discovery::default());
    let tasks = configurator.tasks();
    let control = ControlLoop::new(link, inputs, tasks, server, housekeeping, learnt, log.clone());
    Ok(Daemon { control, configurator })
}

/// What is known before any name has been looked up.
fn directory(underlay: &Underlay) -> Directory {
    let mut directory = Directory::new(rustix::system::uname().nodename().to_string_lossy().into());
    directory.set_underlay(
        underlay.all_ports().map(|port| port.address).collect(),
        underlay.lacks_any(),
    );
    directory
}

/// Until the name server answers, what it told the last daemon holds.
fn recall_names(directory: &mut Directory, saved: &Saved, loaded: &Saved, shares_namespace: bool) {
    let networks: Vec<_> = saved.settings.networks().filter(|_| shares_namespace).collect();
    for name in saved.names() {
        if let Some(found) = loaded.found.get(&name.to_string()) {
            directory.set_name(name, Ok(found.clone()), &networks);
        }
    }
}

fn layout(settings: &Settings, now: Instant) -> Result<Layout, Failure> {
    let Settings { txring, rxring, receive, .. } = *settings;
    let max_bytes = max_buffer_bytes() / u64::from(settings.queue_count());
    let seed = u64::from_ne_bytes(keys::random()?);
    let fdb = (settings.mode == packet::Mode::Ethernet).then(|| Arc::new(Fdb::new(seed, now)));
    Ok(Layout { txring, rxring, receive, max_bytes, cpus: settings.cpus.clone(), fdb })
}

/// Waits for each rail's first attempt to start. One that runs makes up for what others lack, but not
/// for a mistake.
fn await_rails(link: &mut RunningLink, bell: &Bell, mode: Mode) -> Result<(), Failure> {
    loop {
        bell.silence();
        let now = Instant::now();
        link.turn(now).map_err(Failure::refused)?;
        if let Some(mut errors) = link.errors_of_start() {
            let has_rail = link.engine().rails().any(|(_, rail)| rail.is_running());
            errors.retain(|error| !(has_rail && error.is_absence()));
            return errors.into_iter().try_for_each(|error| mode.tolerate(error));
        }
        // A rail that has started and failed cannot stop without the workers.
        if link.engine().rails().any(|(_, rail)| rail.has_run() && !rail.is_running()) {
            link.release_workers();
        }
        mailbox::sleep(&mut mailbox::readable([bell.as_fd()]), link.deadline(now));
    }
}

/// Gives the link what was learnt and its routes, and then has it carry packets.
fn bring_up(
    link: &mut RunningLink,
    device: LinkInfo,
    learnt: Option<Contents>,
    inputs: &Inputs,
    mode: Mode,
) -> Result<(), Failure> {
    // First the link hears of its rails. Later, that would have it greet every peer again.
    link.turn(Instant::now()).map_err(Failure::refused)?;
    if let Some(learnt) = learnt {
        learnt.restore(link, mode.is_successor(), Instant::now());
    }
    // In Ethernet mode no thread sends routes, so this returns at once.
    if let Ok(routes) = inputs.routes.recv_timeout(ROUTES_TIMEOUT) {
        link.set_routes(routes, Instant::now());
    }
    if let Ok(proxies) = inputs.proxies.try_recv() {
        link.link_mut().set_proxies(proxies, Instant::now());
    }
    link.set_device(device);
    link.turn(Instant::now()).map_err(Failure::refused)?;
    link.release_workers();
    // No monitor is there yet to hear of the neighbours.
    while link.link_mut().notice().is_some() {}
    Ok(())
}

/// Sets the device up if it is to be, and gives it its addresses and routes.
fn assign(interface: &mut Interface, saved: &Saved, mode: Mode) -> Result<(), Failure> {
    // Whoever has made an adopted device may still be about to set it up.
    let may_wait = saved.settings.adopt && mode == Mode::Foreground;
    if mode.sets_up() {
        interface.set_up(true).or_else(|failure| may_wait.then_some(()).ok_or(failure))?;
    }
    let required = if mode.is_successor() { Required::Nothing } else { Required::New };
    interface.add(&saved.items(), required)
}

/// Starts the threads that follow the routes and the underlay.
fn follow_kernel(
    interface: &Interface,
    mode: packet::Mode,
    watcher: UnderlayWatcher,
    bell: Arc<Bell>,
) -> std::io::Result<(Inputs, ControlThread)> {
    let index = interface.files().index();
    let (post, routes) = mailbox(Arc::clone(&bell).into());
    let ((proxy_post, proxies), mut proxy_reader) = (mailbox(Arc::clone(&bell).into()), None);
    // In Ethernet mode the kernel has found the next hop before a worker sees the frame.
    if mode == packet::Mode::Ip {
        interface.namespace().within(|| RouteMirror::open(index))?.start(post)?;
        let netlink = interface.namespace().within(Netlink::open)?;
        proxy_reader = Some(ProxyReader::start(netlink, index, proxy_post)?);
    }
    let (post, underlay) = mailbox(Arc::clone(&bell).into());
    let locals = watcher.start(post)?;
    let (post, calls) = mailbox(Arc::clone(&bell).into());
    Ok((
        Inputs { bell, routes, proxies, proxy_reader, underlay, locals, calls },
        ControlThread::new(post),
    ))
}
