//! Telling monitors what happens, and pings how they have ended.

use super::running::RunningLink;
use crate::api::{Change, Pong, Server};
use crate::control::{NeighbourView, Notice};
use crate::fabric::Queue;

/// How the link stands.
pub(super) fn of_link<Q: Queue>(link: &RunningLink<Q>) -> Change {
    let state = match (link.device().is_up(), link.waiting_for()) {
        (false, _) => "DOWN",
        (true, None) => "UP",
        (true, Some(_)) => "NO-CARRIER",
    };
    Change::Link { state: state.into(), mtu: link.device().mtu }
}

fn of_neighbour(NeighbourView { dst, lladdr, state }: NeighbourView, deleted: bool) -> Change {
    Change::Neigh { dst, lladdr, state: [state], deleted }
}

pub(super) struct Publisher {
    /// What monitors were last told about the link.
    last: Change,
}

impl Publisher {
    pub(super) fn new<Q: Queue>(link: &RunningLink<Q>) -> Self {
        Self { last: of_link(link) }
    }

    /// Passes on any change of the link, and what the state machine has to tell.
    pub(super) fn publish<Q: Queue>(&mut self, link: &mut RunningLink<Q>, server: &mut Server) {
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
                Notice::Fault(endpoint, code, message) => {
                    Change::Error { endpoint, code: code.into(), message }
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
