//! Connection events from the fabric, and the results of actions.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Link;
use crate::control::admission::read_rejection;
use crate::control::connect::{ConnectionOrigin, OutboundTable, ReceiveQueue};
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, FabricEvent, Fault, LaneId, QpInfo};
use crate::ring::RingId;
use crate::wire::{Hello, PING_QUEUE, Refusal};

impl Link {
    /// Handles a connection event from the fabric. Events about the device itself are ignored.
    pub fn handle_event(&mut self, event: FabricEvent, now: Instant) {
        self.cx.now = now;
        match event {
            // Refusing a connection that is already in use would destroy it without the proper
            // teardown, so a stray event for such a connection is ignored.
            FabricEvent::Arrived(id) | FabricEvent::Request(id, ..)
                if !id.is_inbound() || self.inbound.peer_of(id).is_some() => {}
            FabricEvent::Arrived(id) => self.inbound.arrived(id, &mut self.cx),
            FabricEvent::Request(id, from, request) => self.requested(id, from, &request),
            FabricEvent::Established(id, _, circuit) if id.is_inbound() => {
                self.inbound_established(id, circuit);
            }
            FabricEvent::Refused(id, _) | FabricEvent::Failed(id, _) if id.is_inbound() => {
                self.inbound.close(id, &mut self.cx);
            }
            FabricEvent::Established(id, ..) | FabricEvent::Refused(id, _)
                if self.outbound.has_timed_out(id) =>
            {
                self.outbound.answered_late(id, &mut self.peers, &mut self.cx);
            }
            FabricEvent::Established(id, reply, circuit) => {
                self.outbound_accepted(id, &reply, circuit);
            }
            FabricEvent::Refused(id, reply) => self.outbound_failed(id, read_rejection(&reply)),
            FabricEvent::Failed(id, fault) => self.outbound_failed(id, fault.into()),
            FabricEvent::Flushed(id) => self.inbound.flushed(id, &mut self.cx),
            FabricEvent::Carrier(_) | FabricEvent::DeviceLost => {}
        }
    }

    fn requested(&mut self, id: ConnId, from: IpAddr, request: &[u8]) {
        let Ok(hello) = Hello::parse(request) else {
            return self.inbound.refuse(id, Refusal::Version, &mut self.cx);
        };
        let endpoint = SocketAddr::new(from.to_canonical(), hello.port);
        self.apply_pending_changes_at(endpoint);
        if let Err(refusal) = self.admit(id, endpoint, hello, request) {
            self.cx.record_refusal(self.peers.subject(endpoint), refusal, hello.network_id);
            self.inbound.refuse(id, refusal, &mut self.cx);
        }
    }

    /// Accepts a connection request, or returns the reason for refusing it. `hello` was parsed from
    /// `bytes`.
    fn admit(
        &mut self,
        id: ConnId,
        endpoint: SocketAddr,
        hello: Hello,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let rail = self.cx.rails.get(id.rail()).ok_or(Refusal::Down)?;
        let caller = self.peers.caller(endpoint, &self.neighbours);
        let request = self.cx.admission.check_hello(
            &self.cx.config,
            caller,
            rail.endpoint,
            hello,
            bytes,
            self.cx.now,
        )?;
        if self.cx.rails.has_endpoint(endpoint) {
            return Err(Refusal::Unlisted);
        }
        if !self.cx.up || !rail.is_up() {
            return Err(Refusal::Down);
        }
        let queue = self.inbound.choose_queue(id.rail(), &request, self.cx.config.queues)?;
        if self.inbound.is_full(ReceiveQueue { rail: id.rail(), worker: queue }) {
            // A peer that has rebooted must not be kept out by its own dead connection.
            if let Some(peer) = self.peers.id_at(endpoint) {
                let origin = ConnectionOrigin { endpoint, queue: hello.queue };
                self.inbound.close_replaced(peer, origin, id, &mut self.cx);
            }
            self.cx.record_no_room(self.peers.subject(endpoint));
            return Err(Refusal::Busy);
        }
        let peer = self.find_or_add_peer(endpoint).ok().and_then(|id| self.peers.get_mut(id));
        let peer = peer.ok_or(Refusal::Busy)?;
        self.inbound.admit(id, &request, peer, queue, &mut self.cx)?;
        peer.pings += u64::from(hello.queue == PING_QUEUE);
        if hello.additions.asks_back {
            self.pings.start_back(Path { rail: id.rail(), to: endpoint }, &mut self.cx);
        }
        let peer = peer.id();
        self.discovery.peer_connected(caller.known_as, &mut self.cx);
        if let Some((summary, mut review)) = hello.additions.rails.zip(self.review(peer)) {
            review.apply_rail_states(summary);
        }
        Ok(())
    }

    fn inbound_established(&mut self, id: ConnId, circuit: Option<QpInfo>) {
        if let Some(peer) = self.inbound.peer_of(id) {
            self.apply_pending_changes(peer);
        }
        let peer = self.inbound.established(id, circuit, &mut self.cx);
        if let Some(peer) = peer.and_then(|id| self.peers.get_mut(id)) {
            // The peer is evidently reachable, and its traffic will soon need replies.
            peer.record_heard(self.cx.now);
            self.outbound.end_backoff(peer, &mut self.cx);
            self.watchdog_timer.schedule_soon(self.cx.now);
        }
    }

    fn outbound_accepted(&mut self, id: ConnId, reply: &[u8], circuit: Option<QpInfo>) {
        if self.pings.contains(id) {
            self.pings.accepted(id, reply, &mut self.cx);
            self.apply_ping_outcomes();
        } else if let Some(lane) = self.answered_lane(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.accepted(peer, lane, reply, circuit, &mut self.cx);
        }
    }

    fn outbound_failed(&mut self, id: ConnId, error: PeerError) {
        if self.pings.contains(id) {
            self.pings.failed(id, error, &mut self.cx);
            self.apply_ping_outcomes();
        } else if let Some(lane) = self.answered_lane(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.failed(peer, lane, error, &mut self.cx);
        }
    }

    /// Returns the lane of an outbound connection for which an event has arrived. Returns `None` if
    /// a pending link-wide change has closed the connection.
    fn answered_lane(&mut self, id: ConnId) -> Option<LaneId> {
        self.outbound.answered(id);
        self.apply_pending_changes(self.outbound.lane_of(id)?.peer);
        self.outbound.lane_of(id)
    }

    /// Reports the result of [`Action::Open`]. It must be called before any other input.
    pub fn ring_opened(&mut self, id: LaneId, ring: Option<RingId>, now: Instant) {
        self.cx.now = now;
        let Some(peer) = self.peers.get_mut(id.peer) else { return };
        if let Some(ring) = ring {
            OutboundTable::opened(peer, id, ring, &mut self.cx);
            self.watchdog_timer.schedule_soon(now);
        } else {
            self.outbound.failed(peer, id, Fault::Limit.into(), &mut self.cx);
        }
    }

    /// Reports that [`Action::Destroy`] has finished.
    pub fn connection_destroyed(&mut self, id: ConnId, now: Instant) {
        self.cx.now = now;
        self.outbound.answered(id);
        if let Some(peer) = self.inbound.destroyed(id, &mut self.cx) {
            self.remove_peer_if_unused(peer);
        }
    }
}
