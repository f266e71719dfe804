//! Outbound connections that have been given up, and are left open for a moment: to see whether an
//! answer still comes, or to let a goodbye arrive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::connection::{Connection, ConnectionState};
use crate::control::context::Context;
use crate::rail::{ConnId, LaneId, PeerId, RailId};
use crate::util::timers::Deadlines;

#[derive(Default)]
pub struct Lingering {
    connections: BTreeMap<ConnId, Connection>,
    /// The attempts that have timed out.
    by_peer: BTreeSet<(PeerId, ConnId)>,
    closing_times: Deadlines<ConnId>,
}

impl Lingering {
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.connections.range(ConnId::all_on(rail)).next().is_some()
    }

    /// The lane of a connection, if the connection is an attempt that has timed out.
    pub fn timed_out_lane(&self, id: ConnId) -> Option<LaneId> {
        match self.connections.get(&id)?.state {
            ConnectionState::TimedOut(lane) => Some(lane),
            _ => None,
        }
    }

    pub(super) fn insert(&mut self, connection: Connection, until: Instant) {
        if let ConnectionState::TimedOut(lane) = connection.state {
            self.by_peer.insert((lane.peer, connection.id));
        }
        self.closing_times.set(connection.id, until);
        self.connections.insert(connection.id, connection);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.closing_times.next()
    }
}

impl Context {
    /// Destroys a connection if it is lingering.
    pub fn close_lingering(&mut self, id: ConnId) {
        if let Some(lane) = self.lingering.timed_out_lane(id) {
            self.lingering.by_peer.remove(&(lane.peer, id));
        }
        if let Some(connection) = self.lingering.connections.remove(&id) {
            self.lingering.closing_times.cancel(id);
            connection.destroy(self);
        }
    }

    /// Destroys the attempts to reach a peer that have timed out.
    pub fn close_timed_out(&mut self, peer: PeerId) {
        let of_peer = (peer, ConnId(0))..=(peer, ConnId(u64::MAX));
        while let Some(&(_, id)) = self.lingering.by_peer.range(of_peer.clone()).next() {
            self.close_lingering(id);
        }
    }

    /// Destroys one slice of the connections that have been left open for long enough.
    pub fn advance_lingering(&mut self) {
        let slice = self.output.slice();
        while self.output.may_visit(slice)
            && let Some(id) = self.lingering.closing_times.pop_due(self.now)
        {
            self.close_lingering(id);
        }
    }
}
