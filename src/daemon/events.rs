//! Telling monitors what happens, pings how they have ended, and the log how the rails stand.

use std::net::SocketAddr;
use std::time::Instant;

use super::messages::Task;
use super::running::RunningLink;
use crate::api::{Change, MissingAddress, Pong, RailStatus, Server};
use crate::control::{NeighbourView, Notice, PathView};
use crate::util::mailbox::Post;
use crate::util::throttle::Throttle;

/// How the link stands.
pub(super) fn of_link(link: &RunningLink) -> Change {
    let state = match (link.device().is_up(), link.waiting_for()) {
        (false, _) => "DOWN",
        (true, None) => "UP",
        (true, Some(_)) => "NO-CARRIER",
    };
    Change::Link { state: state.into(), mtu: link.device().mtu }
}

fn of_neighbour(NeighbourView { dst, lladdr, state, .. }: NeighbourView, deleted: bool) -> Change {
    Change::Neigh { dst, lladdr, state: [state], deleted }
}

fn of_rail(rail: &RailStatus, deleted: bool) -> Change {
    let RailStatus { local, fabric, state, waiting_for, .. } = rail.clone();
    Change::Rail { local, fabric, state, waiting_for, deleted }
}

pub(super) struct Publisher {
    /// What monitors were last told about the link.
    last: Change,
    rails: Vec<RailStatus>,
    missing_addresses: Vec<MissingAddress>,
    /// How many endpoints had been refused as not listed when the configurator was last told.
    unlisted: u64,
    unlisted_tasks: Throttle<2, 500>,
}

impl Publisher {
    pub(super) fn new(link: &RunningLink) -> Self {
        Self {
            last: of_link(link),
            rails: Vec::new(),
            missing_addresses: Vec::new(),
            unlisted: 0,
            unlisted_tasks: Throttle::default(),
        }
    }

    /// Logs the addresses that the link cannot take, and tells the configurator what may change its
    /// own addresses or those of its names.
    fn publish_addresses(&mut self, link: &mut RunningLink, configurator: &Post<Task>) {
        let missing = &link.applied().derived.missing;
        if *missing != self.missing_addresses {
            for new in missing.iter().filter(|it| !self.missing_addresses.contains(it)) {
                if new.state.is_fault() {
                    tracing::error!("{new}");
                } else {
                    tracing::info!("{new}");
                }
            }
            self.missing_addresses.clone_from(missing);
        }
        while let Some((address, member)) = link.link_mut().next_lost_address() {
            configurator.send(Task::AddressLost(address, member));
        }
        let unlisted = link.link().refusals().unlisted;
        if unlisted != self.unlisted && self.unlisted_tasks.allows(Instant::now()) {
            self.unlisted = unlisted;
            configurator.send(Task::Unlisted);
        }
    }

    fn publish_rails(&mut self, link: &RunningLink, server: &mut Server) {
        let (name, rails) = (&link.device().name, link.rails());
        let is_same = |one: &RailStatus, other: &RailStatus| {
            (&one.local, one.fabric) == (&other.local, other.fabric)
        };
        for old in self.rails.iter().filter(|old| !rails.iter().any(|rail| is_same(rail, old))) {
            tracing::info!("the rail at {} on {} is removed", old.local, old.fabric);
            server.publish(name, of_rail(old, true));
        }
        for rail in &rails {
            let old = self.rails.iter().find(|old| is_same(rail, old));
            if old.is_some_and(|old| old.waiting_for == rail.waiting_for) {
                continue;
            }
            match (rail.warning(), rail.local.address()) {
                (None, Some(address)) => {
                    let endpoint = SocketAddr::new(address, link.applied().settings.port);
                    tracing::info!("listening at {endpoint} on {}", rail.fabric);
                }
                // With one rail, the loss of carrier says it.
                (Some(warning), _) if rails.len() > 1 => tracing::warn!("{warning}"),
                _ => {}
            }
            server.publish(name, of_rail(rail, false));
        }
        self.rails = rails;
    }

    /// Passes on any change of the link, and what the state machine has to tell.
    pub(super) fn publish(
        &mut self,
        link: &mut RunningLink,
        server: &mut Server,
        configurator: &Post<Task>,
    ) {
        self.publish_rails(link, server);
        self.publish_addresses(link, configurator);
        let state = of_link(link);
        if state != self.last {
            self.last = state.clone();
            server.publish(&link.device().name, state);
        }
        while let Some(notice) = link.link_mut().notice() {
            let change = match notice {
                Notice::Neighbour(view) => of_neighbour(view, false),
                Notice::NeighbourDeleted(view) => of_neighbour(view, true),
                Notice::Connection { endpoint, inbound, queue, open } => Change::Connection {
                    endpoint,
                    direction: if inbound { "inbound" } else { "outbound" }.into(),
                    queue,
                    state: if open { "OPEN" } else { "CLOSED" }.into(),
                },
                Notice::Path(peer, PathView { local, endpoint, fabric, state, cause, .. }) => {
                    Change::Path { peer, local, endpoint, fabric, state, cause }
                }
                Notice::Fault(endpoint, code, message) => {
                    Change::Error { endpoint, code: code.into(), message }
                }
                Notice::Unreached(endpoint) => {
                    if link.applied().named_hosts.contains(&endpoint.ip()) {
                        configurator.send(Task::Unreached(endpoint.ip()));
                    }
                    continue;
                }
                Notice::Pinged(ticket, endpoint, outcome) => {
                    server.conclude(ticket, Ok(Pong::new(endpoint, outcome)));
                    continue;
                }
            };
            server.publish(&link.device().name, change);
        }
    }
}
