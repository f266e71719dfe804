//! The control thread's part of a link: the state machine, the engine, and the latest settings,
//! device state and underlay. It also decides whether the link has carrier.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::{Instant, SystemTime};

use super::rail_table::{HostEngine, RailTable};
use crate::api::RailStatus;
use crate::control::ConnectionCounts;
use crate::control::{Link, Lladdr, Membership};
use crate::daemon::discovery_sockets::DiscoverySockets;
use crate::daemon::engine::{EngineError, EngineThreads};
use crate::daemon::thread_messages::{AddressHolder, AppliedSettings, LinkUpdate, Refused};
use crate::netdev::{LinkInfo, Port, Underlay};
use crate::packet::Offloads;
use crate::rail::{FabricKind, OpenError, RailId};
use crate::worker::{Fdb, Order, Tuning};

/// The most datagrams that are sent in one step.
const DATAGRAMS_PER_STEP: usize = 256;

pub(crate) struct RunningLink {
    link: Link,
    engine: HostEngine,
    applied: AppliedSettings,
    /// How often the credentials in `applied` have changed.
    key_changes: u64,
    device: LinkInfo,
    underlay: Underlay,
    rails: RailTable,
    discovery: DiscoverySockets,
    datagrams_are_left: bool,
    /// Whether a discovery datagram arrived in the last turn.
    received_datagram: bool,
    // This field must come last, because dropping it waits for threads that end only when the
    // engine is dropped.
    threads: EngineThreads,
}

impl RunningLink {
    /// Creates a link that is down, and whose rails have not started. `seed` is the state machine's
    /// random seed.
    pub(crate) fn new(
        threads: EngineThreads,
        engine: HostEngine,
        applied: AppliedSettings,
        underlay: Underlay,
        seed: u128,
    ) -> Self {
        let mut running = Self {
            link: Link::new(applied.settings.config(), seed, Instant::now()),
            engine,
            applied,
            key_changes: 0,
            device: LinkInfo::default(),
            underlay,
            rails: RailTable::default(),
            discovery: DiscoverySockets::default(),
            datagrams_are_left: false,
            received_datagram: false,
            threads,
        };
        running.distribute_settings(Instant::now());
        running
    }

    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    /// The state machine. After changing it, call [`Self::turn`] to carry out its actions.
    pub(crate) fn link_mut(&mut self) -> &mut Link {
        &mut self.link
    }

    pub(crate) fn key_changes(&self) -> u64 {
        self.key_changes
    }

    pub(crate) fn engine(&self) -> &HostEngine {
        &self.engine
    }

    pub(crate) fn fdb(&self) -> Option<&Fdb> {
        self.threads.fdb()
    }

    pub(crate) fn applied(&self) -> &AppliedSettings {
        &self.applied
    }

    pub(crate) fn device(&self) -> &LinkInfo {
        &self.device
    }

    /// Lets the workers read the device.
    pub(crate) fn release_workers(&mut self) {
        self.threads.release_workers();
    }

    /// Delays the start of every rail for a moment.
    pub(crate) fn delay_rails(&mut self, now: Instant) {
        for id in RailId::all() {
            self.engine.change_rail(id, |rail| rail.delay_start(now));
        }
    }

    /// Applies an update from the reconciler, and returns the neighbours or peers that were refused.
    pub(crate) fn apply(&mut self, update: LinkUpdate, now: Instant) -> Refused {
        let mut refused = Refused::new();
        match update {
            LinkUpdate::Settings(applied) => {
                self.key_changes += u64::from(self.applied.credentials != applied.credentials);
                self.applied = *applied;
                self.distribute_settings(now);
            }
            LinkUpdate::Neighbours(changes) => {
                for change in changes {
                    if let Err(error) = self.link.set_neighbour(change.address, change.lladdr, now)
                    {
                        refused.insert(change.address, error);
                    }
                }
            }
            LinkUpdate::ListPeers(peers) => refused = self.set_peers(peers, true, now),
            LinkUpdate::UnlistPeers(peers) => refused = self.set_peers(peers, false, now),
            LinkUpdate::ForgetPeer(endpoint) => {
                if let Err(error) = self.link.forget_peer(endpoint, now) {
                    refused.insert(endpoint.ip(), error);
                }
            }
            LinkUpdate::FindHolder { address, asks, reply } => {
                let _ = reply.send(self.find_holder(address, asks, now));
            }
            LinkUpdate::Device(device) => self.device = *device,
            LinkUpdate::Discovery(sockets) => {
                self.discovery = sockets;
                self.arrange_rails();
            }
        }
        refused
    }

    /// Passes the applied settings to the state machine, the rails and the workers.
    fn distribute_settings(&mut self, now: Instant) {
        self.link.set_wall_clock(SystemTime::now(), now);
        let AppliedSettings { settings, credentials, seeds, .. } = &self.applied;
        // If the credentials could not be read, the link stays down, so having none admits nobody.
        let credentials = credentials.clone().unwrap_or_default();
        self.link.configure(settings.config(), now);
        let membership = Membership {
            discover: settings.discover,
            seeds: seeds.clone(),
            allow: settings.allow.clone(),
            encryption: settings.encryption_policy(&credentials),
            credentials,
        };
        self.link.set_membership(membership, now);
        self.link.set_ownership_times(&self.applied.derived.taken_at, now);
        self.arrange_rails();
    }

    /// Makes the rails match the settings and the underlay, and reconfigures the workers.
    fn arrange_rails(&mut self) {
        let AppliedSettings { settings, offloads, shares_namespace, .. } = &self.applied;
        // After `local` or `standby` has changed, the rails stay as they are until the underlay has
        // been read for the new values.
        if self.rails_match_settings() {
            self.rails.arrange(
                settings,
                &self.underlay,
                &self.discovery,
                &mut self.engine,
                &mut self.threads,
            );
        }
        let ports = self.rails.ports();
        self.discovery.retain(&ports);
        let offloads = Offloads { udp: offloads.udp && settings.merge_udp, ..*offloads };
        let tuning = Tuning {
            offloads,
            merges: crate::netdev::safe_to_merge(offloads),
            mtu: settings.mtu.try_into().unwrap_or(u16::MAX),
            busy_poll: settings.busy_poll,
            source_check: settings.source_check,
            underlay: ports
                .iter()
                .filter(|_| *shares_namespace)
                .map(|it| it.address.addr())
                .collect(),
        };
        self.engine.workers().order_all(|| Order::Configure(tuning.clone()));
    }

    fn set_peers(&mut self, peers: Vec<Lladdr>, are_listed: bool, now: Instant) -> Refused {
        let mut refused = Refused::new();
        for peer in peers {
            let address = peer.first.ip();
            if let Err(error) = self.link.set_peer(peer, are_listed, now) {
                refused.insert(address, error);
            }
        }
        refused
    }

    pub(crate) fn set_underlay(&mut self, underlay: Underlay) {
        self.underlay = underlay;
        self.arrange_rails();
    }

    /// Whether the underlay has been read for the present values of `local` and `standby`.
    pub(crate) fn rails_match_settings(&self) -> bool {
        self.applied.settings.locals().all(|local| self.underlay.covers(local))
    }

    /// The ports that have a rail.
    pub(crate) fn ports(&self) -> Vec<Port> {
        self.rails.ports()
    }

    /// Whether some value of `local` or `standby` matches no port.
    pub(crate) fn lacks_ports(&self) -> bool {
        self.underlay.lacks_any()
    }

    fn find_holder(&mut self, address: IpAddr, asks: bool, now: Instant) -> AddressHolder {
        if !self.device.is_up() || self.waiting_for().is_some() {
            return AddressHolder::Offline;
        }
        self.link
            .find_holder(address, asks, now)
            .map_or(AddressHolder::Nobody, AddressHolder::Member)
    }

    pub(crate) fn rails(&self) -> Vec<RailStatus> {
        self.rails.statuses(&self.applied.settings, &self.discovery, &self.engine)
    }

    /// The error of each rail that failed to start. Returns `None` while any rail is still making
    /// its first attempt.
    pub(crate) fn rail_start_errors(&self) -> Option<Vec<&OpenError>> {
        self.rails.start_errors(&self.applied.settings, &self.engine)
    }

    /// Why the link has no carrier, if it has none.
    pub(crate) fn waiting_for(&self) -> Option<String> {
        if let Err(error) = &self.applied.credentials {
            return Some(format!("cannot start without keys: {error}"));
        }
        if self.engine.rails().any(|(_, rail)| rail.has_carrier()) {
            return self.applied.derived.awaited_mac.clone();
        }
        self.rails().into_iter().find_map(|rail| rail.waiting_for)
    }

    /// The total speed of the ports that carry traffic, in Mbit/s. Standby ports count only if no other
    /// works, and a port with a rail on each fabric counts once.
    pub(crate) fn speed(&self) -> u32 {
        let working = || {
            self.engine
                .rails()
                .filter(|(_, rail)| rail.has_carrier())
                .filter_map(|(_, rail)| rail.config())
        };
        let is_on_standby = working().all(|rail| rail.is_standby);
        let has_verbs = |endpoint| {
            working().any(|it| it.endpoint == endpoint && it.fabric == FabricKind::Verbs)
        };
        let counted = working().filter(|rail| {
            rail.is_standby == is_on_standby
                && (rail.fabric == FabricKind::Verbs || !has_verbs(rail.endpoint))
        });
        counted.fold(0, |total, rail| total.saturating_add(rail.speed))
    }

    /// Why the link is not ready for use: it has no carrier, or it lacks a derived address.
    pub(crate) fn unready(&self) -> Option<String> {
        self.waiting_for().or_else(|| Some(self.applied.derived.missing.first()?.to_string()))
    }

    /// Does a bounded amount of the work that is due.
    pub(crate) fn turn(&mut self, now: Instant) -> Result<(), EngineError> {
        self.link.set_wall_clock(SystemTime::now(), now);
        let is_up = self.device.is_up() && self.applied.credentials.is_ok();
        self.engine.set_up(&mut self.link, is_up, now);
        self.received_datagram = false;
        self.discovery.receive(|from, at, bytes| {
            self.received_datagram = true;
            self.link.handle_datagram(from, at, bytes, now);
        });
        let outcome = self.engine.turn(&mut self.link, now);
        let mut sent = 0;
        while sent < DATAGRAMS_PER_STEP
            && let Some(datagram) = self.link.next_datagram()
        {
            sent += 1;
            self.discovery.send(&datagram);
        }
        self.datagrams_are_left = sent == DATAGRAMS_PER_STEP;
        outcome
    }

    pub(crate) fn received_datagram(&self) -> bool {
        self.received_datagram
    }

    /// Takes the link down permanently. Its connections close during the following turns.
    pub(crate) fn shut_down(&mut self, now: Instant) {
        self.engine.workers().order_all(|| Order::MuteUnreachable);
        self.device = LinkInfo::default();
        for rail in RailId::all() {
            self.link.abandon_handshakes(rail, now);
        }
    }

    /// Whether the link has no connection, and no datagram to send.
    pub(crate) fn is_quiet(&self) -> bool {
        self.connections() == 0 && !self.datagrams_are_left
    }

    /// How many connections the link has, in any state.
    pub(crate) fn connections(&self) -> usize {
        let ConnectionCounts { outbound, inbound } = self.link.connections();
        outbound + inbound + self.engine.closing()
    }

    /// When the next turn is due, if nothing wakes it before.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        self.datagrams_are_left.then_some(now).or(self.engine.deadline(&self.link, now))
    }

    /// The descriptors that call for a turn when they are readable, in addition to the engine's
    /// bell.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.discovery.descriptors()
    }
}
