//! Decides which rails a link has, given its settings and the underlay, and explains why a rail
//! does not work.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::api::{RailAvailability, RailStatus};
use crate::config::{FabricChoice, Settings};
use crate::daemon::discovery_sockets::DiscoverySockets;
use crate::daemon::engine::EngineThreads;
use crate::netdev::{Local, Port, Underlay, Unusable};
use crate::rail::{
    AnyQueue, FabricKind, MAX_RAILS, OpenError, PortState, Rail, RailConfig, RailId, RailPosition,
};

/// The engine on this host's real fabrics.
pub(crate) type HostEngine = crate::daemon::engine::Engine<AnyQueue>;

/// The speed, in Mbit/s, that is assumed for a port that reports none.
const ASSUMED_SPEED: u32 = 10_000;

/// A rail that the settings ask for.
struct WantedRail {
    local: Local,
    is_standby: bool,
    fabric: FabricKind,
    port: Option<Port>,
    /// Why the rail has no port, although the host has its address.
    unusable: Option<Unusable>,
    /// The engine's rail. This is `None` while the address is unknown, or if the engine has no room
    /// for another rail.
    id: Option<RailId>,
}

impl WantedRail {
    fn address(&self) -> Option<IpAddr> {
        self.port.as_ref().map(|port| port.address.addr()).or(self.local.address())
    }

    fn is_same(&self, other: &Self) -> bool {
        self.address().is_some() && (self.address(), self.fabric) == (other.address(), other.fabric)
    }

    /// Whether the rail must restart because its address has moved to another device. An RDMA
    /// listener stays on the device that it was bound to. When a bond switches ports, sockets
    /// follow it but RDMA objects do not.
    fn has_moved_from(&self, old: &Self) -> bool {
        let Some((old, new)) = old.port.as_ref().zip(self.port.as_ref()) else { return false };
        let active = |port: &Port| port.bond?.active_port;
        let bond_has_switched =
            self.fabric == FabricKind::Verbs && active(new).is_some() && active(new) != active(old);
        if bond_has_switched {
            tracing::info!("the bond has changed port, so the RDMA device is reopened");
        }
        bond_has_switched || old.index != new.index
    }

    /// Describes where the rail runs. A value that the port no longer reports is kept from
    /// `before`. For example, a port without carrier has no speed, and the peers need not be told
    /// of that.
    fn site(
        &self,
        address: IpAddr,
        share: RailPosition,
        before: Option<&RailConfig>,
        settings: &Settings,
        discovery: &DiscoverySockets,
    ) -> RailConfig {
        let port = self.port.as_ref();
        let subnet = port.map(|port| port.address).or(before.map(|it| it.subnet));
        let speed = port.and_then(|port| port.speed).or(before.map(|it| it.speed));
        let is_ready =
            |port: &Port| port.has_carrier && (!settings.discover || discovery.is_open_on(port));
        RailConfig {
            endpoint: SocketAddr::new(address, settings.port),
            subnet: subnet.unwrap_or(address.into()),
            fabric: self.fabric,
            is_standby: self.is_standby,
            is_optional: is_optional(settings, self, None),
            speed: speed.unwrap_or(ASSUMED_SPEED),
            port: match port {
                None => PortState::Missing,
                Some(port) if is_ready(port) => PortState::Carrier,
                Some(_) => PortState::NoCarrier,
            },
            share,
        }
    }
}

/// Lists one rail for each fabric on each port that `local` or `standby` matches.
fn wanted_rails(settings: &Settings, underlay: &Underlay) -> Vec<WantedRail> {
    let mut all = Vec::<WantedRail>::new();
    let locals = settings.local.iter().map(|local| (local, false));
    for (local, is_standby) in locals.chain(settings.standby.iter().map(|local| (local, true))) {
        let ports = underlay.ports(local);
        for port in ports.iter().map(Some).chain(ports.is_empty().then_some(None)) {
            for &fabric in settings.fabric.kinds() {
                let new = WantedRail {
                    local: local.clone(),
                    is_standby,
                    fabric,
                    port: port.cloned(),
                    unusable: underlay.unusable(local),
                    id: None,
                };
                match all.iter_mut().find(|other| other.is_same(&new)) {
                    None => all.push(new),
                    // A port that is named explicitly overrides a subnet that also matches it.
                    Some(other) if other.local.is_subnet() && !local.is_subnet() => *other = new,
                    Some(_) => {}
                }
            }
        }
    }
    all
}

/// The rails of a link, in the order of its settings.
#[derive(Default)]
pub(super) struct RailTable(Vec<WantedRail>);

impl RailTable {
    /// Starts, stops and moves the engine's rails. Those that stay are not disturbed.
    pub(super) fn arrange(
        &mut self,
        settings: &Settings,
        underlay: &Underlay,
        discovery: &DiscoverySockets,
        engine: &mut HostEngine,
        threads: &mut EngineThreads,
    ) {
        let mut new = wanted_rails(settings, underlay);
        for old in &self.0 {
            let Some(id) = old.id else { continue };
            match new.iter_mut().find(|new| new.is_same(old)) {
                Some(new) if new.has_moved_from(old) => {
                    new.id = old.id;
                    engine.change_rail(id, Rail::restart);
                }
                Some(new) => new.id = old.id,
                None => engine.change_rail(id, |rail| rail.set_config(None)),
            }
        }
        let fabrics: Vec<_> = new
            .iter()
            .filter(|it| it.address().is_some())
            .map(|it| it.fabric)
            .take(MAX_RAILS)
            .collect();
        let count = |fabrics: &[_], fabric| {
            fabrics.iter().filter(|&&it| it == fabric).count().try_into().unwrap_or(1)
        };
        let known = new.iter_mut().filter_map(|rail| Some((rail.address()?, rail)));
        for (position, (address, rail)) in known.enumerate() {
            if rail.id.is_none() {
                rail.id = allocate_rail(engine, threads).unwrap_or_else(|error| {
                    tracing::warn!("cannot start a thread for the rail at {address}: {error}");
                    None
                });
            }
            let Some(id) = rail.id else { continue };
            let rank = count(fabrics.get(..position).unwrap_or(&fabrics), rail.fabric);
            let share = RailPosition { rank, rails: count(&fabrics, rail.fabric) };
            engine.change_rail(id, |running| {
                let site = rail.site(address, share, running.config(), settings, discovery);
                running.set_config(Some(site));
            });
        }
        self.0 = new;
    }

    /// The ports that have a rail, without duplicates.
    pub(super) fn ports(&self) -> Vec<Port> {
        let mut ports: Vec<_> =
            self.0.iter().filter(|it| it.id.is_some()).filter_map(|it| it.port.clone()).collect();
        ports.dedup();
        ports
    }

    /// The error of each rail that failed to start. Returns `None` while any rail is still making
    /// its first attempt.
    pub(super) fn start_errors<'a>(
        &'a self,
        settings: &'a Settings,
        engine: &'a HostEngine,
    ) -> Option<Vec<&'a OpenError>> {
        let mut errors = Vec::new();
        for wanted in self.0.iter().filter(|it| it.port.is_some()) {
            let rail = wanted.id.and_then(|id| engine.rail(id));
            let Some(rail) = rail.filter(|rail| !rail.is_running()) else { continue };
            let error = rail.error()?;
            if !is_optional(settings, wanted, Some(rail)) {
                errors.push(error);
            }
        }
        Some(errors)
    }

    /// The status of each rail.
    pub(super) fn statuses(
        &self,
        settings: &Settings,
        discovery: &DiscoverySockets,
        engine: &HostEngine,
    ) -> Vec<RailStatus> {
        let status = |wanted: &WantedRail| {
            let rail = wanted.id.and_then(|id| engine.rail(id));
            if is_optional(settings, wanted, rail) {
                return None;
            }
            let obstacle = obstacle(wanted, rail, discovery);
            Some(RailStatus {
                local: wanted.address().map_or_else(|| wanted.local.clone(), Local::Address),
                fabric: wanted.fabric,
                state: obstacle.as_ref().map_or(RailAvailability::Up, |it| it.state),
                standby: wanted.is_standby,
                port: wanted.port.as_ref().map(|port| port.name.clone()),
                speed: wanted.port.as_ref().and_then(|port| port.speed),
                waiting_for: obstacle.map(|it| it.reason),
                adapter: rail.and_then(Rail::adapter).cloned(),
            })
        };
        self.0.iter().filter_map(status).collect()
    }
}

/// Finds an engine rail for a new address. It prefers an unused rail that has stopped, then a new
/// rail, and then an unused rail that is still stopping.
fn allocate_rail(
    engine: &mut HostEngine,
    threads: &mut EngineThreads,
) -> io::Result<Option<RailId>> {
    let unused = engine.rails().filter(|(_, rail)| rail.config().is_none());
    match unused.map(|(id, rail)| (!rail.is_stopped(), id)).min() {
        Some((false, id)) => Ok(Some(id)),
        stopping => Ok(threads.add_rail(engine)?.or(stopping.map(|(_, id)| id))),
    }
}

/// Whether this is the verbs rail of `fabric auto`, at an address that has never had an RDMA
/// device. The absence of such a rail is not an error.
fn is_optional(settings: &Settings, wanted: &WantedRail, rail: Option<&Rail<AnyQueue>>) -> bool {
    (settings.fabric, wanted.fabric) == (FabricChoice::Auto, FabricKind::Verbs)
        && rail.is_none_or(|rail| {
            !rail.has_run() && rail.error().is_none_or(OpenError::is_missing_resource)
        })
}

/// Why a rail does not carry traffic.
struct Obstacle {
    state: RailAvailability,
    reason: String,
}

fn obstacle(
    wanted: &WantedRail,
    rail: Option<&Rail<AnyQueue>>,
    discovery: &DiscoverySockets,
) -> Option<Obstacle> {
    let waiting = |reason| Some(Obstacle { state: RailAvailability::Waiting, reason });
    let down = |reason| Some(Obstacle { state: RailAvailability::Down, reason });

    let Some(Port { name, is_up, has_carrier, .. }) = &wanted.port else {
        return waiting(OpenError::no_usable_address(&wanted.local, wanted.unusable).to_string());
    };
    let Some(rail) = rail else {
        return waiting(format!("the link has {MAX_RAILS} rails, which is the limit"));
    };
    match rail.error() {
        Some(error) => waiting(error.to_string()),
        None if rail.has_carrier() => None,
        None if !is_up => down(format!("the underlay port {name} is down")),
        None if !has_carrier => down(format!("the underlay port {name} has no carrier")),
        None if !rail.is_running() => waiting("it is starting".into()),
        None if rail.config().is_some_and(|site| site.port == PortState::Carrier) => {
            down("the RDMA device's port is down; see `rdma link`".into())
        }
        None => waiting(discovery.error.clone().unwrap_or_else(|| "it is starting".into())),
    }
}
