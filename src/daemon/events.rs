//! Telling monitors what happens.

use serde_json::json;

use super::run::Daemon;
use crate::api::{Change, Pong};
use crate::control::{NeighbourView, Notice};
use crate::fabric::HostFabric;

fn neigh(NeighbourView { dst, lladdr, state }: NeighbourView, deleted: bool) -> Change {
    Change::Neigh { dst, lladdr, state: [state], deleted }
}

impl<F: HostFabric> Daemon<F> {
    pub(super) fn link_event(&self) -> Change {
        let state = match (self.interface.info.is_up(), self.carrier) {
            (false, _) => "DOWN",
            (true, Some(true)) => "UP",
            (true, _) => "NO-CARRIER",
        };
        Change::Link { state: state.into(), mtu: self.interface.info.mtu }
    }

    /// Passes on what the state machine has to tell, and any change of the link.
    pub(super) fn publish(&mut self) {
        let link = self.link_event();
        let Some(server) = &mut self.server else { return };
        let dev = &self.interface.info.name;
        if self.last_event.replace(link.clone()).is_some_and(|last| last != link) {
            server.publish(dev, link);
        }
        while let Some(notice) = self.link.notice() {
            let change = match notice {
                Notice::Neighbour(view) => neigh(view, false),
                Notice::NeighbourDeleted(view) => neigh(view, true),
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
                    server.conclude(ticket, json!(Pong::new(endpoint, outcome)));
                    continue;
                }
            };
            server.publish(dev, change);
        }
    }
}
