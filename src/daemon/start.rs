//! From a claimed interface to a daemon that is ready for its loop.
//!
//! This does all that can fail. Until it has, a new device would go with the process.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::configurator::Configurator;
use super::control_loop::{ControlLoop, Inputs};
use super::discovery::DiscoverySockets;
use super::housekeeping::Housekeeping;
use super::interface::{Claim, Interface, Required};
use super::launch::Mode;
use super::limits::max_buffer_bytes;
use super::logging::Log;
use super::messages::{ControlThread, Discovery};
use super::reconfigure::{self, Configured, neighbour_failure};
use super::running::RunningLink;
use crate::api::Server;
use crate::config::store::Store;
use crate::config::{Saved, Settings, keys};
use crate::engine::{Layout, Threads};
use crate::fabric::{HostFabric, OpenError, Queue};
use crate::failure::Failure;
use crate::mail::{self, Bell, mailbox};
use crate::netdev::{RouteMirror, UnderlayWatcher};
use crate::wire::Key;

/// A daemon's parts.
pub(super) struct Daemon<Q: Queue> {
    pub control: ControlLoop<Q>,
    pub threads: Threads,
    pub configurator: Configurator,
}

pub(super) fn start<F: HostFabric>(
    claim: Claim,
    keys: Result<Vec<Key>, String>,
    mode: Mode,
    log: &Log,
) -> Result<Daemon<F::Queue>, Failure> {
    let Claim { mut interface, saved, loaded } = claim;
    let (settings, now) = (&saved.settings, Instant::now());
    let failed = Failure::cannot("set up the daemon");
    let bell = Bell::new().map_err(&failed)?;
    let underlay = UnderlayWatcher::open(settings.local).map_err(&failed)?;
    let port = underlay.port().map(|port| port.index);
    if port.is_none() {
        mode.tolerate(&OpenError::NotLocal(settings.local))?;
    }
    let configured = interface.configure(settings);

    // The threads before the link, so that after a failure the link is dropped first.
    let (threads, engine) = Threads::start::<F>(layout(settings), interface.tun().queues(), &bell)
        .map_err(Failure::cannot("start workers with rings this large"))?;
    let applied = reconfigure::applied(&interface, &saved, keys.clone());
    let seed = u128::from_ne_bytes(keys::random()?);
    let mut link = RunningLink::new(engine, applied, interface.info().clone(), seed);
    let neighbours = saved.neighbours.iter().map(|(&address, &to)| (address, Some(to)));
    if let Some((_, error)) = link.set_neighbours(neighbours, now).first() {
        return Err(neighbour_failure(error));
    }
    link.set_port(underlay.port());
    if mode == Mode::Resumed {
        // The RDMA device must not be opened while it is still being removed.
        link.hold_rail_back(now);
    } else if port.is_some() {
        await_rail(&mut link, &bell, mode)?;
    }
    let discovery = open_discovery(settings, port, mode)?;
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
    let lost_keys = loaded.as_ref().and_then(|old| saved.loss_of_keys(old));
    let store = Store::new(interface.files().clone(), saved, loaded.as_ref())?;
    interface.keep()?;
    interface.prune(&store.saved().items(&store.saved().settings));

    link.set_device(interface.info().clone());
    link.turn(now).map_err(Failure::refused)?;
    // No monitor is there yet to hear of the neighbours.
    while link.link_mut().notice().is_some() {}
    let housekeeping = Housekeeping::start(Arc::clone(interface.tun()), &link).map_err(&failed)?;
    let (inputs, control) = follow_kernel(&interface, underlay, bell).map_err(&failed)?;
    interface.files().mark_restart(false);
    let configured = Configured::new(interface, store, keys, discovery.clone(), port, control);
    let configurator = Configurator::start(configured).map_err(&failed)?;

    detach(&warnings);
    log.set_level(level);
    for warning in warnings.iter().chain(&lost_keys) {
        tracing::warn!("{warning}");
    }
    if let Discovery::Open(sockets) = discovery {
        sockets.warn();
    }
    let tasks = configurator.tasks();
    let control = ControlLoop::new(link, inputs, tasks, server, housekeeping, log.clone());
    Ok(Daemon { control, threads, configurator })
}

fn layout(settings: &Settings) -> Layout {
    let Settings { txring, rxring, receive, .. } = *settings;
    let (local, cpus) = (settings.endpoint(), settings.cpus.clone());
    let max_bytes = max_buffer_bytes() / u64::from(settings.queues);
    Layout { local, txring, rxring, receive, max_bytes, cpus }
}

/// Waits for the rail's first attempt to start.
fn await_rail<Q: Queue>(link: &mut RunningLink<Q>, bell: &Bell, mode: Mode) -> Result<(), Failure> {
    loop {
        bell.silence();
        let now = Instant::now();
        link.turn(now).map_err(Failure::refused)?;
        match link.engine().rail() {
            rail if rail.is_running() => return Ok(()),
            rail => match rail.error() {
                Some(error) => return mode.tolerate(error),
                None => mail::sleep(&mut mail::readable([bell.as_fd()]), link.deadline(now)),
            },
        }
    }
}

fn open_discovery(
    settings: &Settings,
    port: Option<u32>,
    mode: Mode,
) -> Result<Discovery, Failure> {
    let Some(index) = port.filter(|_| settings.discover) else { return Ok(Discovery::Closed) };
    match DiscoverySockets::open(settings.endpoint(), index) {
        Ok(sockets) => Ok(Discovery::Open(Arc::new(sockets))),
        Err(error) => mode.tolerate(&error).map(|()| Discovery::Failed(error.to_string())),
    }
}

/// Sets the device up if it is to be, and gives it its addresses and routes.
fn assign(interface: &mut Interface, saved: &Saved, mode: Mode) -> Result<(), Failure> {
    if mode.sets_up() {
        interface.set_up(true)?;
    }
    let required = if mode.is_successor() { Required::Nothing } else { Required::New };
    interface.add(&saved.items(&saved.settings), required)
}

/// Starts the threads that follow the routes and the underlay.
fn follow_kernel(
    interface: &Interface,
    watcher: UnderlayWatcher,
    bell: Arc<Bell>,
) -> std::io::Result<(Inputs, ControlThread)> {
    let index = interface.files().index();
    let (post, routes) = mailbox(Arc::clone(&bell).into());
    interface.namespace().within(|| RouteMirror::open(index))?.start(post)?;
    let (post, underlay) = mailbox(Arc::clone(&bell).into());
    watcher.start(post)?;
    let (post, calls) = mailbox(Arc::clone(&bell).into());
    Ok((Inputs { bell, routes, underlay, calls }, ControlThread::new(post)))
}
