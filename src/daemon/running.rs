//! A link as the control thread has it, and whether it has carrier: the state machine, the engine,
//! and the latest that is known of its settings, device and underlay.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use super::discovery::Discovery;
use super::engine::{Alarm, Threads};
use super::messages::{Applied, Refused, Sighting};
use super::rails::{Engine, RailTable};
use crate::api::RailStatus;
use crate::control::{Link, Lladdr, Membership};
use crate::netdev::{LinkInfo, Port, Underlay};
use crate::packet::routing::Routes;
use crate::rail::{OpenError, RailId};
use crate::worker::{Fdb, Order, Tuning};

/// The most datagrams that are sent in one step.
const DATAGRAMS_PER_STEP: usize = 256;

pub(super) struct RunningLink {
    link: Link,
    engine: Engine,
    applied: Applied,
    /// How often the keys in `applied` have changed.
    key_changes: u64,
    device: LinkInfo,
    underlay: Underlay,
    rails: RailTable,
    discovery: Discovery,
    datagrams_are_left: bool,
    /// Whether a datagram has come in the last turn.
    has_heard: bool,
    // Last, since dropping them waits for the engine to be gone.
    threads: Threads,
}

impl RunningLink {
    /// A link whose rails have yet to start. `seed` is the state machine's.
    pub(super) fn new(
        (threads, engine): (Threads, Engine),
        applied: Applied,
        (device, underlay): (LinkInfo, Underlay),
        seed: u128,
    ) -> Self {
        let mut running = Self {
            link: Link::new(applied.settings.config(), seed),
            engine,
            applied,
            key_changes: 0,
            device,
            underlay,
            rails: RailTable::default(),
            discovery: Discovery::default(),
            datagrams_are_left: false,
            has_heard: false,
            threads,
        };
        running.spread_settings(Instant::now());
        running
    }

    pub(super) fn link(&self) -> &Link {
        &self.link
    }

    /// The state machine, for a command. A turn must follow.
    pub(super) fn link_mut(&mut self) -> &mut Link {
        &mut self.link
    }

    pub(super) fn key_changes(&self) -> u64 {
        self.key_changes
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(super) fn fdb(&self) -> Option<&Fdb> {
        self.threads.fdb()
    }

    pub(super) fn applied(&self) -> &Applied {
        &self.applied
    }

    pub(super) fn device(&self) -> &LinkInfo {
        &self.device
    }

    /// Lets the workers read the device.
    pub(super) fn release_workers(&mut self) {
        self.threads.release_workers();
    }

    /// Keeps the rails from starting for a moment.
    pub(super) fn hold_rails_back(&mut self, now: Instant) {
        for id in RailId::all() {
            self.engine.change_rail(id, |rail| rail.hold_back(now));
        }
    }

    pub(super) fn set_settings(&mut self, applied: Applied, now: Instant) {
        self.key_changes += u64::from(self.applied.keys != applied.keys);
        self.applied = applied;
        self.spread_settings(now);
    }

    /// Tells the state machine, the rails and the workers.
    fn spread_settings(&mut self, now: Instant) {
        let Applied { settings, keys, seeds, .. } = &self.applied;
        self.link.configure(settings.config(), now);
        let membership = Membership {
            discover: settings.discover,
            seeds: seeds.clone(),
            allow: settings.allow.clone(),
            // Without them the link has no carrier, and so lets nobody in.
            keys: keys.clone().unwrap_or_default(),
            encryption: settings.encryption_with(keys.as_deref().unwrap_or_default()),
        };
        self.link.set_membership(membership, now);
        self.link.set_tenures(&self.applied.derived.tenures, now);
        self.arrange_rails();
    }

    fn arrange_rails(&mut self) {
        let Applied { settings, offloads, shares_namespace, .. } = &self.applied;
        // With new settings, the rails stay as they are until the underlay has been read for those.
        if self.has_its_rails() {
            let inputs = (settings, &self.underlay, &self.discovery);
            self.rails.arrange(inputs, &mut self.engine, &mut self.threads);
        }
        let ports = self.rails.ports();
        self.discovery.retain(&ports);
        let offloads = if settings.merge_udp { *offloads } else { offloads.without_udp() };
        let tuning = Tuning {
            offloads,
            merges: crate::netdev::safe_to_merge(offloads),
            mtu: settings.mtu.try_into().unwrap_or(u16::MAX),
            busy_poll: settings.busy_poll,
            underlay: ports
                .iter()
                .filter(|_| *shares_namespace)
                .map(|it| it.address.addr())
                .collect(),
        };
        self.engine.workers().order_all(|| Order::Configure(tuning.clone()));
    }

    pub(super) fn set_neighbours(
        &mut self,
        changes: impl IntoIterator<Item = (IpAddr, Option<Lladdr>)>,
        now: Instant,
    ) -> Refused {
        let set = |(address, to)| Some((address, self.link.set_neighbour(address, to, now).err()?));
        changes.into_iter().filter_map(set).collect()
    }

    pub(super) fn set_peers(
        &mut self,
        peers: impl IntoIterator<Item = Lladdr>,
        are_listed: bool,
        now: Instant,
    ) -> Refused {
        let set =
            |it: Lladdr| Some((it.first.ip(), self.link.set_peer(it, are_listed, now).err()?));
        peers.into_iter().filter_map(set).collect()
    }

    pub(super) fn set_routes(&mut self, routes: Arc<Routes>, now: Instant) {
        self.link.set_routes(routes, now);
    }

    pub(super) fn set_device(&mut self, device: LinkInfo) {
        self.device = device;
    }

    pub(super) fn set_discovery(&mut self, discovery: Discovery) {
        self.discovery = discovery;
        self.arrange_rails();
    }

    pub(super) fn set_underlay(&mut self, underlay: Underlay) {
        self.underlay = underlay;
        self.arrange_rails();
    }

    /// Whether its rails are those of its settings.
    pub(super) fn has_its_rails(&self) -> bool {
        self.applied.settings.locals().all(|local| self.underlay.covers(local))
    }

    /// The ports that its rails are on.
    pub(super) fn ports(&self) -> Vec<Port> {
        self.rails.ports()
    }

    /// Whether a value of `local` or `standby` stands for no port.
    pub(super) fn lacks_ports(&self) -> bool {
        self.underlay.lacks_any()
    }

    pub(super) fn find_holder(&mut self, address: IpAddr, asks: bool, now: Instant) -> Sighting {
        if !self.device.is_up() || self.waiting_for().is_some() {
            return Sighting::Offline;
        }
        self.link.find_holder(address, asks, now).map_or(Sighting::Nobody, Sighting::Member)
    }

    pub(super) fn rails(&self) -> Vec<RailStatus> {
        self.rails.statuses(&self.applied.settings, &self.discovery, &self.engine)
    }

    /// Why each rail that has tried to start has not, unless one is still trying.
    pub(super) fn errors_of_start(&self) -> Option<Vec<&OpenError>> {
        self.rails.errors(&self.applied.settings, &self.engine)
    }

    /// Why the link has no carrier, if it has none.
    pub(super) fn waiting_for(&self) -> Option<String> {
        if let Err(error) = &self.applied.keys {
            return Some(format!("cannot start without keys: {error}"));
        }
        if self.engine.rails().any(|(_, rail)| rail.has_carrier()) {
            return self.applied.derived.awaited_mac.clone();
        }
        self.rails().into_iter().find_map(|rail| rail.waiting_for)
    }

    /// Why the link is not ready for use: it has no carrier, or lacks an address that it is to take.
    pub(super) fn unready(&self) -> Option<String> {
        self.waiting_for().or_else(|| Some(self.applied.derived.missing.first()?.to_string()))
    }

    /// Does what is due, up to a bound.
    pub(super) fn turn(&mut self, now: Instant) -> Result<(), Alarm> {
        let is_up = self.device.is_up() && self.applied.keys.is_ok();
        self.engine.set_up(&mut self.link, is_up, now);
        self.has_heard = false;
        self.discovery.receive(|from, at, bytes| {
            self.has_heard = true;
            self.link.datagram(from, at, bytes, now);
        });
        let outcome = self.engine.turn(&mut self.link, now);
        let mut sent = 0;
        while sent < DATAGRAMS_PER_STEP
            && let Some(datagram) = self.link.outgoing()
        {
            sent += 1;
            self.discovery.send(&datagram);
        }
        self.datagrams_are_left = sent == DATAGRAMS_PER_STEP;
        outcome
    }

    pub(super) fn has_heard(&self) -> bool {
        self.has_heard
    }

    /// Takes the link down for good, so that its connections close. Turns must follow.
    pub(super) fn shut_down(&mut self, now: Instant) {
        self.engine.workers().order_all(|| Order::MuteUnreachable);
        self.device = LinkInfo::default();
        for rail in RailId::all() {
            self.link.abandon_handshakes(rail, now);
        }
    }

    /// Whether it has no connection, and no datagram to send.
    pub(super) fn is_quiet(&self) -> bool {
        self.connections() == 0 && !self.datagrams_are_left
    }

    /// How many connections it has, in any state.
    pub(super) fn connections(&self) -> usize {
        let (outbound, inbound) = self.link.connections();
        outbound + inbound + self.engine.closing()
    }

    /// When the next turn is due, if nothing wakes it before.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        self.datagrams_are_left.then_some(now).or(self.engine.deadline(&self.link, now))
    }

    /// What else is a reason for a turn, besides the engine's bell.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.discovery.descriptors()
    }
}
