//! Policy routing: the kernel's rules and tables for one address family.
//!
//! The kernel has already routed the packet into the link. So of all the results that the rules can
//! have for it, only those through the link are possible, and it can be sent if they agree.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::slice;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::hidden::{CaseSet, Cases, Hidden};
use super::prefixes::Prefixes;
use super::route::{Flow, Route, Way};
use super::rule::{Action, Lookup, Rule};

/// The most targets of `goto` rules that may be pending for one packet.
const MAX_JUMPS: usize = 32;
/// The bits of the type of service that the kernel compares with that of an IPv4 route.
const ROUTE_TOS_MASK: u8 = 0x1c;

/// Two rules that lead a packet to different gateways, by their places in the list. They may be the
/// same rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict(pub usize, pub usize);

/// What is assumed about the way in which the kernel routed a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Assumption {
    /// The kernel saw the headers that the packet has now.
    AsShown,
    /// The socket is bound to the link, so the kernel skipped the routes through other devices.
    Bound,
    /// The headers were changed after routing, as source NAT does.
    Rewritten,
}

/// A route through the link that a packet may have taken, and the rule that is the reason.
type Outcome<'a> = Option<(&'a Way, usize)>;

/// A rule, prepared for evaluation.
#[derive(Debug, PartialEq, Eq)]
struct Step {
    rule: Rule,
    /// The cases in which its hidden conditions may hold, and those in which they may fail.
    may_meet: CaseSet,
    may_fail: CaseSet,
    /// The place of the rule that it jumps to.
    target: Option<usize>,
}

/// The rules of one family, and the tables that they name.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Policy {
    steps: Vec<Step>,
    /// The routes of each prefix are in the order in which the kernel tries them.
    tables: FxHashMap<u32, Prefixes<Vec<Route>>>,
    all_cases: CaseSet,
    /// The cases in which an `oif` rule finds the socket bound to a device.
    bound_cases: CaseSet,
}

impl Policy {
    /// The rules must be in the kernel's order. Of two equal routes, the first is preferred.
    pub(super) fn new(rules: &[&Rule], mut routes: Vec<Route>) -> Self {
        let conditions = || rules.iter().flat_map(|rule| &rule.hidden);
        let cases = Cases::new(conditions());
        let place_of = |priority| {
            let place = rules.partition_point(|rule| rule.priority < priority);
            rules.get(place).is_some_and(|rule| rule.priority == priority).then_some(place)
        };
        let steps = rules.iter().map(|&rule| Step {
            rule: rule.clone(),
            may_meet: cases.may_meet(&rule.hidden),
            may_fail: cases.may_fail(&rule.hidden),
            target: if let Action::Goto(to) = rule.action { place_of(to) } else { None },
        });
        let bindings = conditions().filter(|it| matches!(it, Hidden::Oif(_)));
        let bound_cases = bindings.fold(0, |set, it| set | cases.may_meet(slice::from_ref(it)));

        let named = rules.iter().filter_map(|rule| rule.table());
        let mut tables: FxHashMap<u32, Prefixes<Vec<Route>>> =
            named.map(|table| (table, Prefixes::default())).collect();
        routes.sort_by_key(|route| {
            let scope = route.scope();
            (Reverse((scope.source.map(|it| it.prefix_len()), scope.tos)), route.metric)
        });
        for route in routes {
            if let Some(table) = tables.get_mut(&route.scope().table)
                && let Some(alike) = table.get_or_insert(route.prefix, || Vec::with_capacity(1))
            {
                alike.push(route);
            }
        }
        Self { steps: steps.collect(), tables, all_cases: cases.all(), bound_cases }
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.steps.iter().map(|step| &step.rule)
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.tables.values().flat_map(Prefixes::values).flatten()
    }

    /// The route by which a packet came into the link, or `None` if no route can have led it there.
    pub(super) fn find(&self, flow: &Flow) -> Result<Option<&Way>, Conflict> {
        if let Some(way) = self.find_as_shown(flow)? {
            return Ok(Some(way));
        }
        // By its headers, the packet should not be here. Either its socket is bound to the link, or
        // the socket had no address, and the kernel chose the source after it had found the route.
        let mut outcome = None;
        let source: IpAddr = match flow.source {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        self.walk(flow, self.all_cases, Assumption::Bound, &mut outcome)?;
        self.walk(&Flow { source, ..*flow }, self.all_cases, Assumption::AsShown, &mut outcome)?;
        if outcome.is_none() {
            self.walk(flow, self.all_cases, Assumption::Rewritten, &mut outcome)?;
        }
        Ok(outcome.map(|(way, _)| way))
    }

    /// The same, provided that the kernel routed the packet by the headers that it shows.
    pub(super) fn find_as_shown(&self, flow: &Flow) -> Result<Option<&Way>, Conflict> {
        let mut outcome = None;
        self.walk(flow, self.all_cases, Assumption::AsShown, &mut outcome)?;
        self.walk(flow, self.bound_cases, Assumption::Bound, &mut outcome)?;
        Ok(outcome.map(|(way, _)| way))
    }

    /// Takes a packet through the rules in each of these cases, and checks that all routes through
    /// the link that it can reach agree with `outcome`, or with each other.
    fn walk<'a>(
        &'a self,
        flow: &Flow,
        mut cases: CaseSet,
        assumption: Assumption,
        outcome: &mut Outcome<'a>,
    ) -> Result<(), Conflict> {
        // The kernel allows only forward jumps, so one pass is enough.
        let mut jumps = ArrayVec::<(usize, CaseSet), MAX_JUMPS>::new();
        let mut uncertain_jump = None;
        for (place, step) in self.steps.iter().enumerate() {
            if let Some(arrival) = jumps.iter().position(|&(target, _)| target == place) {
                cases |= jumps.swap_remove(arrival).1;
            }
            if cases == 0 && jumps.is_empty() {
                break;
            }
            let (applies, passes) = step.divide(cases, flow, assumption);
            if applies == 0 {
                continue;
            }
            match (step.rule.action, step.target) {
                (Action::Nop, _) | (Action::Goto(_), None) => continue,
                (Action::Reject, _) => {}
                (Action::Goto(_), Some(target)) => {
                    if let Some((_, waiting)) = jumps.iter_mut().find(|(it, _)| *it == target) {
                        *waiting |= applies;
                    } else {
                        jumps.try_push((target, applies)).map_err(|_| Conflict(place, place))?;
                    }
                    if passes != 0 {
                        uncertain_jump = Some(place);
                    }
                }
                (Action::Lookup(lookup), _) => {
                    let Some(way) = self.look_up(lookup, flow, assumption) else { continue };
                    if matches!(way, Way::Hops(_)) {
                        let reason = uncertain_jump.filter(|_| passes == 0).unwrap_or(place);
                        let (first, first_reason) = *outcome.get_or_insert((way, reason));
                        if !first.agrees_with(way, flow.destination) {
                            return Err(Conflict(first_reason, reason));
                        }
                    }
                }
            }
            cases = passes;
        }
        Ok(())
    }

    /// The result of a rule's lookup, or `None` if the kernel may go on to the next rule.
    fn look_up(&self, lookup: Lookup, flow: &Flow, assumption: Assumption) -> Option<&Way> {
        let fits = |route: &&Route| {
            let scope = route.scope();
            scope.source.is_none_or(|source| source.contains(&flow.source))
                && (scope.tos == 0 || scope.tos == flow.tos & ROUTE_TOS_MASK)
                && !(assumption == Assumption::Bound && route.way == Way::Elsewhere)
        };
        let route =
            self.tables.get(&lookup.table)?.matches(flow.destination).find_map(|alike| {
                // Where a prefix other than the default has source-specific routes, the kernel does not
                // try its other routes.
                let is_specific = |route: &Route| route.scope().source.is_some();
                let only_specific =
                    alike.first().is_some_and(|it| is_specific(it) && it.prefix.prefix_len() > 0);
                alike.iter().filter(|route| !only_specific || is_specific(route)).find(fits)
            })?;
        let is_too_short =
            lookup.suppress_length.is_some_and(|it| u32::from(route.prefix.prefix_len()) <= it);
        let is_ignored = match route.way {
            Way::Throw => true,
            Way::Reject => false,
            Way::Hops(_) | Way::Broadcast => is_too_short || lookup.suppresses_link,
            Way::Local | Way::Elsewhere => is_too_short || lookup.may_suppress_others,
        };
        (!is_ignored).then_some(&route.way)
    }
}

impl Step {
    /// The cases in which the rule may apply to a packet, and those in which it may not.
    fn divide(&self, cases: CaseSet, flow: &Flow, assumption: Assumption) -> (CaseSet, CaseSet) {
        let is_selected = self.rule.selector.selects(flow, assumption == Assumption::Rewritten);
        let (meets, fails) = match is_selected {
            Some(true) => (cases & self.may_meet, cases & self.may_fail),
            Some(false) => (0, cases),
            None => (cases & self.may_meet, cases),
        };
        if self.rule.is_inverted { (fails, meets) } else { (meets, fails) }
    }
}
