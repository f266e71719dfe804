//! When to ask, and whom: roll calls that find members and check their addresses again, and
//! questions for an address that a packet waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Link, Peer};
use crate::datapath::{MAX_LINK_LOCAL, Order, PeerId};
use crate::routes::Routes;
use crate::throttle::Throttle;
use crate::wire::{Datagram, Purpose, Say};

/// Roll calls follow each other at gaps that double from the first of these to the second.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// What was heard this recently has missed no roll call.
pub(super) const FRESH: Duration = Duration::from_secs(35);
/// What has missed three is forgotten.
const LAPSE: Duration = Duration::from_secs(95);
/// An address is asked for this often, a second apart.
const TRIES: u8 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// With nobody to ask, a packet waits this long, as its route may be on the way from the kernel.
const GRACE: Duration = Duration::from_millis(500);

/// What discovery knows of a peer that has answered.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) edition: u32,
    /// That of the last question that it answered. An answer to an older one is a replay.
    pub(super) stamp: u64,
    pub(super) heard: Instant,
    pub(super) heard_by_group: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Discovery {
    pub(super) edition: u32,
    /// The next roll call, and the gap after it.
    next_call: Option<(Instant, Duration)>,
    /// When each address is next due, and how many tries it has left.
    asked: BTreeMap<IpAddr, (Instant, u8)>,
    due: BTreeSet<(Instant, IpAddr)>,
    /// For what packets cause,
    questions: Throttle<2048, 1>,
    seed_calls: Throttle<1, 1000>,
    /// and for what others ask of us.
    pub(super) lists: Throttle<32768, 1>,
    /// Who has had the list of members in the current second, which ends then.
    pub(super) served: BTreeSet<SocketAddr>,
    pub(super) served_until: Option<Instant>,
}

impl Discovery {
    pub(super) fn new(edition: u32) -> Self {
        Self { edition, ..Self::default() }
    }

    pub(super) fn asked(&self) -> impl Iterator<Item = IpAddr> {
        self.asked.keys().copied()
    }

    pub(super) fn stop_asking(&mut self, address: IpAddr) {
        if let Some((at, _)) = self.asked.remove(&address) {
            self.due.remove(&(at, address));
        }
    }

    fn ask_at(&mut self, address: IpAddr, at: Instant, tries: u8) {
        self.asked.insert(address, (at, tries));
        self.due.insert((at, address));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let due = [self.next_call.map(|(at, _)| at), self.due.first().map(|&(at, _)| at)];
        due.into_iter().flatten().min()
    }
}

/// Whether multicast is known to reach it.
fn hears_group(peer: &Peer, now: Instant) -> bool {
    peer.member.and_then(|member| member.heard_by_group).is_some_and(|at| now - at < FRESH)
}

impl Link {
    pub(super) fn discovers(&self) -> bool {
        self.up && self.membership.discover
    }

    /// Takes the kernel's routes, and with them the link's own addresses.
    pub fn set_routes(&mut self, routes: Arc<Routes>, now: Instant) {
        self.order_all(|| Order::Routes(Arc::clone(&routes)));
        if std::mem::replace(&mut self.routes, routes).own != self.routes.own {
            self.discovery.edition = self.discovery.edition.wrapping_add(1);
            self.announce(now);
        }
    }

    /// Starts the roll calls afresh, or stops them.
    pub(super) fn announce(&mut self, now: Instant) {
        self.discovery.next_call = self.discovers().then_some((now, FIRST_GAP));
    }

    pub(super) fn forget_members(&mut self, now: Instant) {
        self.flush_neighbours(now);
        self.peers.values_mut().for_each(|peer| peer.member = None);
        self.peers
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.review(id, now));
    }

    /// A worker has packets for an address that it does not know.
    pub fn unresolved(&mut self, address: IpAddr, now: Instant) {
        if self.neighbours.contains_key(&address) || self.discovery.asked.contains_key(&address) {
            return;
        }
        let has_it = |peer: &Peer| peer.member.is_none() && peer.link_local.contains(&address);
        let heard = || self.peers.iter().find(|(_, peer)| has_it(peer)).map(|(&id, _)| id);
        let owner = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()).then(heard);
        let (at, tries) = if self.discovers() { (now, TRIES) } else { (now + GRACE, 0) };
        self.discovery.ask_at(address, at, tries);
        owner.flatten().into_iter().for_each(|id| self.learn(address, id, now));
    }

    /// A packet from a peer had this link-local source. Such addresses are seldom known beforehand,
    /// so they are learnt even from a peer that takes no part in discovery.
    pub fn heard(&mut self, id: PeerId, address: IpAddr, now: Instant) {
        let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.member.is_none()) else {
            return;
        };
        peer.link_local.retain(|&known| known != address);
        peer.link_local.push(address);
        let oldest = (peer.link_local.len() > MAX_LINK_LOCAL).then(|| peer.link_local.remove(0));
        if let Some(oldest) = oldest.filter(|oldest| peer.learnt.contains(oldest)) {
            self.point(oldest, None, now);
        }
        self.learn(address, id, now);
    }

    /// Sends a question, to the group if there is no endpoint.
    pub(super) fn ask(
        &mut self,
        to: Option<SocketAddr>,
        purpose: Purpose,
        target: Option<IpAddr>,
        now: Instant,
    ) {
        let question = Datagram {
            purpose,
            network_id: self.config.network_id,
            edition: self.discovery.edition,
            nonce: self.nonces.issue(now),
            say: Say::Ask(target),
        };
        self.outbox.push_back((to, question.emit(self.config.local, self.membership.keys.first())));
    }

    pub(super) fn advance_discovery(&mut self, now: Instant) {
        if let Some((_, gap)) = self.discovery.next_call.filter(|&(at, _)| at <= now) {
            let next = now + gap.mul_f64(0.9 + self.random.f64() / 10.0);
            self.discovery.next_call = Some((next, LONGEST_GAP.min(gap * 2)));
            self.call_roll(now);
        }
        while let Some(&(_, address)) = self.discovery.due.first().filter(|&&(at, _)| at <= now) {
            let tries = self.discovery.asked.get(&address).map_or(0, |&(_, tries)| tries);
            self.discovery.stop_asking(address);
            if tries == 0 || !self.discovers() {
                self.order_all(|| Order::Unresolvable(address));
            } else {
                self.discovery.ask_at(address, now + RETRY, tries - 1);
                self.ask_everyone(address, now);
            }
        }
    }

    fn ask_everyone(&mut self, address: IpAddr, now: Instant) {
        if self.discovery.seed_calls.allows(now) {
            self.call_seeds(now);
        }
        let deaf = self.peers.values().filter(|peer| !hears_group(peer, now));
        let all = [None].into_iter().chain(deaf.map(|peer| Some(peer.endpoint)));
        for to in all.take_while(|_| self.discovery.questions.allows(now)).collect::<Vec<_>>() {
            self.ask(to, to.map_or(Purpose::Group, |_| Purpose::Direct), Some(address), now);
        }
    }

    fn call_seeds(&mut self, now: Instant) {
        for seed in self.membership.seeds.clone() {
            if self.check_endpoint(seed).is_ok() {
                self.ask(Some(seed), Purpose::Seed, None, now);
            }
        }
    }

    fn call_roll(&mut self, now: Instant) {
        self.ask(None, Purpose::Group, None, now);
        self.call_seeds(now);
        for id in self.peers.keys().copied().collect::<Vec<_>>() {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            peer.member.take_if(|member| now - member.heard >= LAPSE);
            let (endpoint, is_deaf) = (peer.endpoint, !hears_group(peer, now));
            let answers = peer.member.is_some_and(|member| now - member.heard < FRESH);
            for address in peer.learnt.clone() {
                let confirmed = self.neighbours.get(&address).and_then(|entry| entry.confirmed);
                match confirmed.map(|at| now - at) {
                    Some(age) if age >= LAPSE => _ = self.point(address, None, now),
                    // Its peer has more addresses than an answer holds.
                    Some(age) if age >= FRESH && answers => {
                        self.ask(Some(endpoint), Purpose::Direct, Some(address), now);
                    }
                    _ => {}
                }
            }
            self.review(id, now);
            if is_deaf && self.peers.contains_key(&id) {
                self.ask(Some(endpoint), Purpose::Direct, None, now);
            }
        }
    }
}
