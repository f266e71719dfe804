//! Reports from the workers about packets, rings and receive queues.

use std::net::IpAddr;
use std::time::Instant;

use super::Link;
use crate::control::connect::ReceiveQueue;
use crate::rail::{ConnId, Fault, LaneId, PeerId, RailId};
use crate::ring::RingId;
use crate::wire::Goodbye;
use crate::worker::{Order, Shortage};

impl Link {
    /// A worker has packets for a peer, and no live ring to send them on.
    pub fn connection_wanted(&mut self, id: LaneId, now: Instant) {
        self.cx.now = now;
        self.apply_pending_changes(id.peer);
        if let Some(peer) = self.peers.get_mut(id.peer) {
            self.outbound.wanted(peer, id, &mut self.cx);
        }
    }

    /// A worker has packets for an address that is not in the neighbour table.
    pub fn resolve_address(&mut self, address: IpAddr, now: Instant) {
        self.cx.now = now;
        if let Some(id) = self.neighbours.withheld_from(address) {
            self.cx.output.order_all(|| Order::Unresolvable(address));
            // The peer may have a new certificate by now, which only a handshake can show.
            let same_as = self.peers.get(id).and_then(|peer| peer.same_as);
            return self.ask_for_greeting(same_as.unwrap_or(id));
        }
        self.discovery.resolve(address, &self.peers, &mut self.neighbours, &mut self.cx);
    }

    /// A worker has received a packet from a peer with this link-local source address.
    pub fn link_local_source_seen(&mut self, id: PeerId, address: IpAddr, now: Instant) {
        self.cx.now = now;
        self.apply_pending_changes(id);
        if let Some(peer) = self.peers.get(id) {
            self.discovery.heard_link_local(peer, address, &mut self.neighbours, &mut self.cx);
        }
    }

    /// A lane that has rings could use another.
    pub fn more_rings_wanted(&mut self, id: LaneId, shortage: Shortage, now: Instant) {
        self.cx.now = now;
        self.apply_pending_changes(id.peer);
        if let Some(peer) = self.peers.get_mut(id.peer) {
            self.outbound.add_connection(peer, id, shortage, &mut self.cx);
        }
    }

    /// A ring has gone silent while another ring of its lane works, or has answered again.
    pub fn ring_silence(&mut self, id: LaneId, ring: RingId, is_silent: bool, now: Instant) {
        self.cx.now = now;
        self.apply_pending_changes(id.peer);
        if let Some(peer) = self.peers.get_mut(id.peer) {
            peer.set_silent(id, ring, is_silent, &mut self.cx);
        }
    }

    /// A worker has killed the ring of a connection, either because of `fault` or because the ring was
    /// retired.
    pub fn ring_died(&mut self, id: ConnId, fault: Option<Fault>, now: Instant) {
        self.cx.now = now;
        self.cx.close_lingering(id);
        if self.pings.contains(id) {
            self.outbound_failed(id, fault.unwrap_or(Fault::Closed).into());
        } else if let Some(lane) = self.answered_lane(id)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.ring_died(peer, id, fault, &mut self.cx);
        }
    }

    /// A worker reports that an inbound connection has failed, or has ended with this goodbye.
    pub fn inbound_ended(&mut self, id: ConnId, goodbye: Option<Goodbye>, now: Instant) {
        self.cx.now = now;
        if let Some(goodbye) = goodbye.filter(|&it| it != Goodbye::Done)
            && let Some(origin) = self.inbound.origin_of(id)
        {
            let subject = match self.inbound.peer_of(id).and_then(|id| self.peers.get_mut(id)) {
                Some(peer) => peer.subject(),
                None => self.peers.subject(origin.endpoint),
            };
            self.cx.record_error(subject, Fault::Goodbye(goodbye).into());
        }
        self.inbound.close(id, &mut self.cx);
    }

    /// A worker has polled the last completion of an inbound connection.
    pub fn inbound_drained(&mut self, id: ConnId) {
        self.inbound.drained(id, &mut self.cx);
    }

    /// A worker's shared receive queue has lost buffers. The connections that use the queue are
    /// closed, and the queue is then rebuilt.
    pub fn receive_queue_leaking(&mut self, rail: RailId, queue: usize, now: Instant) {
        self.cx.now = now;
        self.inbound.leaking(ReceiveQueue { rail, worker: queue }, &mut self.cx);
    }

    /// A worker has rebuilt its shared receive queue, which can take connections again.
    pub fn receive_queue_rebuilt(&mut self, rail: RailId, queue: usize) {
        self.inbound.rebuilt(ReceiveQueue { rail, worker: queue });
    }
}
