//! Roll calls, which find members, check their addresses again, and age out what no longer answers.

use std::ops::Bound;
use std::time::{Duration, Instant};

use super::roster::Roster;
use super::sender::Sender;
use crate::control::context::Context;
use crate::control::neighbours::{FRESH, LearntKey, Neighbours};
use crate::control::peers::Peers;
use crate::control::sweep::Sweep;
use crate::rail::PeerId;
use crate::util::deadlines::earliest;
use crate::wire::Purpose;

/// Roll calls follow each other at gaps that double from the first of these to the second.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// A member or an address that has missed three is forgotten.
const EXPIRY: Duration = Duration::from_secs(95);

#[derive(Default)]
pub struct RollCall {
    next_call: Option<Instant>,
    /// The gap after the next call.
    gap: Duration,
    /// A call asks the group at once, and then goes through these.
    seeds: Sweep<usize>,
    peers: Sweep<PeerId>,
    addresses: Sweep<LearntKey>,
}

impl RollCall {
    /// Has a call made now, and the next ones at short gaps.
    pub fn restart(&mut self, now: Instant) {
        self.next_call = Some(now);
        self.gap = FIRST_GAP;
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Has the seeds asked, apart from any call.
    pub fn call_seeds(&mut self, now: Instant) {
        self.seeds.start(now);
    }

    pub fn begin_if_due(&mut self, sender: &Sender, cx: &mut Context, now: Instant) {
        if self.next_call.is_none_or(|at| at > now) {
            return;
        }
        self.next_call = Some(now + self.gap.mul_f64(0.9 + cx.random.f64() / 10.0));
        self.gap = LONGEST_GAP.min(self.gap * 2);
        sender.ask_group(None, cx, now);
        self.seeds.start(now);
        self.peers.start(now);
        self.addresses.start(now);
    }

    /// Asks a slice of the seeds.
    pub fn ask_seeds(&mut self, sender: &Sender, cx: &mut Context, now: Instant) {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice) {
            let seeds = &cx.admission.membership().seeds;
            let index = self.seeds.next(|(from, _)| {
                let index = if let Bound::Excluded(last) = from { last + 1 } else { 0 };
                (index < seeds.len()).then_some(index)
            });
            let Some(&seed) = index.and_then(|index| seeds.get(index)) else { return };
            if cx.check_other(seed).is_ok() {
                sender.ask(seed, Purpose::Seed, None, cx, now);
            }
        }
    }

    /// Ages a slice of the learnt addresses.
    pub fn check_addresses(
        &mut self,
        neighbours: &mut Neighbours,
        roster: &Roster,
        sender: &Sender,
        cx: &mut Context,
        now: Instant,
    ) {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice)
            && let Some(key) = self.addresses.next(|range| neighbours.first_learnt_in(range))
        {
            let Some(learnt) = neighbours.learnt(key) else { continue };
            let age = now - learnt.confirmed;
            if age >= EXPIRY {
                neighbours.delete(learnt.address, &mut cx.outbox, now);
            } else if age >= FRESH
                && roster.member(learnt.endpoint).is_some_and(|member| now - member.heard < FRESH)
            {
                // Its peer has more addresses than an answer holds.
                sender.ask(learnt.endpoint, Purpose::Direct, Some(learnt.address), cx, now);
            }
        }
    }

    /// The next peer of the call. If it was a member that has stopped answering, it no longer is.
    pub fn next_peer(
        &mut self,
        peers: &Peers,
        roster: &mut Roster,
        now: Instant,
    ) -> Option<PeerId> {
        let id = self.peers.next(|range| peers.first_in(range))?;
        let endpoint = peers.get(id)?.endpoint;
        if roster.member(endpoint).is_some_and(|member| now - member.heard >= EXPIRY) {
            roster.forget_member(endpoint);
        }
        Some(id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([
            self.next_call,
            self.seeds.deadline(),
            self.peers.deadline(),
            self.addresses.deadline(),
        ])
    }
}
