//! Address resolution: the questions for an address that a packet waits for.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::roll_call::RollCall;
use super::roster::{Reach, Roster};
use super::sender::{Sender, is_enabled};
use crate::control::context::Context;
use crate::control::sweep::Sweep;
use crate::util::deadlines::{Deadlines, earliest};
use crate::util::throttle::Throttle;
use crate::wire::Purpose;
use crate::worker::Order;

/// An address is asked for this often, a second apart.
const TRIES: u8 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// With nobody to ask, a packet waits this long, as its route may be on the way from the kernel.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Resolver {
    tries_left: BTreeMap<IpAddr, u8>,
    next_try: Deadlines<IpAddr>,
    /// The address for which the peers that multicast does not reach are being asked, one by one.
    current: Option<IpAddr>,
    unicast: Sweep<Reach>,
    questions: Throttle<2048, 1>,
    seed_calls: Throttle<1, 1000>,
}

impl Resolver {
    /// The addresses that are being asked for.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.tries_left.keys().copied()
    }

    /// Starts to ask for an address. False if that has begun already.
    pub fn start(&mut self, address: IpAddr, cx: &Context, now: Instant) -> bool {
        if self.tries_left.contains_key(&address) {
            return false;
        }
        let (tries, at) = if is_enabled(cx) { (TRIES, now) } else { (0, now + GRACE) };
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

    /// Does a slice of the tries that are due, and gives up on the addresses that have none left.
    pub fn advance(
        &mut self,
        roll_call: &mut RollCall,
        roster: &Roster,
        sender: &Sender,
        cx: &mut Context,
        now: Instant,
    ) {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice) {
            if let Some(peer) = self.unicast.next(|range| roster.first_needing_unicast(range, now))
            {
                if is_enabled(cx) && self.questions.allows(now) {
                    sender.ask(peer.endpoint(), Purpose::Direct, self.current, cx, now);
                } else {
                    self.unicast.stop();
                }
                continue;
            }
            let Some(address) = self.next_try.pop_due(now) else { return };
            if !self.take_try(address, cx, now) {
                self.stop(address);
                cx.outbox.order_all(|| Order::Unresolvable(address));
                continue;
            }
            if self.seed_calls.allows(now) {
                roll_call.call_seeds(now);
            }
            if self.questions.allows(now) {
                sender.ask_group(Some(address), cx, now);
                self.current = Some(address);
                self.unicast.start(now);
            }
        }
    }

    /// Uses up one of an address's tries, if it has one left and there is anybody to ask.
    fn take_try(&mut self, address: IpAddr, cx: &Context, now: Instant) -> bool {
        match self.tries_left.get_mut(&address) {
            Some(left) if *left > 0 && is_enabled(cx) => {
                *left -= 1;
                self.next_try.set(address, now + RETRY);
                true
            }
            _ => false,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.next_try.next(), self.unicast.deadline()])
    }
}
