//! Which rails a link has, given its settings and the underlay, and why one of them does not work.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::discovery::Discovery;
use super::engine::Threads;
use crate::api::{RailState, RailStatus};
use crate::config::{FabricChoice, Settings};
use crate::netdev::{Local, Port, Underlay, Unusable};
use crate::rail::Rail;
use crate::rail::{EitherQueue, FabricKind, MAX_RAILS, OpenError, RailId, Share};
use crate::rail::{PortState, Site};

pub(super) type Engine = super::engine::Engine<EitherQueue>;

/// The speed of a port that does not tell, in Mbit/s.
const USUAL_SPEED: u32 = 10_000;

/// A rail that the settings ask for.
struct Wanted {
    local: Local,
    is_standby: bool,
    fabric: FabricKind,
    port: Option<Port>,
    /// Why it has no port, if the host does have its address.
    unusable: Option<Unusable>,
    /// `None` while its address is not known, or there is no room for it.
    place: Option<RailId>,
}

impl Wanted {
    fn address(&self) -> Option<IpAddr> {
        self.port.as_ref().map(|port| port.address.addr()).or(self.local.address())
    }

    fn is_same(&self, other: &Self) -> bool {
        self.address().is_some() && (self.address(), self.fabric) == (other.address(), other.fabric)
    }

    /// Whether its rail must start afresh, since an RDMA listener stays with the device that it was
    /// bound on. Sockets follow a bond to another port, and RDMA objects do not.
    fn has_moved_from(&self, old: &Self) -> bool {
        let Some((old, new)) = old.port.as_ref().zip(self.port.as_ref()) else { return false };
        let active = |port: &Port| port.bond?.active_port;
        let is_left_behind =
            self.fabric == FabricKind::Verbs && active(new).is_some() && active(new) != active(old);
        if is_left_behind {
            tracing::info!("the bond has changed port, so the RDMA device is opened anew");
        }
        is_left_behind || old.index != new.index
    }

    /// Where its rail is to run. What its port no longer tells stays as it was `before`: one without
    /// carrier has no speed, and that is no news for the peers.
    fn site(
        &self,
        address: IpAddr,
        share: Share,
        before: Option<&Site>,
        settings: &Settings,
        discovery: &Discovery,
    ) -> Site {
        let port = self.port.as_ref();
        let subnet = port.map(|port| port.address).or(before.map(|it| it.subnet));
        let speed = port.and_then(|port| port.speed).or(before.map(|it| it.speed));
        let is_ready =
            |port: &Port| port.has_carrier && (!settings.discover || discovery.is_open_on(port));
        Site {
            endpoint: SocketAddr::new(address, settings.port),
            subnet: subnet.unwrap_or(address.into()),
            fabric: self.fabric,
            is_standby: self.is_standby,
            is_optional: is_optional(settings, self, None),
            speed: speed.unwrap_or(USUAL_SPEED),
            port: match port {
                None => PortState::Missing,
                Some(port) if is_ready(port) => PortState::Carrier,
                Some(_) => PortState::NoCarrier,
            },
            share,
        }
    }
}

fn wanted(settings: &Settings, underlay: &Underlay) -> Vec<Wanted> {
    let mut all = Vec::<Wanted>::new();
    let locals = settings.local.iter().map(|local| (local, false));
    for (local, is_standby) in locals.chain(settings.standby.iter().map(|local| (local, true))) {
        let ports = underlay.ports(local);
        for port in ports.iter().map(Some).chain(ports.is_empty().then_some(None)) {
            for &fabric in settings.fabric.kinds() {
                let new = Wanted {
                    local: local.clone(),
                    is_standby,
                    fabric,
                    port: port.cloned(),
                    unusable: underlay.unusable(local),
                    place: None,
                };
                match all.iter_mut().find(|other| other.is_same(&new)) {
                    None => all.push(new),
                    // A port that is named is an exception to its subnet.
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
pub(super) struct RailTable(Vec<Wanted>);

impl RailTable {
    /// Starts, stops and moves the engine's rails. Those that stay are not disturbed.
    pub(super) fn arrange(
        &mut self,
        (settings, underlay, discovery): (&Settings, &Underlay, &Discovery),
        engine: &mut Engine,
        threads: &mut Threads,
    ) {
        let mut new = wanted(settings, underlay);
        for old in &self.0 {
            let Some(place) = old.place else { continue };
            match new.iter_mut().find(|new| new.is_same(old)) {
                Some(new) if new.has_moved_from(old) => {
                    new.place = old.place;
                    engine.change_rail(place, Rail::restart);
                }
                Some(new) => new.place = old.place,
                None => engine.change_rail(place, |rail| rail.set_site(None)),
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
            if rail.place.is_none() {
                rail.place = free_place(engine, threads).unwrap_or_else(|error| {
                    tracing::warn!("cannot start a thread for the rail at {address}: {error}");
                    None
                });
            }
            let Some(place) = rail.place else { continue };
            let rank = count(fabrics.get(..position).unwrap_or(&fabrics), rail.fabric);
            let share = Share { rank, rails: count(&fabrics, rail.fabric) };
            engine.change_rail(place, |running| {
                let site = rail.site(address, share, running.site(), settings, discovery);
                running.set_site(Some(site));
            });
        }
        self.0 = new;
    }

    /// The ports that have a rail, each once.
    pub(super) fn ports(&self) -> Vec<Port> {
        let mut ports: Vec<_> = self
            .0
            .iter()
            .filter(|it| it.place.is_some())
            .filter_map(|it| it.port.clone())
            .collect();
        ports.dedup();
        ports
    }

    /// Why each rail that has tried to start has not, unless one is still trying.
    pub(super) fn errors<'a>(
        &'a self,
        settings: &'a Settings,
        engine: &'a Engine,
    ) -> Option<Vec<&'a OpenError>> {
        let mut errors = Vec::new();
        for wanted in self.0.iter().filter(|it| it.port.is_some()) {
            if let Some(rail) =
                wanted.place.and_then(|id| engine.rail(id)).filter(|it| !it.is_running())
            {
                errors.extend(
                    Some(rail.error()?).filter(|_| !is_optional(settings, wanted, Some(rail))),
                );
            }
        }
        Some(errors)
    }

    /// How each stands.
    pub(super) fn statuses(
        &self,
        settings: &Settings,
        discovery: &Discovery,
        engine: &Engine,
    ) -> Vec<RailStatus> {
        let status = |wanted: &Wanted| {
            let rail = wanted.place.and_then(|id| engine.rail(id));
            let (state, waiting_for) = match obstacle(wanted, rail, discovery) {
                _ if is_optional(settings, wanted, rail) => return None,
                Some((state, why)) => (state, Some(why)),
                None => (RailState::Up, None),
            };
            Some(RailStatus {
                local: wanted.address().map_or_else(|| wanted.local.clone(), Local::Address),
                fabric: wanted.fabric,
                state,
                standby: wanted.is_standby,
                port: wanted.port.as_ref().map(|port| port.name.clone()),
                speed: wanted.port.as_ref().and_then(|port| port.speed),
                waiting_for,
                adapter: rail.and_then(Rail::adapter).cloned(),
            })
        };
        self.0.iter().filter_map(status).collect()
    }
}

/// A place for a new rail: one that is at rest, or else a new one, or else one that is still stopping.
fn free_place(engine: &mut Engine, threads: &mut Threads) -> io::Result<Option<RailId>> {
    let unused = engine.rails().filter(|(_, rail)| rail.site().is_none());
    match unused.map(|(id, rail)| (!rail.is_stopped(), id)).min() {
        Some((false, id)) => Ok(Some(id)),
        stopping => Ok(threads.add_rail(engine)?.or(stopping.map(|(_, id)| id))),
    }
}

/// Whether it is the verbs rail of `fabric auto`, at an address that has never had an RDMA device.
fn is_optional(settings: &Settings, wanted: &Wanted, rail: Option<&Rail<EitherQueue>>) -> bool {
    (settings.fabric, wanted.fabric) == (FabricChoice::Auto, FabricKind::Verbs)
        && rail.is_none_or(|rail| !rail.has_run() && rail.error().is_none_or(OpenError::is_absence))
}

fn obstacle(
    wanted: &Wanted,
    rail: Option<&Rail<EitherQueue>>,
    discovery: &Discovery,
) -> Option<(RailState, String)> {
    use RailState::{Down, Waiting};

    let Some(Port { name, is_up, has_carrier, .. }) = &wanted.port else {
        return Some((Waiting, OpenError::absence_of(&wanted.local, wanted.unusable).to_string()));
    };
    let Some(rail) = rail else {
        return Some((Waiting, format!("the link has {MAX_RAILS} rails, which is the limit")));
    };
    Some(match rail.error() {
        Some(error) => (Waiting, error.to_string()),
        None if rail.has_carrier() => return None,
        None if !is_up => (Down, format!("the underlay port {name} is down")),
        None if !has_carrier => (Down, format!("the underlay port {name} has no carrier")),
        None if !rail.is_running() => (Waiting, "it is starting".into()),
        None if rail.site().is_some_and(|site| site.port == PortState::Carrier) => {
            (Down, "the RDMA device's port is down; see `rdma link`".into())
        }
        None => (Waiting, discovery.error.clone().unwrap_or_else(|| "it is starting".into())),
    })
}
