//! The periodic discovery round, which finds members, confirms their addresses, and expires the
//! members and addresses that are not confirmed.

use std::ops::Bound;
use std::time::{Duration, Instant};

use super::Discovery;
use crate::control::context::Context;
use crate::control::neighbour::{FRESH, LearnedKey, NeighbourTable};
use crate::control::peer::{Peer, PeerTable};
use crate::control::scan::Scan;
use crate::rail::PeerId;
use crate::util::timers::earliest;
use crate::wire::RequestKind;

/// The interval between rounds starts at `FIRST_GAP`, and doubles up to `LONGEST_GAP`.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// A member or an address is forgotten after this time, in which it has missed three rounds.
const EXPIRY: Duration = Duration::from_secs(95);

#[derive(Default)]
pub struct PeriodicRound {
    next_round: Option<Instant>,
    /// The interval that follows the next round.
    gap: Duration,
    /// A round sends its multicast request at once, and then works through these three scans.
    seeds: Scan<usize>,
    peers: Scan<PeerId>,
    addresses: Scan<LearnedKey>,
}

impl PeriodicRound {
    /// Makes a round due at once, and goes back to short intervals.
    pub fn restart(&mut self, now: Instant) {
        self.next_round = Some(now);
        self.gap = FIRST_GAP;
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Schedules requests to the seeds without starting a round.
    pub fn schedule_seeds(&mut self, now: Instant) {
        self.seeds.start(now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([
            self.next_round,
            self.seeds.deadline(),
            self.peers.deadline(),
            self.addresses.deadline(),
        ])
    }
}

impl Discovery {
    /// Does one slice of the unfinished member lists, and one of each part of the round except the
    /// scan of the peers. The link drives that scan, because it may remove peers.
    pub fn advance_round(&mut self, neighbours: &mut NeighbourTable, cx: &mut Context) {
        self.member_lists.advance(&self.members, &self.sender, cx);
        self.begin_round_if_due(cx);
        self.ask_seeds(cx);
        self.age_addresses(neighbours, cx);
    }

    fn begin_round_if_due(&mut self, cx: &mut Context) {
        let periodic = &mut self.periodic;
        if periodic.next_round.is_none_or(|at| at > cx.now) {
            return;
        }
        periodic.next_round = Some(cx.now + periodic.gap.mul_f64(0.9 + cx.random.f64() / 10.0));
        periodic.gap = LONGEST_GAP.min(periodic.gap * 2);
        self.sender.ask_group(None, cx);
        periodic.seeds.start(cx.now);
        periodic.peers.start(cx.now);
        periodic.addresses.start(cx.now);
    }

    /// Sends requests to one slice of the seeds.
    fn ask_seeds(&mut self, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            let seeds = &cx.admission.membership().seeds;
            let index = self.periodic.seeds.next(|(from, _)| {
                let index = if let Bound::Excluded(last) = from { last + 1 } else { 0 };
                (index < seeds.len()).then_some(index)
            });
            let Some(&seed) = index.and_then(|index| seeds.get(index)) else { return };
            if cx.check_remote_endpoint(seed).is_ok() {
                self.sender.ask(seed, RequestKind::Seed, None, cx);
            }
        }
    }

    /// Checks one slice of the learned addresses, and deletes those that have expired.
    fn age_addresses(&mut self, neighbours: &mut NeighbourTable, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice)
            && let Some(key) =
                self.periodic.addresses.next(|range| neighbours.first_learned_in(range))
        {
            let Some(learned) = neighbours.learned(key) else { continue };
            let age = cx.now - learned.confirmed;
            if age >= EXPIRY {
                neighbours.delete(learned.address, cx);
            } else if age >= FRESH
                && self.members.member(learned.endpoint).is_some_and(|it| cx.now - it.heard < FRESH)
            {
                // The member replies, but may have more addresses than one reply holds.
                self.sender.ask(learned.endpoint, RequestKind::Direct, Some(learned.address), cx);
            }
        }
    }

    /// Returns the next peer of the round, which stops being a member if its replies have expired.
    /// The caller either removes the peer or passes it to [`Self::ask_peer`].
    pub fn next_peer_in_round(&mut self, peers: &PeerTable, now: Instant) -> Option<PeerId> {
        let id = self.periodic.peers.next(|range| peers.first_in(range))?;
        let endpoint = peers.get(id)?.endpoint;
        if self.members.member(endpoint).is_some_and(|member| now - member.heard >= EXPIRY) {
            self.members.forget_member(endpoint);
        }
        Some(id)
    }

    /// Sends the round's request to each endpoint of a peer, unless multicast reaches the peer.
    pub fn ask_peer(&self, peer: &Peer, cx: &mut Context) {
        if !self.members.needs_unicast(peer.endpoint, cx.now) {
            return;
        }
        self.sender.ask(peer.endpoint, RequestKind::Direct, None, cx);
        for endpoint in peer.paths().other_endpoints(peer.endpoint) {
            self.sender.ask(endpoint, RequestKind::Direct, None, cx);
        }
    }
}
