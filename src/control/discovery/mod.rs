//! Discovery: finding members and their addresses by UDP datagrams.
//!
//! A *member* is a peer that replies to discovery requests. Each datagram carries its sender's
//! *edition*, a number that starts at random and is incremented whenever the sender's addresses
//! change.
//!
//! Links with certificates share no key. Each handshake therefore gives the other end a key with which
//! to sign its datagrams. A reply that is not signed with such a key only prompts a handshake.

mod address_conflict;
mod member_table;
mod periodic;
mod receive;
mod resolver;
mod seed;
mod send;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::control::context::Context;
use crate::control::peer::{MAX_PEERS, Peer, PeerTable};
use crate::packet::routing::Routes;
use crate::util::timers::earliest;
use crate::wire::{Key, RequestKind};
use address_conflict::DerivedAddresses;
use member_table::{Member, MemberTable};
use periodic::PeriodicRound;
use resolver::{LinkLocalSources, Resolver};
use seed::MemberLists;
use send::{DatagramSender, is_enabled};

pub use address_conflict::{LostAddress, OwnershipTimes};
pub use member_table::ReplySignature;
pub use receive::{Announcement, PeerUpdate, ReceivedDatagram};

/// One link's discovery state.
pub struct Discovery {
    /// The kernel's routes, which include the link's own addresses.
    routes: Arc<Routes>,
    /// The other addresses that the link answers for.
    proxies: Arc<BTreeSet<IpAddr>>,
    sender: DatagramSender,
    members: MemberTable,
    periodic: PeriodicRound,
    resolver: Resolver,
    member_lists: MemberLists,
    link_local: LinkLocalSources,
    derived: DerivedAddresses,
    /// Limits the requests that a connection prompts, since a peer connects once for each of its
    /// queues.
    asked_on_connecting: EndpointRateLimit,
    /// Limits the requests that a list of members prompts, since every seed lists the same members.
    asked_from_lists: EndpointRateLimit,
    /// The members that the link had when it was last up. They are kept for the goodbye, because a
    /// device that is being deleted goes down first.
    last_members: Vec<FormerMember>,
    /// The endpoints whose replies could not be authenticated, and that wait for a handshake.
    to_introduce: BTreeSet<SocketAddr>,
    /// Limits those handshakes, since a link may reply to several requests at once.
    recently_introduced: EndpointRateLimit,
}

/// What is needed to say goodbye to a member.
struct FormerMember {
    endpoint: SocketAddr,
    key: Option<Key>,
}

impl Discovery {
    pub fn new(edition: u32) -> Self {
        Self {
            routes: Arc::default(),
            proxies: Arc::default(),
            sender: DatagramSender::new(edition),
            members: MemberTable::default(),
            periodic: PeriodicRound::default(),
            resolver: Resolver::default(),
            member_lists: MemberLists::default(),
            link_local: LinkLocalSources::default(),
            derived: DerivedAddresses::default(),
            asked_on_connecting: EndpointRateLimit::default(),
            asked_from_lists: EndpointRateLimit::default(),
            last_members: Vec::new(),
            to_introduce: BTreeSet::new(),
            recently_introduced: EndpointRateLimit::default(),
        }
    }

    pub fn routes(&self) -> &Arc<Routes> {
        &self.routes
    }

    /// Sets the kernel's routes, and announces the link's own addresses if they have changed.
    pub fn set_routes(&mut self, routes: Arc<Routes>, cx: &Context) {
        let old = std::mem::replace(&mut self.routes, routes);
        if old.own != self.routes.own {
            self.sender.next_edition();
            self.restart(cx);
        }
    }

    /// Sets the proxy entries, and announces them.
    pub fn set_proxies(&mut self, proxies: Arc<BTreeSet<IpAddr>>, cx: &Context) {
        self.proxies = proxies;
        self.sender.next_edition();
        self.restart(cx);
    }

    /// Sets the addresses that the link has derived, and announces them if they have changed.
    pub fn set_ownership_times(&mut self, times: &OwnershipTimes, cx: &Context) {
        if self.derived.set(times) {
            self.sender.next_edition();
            self.restart(cx);
        }
    }

    pub fn next_lost_address(&mut self) -> Option<LostAddress> {
        self.derived.next_lost()
    }

    fn answers_for(&self, address: IpAddr) -> bool {
        self.routes.own.contains(&address) || self.proxies.contains(&address)
    }

    /// Restarts the periodic requests after a change to the link, or stops them if discovery is
    /// off.
    pub fn restart(&mut self, cx: &Context) {
        self.member_lists.cancel();
        self.asked_on_connecting = EndpointRateLimit::default();
        self.asked_from_lists = EndpointRateLimit::default();
        self.recently_introduced = EndpointRateLimit::default();
        if is_enabled(cx) {
            self.periodic.restart(cx.now);
        } else {
            self.to_introduce.clear();
            self.periodic.stop();
        }
    }

    /// Saves the list of members for [`Self::say_goodbye`]. Call this when the link goes down.
    pub fn remember_members(&mut self, peers: &PeerTable) {
        let former = |&endpoint: &SocketAddr| {
            let key = peers.known_as(endpoint).and_then(|id| peers.get(id)?.discovery_key());
            FormerMember { endpoint, key }
        };
        self.last_members = self.members.member_endpoints().iter().map(former).collect();
    }

    /// Tells the members that the link last had that it is being deleted.
    pub fn say_goodbye(&self, cx: &mut Context) {
        for member in &self.last_members {
            self.sender.say_bye(member.endpoint, member.key, cx);
        }
    }

    pub fn add_peer(&mut self, endpoint: SocketAddr) {
        self.members.add_peer(endpoint);
    }

    pub fn remove_peer(&mut self, peer: &Peer) {
        self.members.remove_peer(peer.endpoint);
        self.link_local.remove_peer(peer.id());
    }

    pub fn is_member(&self, endpoint: SocketAddr) -> bool {
        self.members.member(endpoint).is_some()
    }

    /// The signature of a member's last reply.
    pub fn last_reply(&self, endpoint: SocketAddr) -> Option<ReplySignature> {
        self.members.member(endpoint).map(|member| member.signature)
    }

    /// Makes a peer a member because it replied to the previous daemon.
    pub fn restore_member(
        &mut self,
        endpoint: SocketAddr,
        signature: ReplySignature,
        heard: Instant,
    ) {
        let member = Member { signature, stamp: 0, heard, heard_by_group: None };
        self.members.set_member(endpoint, member);
    }

    pub fn forget_member(&mut self, endpoint: SocketAddr) {
        self.members.forget_member(endpoint);
    }

    /// A peer has connected to this link. If it is not a member, this link has probably restarted,
    /// so the peer is asked for the list of members.
    pub fn peer_connected(&mut self, endpoint: SocketAddr, cx: &mut Context) {
        if is_enabled(cx)
            && !self.is_member(endpoint)
            && self.asked_on_connecting.allows(endpoint, cx.now)
        {
            self.sender.ask(endpoint, RequestKind::Seed, None, cx);
        }
    }

    /// A handshake with this endpoint has exchanged new discovery keys, so its replies now count.
    pub fn keys_exchanged(&mut self, endpoint: SocketAddr, cx: &mut Context) {
        if is_enabled(cx) {
            self.to_introduce.remove(&endpoint);
            // The request may overtake the end of the handshake, and then gets an unsigned reply.
            self.recently_introduced.allows(endpoint, cx.now);
            self.asked_on_connecting.allows(endpoint, cx.now);
            // If every member were asked for its list, the lists would prompt a storm of requests.
            let needs_list = self.members.member_endpoints().is_empty()
                || cx.admission.membership().seeds.contains(&endpoint);
            let kind = if needs_list { RequestKind::Seed } else { RequestKind::Direct };
            self.sender.ask(endpoint, kind, None, cx);
        }
    }

    /// Plans a handshake with an endpoint whose reply could not be authenticated.
    fn plan_introduction(&mut self, endpoint: SocketAddr, now: Instant) {
        let [lowest, highest] = [0, u16::MAX].map(|port| SocketAddr::new(endpoint.ip(), port));
        if self.to_introduce.len() < MAX_PEERS
            && self.to_introduce.range(lowest..=highest).count() < MAX_INTRODUCTIONS_AT_ONE_ADDRESS
            && self.recently_introduced.allows(endpoint, now)
        {
            self.to_introduce.insert(endpoint);
        }
    }

    pub fn has_introductions(&self) -> bool {
        !self.to_introduce.is_empty()
    }

    /// Takes an endpoint with which the caller should make a handshake.
    pub fn next_introduction(&mut self, random: &mut fastrand::Rng) -> Option<SocketAddr> {
        // If all hosts took the endpoints in one order, they would all connect to the same few.
        let endpoint =
            *self.to_introduce.iter().nth(random.usize(..self.to_introduce.len().clamp(1, 256)))?;
        self.to_introduce.take(&endpoint)
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.periodic.deadline(), self.resolver.deadline(), self.member_lists.deadline()])
    }
}

/// With this limit, a stranger that replies from many ports cannot crowd out other hosts.
const MAX_INTRODUCTIONS_AT_ONE_ADDRESS: usize = 8;

const RATE_LIMIT_INTERVAL: Duration = Duration::from_secs(1);

/// Allows something once a second for each endpoint, and for at most [`MAX_PEERS`] endpoints.
#[derive(Default)]
pub struct EndpointRateLimit {
    /// The endpoints that have been allowed in the current interval.
    endpoints: FxHashSet<SocketAddr>,
    interval_ends: Option<Instant>,
}

impl EndpointRateLimit {
    /// Whether this endpoint is within the limit. If so, the call is counted.
    pub fn allows(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        if self.interval_ends.is_none_or(|end| end <= now) {
            self.endpoints = FxHashSet::default();
            self.interval_ends = Some(now + RATE_LIMIT_INTERVAL);
        }
        self.endpoints.len() < MAX_PEERS && self.endpoints.insert(endpoint)
    }
}
