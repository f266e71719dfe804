//! Short attempts that have timed out. Each is left open for a while, since a late answer shows that
//! its peer is merely slow.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::action::Action;
use super::outbox::Outbox;
use crate::rail::LaneId;
use crate::rail::PeerId;
use crate::rail::{ConnId, RailId};
use crate::util::deadlines::Deadlines;

#[derive(Default)]
pub struct Overdue {
    lanes: BTreeMap<ConnId, LaneId>,
    by_peer: BTreeSet<(PeerId, ConnId)>,
    closing_times: Deadlines<ConnId>,
}

impl Overdue {
    pub fn len(&self) -> usize {
        self.lanes.len()
    }

    pub fn contains(&self, connection: ConnId) -> bool {
        self.lanes.contains_key(&connection)
    }

    pub fn insert(&mut self, connection: ConnId, lane: LaneId, until: Instant) {
        self.lanes.insert(connection, lane);
        self.by_peer.insert((lane.peer, connection));
        self.closing_times.set(connection, until);
    }

    /// Destroys a connection if it is overdue, and returns the lane that it was for.
    pub fn close(&mut self, connection: ConnId, outbox: &mut Outbox) -> Option<LaneId> {
        let lane = self.lanes.remove(&connection)?;
        self.by_peer.remove(&(lane.peer, connection));
        self.closing_times.cancel(connection);
        outbox.act(Action::Destroy(connection));
        Some(lane)
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.lanes.range(ConnId::all_on(rail)).next().is_some()
    }

    pub fn close_peer(&mut self, peer: PeerId, outbox: &mut Outbox) {
        let of_peer = (peer, ConnId(0))..=(peer, ConnId(u64::MAX));
        while let Some(&(_, connection)) = self.by_peer.range(of_peer.clone()).next() {
            self.close(connection, outbox);
        }
    }

    /// Closes a slice of those that have been left open for long enough.
    pub fn advance(&mut self, outbox: &mut Outbox, now: Instant) {
        let slice = outbox.slice();
        while outbox.may_visit(slice)
            && let Some(connection) = self.closing_times.pop_due(now)
        {
            self.close(connection, outbox);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.closing_times.next()
    }
}
