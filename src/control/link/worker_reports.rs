//! Reports from the workers about packets, rings and receive queues.

use std::net::IpAddr;
use std::time::Instant;

use super::Link;
use crate::control::connect::ReceiveQueue;
use crate::control::paths::Path;
use crate::rail::{ConnId, Fault, LaneId, PeerId, RailId};
use crate::ring::RingId;
use crate::wire::Goodbye;
use crate::worker::Order;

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

    /// A worker suspects that the path of one of its rings has gone silent.
    pub fn path_suspected(&mut self, id: LaneId, ring: RingId, now: Instant) {
        self.cx.now = now;
        if let Some(path) = self.path_of_ring(id, ring) {
            self.failover.suspect(id.peer, path, &mut self.cx);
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
            self.outbound.ring_died(peer, lane, fault, &mut self.cx);
        }
    }

    /// Returns `None` if the lane does not have this ring, as happens when a report arrives late.
    fn path_of_ring(&mut self, id: LaneId, ring: RingId) -> Option<Path> {
        self.apply_pending_changes(id.peer);
        self.peers.get_mut(id.peer)?.lane(id).filter(|lane| lane.has_ring(ring))?.path()
    }

    /// A ring has sends outstanding, so the watchdog must start checking.
    pub fn start_watchdog(&mut self, now: Instant) {
        self.cx.now = now;
        self.watchdog_timer.schedule_soon(now);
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
