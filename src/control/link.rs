//! The link: which part each command and event goes to, and the lives of peers, in which every part
//! has a share.

mod restart;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::action::{Action, Notice};
use super::admission::{Admission, Membership, read_rejection};
use super::changes::Change;
use super::config::Config;
use super::context::Context;
use super::discovery::{Answer, Discovery, News, Tenures};
use super::error_log::{ErrorLog, Refusals};
use super::failover::{Failover, Review};
use super::inbound::Inbound;
use super::learnt::Restored;
use super::lladdr::Lladdr;
use super::neighbour::{NeighbourError, NeighbourState, NeighbourView, check_neighbour};
use super::neighbours::Neighbours;
use super::nonces::Nonces;
use super::outbound::Outbound;
use super::outbox::{Outbox, Outgoing};
use super::paths::{Path, PathView, guesses};
use super::peer::Peer;
use super::peer_error::PeerError;
use super::peers::Peers;
use super::ping::{Asker, Ping, Pings};
use super::rails::Rails;
use super::twins::{self, Merge};
use super::watchdog::Ticker;
use crate::packet::routing::Routes;
use crate::rail::LaneId;
use crate::rail::PeerId;
use crate::rail::RailInfo;
use crate::rail::{Circuit, ConnId, Event, Fault, RailId};
use crate::ring::{Progress, RingId};
use crate::util::deadlines::{Deadlines, earliest};
use crate::wire::{Encryption, Goodbye, Greeted, Hello, PING_QUEUE, Refusal};
use crate::worker::{Copies, Order};

/// One link's neighbours, peers and connections.
pub struct Link {
    cx: Context,
    peers: Peers,
    neighbours: Neighbours,
    discovery: Discovery,
    outbound: Outbound,
    inbound: Inbound,
    pings: Pings,
    failover: Failover,
    ticker: Ticker,
    restored: Restored,
    /// It grows whenever what has been learnt about the peers may have changed.
    revision: u64,
}

/// What the link has to say, and what it shows.
impl Link {
    /// A link that is down and has no rails and no neighbours. The seed decides its nonces, jitter
    /// and tags, and nobody else may know it.
    pub fn new(config: Config, seed: u128) -> Self {
        let nonces = Nonces::new(seed);
        let mut random = fastrand::Rng::with_seed(nonces.at(0).check);
        Self {
            peers: Peers::default(),
            neighbours: Neighbours::default(),
            discovery: Discovery::new(random.u32(..)),
            outbound: Outbound::default(),
            inbound: Inbound::new(random.u32(..)),
            pings: Pings::default(),
            failover: Failover::default(),
            ticker: Ticker::default(),
            restored: Restored::default(),
            revision: 0,
            cx: Context {
                config,
                up: false,
                rails: Rails::default(),
                reviews: Deadlines::default(),
                node: random.u128(..),
                first_stream: random.u64(..),
                admission: Admission::new(config.local, nonces),
                errors: ErrorLog::default(),
                outbox: Outbox::new(config.queues),
                random,
            },
        }
    }

    /// The next thing to do.
    pub fn action(&mut self) -> Option<Action> {
        self.cx.outbox.next_action()
    }

    /// The next thing to tell.
    pub fn notice(&mut self) -> Option<Notice> {
        self.cx.outbox.next_notice()
    }

    /// The next datagram to send.
    pub fn outgoing(&mut self) -> Option<Outgoing> {
        self.cx.outbox.next_datagram()
    }

    /// Whether work that a command has started has yet to be turned into actions.
    /// [`Self::advance`] does that.
    pub fn is_settling(&self) -> bool {
        self.peers.is_catching_up() || self.neighbours.is_purging()
    }

    /// How many prefixes are routed through it.
    pub fn routes(&self) -> usize {
        self.discovery.routes().count()
    }

    /// How often it has said no.
    pub fn refusals(&self) -> Refusals {
        self.cx.errors.refusals()
    }

    /// How many connections it has, in any state: outbound, and inbound.
    pub fn connections(&self) -> (usize, usize) {
        (self.outbound.len() + self.pings.len(), self.inbound.len())
    }

    /// Whether it has any on a rail.
    pub fn has_connections_on(&self, rail: RailId) -> bool {
        self.outbound.has_any_on(rail)
            || self.pings.first_on(rail).is_some()
            || self.inbound.has_any_on(rail)
    }

    /// How many neighbours have a peer.
    pub fn neighbour_count(&self) -> usize {
        self.neighbours.len()
    }

    /// Every neighbour in order, and then the addresses that are being asked for.
    pub fn neighbours(&self, now: Instant) -> impl Iterator<Item = NeighbourView> {
        let state = NeighbourState::Incomplete;
        let incomplete =
            move |dst| NeighbourView { dst, lladdr: None, others: Box::default(), state };
        self.neighbours.views(now).chain(self.discovery.unresolved().map(incomplete))
    }

    /// One neighbour.
    pub fn neighbour(&self, dst: IpAddr, now: Instant) -> Option<NeighbourView> {
        self.neighbours.view(dst, now)
    }

    /// How many peers there are.
    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// The peer with this name.
    pub fn peer(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    /// Every peer, in the order of their endpoints.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter()
    }

    /// A peer's established connections to us: our rail and queue, and the QP.
    pub fn inbound_of(
        &self,
        peer: &Peer,
    ) -> impl Iterator<Item = ((RailId, usize), Option<Circuit>)> {
        self.inbound.established_of(peer.id())
    }

    /// Whether all of a peer's connections are encrypted, if it has any.
    pub fn is_encrypted(&self, peer: &Peer) -> Option<bool> {
        let outbound = peer.rings().filter_map(|view| view.is_encrypted);
        outbound.chain(self.inbound.encryption_of(peer.id())).min()
    }

    /// Whether a permanent neighbour or the `peer` setting names a peer.
    pub fn is_listed(&self, peer: &Peer) -> bool {
        self.neighbours.is_listed(peer.endpoint)
    }

    /// The paths to a peer.
    pub fn paths_of(&self, peer: &Peer) -> Vec<PathView> {
        peer.path_views(&self.cx.rails)
    }

    /// The endpoints that have lately refused or been refused, and are not peers.
    pub fn outsiders(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (SocketAddr, &(PeerError, Instant))> {
        self.cx.errors.outsiders(now)
    }

    /// How much work it has done so far.
    #[cfg(test)]
    pub(super) fn work(&self) -> u64 {
        self.cx.outbox.work()
    }
}

/// Commands.
impl Link {
    /// Takes new settings, for connections made from now on. A new network id ends the others.
    pub fn configure(&mut self, config: Config, now: Instant) {
        let old = self.cx.config;
        self.cx.config = Config { queues: old.queues, ..config };
        self.cx.admission.set_local(config.local);
        if old.network_id != config.network_id {
            self.disconnect_all(now);
        }
    }

    /// Follows the device: it is up if it is administratively so and has carrier.
    pub fn set_up(&mut self, up: bool, now: Instant) {
        let was_up = std::mem::replace(&mut self.cx.up, up);
        if was_up && !up {
            self.discovery.remember_members();
            self.disconnect_all(now);
        } else if up && !was_up {
            self.discovery.restart(&self.cx, now);
        }
    }

    /// Takes the link down, and tells its members that it will not be back.
    pub fn say_goodbye(&mut self, now: Instant) {
        self.set_up(false, now);
        self.discovery.say_goodbye(&mut self.cx, now);
    }

    /// Adds, changes or removes a rail.
    pub fn set_rail(&mut self, id: RailId, rail: Option<RailInfo>, now: Instant) {
        let Some(effect) = self.cx.rails.set(id, rail) else { return };
        if effect.is_lost {
            self.peers.change_all(Change::RailLost(id), now);
        } else {
            self.discovery.restart(&self.cx, now);
        }
        if effect.changes_ends {
            self.peers.change_all(Change::Ends, now);
        }
        self.peers.change_all(Change::Paths, now);
    }

    /// Says how many inbound connections each worker has room for on a rail that is starting.
    pub fn limit_inbound(&mut self, rail: RailId, most: Option<usize>) {
        self.inbound.set_limit(rail, most);
    }

    fn disconnect_all(&mut self, now: Instant) {
        self.revision += 1;
        for change in [Change::Disconnect, Change::ForgetMembers, Change::FlushNeighbours] {
            self.peers.change_all(change, now);
        }
        self.discovery.restart(&self.cx, now);
        self.apply_changes(now);
    }

    /// A rail is about to stop: refuses every connection on it that has not said who it is, and ends
    /// every ping with an error.
    pub fn abandon_handshakes(&mut self, rail: RailId, now: Instant) {
        self.inbound.refuse_strangers(rail, &mut self.cx.outbox);
        self.pings.abandon(rail, &mut self.cx, now);
    }

    /// Takes new settings, and puts out those who no longer belong.
    pub fn set_membership(&mut self, membership: Membership, now: Instant) {
        let Some(difference) = self.cx.admission.set_membership(membership) else { return };
        self.revision += 1;
        self.peers.change_all(Change::Membership, now);
        if difference.own_key_changed {
            self.peers.change_all(Change::OwnKey, now);
        }
        if difference.voids_members {
            self.peers.change_all(Change::ForgetMembers, now);
            self.peers.change_all(Change::FlushNeighbours, now);
        }
        self.discovery.restart(&self.cx, now);
        self.apply_changes(now);
    }

    /// Takes the kernel's routes, and with them the link's own addresses.
    pub fn set_routes(&mut self, routes: Arc<Routes>, now: Instant) {
        self.cx.outbox.order_all(|| Order::Routes(Arc::clone(&routes)));
        self.discovery.set_routes(routes, &self.cx, now);
    }

    /// Takes the addresses that it answers for besides its own.
    pub fn set_proxies(&mut self, proxies: Arc<BTreeSet<IpAddr>>, now: Instant) {
        self.discovery.set_proxies(proxies, &self.cx, now);
    }

    /// Takes the addresses that the link has derived, with the times at which it took them.
    pub fn set_tenures(&mut self, tenures: &Tenures, now: Instant) {
        self.discovery.set_tenures(tenures, &self.cx, now);
    }

    /// A derived address that the link must give up, and the member that took it earlier.
    pub fn next_lost_address(&mut self) -> Option<(IpAddr, SocketAddr)> {
        self.discovery.next_lost_address()
    }

    /// The member that has said that it has an address. If there is none, the members are asked for the
    /// address until a call with `asks` false.
    pub fn find_holder(&mut self, address: IpAddr, asks: bool, now: Instant) -> Option<SocketAddr> {
        if asks {
            self.unresolved(address, now);
        } else {
            self.discovery.stop_resolving(address);
        }
        self.neighbours.learnt_from(address)
    }

    /// Adds or replaces a permanent neighbour, or deletes one of any kind.
    pub fn set_neighbour(
        &mut self,
        address: IpAddr,
        lladdr: Option<Lladdr>,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        let old_peer = if let Some(lladdr @ Lladdr { first, .. }) = lladdr {
            check_neighbour(self.cx.config.local, address, &lladdr)?;
            lladdr.iter().try_for_each(|&endpoint| self.cx.check_other(endpoint))?;
            self.neighbours.check_room(address, &mut self.cx)?;
            let id = self.add_listed_peer(first, now)?;
            self.discovery.stop_resolving(address);
            let Some(peer) = self.peers.get(id) else { return Ok(()) };
            let outbox = &mut self.cx.outbox;
            let old_peer =
                self.neighbours.set_permanent(address, peer, &lladdr.others, outbox, now);
            self.follow_listed_endpoints(id);
            old_peer
        } else {
            self.neighbours.delete(address, &mut self.cx.outbox, now)
        };
        if let Some(old_peer) = old_peer {
            self.follow_listed_endpoints(old_peer);
            self.remove_peer_if_unused(old_peer, now);
        }
        Ok(())
    }

    /// Lists a peer that needs no neighbour entry, or takes it off that list.
    pub fn set_peer(
        &mut self,
        lladdr: Lladdr,
        is_listed: bool,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        let endpoint = lladdr.first;
        if is_listed {
            lladdr.iter().try_for_each(|&endpoint| self.cx.check_other(endpoint))?;
            self.add_listed_peer(endpoint, now)?;
            self.discovery.peer_connected(endpoint, &mut self.cx, now);
        }
        self.neighbours.set_listed_alone(lladdr, is_listed);
        if let Some(id) = self.peers.known_as(endpoint) {
            self.follow_listed_endpoints(id);
            self.remove_peer_if_unused(id, now);
        }
        Ok(())
    }

    /// Removes a peer that has no permanent neighbour, with all that was learnt from it.
    pub fn forget_peer(
        &mut self,
        endpoint: SocketAddr,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        let peer = self.peers.id_at(endpoint).and_then(|id| self.peers.get(id));
        let peer = peer.ok_or(NeighbourError::NoPeer(endpoint))?;
        if self.neighbours.has_permanent_entry(peer.endpoint) {
            return Err(NeighbourError::Listed(endpoint));
        }
        if self.neighbours.is_listed(peer.endpoint) {
            return Err(NeighbourError::ListedAs(endpoint, peer.endpoint));
        }
        self.remove_peer(peer.id(), now);
        Ok(())
    }

    fn add_listed_peer(
        &mut self,
        endpoint: SocketAddr,
        now: Instant,
    ) -> Result<PeerId, NeighbourError> {
        let id = self.peers.known_as(endpoint).map_or_else(|| self.add_peer(endpoint), Ok)?;
        self.peers.raise_copies(id, Copies::Sent, &mut self.cx.outbox);
        self.restore_listed_peer(id, endpoint, now);
        Ok(id)
    }

    fn follow_listed_endpoints(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else { return };
        let listed = self.neighbours.others_of(peer);
        if self.peers.get_mut(id).is_some_and(|peer| peer.paths_mut().set_listed(listed)) {
            self.peers.update_aliases(id, &mut self.cx);
        }
    }

    /// Deletes the neighbours that were learnt.
    pub fn flush_neighbours(&mut self, now: Instant) {
        self.peers.change_all(Change::FlushNeighbours, now);
        self.apply_changes(now);
    }

    /// Destroys a peer's rings. False if there is no such peer.
    pub fn reset_peer(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        let peer = self.peers.id_at(endpoint).and_then(|id| self.peers.get_mut(id));
        let Some(peer) = peer else { return false };
        self.outbound.reset_peer(peer, &mut self.cx, now);
        true
    }

    /// Tries the handshake with any endpoint. A [`Notice::Pinged`] with the ticket follows. With
    /// `asks_back`, the other end then tries one with this link.
    pub fn ping(
        &mut self,
        endpoint: SocketAddr,
        (ticket, asks_back): (u64, bool),
        deadline: Instant,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        self.cx.check_other(endpoint)?;
        let candidates = guesses(&self.cx.rails, [endpoint].into_iter(), &[]);
        let paths: Vec<_> =
            candidates.iter().rev().filter(|it| it.rail.is_up()).map(|it| it.path).collect();
        if paths.is_empty() {
            self.cx.outbox.notify(Notice::Pinged(ticket, endpoint, Err(PeerError::Abandoned)));
        }
        let ping = Ping { asker: Asker::Client { ticket, asks_back }, paths, deadline };
        self.pings.start(ping, &mut self.cx, now);
        Ok(())
    }
}

/// News from the workers.
impl Link {
    /// A worker has packets for a peer, and no living ring.
    pub fn wanted(&mut self, id: LaneId, now: Instant) {
        self.catch_up(id.peer, now);
        if let Some(peer) = self.peers.get_mut(id.peer) {
            self.outbound.wanted(peer, id, &mut self.cx, now);
        }
    }

    /// A worker has packets for an address that it does not know.
    pub fn unresolved(&mut self, address: IpAddr, now: Instant) {
        self.discovery.resolve(address, &self.peers, &mut self.neighbours, &mut self.cx, now);
    }

    /// A packet from a peer had this link-local source.
    pub fn heard(&mut self, id: PeerId, address: IpAddr, now: Instant) {
        self.catch_up(id, now);
        if let Some(peer) = self.peers.get(id) {
            self.discovery.heard_link_local(peer, address, &mut self.neighbours, &mut self.cx, now);
        }
    }

    /// The peer has greeted on a worker's ring.
    pub fn greeted(&mut self, id: LaneId, ring: RingId, greeted: &Greeted, now: Instant) {
        let Some(path) = self.path_of_ring(id, ring, now) else { return };
        self.take_greeting(id.peer, path.to, greeted, now);
        if let Some(peer) = self.peers.get_mut(id.peer) {
            self.outbound.greeted(peer, id, (ring, greeted.is_encrypted), &mut self.cx, now);
        }
    }

    /// The same on an inbound connection.
    pub fn met(&mut self, id: ConnId, greeted: &Greeted, now: Instant) {
        if let Some((peer, from)) = self.inbound.peer_of(id).zip(self.inbound.source_of(id)) {
            self.catch_up(peer, now);
            if let Some(peer) = self.peers.get_mut(peer).filter(|_| greeted.is_encrypted) {
                Outbound::replace_clear_rings(peer, &mut self.cx.outbox);
            }
            self.take_greeting(peer, from, greeted, now);
        }
    }

    /// The path of a worker's ring seems to have gone silent.
    pub fn suspect(&mut self, id: LaneId, ring: RingId, now: Instant) {
        if let Some(path) = self.path_of_ring(id, ring, now) {
            self.failover.suspect(id.peer, path, &mut self.cx, now);
        }
    }

    /// A worker has killed a ring, for a fault or because it was retired.
    pub fn ring_died(&mut self, id: LaneId, ring: RingId, fault: Option<Fault>, now: Instant) {
        let Some(path) = self.path_of_ring(id, ring, now) else { return };
        if let Some(peer) = self.peers.get_mut(id.peer) {
            let is_foreign = matches!(fault, Some(Fault::Goodbye(Goodbye::Identity)));
            self.outbound.ring_died(peer, id, ring, fault, &mut self.cx, now);
            if is_foreign {
                self.disown(id.peer, path.to, now);
            }
        }
    }

    /// `None` if the lane no longer has this ring.
    fn path_of_ring(&mut self, id: LaneId, ring: RingId, now: Instant) -> Option<Path> {
        self.catch_up(id.peer, now);
        self.peers.get_mut(id.peer)?.lane(id).filter(|lane| lane.has_ring(ring))?.path()
    }

    /// A ring has work, so the watchdog must run.
    pub fn start_ticking(&mut self, now: Instant) {
        self.ticker.tick_soon(now);
    }

    /// A worker has found that an inbound connection has failed, or is over for this reason.
    pub fn inbound_ended(&mut self, id: ConnId, goodbye: Option<Goodbye>, now: Instant) {
        if let Some(goodbye) = goodbye.filter(|&it| it != Goodbye::Done)
            && let Some(peer) = self.inbound.peer_of(id).and_then(|id| self.peers.get_mut(id))
        {
            let Context { errors, outbox, .. } = &mut self.cx;
            errors.record(peer.subject(), Fault::Goodbye(goodbye).into(), outbox, now);
        }
        if goodbye == Some(Goodbye::Identity)
            && let Some((peer, from)) = self.inbound.peer_of(id).zip(self.inbound.source_of(id))
        {
            self.disown(peer, from, now);
        }
        self.inbound.close(id, &mut self.cx.outbox);
    }

    /// A worker has seen the last of a connection's completions.
    pub fn drained(&mut self, id: ConnId) {
        self.inbound.drained(id, &mut self.cx.outbox);
    }

    /// A worker's receive queue has lost buffers: closes what uses it, and then has it rebuilt.
    pub fn leaking(&mut self, rail: RailId, queue: usize, now: Instant) {
        self.inbound.leaking((rail, queue), &mut self.cx.outbox, now);
    }

    /// A worker's receive queue is new.
    pub fn rebuilt(&mut self, rail: RailId, queue: usize) {
        self.inbound.rebuilt((rail, queue));
    }
}

/// News from the network, and the answers to actions.
impl Link {
    /// Takes a discovery datagram to one of our endpoints, which may be any bytes from anyone.
    pub fn datagram(&mut self, from: SocketAddr, at: SocketAddr, bytes: &[u8], now: Instant) {
        self.catch_up_at(from, now);
        let Self { discovery, peers, neighbours, cx, .. } = self;
        let answer = match discovery.receive([from, at], bytes, peers, neighbours, cx, now) {
            Some(News::Answer(answer)) => answer,
            Some(News::Goodbye(member)) => return self.take_goodbye(member, now),
            None => return,
        };
        self.revision += 1;
        let author = discovery.author_of(&answer).and_then(|it| peers.known_as(it));
        if author.is_some_and(|id| !self.add_heard_endpoint(id, from, now)) {
            return;
        }
        let Ok(id) = self.find_or_add_peer(from) else { return };
        if self.awaits_greeting(id, &answer) {
            return self.ask_for_greeting(id, now);
        }
        if let Some(peer) = self.peers.get_mut(id)
            && self.discovery.take_answer(peer, &answer, &mut self.neighbours, &mut self.cx, now)
        {
            self.outbound.heard_from(peer, &mut self.cx, now);
            self.peers.raise_copies(id, Copies::Held, &mut self.cx.outbox);
        }
    }

    /// Takes news from the fabric, other than of its device.
    pub fn event(&mut self, event: Event, now: Instant) {
        match event {
            // To refuse a connection that is in use would destroy it out of turn.
            Event::Arrived(id) | Event::Request(id, ..)
                if !id.is_inbound() || self.inbound.peer_of(id).is_some() => {}
            Event::Arrived(id) => self.inbound.arrived(id, &mut self.cx, now),
            Event::Request(id, from, request) => self.requested(id, from, &request, now),
            Event::Established(id, _, circuit) if id.is_inbound() => {
                self.inbound_established(id, circuit, now);
            }
            Event::Refused(id, _) | Event::Failed(id, _) if id.is_inbound() => {
                self.inbound.close(id, &mut self.cx.outbox);
            }
            Event::Established(id, ..) | Event::Refused(id, _) if self.outbound.is_overdue(id) => {
                self.outbound.answered_late(id, &mut self.peers, &mut self.cx, now);
            }
            Event::Established(id, reply, circuit) => {
                self.outbound_accepted(id, &reply, circuit, now);
            }
            Event::Refused(id, reply) => self.outbound_failed(id, read_rejection(&reply), now),
            Event::Failed(id, fault) => self.outbound_failed(id, fault.into(), now),
            Event::Flushed(id) => self.inbound.flushed(id, &mut self.cx.outbox),
            Event::Carrier(_) | Event::DeviceLost => {}
        }
    }

    fn requested(&mut self, id: ConnId, from: IpAddr, request: &[u8], now: Instant) {
        let Ok(hello) = Hello::parse(request) else {
            return self.inbound.refuse(id, Refusal::Version, &mut self.cx.outbox);
        };
        let endpoint = SocketAddr::new(from.to_canonical(), hello.port);
        self.catch_up_at(endpoint, now);
        if let Err(refusal) = self.admit(id, endpoint, (hello, request), now) {
            let Context { errors, outbox, .. } = &mut self.cx;
            errors.record_refusal(
                self.peers.subject(endpoint),
                refusal,
                hello.network_id,
                outbox,
                now,
            );
            self.inbound.refuse(id, refusal, outbox);
        }
    }

    fn admit(
        &mut self,
        id: ConnId,
        endpoint: SocketAddr,
        (hello, bytes): (Hello, &[u8]),
        now: Instant,
    ) -> Result<(), Refusal> {
        let rail = self.cx.rails.get(id.rail()).ok_or(Refusal::Down)?;
        let caller = self.peers.caller(endpoint, &self.neighbours);
        let request = self.cx.admission.check_hello(
            &self.cx.config,
            caller,
            rail.endpoint,
            hello,
            bytes,
            now,
        )?;
        if self.cx.rails.has_endpoint(endpoint) {
            return Err(Refusal::Unlisted);
        }
        if !self.cx.up || !rail.is_up() {
            return Err(Refusal::Down);
        }
        let queue = self.inbound.choose_queue(id.rail(), &request, self.cx.config.queues)?;
        if self.inbound.is_full((id.rail(), queue)) {
            // A peer that has rebooted must not be kept out by its own dead connection.
            if let Some(peer) = self.peers.id_at(endpoint) {
                self.inbound.close_replaced(peer, (endpoint, hello.queue), id, &mut self.cx.outbox);
            }
            self.cx.errors.record_no_room(self.peers.subject(endpoint), &mut self.cx.outbox, now);
            return Err(Refusal::Busy);
        }
        let peer = self.find_or_add_peer(endpoint).ok().and_then(|id| self.peers.get_mut(id));
        let peer = peer.ok_or(Refusal::Busy)?;
        self.inbound.admit(id, &request, peer, queue, &mut self.cx, now)?;
        peer.pings += u64::from(hello.queue == PING_QUEUE);
        if hello.additions.asks_back {
            self.pings.start_back(Path { rail: id.rail(), to: endpoint }, &mut self.cx, now);
        }
        let peer = peer.id();
        self.discovery.peer_connected(caller.known_as, &mut self.cx, now);
        if let Some((news, mut review)) = hello.additions.rails.zip(self.review(peer, now)) {
            review.take_news(news);
        }
        Ok(())
    }

    fn inbound_established(&mut self, id: ConnId, circuit: Option<Circuit>, now: Instant) {
        if let Some(peer) = self.inbound.peer_of(id) {
            self.catch_up(peer, now);
        }
        let peer = self.inbound.established(id, circuit, &mut self.cx.outbox, now);
        if let Some(peer) = peer.and_then(|id| self.peers.get_mut(id)) {
            // It is plainly there, and is about to need answers.
            peer.record_heard(now);
            self.outbound.end_backoff(peer, &mut self.cx, now);
            self.ticker.tick_soon(now);
        }
    }

    fn outbound_accepted(
        &mut self,
        id: ConnId,
        reply: &[u8],
        circuit: Option<Circuit>,
        now: Instant,
    ) {
        if self.pings.contains(id) {
            self.pings.accepted(id, reply, &mut self.cx, now);
            self.take_pings(now);
        } else if let Some(lane) = self.answered_lane(id, now)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.accepted(peer, lane, reply, circuit, &mut self.cx, now);
        }
    }

    fn outbound_failed(&mut self, id: ConnId, error: PeerError, now: Instant) {
        if self.pings.contains(id) {
            self.pings.failed(id, error, &mut self.cx, now);
            self.take_pings(now);
        } else if let Some(lane) = self.answered_lane(id, now)
            && let Some(peer) = self.peers.get_mut(lane.peer)
        {
            self.outbound.failed(peer, lane, error, &mut self.cx, now);
        }
    }

    /// The lane of a connection of which there is news, unless a change has ended the connection.
    fn answered_lane(&mut self, id: ConnId, now: Instant) -> Option<LaneId> {
        self.outbound.answered(id);
        self.catch_up(self.outbound.lane_of(id)?.peer, now);
        self.outbound.lane_of(id)
    }

    /// The answer to [`Action::Open`], which must come before any other news.
    pub fn opened(&mut self, id: LaneId, ring: Option<RingId>, now: Instant) {
        let Some(peer) = self.peers.get_mut(id.peer) else { return };
        if let Some(ring) = ring {
            Outbound::opened(peer, id, ring, &mut self.cx, now);
            self.ticker.tick_soon(now);
        } else {
            self.outbound.failed(peer, id, Fault::Limit.into(), &mut self.cx, now);
        }
    }

    /// The answer to [`Action::Destroy`].
    pub fn destroyed(&mut self, id: ConnId, now: Instant) {
        self.outbound.answered(id);
        if let Some(peer) = self.inbound.destroyed(id, &mut self.cx.outbox) {
            self.remove_peer_if_unused(peer, now);
        }
    }
}

/// The passing of time.
impl Link {
    /// When [`Self::advance`] is due. While a job has slices left, that time has come already.
    pub fn deadline(&self) -> Option<Instant> {
        earliest([
            self.peers.deadline(),
            self.neighbours.deadline(),
            self.outbound.deadline(),
            self.inbound.deadline(),
            self.pings.deadline(),
            self.cx
                .reviews
                .next()
                .map(|at| self.pings.has_room_at().map_or(at, |room| room.max(at))),
            self.discovery.deadline(),
            self.ticker.deadline(),
            self.restored_deadline(),
        ])
    }

    /// Does one slice of each job that is due, so that none waits for another. `progress` reads a
    /// worker's ring.
    pub fn advance(&mut self, now: Instant, progress: impl Fn(usize, RingId) -> Option<Progress>) {
        self.apply_changes(now);
        self.advance_restored(now);
        self.neighbours.advance(&mut self.cx.outbox, now);
        self.outbound.advance(&mut self.peers, &mut self.cx, now);
        self.inbound.advance(&mut self.cx.outbox, now);
        self.pings.advance(&mut self.cx, now);
        self.take_pings(now);
        self.review_paths(now);
        self.discovery.advance_resolver(&mut self.cx, now);
        // The roll call must not go by members that are about to be forgotten.
        if !self.peers.is_catching_up() {
            self.call_roll(now);
        }
        self.check_connections(progress, now);
    }

    fn call_roll(&mut self, now: Instant) {
        self.discovery.advance_roll_call(&mut self.neighbours, &mut self.cx, now);
        let slice = self.cx.outbox.slice();
        while self.cx.outbox.may_visit(slice)
            && let Some(id) = self.discovery.next_in_roll_call(&self.peers, now)
        {
            self.remove_peer_if_unused(id, now);
            if let Some(peer) = self.peers.get(id) {
                self.discovery.call_peer(peer, &mut self.cx, now);
            }
        }
    }

    /// Does a slice of the round of the watchdog and the idle timeouts.
    fn check_connections(
        &mut self,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
        now: Instant,
    ) {
        if self.ticker.begin_round(now) {
            self.outbound.begin_watchdog_round(now);
            self.inbound.begin_idle_round(now);
        }
        let round_is_over = self.ticker.is_in_round()
            && self.outbound.check_rings(&mut self.peers, progress, &mut self.cx, now)
            && self.inbound.check_idle(&mut self.cx.outbox, now)
            && self.check_peers_that_lost_a_ring(now);
        if !round_is_over {
            return;
        }
        self.ticker.end_round();
        if self.outbound.saw_work() {
            self.ticker.tick_soon(now);
        } else if self.connections() != (0, 0) {
            self.ticker.tick_later(now);
            self.cx.outbox.order_all(|| Order::Alert);
        }
    }

    /// This waits for the tick, so that a peer outlasts a ring that is only being replaced. True if
    /// none is left.
    fn check_peers_that_lost_a_ring(&mut self, now: Instant) -> bool {
        let slice = self.cx.outbox.slice();
        while self.cx.outbox.may_visit(slice) {
            let Some(id) = self.outbound.next_peer_that_lost_a_ring() else { return true };
            self.remove_peer_if_unused(id, now);
        }
        false
    }
}

/// The paths to peers.
impl Link {
    fn review(&mut self, id: PeerId, now: Instant) -> Option<Review<'_>> {
        let Self { peers, outbound, pings, cx, .. } = self;
        Some(Review { peer: peers.get_mut(id)?, outbound, pings, cx, now })
    }

    /// Does a slice of the reviews that are due, as far as the fabric has room for their pings.
    fn review_paths(&mut self, now: Instant) {
        let slice = self.cx.outbox.slice();
        while self.cx.outbox.may_visit(slice)
            && self.pings.has_room_at().is_none()
            && let Some(id) = self.cx.reviews.pop_due(now)
        {
            self.catch_up(id, now);
            let Self { peers, outbound, pings, failover, cx, .. } = self;
            if let Some(peer) = peers.get_mut(id) {
                failover.review(Review { peer, outbound, pings, cx, now });
            }
        }
    }

    fn take_pings(&mut self, now: Instant) {
        while let Some(outcome) = self.pings.next_outcome() {
            self.catch_up(outcome.peer, now);
            let Self { peers, outbound, pings, failover, cx, .. } = self;
            if let Some(peer) = peers.get_mut(outcome.peer) {
                failover.pinged(&outcome, Review { peer, outbound, pings, cx, now });
            }
        }
    }

    /// Takes what a peer has said of itself at one of its endpoints.
    fn take_greeting(&mut self, mut id: PeerId, at: SocketAddr, greeted: &Greeted, now: Instant) {
        self.revision += 1;
        let mut ends = greeted.ends.clone();
        ends.retain(|end| self.cx.check_other(end.endpoint).is_ok());
        // Behind a NAT, the addresses that it knows are not those that lead to it.
        if ends.iter().all(|end| end.endpoint != at) {
            ends.clear();
        }
        let Some(peer) = self.peers.get_mut(id) else { return };
        let is_news = peer.paths().ends() != ends;
        peer.paths_mut().set_greeting(greeted.greeting.node, ends.clone());
        while let Some(Merge { kept, gone }) =
            twins::next_merge(&mut self.peers, &self.neighbours, id)
        {
            self.remove_twin(gone, now);
            id = kept;
        }
        let unproved = twins::unproved(&self.peers, &self.neighbours, id);
        if unproved.is_empty() {
            self.peers.raise_copies(id, Copies::Sent, &mut self.cx.outbox);
        }
        if let Some(peer) = self.peers.get(id) {
            self.discovery.peer_connected(peer.endpoint, &mut self.cx, now);
        }
        for peer in unproved {
            self.ask_for_greeting(peer, now);
        }
        self.peers.update_aliases(id, &mut self.cx);
        if let Some(mut review) = self.review(id, now).filter(|_| is_news) {
            review.cx.review_by(id, now);
            review.lose_ends(|place| ends.iter().any(|end| end.place == place && !end.is_up));
        }
    }

    fn ask_for_greeting(&mut self, id: PeerId, now: Instant) {
        if self.peers.get(id).is_some_and(|peer| !peer.has_ring()) {
            self.wanted(LaneId { peer: id, queue: 0 }, now);
        }
    }

    /// Whether a newcomer must greet before its answer is taken. It has an address of a peer that is in
    /// use, so it may be that one, and its packets would pass those that wait there.
    fn awaits_greeting(&self, id: PeerId, answer: &Answer) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let holders = answer.addresses().filter_map(|it| self.neighbours.learnt_from(it));
        let mut holders = holders.filter_map(|it| self.peers.get(self.peers.known_as(it)?));
        !self.peers.is_confirmed(id)
            && !self.discovery.is_member(peer.endpoint)
            && holders.any(Peer::is_in_use)
    }

    /// Discovery has heard a member at an endpoint. False if it has no room for another.
    fn add_heard_endpoint(&mut self, id: PeerId, endpoint: SocketAddr, now: Instant) -> bool {
        match self.peers.id_at(endpoint) {
            Some(holder) if holder == id || self.neighbours.is_listed(endpoint) => return true,
            // A ping from there has made a second peer of it.
            Some(twin) if self.peers.known_as(endpoint).is_some() => self.remove_twin(twin, now),
            Some(_) => return true,
            None => {}
        }
        let has_room =
            self.peers.get_mut(id).is_some_and(|peer| peer.paths_mut().add_heard(endpoint));
        self.peers.update_aliases(id, &mut self.cx);
        self.catch_up(id, now);
        has_room
    }

    /// Another node has greeted at an endpoint that a peer has vouched for. That may be the same
    /// link after a restart. So the peer goes, with what waits for it, unless it is listed or
    /// plainly there.
    fn disown(&mut self, id: PeerId, endpoint: SocketAddr, now: Instant) {
        let Some(peer) = self.peers.get(id).filter(|peer| peer.endpoint != endpoint) else {
            return;
        };
        if self.neighbours.is_listed(peer.endpoint) || peer.has_working_path() {
            self.forget_endpoint(id, endpoint);
        } else {
            self.remove_peer(id, now);
        }
    }

    fn forget_endpoint(&mut self, id: PeerId, endpoint: SocketAddr) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.endpoint != endpoint) {
            self.revision += 1;
            peer.paths_mut().disown(endpoint);
            self.peers.update_aliases(id, &mut self.cx);
        }
    }
}

/// The lives of peers.
impl Link {
    /// A new peer lasts only if the caller gives it a reason to.
    fn find_or_add_peer(&mut self, endpoint: SocketAddr) -> Result<PeerId, NeighbourError> {
        self.peers.id_at(endpoint).map_or_else(|| self.add_peer(endpoint), Ok)
    }

    fn add_peer(&mut self, endpoint: SocketAddr) -> Result<PeerId, NeighbourError> {
        let id = self.peers.add(endpoint, &mut self.cx)?;
        self.discovery.add_peer(endpoint);
        Ok(id)
    }

    /// Removes a peer, unless it is listed, or may join and either is a member or is connected.
    fn remove_peer_if_unused(&mut self, id: PeerId, now: Instant) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        if self.neighbours.is_listed(peer.endpoint) {
            return;
        }
        let is_present =
            self.discovery.is_member(peer.endpoint) || self.inbound.has_peer(id) || peer.has_ring();
        if !is_present || !self.cx.admission.may_join(peer.endpoint, false) {
            self.remove_peer(id, now);
        }
    }

    /// A member has been deleted. If it is listed, only what was learnt from it goes.
    fn take_goodbye(&mut self, member: SocketAddr, now: Instant) {
        let Some(peer) = self.peers.known_as(member).and_then(|id| self.peers.get(id)) else {
            return;
        };
        if self.neighbours.is_listed(member) {
            self.discovery.forget_member(member);
            self.neighbours.purge(peer, &[], &mut self.cx.outbox, now);
        } else {
            self.remove_peer(peer.id(), now);
        }
    }

    fn remove_twin(&mut self, id: PeerId, now: Instant) {
        self.cx.outbox.order_all(|| Order::Copies(id, Copies::None));
        self.remove_peer(id, now);
    }

    fn remove_peer(&mut self, id: PeerId, now: Instant) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        self.revision += 1;
        self.failover.forget(id);
        self.cx.reviews.cancel(id);
        let outbox = &mut self.cx.outbox;
        self.neighbours.purge(peer, &[], outbox, now);
        self.outbound.close_peer(peer, outbox, now);
        self.inbound.close_peer(id, outbox);
        self.discovery.remove_peer(peer);
        self.peers.remove(id, outbox);
    }

    /// Has a slice of the peers catch up.
    fn apply_changes(&mut self, now: Instant) {
        let slice = self.cx.outbox.slice();
        while self.cx.outbox.may_visit(slice)
            && let Some(id) = self.peers.next_to_catch_up()
        {
            self.catch_up(id, now);
        }
    }

    fn catch_up_at(&mut self, endpoint: SocketAddr, now: Instant) {
        if let Some(id) = self.peers.id_at(endpoint) {
            self.catch_up(id, now);
        }
    }

    /// Applies the changes that a peer has missed, which may remove it. This must come before
    /// anything that gives it a connection or an address.
    fn catch_up(&mut self, id: PeerId, now: Instant) {
        let changes = self.peers.take_changes(id);
        if changes.is_empty() {
            return;
        }
        let Some(peer) = self.peers.get_mut(id) else { return };
        let cx = &mut self.cx;
        cx.outbox.count_lanes();
        for change in &changes {
            match change {
                Change::Disconnect => {
                    self.outbound.reset_peer(peer, cx, now);
                    self.inbound.close_peer(id, &mut cx.outbox);
                }
                Change::RailLost(rail) => {
                    if self.inbound.has_peer(id) {
                        self.failover.announce(id, cx, now);
                    }
                    self.inbound.close_peer_on(id, *rail, &mut cx.outbox);
                    let (outbound, pings) = (&mut self.outbound, &mut self.pings);
                    Review { peer, outbound, pings, cx, now }.lose_rail(*rail);
                }
                Change::Ends if peer.node().is_some() => {
                    peer.set_owed_greeting(true);
                    cx.review_by(id, now);
                }
                Change::Paths if peer.has_ring() => cx.review_by(id, now),
                Change::Ends | Change::Paths => {}
                Change::Membership => self.inbound.close_revoked(id, cx),
                Change::OwnKey => {
                    self.outbound.retire_peer(peer, cx, now);
                    let would_encrypt = cx.admission.membership().encryption != Encryption::Off;
                    if would_encrypt && self.inbound.encryption_of(id).any(|is_it| !is_it) {
                        self.outbound.greet_again(peer, cx, now);
                    }
                }
                Change::ForgetMembers => self.discovery.forget_member(peer.endpoint),
                Change::FlushNeighbours => self.neighbours.purge(peer, &[], &mut cx.outbox, now),
            }
        }
        if changes.iter().any(|change| change.may_end_peers()) {
            self.remove_peer_if_unused(id, now);
        }
        if changes.contains(&Change::Membership)
            && let Some(peer) = self.peers.get_mut(id)
        {
            self.outbound.end_backoff(peer, &mut self.cx, now);
        }
    }
}
