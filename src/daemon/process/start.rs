//! Takes a daemon from a claimed interface to the point where its control loop can run.
//!
//! Everything that can fail happens here. Until the start has succeeded, a newly created device is
//! not persistent, so it disappears with the process.
//!
//! After a restart the device has carrier throughout. So the link stays down, and the workers wait,
//! until the link knows its neighbours, members and routes. Meanwhile packets wait in the device's
//! queues.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::launch::LaunchMode;
use super::logging::Log;
use crate::api::{RailStatus, Server};
use crate::config::store::Store;
use crate::config::{HostTable, Saved, Settings, keys, protection};
use crate::daemon::configurator::{ConfigFollower, Configurator};
use crate::daemon::control_thread::background_tasks::BackgroundTasks;
use crate::daemon::control_thread::learned_state::LearnedFile;
use crate::daemon::control_thread::learned_state::LearnedStateWriter;
use crate::daemon::control_thread::running_link::RunningLink;
use crate::daemon::control_thread::{ControlLoop, Mailboxes};
use crate::daemon::discovery_sockets::DiscoverySockets;
use crate::daemon::engine::{EngineSettings, EngineThreads};
use crate::daemon::reconcile::interface::{Claim, Interface};
use crate::daemon::reconcile::wanted::{Trigger, WantedState};
use crate::daemon::reconcile::{
    AddressSelector, Reconciler, Resolved, host_limits, neighbour_failure,
};
use crate::daemon::thread_messages::NeighbourChange;
use crate::daemon::thread_messages::{LinkUpdate, Refused, Update, UpdateSender};
use crate::netdev::{Netlink, Underlay, UnderlayWatcher};
use crate::packet::Mode;
use crate::rail::OpenError;
use crate::util::error::Failure;
use crate::util::mailbox::{self, EventFd, mailbox};
use crate::wire::Credentials;
use crate::worker::Fdb;

/// How long the start waits for the first copy of the kernel's routes.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);

/// A daemon that has started.
pub(super) struct Daemon {
    pub control: ControlLoop,
    pub configurator: Configurator,
}

pub(super) fn start(
    claim: Claim,
    credentials: Result<Credentials, String>,
    mode: LaunchMode,
    follower: Option<ConfigFollower>,
    log: &Log,
) -> Result<Daemon, Failure> {
    let Claim { interface, mut state, previous } = claim;
    // This is declared before the link so that it is dropped after it. After a failure, the rails'
    // ports are then free by the time that the interface's lock is.
    let mut reconciler;
    let failed = Failure::cannot("set up the daemon");
    let bell = EventFd::new().map_err(&failed)?;
    let files = interface.files().clone();

    // Find out what the settings mean on this host.
    let locals = state.settings.locals().cloned().collect();
    let watcher = UnderlayWatcher::open(locals, interface.index_in_underlay()).map_err(&failed)?;
    let underlay = watcher.underlay().clone();
    if underlay.all_ports().next().is_none()
        && let Some(local) = state.settings.local.first()
    {
        mode.tolerate(&OpenError::no_usable_address(local, underlay.unusable(local)))?;
    }
    let mut directory = initial_directory(&interface, &underlay, &state, previous.as_ref());
    let selector =
        AddressSelector::start(&interface, &mut directory, &mut state, previous.as_ref());
    let resolved = Resolved {
        credentials,
        credential_warning: None,
        config_warning: None,
        directory,
        selector,
    };

    // Start the rails and the control socket first. If they fail, the device is still unchanged.
    let (threads, engine) =
        EngineThreads::start(engine_layout(&state.settings)?, interface.tun().queues(), &bell)
            .map_err(Failure::cannot("start workers with rings this large"))?;
    let applied = resolved.applied_settings(&state, &interface);
    let seed = u128::from_ne_bytes(keys::random()?);
    let mut link = RunningLink::new(threads, engine, applied, underlay, seed);
    if previous.is_none() {
        check_neighbours_and_peers(&mut link, &resolved.directory, &state)?;
    }
    start_rails(&mut link, &bell, mode)?;
    let socket = files.socket();
    let server = Server::bind(&socket).map_err(Failure::cannot_use("listen at", &socket))?;
    let launcher = mode.prepare_log(&files)?;
    if mode.is_successor() {
        log.set_level(state.settings.log);
    }

    // Apply the settings. The present state of a link that is taken over is what its last daemon
    // saved.
    let present = previous.as_ref().unwrap_or(&state).clone();
    let store = Store::new(files.clone(), present, previous.as_ref())?;
    let (sender, updates) = mailbox(Arc::clone(&bell).into());
    reconciler =
        Reconciler::new(interface, store, resolved, link.ports(), UpdateSender::new(sender));
    reconciler.reconcile(WantedState {
        state,
        credentials: None,
        trigger: Trigger::Start(mode),
    })?;
    let (interface, settings) = (reconciler.interface(), reconciler.settings().clone());
    let mailboxes =
        Mailboxes::start(interface, settings.mode, watcher, updates, bell).map_err(&failed)?;
    let refused = apply_queued_updates(&mut link, &mailboxes);

    // Let the link carry packets, and start the remaining threads.
    let learned = previous.as_ref().and_then(|_| LearnedFile::read(&files));
    bring_up(&mut link, interface, learned, &mailboxes, mode)?;
    let device =
        (interface.namespace().within(Netlink::open).map_err(&failed)?, interface.files().index());
    let background =
        BackgroundTasks::start(Arc::clone(interface.tun()), device, &link).map_err(&failed)?;
    let learned = LearnedStateWriter::start(files.clone()).map_err(&failed)?;
    files.mark_restart(false);
    let make_persistent = interface.make_persistent_later();
    let (mut warnings, discovery) = (reconciler.saved().warnings(), reconciler.discovery().clone());
    warnings.extend(reconciler.take_new_certificate_fault());
    let configurator = Configurator::start(reconciler, follower).map_err(&failed)?;

    // The start has succeeded.
    launcher.report_ready(&[warnings.clone(), rail_warnings(&link)].concat(), make_persistent);
    log.set_level(settings.log);
    if let Some(previous) = &previous {
        warnings.extend(protection::lost(&previous.settings, &settings));
    }
    // A host name's saved address may not suit the new settings. Its lookup will replace it.
    warnings.extend(refused.values().next().map(ToString::to_string));
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    if !mode.is_successor() {
        // The log was still silent when these sockets were opened.
        discovery.log_multicast_failures(&DiscoverySockets::default());
    }
    let tasks = configurator.tasks();
    let control =
        ControlLoop::new(link, mailboxes, tasks, server, background, learned, log.clone());
    Ok(Daemon { control, configurator })
}

/// What is known about this host and about host names before any lookup. Until the name server
/// answers, each name keeps the addresses that the previous daemon saved for it.
fn initial_directory(
    interface: &Interface,
    underlay: &Underlay,
    state: &Saved,
    previous: Option<&Saved>,
) -> HostTable {
    let mut directory = HostTable::new(rustix::system::uname().nodename().to_string_lossy().into());
    let addresses = underlay.all_ports().map(|port| port.address).collect();
    directory.set_underlay(addresses, underlay.lacks_any());
    let Some(previous) = previous else { return directory };

    let shares_namespace = interface.index_in_underlay().is_some();
    let networks: Vec<_> = state.settings.networks().filter(|_| shares_namespace).collect();
    for name in state.names() {
        if let Some(found) = previous.found.get(&name.to_string()) {
            directory.set_name(name, Ok(found.clone()), &networks);
        }
    }
    directory
}

fn engine_layout(settings: &Settings) -> Result<EngineSettings, Failure> {
    let Settings { txring, rxring, receive, .. } = *settings;
    let max_bytes = host_limits::max_buffer_bytes() / u64::from(settings.queue_count());
    let seed = u64::from_ne_bytes(keys::random()?);
    let fdb = (settings.mode == Mode::Ethernet).then(|| Arc::new(Fdb::new(seed, Instant::now())));
    Ok(EngineSettings { txring, rxring, receive, max_bytes, cpus: settings.cpus.clone(), fdb })
}

/// Waits until each rail has made its first attempt to start. If one rail runs, another may lack its
/// address or device. Any other error, such as a mistake in the settings, still counts.
fn start_rails(link: &mut RunningLink, bell: &EventFd, mode: LaunchMode) -> Result<(), Failure> {
    if mode == LaunchMode::Resumed {
        // The RDMA device must not be opened while it is still being removed.
        link.delay_rails(Instant::now());
        return Ok(());
    }
    loop {
        bell.clear();
        let now = Instant::now();
        link.turn(now).map_err(Failure::refused)?;
        if let Some(errors) = link.rail_start_errors() {
            let has_rail = link.engine().rails().any(|(_, rail)| rail.is_running());
            for error in errors {
                if !(has_rail && error.is_missing_resource()) {
                    mode.tolerate(error)?;
                }
            }
            return Ok(());
        }
        // A rail that started and then failed needs the workers to return its queues.
        if link.engine().rails().any(|(_, rail)| rail.has_run() && !rail.is_running()) {
            link.release_workers();
        }
        mailbox::sleep(&mut mailbox::readable([bell.as_fd()]), link.deadline(now));
    }
}

/// Lists a new link's neighbours and peers. If one is refused, the start fails before the device has
/// been changed.
fn check_neighbours_and_peers(
    link: &mut RunningLink,
    hosts: &HostTable,
    state: &Saved,
) -> Result<(), Failure> {
    let mut neighbours = Vec::new();
    for (address, lladdr) in hosts.neighbours(state) {
        neighbours.push(NeighbourChange { address, lladdr: Some(lladdr) });
    }
    let peers = hosts.peers(&state.settings).into_values().collect();
    for update in [LinkUpdate::Neighbours(neighbours), LinkUpdate::ListPeers(peers)] {
        if let Some(error) = link.apply(update, Instant::now()).values().next() {
            return Err(neighbour_failure(error));
        }
    }
    Ok(())
}

/// Applies the updates that the reconciler has queued, since the control loop does not run yet.
fn apply_queued_updates(link: &mut RunningLink, mailboxes: &Mailboxes) -> Refused {
    let mut refused = Refused::new();
    for call in mailboxes.updates.try_iter() {
        match call.update {
            // The link must stay down until `bring_up` gives it the device's state.
            Update::Link(update) if !matches!(update, LinkUpdate::Device(_)) => {
                refused.extend(link.apply(update, Instant::now()));
            }
            _ => {}
        }
    }
    refused
}

/// Gives the link its routes and what the previous daemon learned, and then releases the workers.
fn bring_up(
    link: &mut RunningLink,
    interface: &Interface,
    learned: Option<LearnedFile>,
    mailboxes: &Mailboxes,
    mode: LaunchMode,
) -> Result<(), Failure> {
    // This turn tells the state machine about its rails. If that happened after the peers were
    // restored, it would greet each of them again.
    link.turn(Instant::now()).map_err(Failure::refused)?;
    if let Some(learned) = learned {
        learned.restore(link, mode.is_successor(), Instant::now());
    }
    // In Ethernet mode no thread sends routes, so this returns at once.
    if let Ok(routes) = mailboxes.routes.recv_timeout(ROUTES_TIMEOUT) {
        link.link_mut().set_routes(routes, Instant::now());
    }
    if let Ok(proxies) = mailboxes.proxies.try_recv() {
        link.link_mut().set_proxies(proxies, Instant::now());
    }
    link.apply(LinkUpdate::Device(Box::new(interface.info().clone())), Instant::now());
    link.turn(Instant::now()).map_err(Failure::refused)?;
    link.release_workers();
    // No monitor is connected yet, so the events about the initial neighbours are discarded.
    while link.link_mut().next_notice().is_some() {}
    Ok(())
}

/// Warnings about the rails that do not work, for a link that has carrier through another rail.
fn rail_warnings(link: &RunningLink) -> Vec<String> {
    if link.waiting_for().is_some() {
        return Vec::new();
    }
    link.rails().iter().filter_map(RailStatus::warning).collect()
}
