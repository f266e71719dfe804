//! Applies discovery's replies and goodbyes to the peers, and makes the handshakes that discovery
//! asks for.

use std::net::SocketAddr;
use std::time::Instant;

use super::Link;
use super::identity::Meeting;
use crate::control::connect::{Established, Ping, PingRequester};
use crate::control::discovery::{Announcement, PeerUpdate, ReceivedDatagram};
use crate::control::peer::Peer;
use crate::rail::PeerId;
use crate::worker::Copies;

impl Link {
    /// Handles a datagram that has arrived on the discovery socket of the local endpoint `at`. The
    /// bytes and the sender are untrusted.
    pub fn handle_datagram(
        &mut self,
        from: SocketAddr,
        at: SocketAddr,
        bytes: &[u8],
        now: Instant,
    ) {
        self.cx.now = now;
        self.apply_pending_changes_at(from);
        let Self { discovery, peers, neighbours, cx, .. } = self;
        let reply =
            match discovery.receive(&ReceivedDatagram { from, at, bytes }, peers, neighbours, cx) {
                Some(PeerUpdate::Reply(reply)) => reply,
                Some(PeerUpdate::Goodbye(member)) => return self.apply_goodbye(member),
                None => return,
            };
        self.revision += 1;
        // Only a handshake can show that an endpoint belongs to a link with a certificate.
        let is_named = |id| peers.get(id).is_some_and(|peer| peer.name().is_some());
        let author = discovery.author_of(&reply).and_then(|it| peers.known_as(it));
        let author = author.filter(|&id| !is_named(id) && !peers.id_at(from).is_some_and(is_named));
        if author.is_some_and(|id| !self.add_heard_endpoint(id, from)) {
            return;
        }
        let Ok(id) = self.find_or_add_peer(from) else { return };
        if self.awaits_greeting(id, &reply) {
            return self.ask_for_greeting(id);
        }
        if let Some(peer) = self.peers.get_mut(id)
            && self.discovery.apply_reply(peer, &reply, &mut self.neighbours, &mut self.cx)
        {
            self.outbound.heard_from(peer, &mut self.cx);
            self.peers.raise_copies(id, Copies::Held, &mut self.cx);
        }
    }

    /// Whether a new peer must greet before its discovery reply is applied. That is so if it claims
    /// an address of a peer that is in use: the two may be the same link, and packets sent to the
    /// new peer would overtake those that wait for the old one.
    fn awaits_greeting(&self, id: PeerId, reply: &Announcement) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let holders = reply.addresses().filter_map(|it| self.neighbours.learned_from(it));
        let mut holders = holders.filter_map(|it| self.peers.get(self.peers.known_as(it)?));
        !self.peers.is_confirmed(id)
            && !self.discovery.is_member(peer.endpoint)
            && holders.any(Peer::is_in_use)
    }

    /// Records that a member has replied from this endpoint. Returns false if the member has no
    /// room for another endpoint.
    fn add_heard_endpoint(&mut self, id: PeerId, endpoint: SocketAddr) -> bool {
        match self.peers.id_at(endpoint) {
            Some(holder) if holder == id || self.neighbours.is_listed(endpoint) => return true,
            // A ping from this endpoint has created a second peer for the same link.
            Some(second) if self.peers.known_as(endpoint).is_some() => {
                self.replace_peer(second, id);
            }
            Some(_) => return true,
            None => {}
        }
        let has_room =
            self.peers.get_mut(id).is_some_and(|peer| peer.paths_mut().add_heard(endpoint));
        self.peers.update_aliases(id, &mut self.cx);
        self.apply_pending_changes(id);
        has_room
    }

    /// A member has announced its deletion. If it is listed, it stays a peer and only what was
    /// learned from it is deleted.
    fn apply_goodbye(&mut self, member: SocketAddr) {
        let Some(peer) = self.peers.known_as(member).and_then(|id| self.peers.get(id)) else {
            return;
        };
        if self.neighbours.is_listed(member) {
            self.discovery.forget_member(member);
            self.neighbours.purge(peer, &[], &mut self.cx);
        } else {
            self.remove_peer(peer.id());
        }
    }

    /// Pings the endpoints whose replies could not be authenticated, as far as there is room.
    pub(super) fn start_introductions(&mut self) {
        let slice = self.cx.output.slice();
        while self.pings.has_room_for_introduction_at().is_none()
            && self.cx.output.may_visit(slice)
            && let Some(endpoint) = self.discovery.next_introduction(&mut self.cx.random)
        {
            if self.pings.is_introducing(endpoint) {
                continue;
            }
            let ping = Ping {
                requester: PingRequester::Discovery,
                paths: self.paths_for_ping(endpoint),
                deadline: self.cx.now + self.cx.config.peer_timeout,
            };
            self.pings.start(ping, &mut self.cx);
        }
    }

    pub(super) fn introductions_deadline(&self) -> Option<Instant> {
        let room = self.pings.has_room_for_introduction_at();
        self.discovery.has_introductions().then(|| room.unwrap_or(self.cx.now))
    }

    /// Applies the results of those pings.
    pub(super) fn finish_introductions(&mut self) {
        while let Some(introduction) = self.pings.next_introduction() {
            let at = introduction.endpoint;
            match introduction.result {
                Ok(Established { greeted, welcome, session }) if self.cx.up => {
                    let meeting =
                        Meeting { at, greeted: &greeted, session: &session, mtu: welcome.mtu };
                    // A link that may not join any more simply does not become a peer.
                    let _ = self.meet(&meeting, true);
                }
                Ok(_) => {}
                Err(error) => self.cx.record_error(self.peers.subject(at), error),
            }
        }
    }
}
