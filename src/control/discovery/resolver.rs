//! Address resolution: finds the peer that has an address which packets are waiting for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Discovery;
use super::member_table::Reach;
use super::send::is_enabled;
use crate::control::context::Context;
use crate::control::neighbour::NeighbourTable;
use crate::control::peer::{Peer, PeerTable};
use crate::control::scan::Scan;
use crate::rail::PeerId;
use crate::util::timers::Throttle;
use crate::util::timers::{Deadlines, earliest};
use crate::wire::RequestKind;
use crate::worker::{MAX_LINK_LOCAL, Order};

/// The number of requests for one address. They are sent `RETRY` apart.
const TRIES: u8 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// How long a packet waits when discovery is off. The kernel may be about to report its route.
const GRACE: Duration = Duration::from_millis(500);

/// The limit on peers that are considered as the owner of one link-local address.
const MAX_CANDIDATES: usize = 64;

#[derive(Default)]
pub struct Resolver {
    tries_left: BTreeMap<IpAddr, u8>,
    next_try: Deadlines<IpAddr>,
    /// The address that `unicast` is asking for.
    current: Option<IpAddr>,
    /// Visits the peers that multicast does not reach, to ask them one by one.
    unicast: Scan<Reach>,
    request_limit: Throttle<2048, 1>,
    seed_limit: Throttle<1, 1000>,
}

impl Resolver {
    /// The addresses that are being resolved.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.tries_left.keys().copied()
    }

    /// Starts to resolve an address. Returns false if it is already being resolved.
    pub fn start(&mut self, address: IpAddr, cx: &Context) -> bool {
        if self.tries_left.contains_key(&address) {
            return false;
        }
        let (tries, at) = if is_enabled(cx) { (TRIES, cx.now) } else { (0, cx.now + GRACE) };
        self.tries_left.insert(address, tries);
        self.next_try.set(address, at);
        true
    }

    pub fn stop(&mut self, address: IpAddr) {
        self.tries_left.remove(&address);
        self.next_try.cancel(address);
        if self.current == Some(address) {
            self.unicast.stop();
        }
    }

    /// Uses one of an address's tries. Returns false if it has none left, or if discovery is off.
    fn take_try(&mut self, address: IpAddr, cx: &Context) -> bool {
        match self.tries_left.get_mut(&address) {
            Some(left) if *left > 0 && is_enabled(cx) => {
                *left -= 1;
                self.next_try.set(address, cx.now + RETRY);
                true
            }
            _ => false,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.next_try.next(), self.unicast.deadline()])
    }
}

impl Discovery {
    /// Starts to resolve an address that packets wait for.
    pub fn resolve(
        &mut self,
        address: IpAddr,
        peers: &PeerTable,
        neighbours: &mut NeighbourTable,
        cx: &mut Context,
    ) {
        if neighbours.contains(address) || !self.resolver.start(address, cx) {
            return;
        }
        let users = self.link_local.users(address);
        let owner =
            users.filter_map(|id| peers.get(id)).find(|peer| !self.is_member(peer.endpoint));
        if let Some(owner) = owner {
            self.learn(address, owner, neighbours, cx);
        }
    }

    /// Stops resolving an address, for example because it has been given a permanent entry.
    pub fn stop_resolving(&mut self, address: IpAddr) {
        self.resolver.stop(address);
    }

    pub fn unresolved(&self) -> impl Iterator<Item = IpAddr> {
        self.resolver.addresses()
    }

    pub(super) fn learn(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        neighbours: &mut NeighbourTable,
        cx: &mut Context,
    ) {
        if neighbours.learn(address, peer, cx) {
            self.resolver.stop(address);
        }
    }

    /// Learns the link-local source address of a peer's packet. For a member this does nothing,
    /// because its replies list its addresses.
    pub fn heard_link_local(
        &mut self,
        peer: &Peer,
        address: IpAddr,
        neighbours: &mut NeighbourTable,
        cx: &mut Context,
    ) {
        if self.is_member(peer.endpoint) {
            return;
        }
        if let Some(oldest) = self.link_local.record(peer.id(), address)
            && neighbours.learned_from(oldest) == Some(peer.endpoint)
        {
            neighbours.delete(oldest, cx);
        }
        self.learn(address, peer, neighbours, cx);
    }

    /// Does one slice of the tries that are due, and gives up on the addresses that have none left.
    pub fn advance_resolver(&mut self, cx: &mut Context) {
        let Self { resolver, periodic, members, sender, .. } = self;
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            if let Some(peer) =
                resolver.unicast.next(|range| members.first_needing_unicast(range, cx.now))
            {
                if is_enabled(cx) && resolver.request_limit.allows(cx.now) {
                    sender.ask(peer.endpoint(), RequestKind::Direct, resolver.current, cx);
                } else {
                    resolver.unicast.stop();
                }
                continue;
            }
            let Some(address) = resolver.next_try.pop_due(cx.now) else { return };
            if !resolver.take_try(address, cx) {
                resolver.stop(address);
                cx.output.order_all(|| Order::Unresolvable(address));
                continue;
            }
            if resolver.seed_limit.allows(cx.now) {
                periodic.schedule_seeds(cx.now);
            }
            if resolver.request_limit.allows(cx.now) {
                sender.ask_group(Some(address), cx);
                resolver.current = Some(address);
                resolver.unicast.start(cx.now);
            }
        }
    }
}

/// The link-local source addresses of peers' packets. Such addresses are seldom known in advance,
/// so they are learned even from a peer that takes no part in discovery.
#[derive(Default)]
pub struct LinkLocalSources {
    /// Each peer's addresses, oldest first.
    by_peer: BTreeMap<PeerId, Vec<IpAddr>>,
    by_address: BTreeSet<(IpAddr, PeerId)>,
}

impl LinkLocalSources {
    /// Records an address as a peer's newest. Returns the address that was evicted to make room.
    pub fn record(&mut self, peer: PeerId, address: IpAddr) -> Option<IpAddr> {
        let sources = self.by_peer.entry(peer).or_default();
        sources.retain(|&known| known != address);
        sources.push(address);
        self.by_address.insert((address, peer));
        if sources.len() <= MAX_LINK_LOCAL {
            return None;
        }
        let oldest = sources.remove(0);
        self.by_address.remove(&(oldest, peer));
        Some(oldest)
    }

    pub fn remove_peer(&mut self, peer: PeerId) {
        for address in self.by_peer.remove(&peer).unwrap_or_default() {
            self.by_address.remove(&(address, peer));
        }
    }

    /// The peers that have used an address.
    pub fn users(&self, address: IpAddr) -> impl Iterator<Item = PeerId> {
        let users = self.by_address.range((address, PeerId(0))..=(address, PeerId(u64::MAX)));
        users.map(|&(_, peer)| peer).take(MAX_CANDIDATES)
    }
}
