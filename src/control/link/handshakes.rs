//! Takes each connection from its request to the end of its handshake.
//!
//! The handshakes run here, on the control thread, so that their public-key operations never delay a
//! packet. Until its handshake has succeeded, a connection changes nothing but the last error that is
//! shown for its endpoint.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Link;
use super::identity::Meeting;
use crate::control::admission::Session;
use crate::control::connect::{ConnectionOrigin, ConnectionRequest, Established, Source};
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, Fault, LaneId};
use crate::wire::{Goodbye, Greeted, Hello, PING_QUEUE, PROBE_QUEUE, Refusal};

impl Link {
    /// Handles the request of an inbound connection.
    pub(super) fn requested(&mut self, id: ConnId, from: IpAddr, bytes: &[u8]) {
        let Ok(hello) = Hello::parse(bytes) else {
            return self.inbound.refuse(id, Refusal::Version, &mut self.cx);
        };
        let from = SocketAddr::new(from.to_canonical(), hello.port);
        if let Err(refusal) = self.check_request(id, from, &hello) {
            return self.refuse_request(id, from, &hello, refusal);
        }
        let is_known = self.peers.id_at(from).is_some();
        let source = if is_known { Source::Peer(from) } else { Source::Unknown(from.ip()) };
        let request = ConnectionRequest { id, from, source, hello, bytes: bytes.to_vec() };
        self.inbound.enqueue(request, &mut self.cx);
        self.start_handshakes();
    }

    /// Checks a request against the present settings, and returns the local endpoint that it came to.
    fn check_request(
        &mut self,
        id: ConnId,
        from: SocketAddr,
        hello: &Hello,
    ) -> Result<SocketAddr, Refusal> {
        self.apply_pending_changes_at(from);
        let rail = self.cx.rails.get(id.rail()).ok_or(Refusal::Down)?;
        let caller = self.peers.caller(from, &self.neighbours);
        self.cx.admission.check_hello(&self.cx.config, caller, hello)?;
        if self.cx.rails.has_endpoint(from) {
            return Err(Refusal::Unlisted);
        }
        if self.cx.up && rail.is_up() { Ok(rail.endpoint) } else { Err(Refusal::Down) }
    }

    fn refuse_request(&mut self, id: ConnId, from: SocketAddr, hello: &Hello, refusal: Refusal) {
        self.cx.record_refusal(self.peers.subject(from), refusal, hello.network_id);
        self.inbound.refuse(id, refusal, &mut self.cx);
    }

    /// Accepts one slice of the waiting requests, as far as the quotas allow.
    pub(super) fn start_handshakes(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && let Some(request) = self.inbound.next_request(&self.cx)
        {
            // The settings may have changed while the request waited.
            let ConnectionRequest { id, from, hello, .. } = request;
            let admitted = self
                .check_request(id, from, &hello)
                .and_then(|at| self.inbound.admit(&request, at, &mut self.cx));
            if let Err(refusal) = admitted {
                self.refuse_request(id, from, &hello, refusal);
            }
        }
    }

    /// A worker has received a whole flight of a connection's handshake.
    pub fn flight_received(&mut self, id: ConnId, flight: &[u8], now: Instant) {
        self.cx.now = now;
        if id.is_inbound() {
            self.inbound_flight(id, flight);
        } else if self.pings.contains(id) {
            self.pings.receive(id, flight, &mut self.cx);
            self.apply_ping_outcomes();
        } else if let Some(lane) = self.answered_lane(id) {
            self.outbound_flight(id, lane, flight);
        }
    }

    fn inbound_flight(&mut self, id: ConnId, flight: &[u8]) {
        let Some(origin) = self.inbound.origin_of(id) else { return };
        let outcome = match self.inbound.receive(id, flight, &mut self.cx) {
            Ok(None) => return,
            Ok(Some((greeted, session))) => {
                self.open_inbound(id, origin, &greeted, session).map_err(Goodbye::Refused)
            }
            Err(goodbye) => Err(goodbye),
        };
        let Err(goodbye) = outcome else { return };
        let subject = self.peers.subject(origin.endpoint);
        match goodbye {
            Goodbye::Refused(refusal) => {
                self.cx.record_refusal(subject, refusal, origin.hello.network_id);
            }
            other => self.cx.record_error(subject, PeerError::from_own_goodbye(other)),
        }
        self.inbound.refuse_handshake(id, goodbye, &mut self.cx);
    }

    /// Gives an authenticated connection to its peer.
    fn open_inbound(
        &mut self,
        id: ConnId,
        ConnectionOrigin { endpoint, hello }: ConnectionOrigin,
        greeted: &Greeted,
        session: Session,
    ) -> Result<(), Refusal> {
        self.check_request(id, endpoint, &hello)?;
        let peer = if hello.queue == PROBE_QUEUE {
            // A probe comes from a command and not from the peer's daemon, so its greeting says
            // nothing about that daemon. It can deliver no packet.
            self.find_or_add_peer(endpoint).map_err(|_| Refusal::Busy)?
        } else {
            self.meet(&Meeting { at: endpoint, greeted, session: &session, mtu: hello.mtu }, true)?
        };
        if !self.inbound.make_room_for(id, peer, greeted, &mut self.cx) {
            self.cx.record_no_room(self.peers.subject(endpoint));
            self.remove_peer_if_unused(peer);
            return Err(Refusal::Busy);
        }
        let peer = self.peers.get_mut(peer).ok_or(Refusal::Busy)?;
        self.inbound.open(id, peer, greeted, session, &mut self.cx)?;
        peer.pings += u64::from(hello.queue == PING_QUEUE);
        // The peer is evidently reachable, and its traffic will soon need replies.
        peer.record_heard(self.cx.now);
        self.outbound.end_backoff(peer, &mut self.cx);
        let peer = peer.id();
        self.schedule_expiry(peer);
        self.idle_check.schedule(self.cx.now);
        if hello.asks_back {
            self.pings.start_back(Path { rail: id.rail(), to: endpoint }, &mut self.cx);
        }
        Ok(())
    }

    fn outbound_flight(&mut self, id: ConnId, lane: LaneId, flight: &[u8]) {
        let Some(peer) = self.peers.get_mut(lane.peer) else { return };
        let Some(connection) = self.outbound.connection(peer, id) else { return };
        let at = connection.path.to;
        let Established { greeted, welcome, session } =
            match connection.receive(flight, &mut self.cx) {
                Ok(None) => return,
                Ok(Some(established)) => established,
                Err(error) => return self.outbound.failed(peer, id, error, &mut self.cx),
            };
        let met = self
            .meet(&Meeting { at, greeted: &greeted, session: &session, mtu: welcome.mtu }, false);
        // The meeting may have closed the connection, or removed its peer.
        let peer = self.outbound.lane_of(id).and_then(|lane| self.peers.get_mut(lane.peer));
        let Some(peer) = peer else { return };
        if met == Ok(lane.peer) {
            self.outbound.established(peer, id, session, &mut self.cx);
            self.idle_check.schedule(self.cx.now);
        } else {
            self.outbound.failed(peer, id, Fault::Goodbye(Goodbye::Identity).into(), &mut self.cx);
        }
    }
}
