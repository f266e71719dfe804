//! Publishes the link's events. They go to `ibtun monitor` clients, to clients that wait for a
//! ping, to the log, and to the configurator.

use std::net::SocketAddr;
use std::time::Instant;

use super::running_link::RunningLink;
use crate::api::{EventKind, MissingAddress, PingResult, RailStatus, Server};
use crate::control::LostAddress;
use crate::control::{NeighbourView, Notice, PathView};
use crate::daemon::thread_messages::Task;
use crate::util::mailbox::MailboxSender;
use crate::util::timers::Throttle;

/// The event that describes the link's present state.
pub(super) fn link_event(link: &RunningLink) -> EventKind {
    let state = match (link.device().is_up(), link.waiting_for()) {
        (false, _) => "DOWN",
        (true, None) => "UP",
        (true, Some(_)) => "NO-CARRIER",
    };
    EventKind::Link { state: state.into(), mtu: link.device().mtu }
}

fn neighbour_event(
    NeighbourView { dst, lladdr, state, .. }: NeighbourView,
    deleted: bool,
) -> EventKind {
    EventKind::Neigh { dst, lladdr, state: [state], deleted }
}

fn rail_event(rail: &RailStatus, deleted: bool) -> EventKind {
    let RailStatus { local, fabric, state, waiting_for, .. } = rail.clone();
    EventKind::Rail { local, fabric, state, waiting_for, deleted }
}

pub(super) struct EventPublisher {
    /// What monitors were last told about the link.
    last_link_event: EventKind,
    rails: Vec<RailStatus>,
    missing_addresses: Vec<MissingAddress>,
    /// How many endpoints had been refused as not listed when the configurator was last told.
    unlisted: u64,
    unlisted_tasks: Throttle<2, 500>,
}

impl EventPublisher {
    pub(super) fn new(link: &RunningLink) -> Self {
        Self {
            last_link_event: link_event(link),
            rails: Vec::new(),
            missing_addresses: Vec::new(),
            unlisted: 0,
            unlisted_tasks: Throttle::default(),
        }
    }

    /// Logs the derived addresses that the link cannot take. It also tells the configurator of
    /// events that may change a derived address or the address of a host name.
    fn publish_addresses(&mut self, link: &mut RunningLink, configurator: &MailboxSender<Task>) {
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
        while let Some(LostAddress { address, member }) = link.link_mut().next_lost_address() {
            configurator.send(Task::AddressLost { address, member });
        }
        let unlisted = link.link().refusals().unlisted;
        if unlisted != self.unlisted && self.unlisted_tasks.allows(Instant::now()) {
            self.unlisted = unlisted;
            configurator.send(Task::UnlistedRefused);
        }
    }

    fn publish_rails(&mut self, link: &RunningLink, server: &mut Server) {
        let (name, rails) = (&link.device().name, link.rails());
        let is_same = |one: &RailStatus, other: &RailStatus| {
            (&one.local, one.fabric) == (&other.local, other.fabric)
        };
        for old in self.rails.iter().filter(|old| !rails.iter().any(|rail| is_same(rail, old))) {
            tracing::info!("the rail at {} on {} is removed", old.local, old.fabric);
            server.publish(name, rail_event(old, true));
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
                // With only one rail, the log line about the lost carrier already gives the reason.
                (Some(warning), _) if rails.len() > 1 => tracing::warn!("{warning}"),
                _ => {}
            }
            server.publish(name, rail_event(rail, false));
        }
        self.rails = rails;
    }

    /// Publishes any change of the link or its rails, and the state machine's notifications.
    pub(super) fn publish(
        &mut self,
        link: &mut RunningLink,
        server: &mut Server,
        configurator: &MailboxSender<Task>,
    ) {
        self.publish_rails(link, server);
        self.publish_addresses(link, configurator);
        let state = link_event(link);
        if state != self.last_link_event {
            self.last_link_event = state.clone();
            server.publish(&link.device().name, state);
        }
        while let Some(notice) = link.link_mut().next_notice() {
            let change = match notice {
                Notice::Neighbour(view) => neighbour_event(view, false),
                Notice::NeighbourDeleted(view) => neighbour_event(view, true),
                Notice::Connection { endpoint, inbound, queue, open } => EventKind::Connection {
                    endpoint,
                    direction: if inbound { "inbound" } else { "outbound" }.into(),
                    queue,
                    state: if open { "OPEN" } else { "CLOSED" }.into(),
                },
                Notice::Path(peer, PathView { local, endpoint, fabric, state, cause, .. }) => {
                    EventKind::Path { peer, local, endpoint, fabric, state, cause }
                }
                Notice::Fault(endpoint, code, message) => {
                    EventKind::Error { endpoint, code: code.into(), message }
                }
                Notice::Unreached(endpoint) => {
                    if link.applied().named_hosts.contains(&endpoint.ip()) {
                        configurator.send(Task::Unreachable(endpoint.ip()));
                    }
                    continue;
                }
                Notice::Pinged(ticket, endpoint, outcome) => {
                    server.answer_deferred(ticket, Ok(PingResult::new(endpoint, outcome)));
                    continue;
                }
            };
            server.publish(&link.device().name, change);
        }
    }
}
