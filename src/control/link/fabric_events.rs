//! Connection events from the fabric, and the results of actions.

use std::time::Instant;

use super::Link;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, FabricEvent, Fault, LaneId, QpInfo};
use crate::ring::RingId;

impl Link {
    /// Handles a connection event from the fabric. Events about the device itself are ignored.
    pub fn handle_event(&mut self, event: FabricEvent, now: Instant) {
        self.cx.now = now;
        match event {
            // Refusing a connection that is already in use would destroy it without the proper
            // teardown, so a stray event for such a connection is ignored.
            FabricEvent::Arrived(id) | FabricEvent::Request(id, ..)
                if !id.is_inbound() || self.inbound.has_request(id) => {}
            FabricEvent::Arrived(id) => self.inbound.arrived(id, &mut self.cx),
            FabricEvent::Request(id, from, request) => self.requested(id, from, &request),
            FabricEvent::Established(id, _, circuit) if id.is_inbound() => {
                self.inbound.set_circuit(id, circuit);
            }
            FabricEvent::Refused(id, _) | FabricEvent::Failed(id, _) if id.is_inbound() => {
                self.inbound.close(id, &mut self.cx);
            }
            FabricEvent::Established(id, ..) | FabricEvent::Refused(id, _)
                if self.cx.lingering.timed_out_lane(id).is_some() =>
            {
                self.answered_late(id);
            }
            FabricEvent::Established(id, reply, circuit) => {
                self.outbound_accepted(id, &reply, circuit);
            }
            FabricEvent::Refused(id, reply) => {
                let error = PeerError::from_rejection(&reply, self.cx.admission.credentials());
                self.outbound_failed(id, error);
            }
            FabricEvent::Failed(id, fault) => self.outbound_failed(id, fault.into()),
            FabricEvent::Flushed(id) => self.inbound.flushed(id, &mut self.cx),
            FabricEvent::Carrier(_) | FabricEvent::DeviceLost => {}
        }
    }

    fn answered_late(&mut self, id: ConnId) {
        if let Some(lane) = self.cx.lingering.timed_out_lane(id) {
            self.cx.close_lingering(id);
            self.outbound.answered_late(lane, &mut self.peers, &mut self.cx);
        }
    }

    fn outbound_accepted(&mut self, id: ConnId, reply: &[u8], circuit: Option<QpInfo>) {
        if self.pings.contains(id) {
            self.pings.accepted(id, reply, circuit, &mut self.cx);
            self.apply_ping_outcomes();
        } else if let Some(lane) = self.answered_lane(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.accepted(peer, id, reply, circuit, &mut self.cx);
        }
    }

    pub(super) fn outbound_failed(&mut self, id: ConnId, error: PeerError) {
        if self.pings.contains(id) {
            self.pings.failed(id, error, &mut self.cx);
            self.apply_ping_outcomes();
        } else if let Some(lane) = self.answered_lane(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.failed(peer, id, error, &mut self.cx);
        }
    }

    /// Returns the lane of an outbound connection for which an event has arrived. Returns `None` if
    /// a pending link-wide change has closed the connection.
    pub(super) fn answered_lane(&mut self, id: ConnId) -> Option<LaneId> {
        self.outbound.answered(id);
        self.apply_pending_changes(self.outbound.lane_of(id)?.peer);
        self.outbound.lane_of(id)
    }

    /// Reports the result of [`Action::Open`](crate::control::Action::Open). It must be called before
    /// any other input.
    pub fn ring_opened(&mut self, id: ConnId, ring: Option<RingId>, now: Instant) {
        self.cx.now = now;
        let Some(ring) = ring else { return self.outbound_failed(id, Fault::Limit.into()) };
        self.pings.ring_opened(id, ring, &mut self.cx);
        if let Some(lane) = self.outbound.lane_of(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
            && let Some(connection) = self.outbound.connection(peer, id)
        {
            connection.ring_opened(ring, &mut self.cx);
        }
    }

    /// Reports that [`Action::Destroy`](crate::control::Action::Destroy) has finished.
    pub fn connection_destroyed(&mut self, id: ConnId, now: Instant) {
        self.cx.now = now;
        self.outbound.answered(id);
        if let Some(peer) = self.inbound.destroyed(id, &mut self.cx) {
            self.remove_peer_if_unused(peer);
        }
    }
}
