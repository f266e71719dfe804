//! Commands from the daemon: new settings, changes to the device and the rails, and edits to the
//! tables.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::Link;
use crate::control::admission::Membership;
use crate::control::connect::{ClientPing, Ping, PingRequester};
use crate::control::context::Config;
use crate::control::discovery::{LostAddress, OwnershipTimes};
use crate::control::neighbour::{Lladdr, NeighbourError, check_neighbour};
use crate::control::output::Notice;
use crate::control::paths::{Path, guesses};
use crate::control::peer::{LinkWideChange, PeerError};
use crate::packet::routing::Routes;
use crate::rail::{PeerId, RailId, RailInfo};
use crate::worker::{Copies, Order};

impl Link {
    /// Applies new settings to the connections that are made from now on. If the network id has
    /// changed, all existing connections are closed.
    pub fn configure(&mut self, config: Config, now: Instant) {
        self.cx.now = now;
        let old = self.cx.config;
        self.cx.config = Config { queues: old.queues, ..config };
        self.cx.admission.set_local(config.local);
        if old.network_id != config.network_id {
            self.disconnect_all();
        }
    }

    /// Sets whether the link is up, which means that its device is administratively up and has
    /// carrier. Going down closes every connection.
    pub fn set_up(&mut self, up: bool, now: Instant) {
        self.cx.now = now;
        let was_up = std::mem::replace(&mut self.cx.up, up);
        if was_up && !up {
            self.discovery.remember_members(&self.peers);
            self.disconnect_all();
        } else if up && !was_up {
            self.discovery.restart(&self.cx);
        }
    }

    /// Takes the link down, and tells its members that it is being deleted.
    pub fn say_goodbye(&mut self, now: Instant) {
        self.set_up(false, now);
        self.discovery.say_goodbye(&mut self.cx);
    }

    /// Adds, changes or removes a rail.
    pub fn set_rail(&mut self, id: RailId, rail: Option<RailInfo>, now: Instant) {
        self.cx.now = now;
        let Some(effect) = self.cx.rails.set(id, rail) else { return };
        if effect.is_lost {
            self.peers.change_all(LinkWideChange::RailLost(id), now);
            self.inbound.close_unauthenticated(id, &mut self.cx);
        } else {
            self.discovery.restart(&self.cx);
        }
        if effect.changes_ends {
            self.peers.change_all(LinkWideChange::Ends, now);
        }
        self.peers.change_all(LinkWideChange::Paths, now);
    }

    /// Sets how many inbound connections each worker has room for on a rail that is starting.
    pub fn limit_inbound(&mut self, rail: RailId, most: Option<usize>) {
        self.inbound.set_limit(rail, most);
    }

    fn disconnect_all(&mut self) {
        self.revision += 1;
        for change in [
            LinkWideChange::Disconnect,
            LinkWideChange::ForgetMembers,
            LinkWideChange::FlushNeighbours,
        ] {
            self.peers.change_all(change, self.cx.now);
        }
        for rail in RailId::all() {
            self.inbound.close_unauthenticated(rail, &mut self.cx);
        }
        self.discovery.restart(&self.cx);
        self.advance_changes();
    }

    /// Prepares a rail for stopping: closes each inbound connection that is not authenticated yet,
    /// and ends each ping with an error.
    pub fn abandon_handshakes(&mut self, rail: RailId, now: Instant) {
        self.cx.now = now;
        self.inbound.close_unauthenticated(rail, &mut self.cx);
        self.pings.abandon(rail, &mut self.cx);
    }

    /// Applies new admission settings, and removes the peers that they do not admit.
    pub fn set_membership(&mut self, membership: Membership, now: Instant) {
        self.cx.now = now;
        let Some(difference) = self.cx.admission.set_membership(membership) else { return };
        self.revision += 1;
        self.peers.change_all(LinkWideChange::Membership, now);
        if difference.own_proof_changed {
            self.peers.change_all(LinkWideChange::OwnProof, now);
        }
        if difference.invalidates_members {
            self.peers.change_all(LinkWideChange::ForgetMembers, now);
            self.peers.change_all(LinkWideChange::FlushNeighbours, now);
        }
        self.discovery.restart(&self.cx);
        self.advance_changes();
    }

    /// Sets the kernel's routes, which include the link's own addresses.
    pub fn set_routes(&mut self, routes: Arc<Routes>, now: Instant) {
        self.cx.now = now;
        self.cx.output.order_all(|| Order::Routes(Arc::clone(&routes)));
        self.discovery.set_routes(routes, &self.cx);
    }

    /// Sets the proxy entries: the addresses that the link answers for besides its own.
    pub fn set_proxies(&mut self, proxies: Arc<BTreeSet<IpAddr>>, now: Instant) {
        self.cx.now = now;
        self.discovery.set_proxies(proxies, &self.cx);
    }

    /// Sets the addresses that the link has derived, each with the time at which it took ownership.
    pub fn set_ownership_times(&mut self, times: &OwnershipTimes, now: Instant) {
        self.cx.now = now;
        self.discovery.set_ownership_times(times, &self.cx);
    }

    /// Takes the next derived address that the link must give up, with the endpoint of the member
    /// that has owned it for longer.
    pub fn next_lost_address(&mut self) -> Option<LostAddress> {
        self.discovery.next_lost_address()
    }

    /// Returns the member that claims an address. If none does and `keep_resolving` is true, the
    /// address is resolved until a later call passes false.
    pub fn find_holder(
        &mut self,
        address: IpAddr,
        keep_resolving: bool,
        now: Instant,
    ) -> Option<SocketAddr> {
        self.cx.now = now;
        if keep_resolving {
            self.resolve_address(address, now);
        } else {
            self.discovery.stop_resolving(address);
        }
        self.neighbours.learned_from(address)
    }

    /// Adds or replaces a permanent neighbour. If `lladdr` is `None`, deletes the neighbour,
    /// whether it is permanent or learned.
    pub fn set_neighbour(
        &mut self,
        address: IpAddr,
        lladdr: Option<Lladdr>,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.cx.now = now;
        let old_peer = if let Some(lladdr @ Lladdr { first, .. }) = lladdr {
            check_neighbour(self.cx.config.local, address, &lladdr)?;
            self.cx.check_remote_lladdr(&lladdr)?;
            self.neighbours.check_room(address, &mut self.cx)?;
            let id = self.add_listed_peer(first)?;
            self.discovery.stop_resolving(address);
            let Some(peer) = self.peers.get_mut(id) else { return Ok(()) };
            let old_peer =
                self.neighbours.set_permanent(address, peer, &lladdr.others, &mut self.cx);
            if !peer.may_own(address) {
                self.cx.record_error(peer.subject(), PeerError::Uncertified(address));
            }
            self.follow_listed_endpoints(id);
            old_peer
        } else {
            self.neighbours.delete(address, &mut self.cx)
        };
        if let Some(old_peer) = old_peer {
            self.follow_listed_endpoints(old_peer);
            self.remove_peer_if_unused(old_peer);
        }
        Ok(())
    }

    /// Adds a peer to the list in the `peer` setting, or removes it from that list. Such a peer
    /// needs no neighbour entry.
    pub fn set_peer(
        &mut self,
        lladdr: Lladdr,
        is_listed: bool,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.cx.now = now;
        let endpoint = lladdr.first;
        if is_listed {
            self.cx.check_remote_lladdr(&lladdr)?;
            self.add_listed_peer(endpoint)?;
            self.discovery.peer_connected(endpoint, &mut self.cx);
        }
        self.neighbours.set_listed_peer(lladdr, is_listed);
        if let Some(id) = self.peers.known_as(endpoint) {
            self.follow_listed_endpoints(id);
            self.remove_peer_if_unused(id);
        }
        Ok(())
    }

    /// Removes a peer and everything that was learned from it. A listed peer cannot be removed.
    pub fn forget_peer(
        &mut self,
        endpoint: SocketAddr,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.cx.now = now;
        let peer = self.peers.id_at(endpoint).and_then(|id| self.peers.get(id));
        let peer = peer.ok_or(NeighbourError::NoPeer(endpoint))?;
        if self.neighbours.has_permanent_entry(peer.endpoint) {
            return Err(NeighbourError::Listed(endpoint));
        }
        if self.neighbours.is_listed(peer.endpoint) {
            return Err(NeighbourError::ListedAs(endpoint, peer.endpoint));
        }
        self.remove_peer(peer.id());
        Ok(())
    }

    fn add_listed_peer(&mut self, endpoint: SocketAddr) -> Result<PeerId, NeighbourError> {
        let id = self.peers.known_as(endpoint).map_or_else(|| self.add_peer(endpoint), Ok)?;
        self.peers.raise_copies(id, Copies::Sent, &mut self.cx);
        self.restore_listed_peer(id, endpoint);
        Ok(id)
    }

    /// Gives a peer the additional endpoints that its neighbour entries and the `peer` setting
    /// list.
    fn follow_listed_endpoints(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else { return };
        let listed = self.neighbours.others_of(peer);
        if self.peers.get_mut(id).is_some_and(|peer| peer.paths_mut().set_listed(listed)) {
            self.peers.update_aliases(id, &mut self.cx);
        }
    }

    /// Deletes all learned neighbours.
    pub fn flush_neighbours(&mut self, now: Instant) {
        self.cx.now = now;
        self.peers.change_all(LinkWideChange::FlushNeighbours, now);
        self.advance_changes();
    }

    /// Destroys a peer's rings. Returns false if there is no such peer.
    pub fn reset_peer(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        self.cx.now = now;
        let peer = self.peers.id_at(endpoint).and_then(|id| self.peers.get_mut(id));
        let Some(peer) = peer else { return false };
        self.outbound.reset_peer(peer, &mut self.cx);
        true
    }

    /// Tries a handshake with any endpoint, and reports the result as a [`Notice::Pinged`].
    pub fn ping(
        &mut self,
        endpoint: SocketAddr,
        client: ClientPing,
        deadline: Instant,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.cx.now = now;
        self.cx.check_remote_endpoint(endpoint)?;
        let paths = self.paths_for_ping(endpoint);
        if paths.is_empty() {
            self.cx.output.notify(Notice::Pinged(
                client.ticket,
                endpoint,
                Err(PeerError::Abandoned),
            ));
        }
        let ping = Ping { requester: PingRequester::Client(client), paths, deadline };
        self.pings.start(ping, &mut self.cx);
        Ok(())
    }

    /// The paths on which an endpoint may be reached, with the most likely one last.
    pub(super) fn paths_for_ping(&self, endpoint: SocketAddr) -> Vec<Path> {
        let mut candidates = guesses(&self.cx.rails, [endpoint].into_iter(), &[]);
        candidates.sort_by_key(|it| it.rank);
        candidates.iter().rev().filter(|it| it.rail.is_up()).map(|it| it.path).collect()
    }
}
