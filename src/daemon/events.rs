//! What `ibtun monitor` is told. The names are the JSON keys.
#![expect(missing_docs, reason = "the command reference has them")]

use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::run::Daemon;
use super::status::Pong;
use crate::control::{NeighbourState, NeighbourView, Notice};
use crate::fabric::System;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Change {
    Link { state: String, mtu: u32 },
    Neigh { dst: IpAddr, lladdr: Option<SocketAddr>, state: [NeighbourState; 1], deleted: bool },
    Connection { endpoint: SocketAddr, direction: String, queue: usize, state: String },
    Error { endpoint: SocketAddr, code: String, message: String },
    Lost { count: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    /// In seconds since 1970.
    pub time: f64,
    pub dev: String,
    #[serde(flatten)]
    pub change: Change,
}

impl Event {
    pub fn now(dev: &str, change: Change) -> Self {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { time, dev: dev.into(), change }
    }
}

fn neigh(NeighbourView { dst, lladdr, state }: NeighbourView, deleted: bool) -> Change {
    Change::Neigh { dst, lladdr, state: [state], deleted }
}

impl<F: System> Daemon<F> {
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
