//! Policy routing: the kernel's rules and tables for one address family.
//!
//! A rule can depend on things that the packet does not show, so the rules may have several
//! possible results for one packet. But the kernel has already routed the packet into the link,
//! which excludes every result that leads elsewhere. The packet can be sent if the remaining
//! results agree on the gateway.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::slice;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::metadata::{CaseSet, Cases, MetadataCondition};
use super::prefixes::PrefixMap;
use super::route::{Flow, Route, RouteTarget};
use super::rule::{Action, Lookup, Rule};

/// The most targets of `goto` rules that may be pending for one packet.
const MAX_JUMPS: usize = 32;
/// The bits of the type of service that the kernel compares with that of an IPv4 route.
const ROUTE_TOS_MASK: u8 = 0x1c;

/// The positions of two rules that may lead a packet to different gateways. Both may be the same
/// rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict(pub usize, pub usize);

/// What is assumed about the way in which the kernel routed a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Assumption {
    /// The kernel saw the headers that the packet has now.
    Unchanged,
    /// The socket is bound to the link, so the kernel skipped the routes through other devices.
    Bound,
    /// The headers were changed after routing, as source NAT does.
    Rewritten,
}

/// The target of a route through the link that a packet may have taken, and the position of the
/// rule that led to it.
type Outcome<'a> = Option<(&'a RouteTarget, usize)>;

/// A rule, prepared for evaluation.
#[derive(Debug, PartialEq, Eq)]
struct CompiledRule {
    rule: Rule,
    /// The cases in which the rule's metadata conditions may match, and those in which they may
    /// fail.
    may_match: CaseSet,
    may_fail: CaseSet,
    /// For a `goto`, the position of the rule that it jumps to.
    target: Option<usize>,
}

/// The rules of one family, and the tables that they name.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Policy {
    rules: Vec<CompiledRule>,
    /// The routes of each prefix are in the order in which the kernel tries them.
    tables: FxHashMap<u32, PrefixMap<Vec<Route>>>,
    all_cases: CaseSet,
    /// The cases in which an `oif` rule finds the socket bound to a device.
    bound_cases: CaseSet,
}

impl Policy {
    /// The rules must be in the kernel's order. Of two equal routes, the first is preferred.
    pub(super) fn new(rules: &[&Rule], mut routes: Vec<Route>) -> Self {
        let conditions = || rules.iter().flat_map(|rule| &rule.metadata);
        let cases = Cases::new(conditions());
        let position_of = |priority| {
            let position = rules.partition_point(|rule| rule.priority < priority);
            rules.get(position).is_some_and(|rule| rule.priority == priority).then_some(position)
        };
        let compiled = rules.iter().map(|&rule| CompiledRule {
            rule: rule.clone(),
            may_match: cases.may_match(&rule.metadata),
            may_fail: cases.may_fail(&rule.metadata),
            target: if let Action::Goto(to) = rule.action { position_of(to) } else { None },
        });
        let bindings = conditions().filter(|it| matches!(it, MetadataCondition::Oif(_)));
        let bound_cases = bindings.fold(0, |set, it| set | cases.may_match(slice::from_ref(it)));

        let named = rules.iter().filter_map(|rule| rule.table());
        let mut tables: FxHashMap<u32, PrefixMap<Vec<Route>>> =
            named.map(|table| (table, PrefixMap::default())).collect();
        routes.sort_by_key(|route| {
            let scope = route.scope();
            (Reverse((scope.source.map(|it| it.prefix_len()), scope.tos)), route.metric)
        });
        for route in routes {
            if let Some(table) = tables.get_mut(&route.scope().table)
                && let Some(candidates) =
                    table.get_or_insert(route.prefix, || Vec::with_capacity(1))
            {
                candidates.push(route);
            }
        }
        Self { rules: compiled.collect(), tables, all_cases: cases.all(), bound_cases }
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|compiled| &compiled.rule)
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.tables.values().flat_map(PrefixMap::values).flatten()
    }

    /// The route by which a packet came into the link, or `None` if no route can have led it there.
    pub(super) fn find(&self, flow: &Flow) -> Result<Option<&RouteTarget>, Conflict> {
        if let Some(way) = self.find_unchanged(flow)? {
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
        self.walk(&Flow { source, ..*flow }, self.all_cases, Assumption::Unchanged, &mut outcome)?;
        if outcome.is_none() {
            self.walk(flow, self.all_cases, Assumption::Rewritten, &mut outcome)?;
        }
        Ok(outcome.map(|(way, _)| way))
    }

    /// Like [`Self::find`], but assumes that the kernel routed the packet by the headers that it
    /// has now.
    pub(super) fn find_unchanged(&self, flow: &Flow) -> Result<Option<&RouteTarget>, Conflict> {
        let mut outcome = None;
        self.walk(flow, self.all_cases, Assumption::Unchanged, &mut outcome)?;
        self.walk(flow, self.bound_cases, Assumption::Bound, &mut outcome)?;
        Ok(outcome.map(|(way, _)| way))
    }

    /// Evaluates the rules for a packet in each of these cases. Fails unless all routes through the
    /// link that the packet can reach agree with each other, and with `outcome` if that is already
    /// set.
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
        for (position, compiled) in self.rules.iter().enumerate() {
            if let Some(arrival) = jumps.iter().position(|&(target, _)| target == position) {
                cases |= jumps.swap_remove(arrival).1;
            }
            if cases == 0 && jumps.is_empty() {
                break;
            }
            let (applies, passes) = compiled.divide(cases, flow, assumption);
            if applies == 0 {
                continue;
            }
            match (compiled.rule.action, compiled.target) {
                (Action::Nop, _) | (Action::Goto(_), None) => continue,
                (Action::Reject, _) => {}
                (Action::Goto(_), Some(target)) => {
                    if let Some((_, waiting)) = jumps.iter_mut().find(|(it, _)| *it == target) {
                        *waiting |= applies;
                    } else {
                        jumps
                            .try_push((target, applies))
                            .map_err(|_| Conflict(position, position))?;
                    }
                    if passes != 0 {
                        uncertain_jump = Some(position);
                    }
                }
                (Action::Lookup(lookup), _) => {
                    let Some(way) = self.look_up(lookup, flow, assumption) else { continue };
                    if matches!(way, RouteTarget::Hops(_)) {
                        let reason = uncertain_jump.filter(|_| passes == 0).unwrap_or(position);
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
    fn look_up(&self, lookup: Lookup, flow: &Flow, assumption: Assumption) -> Option<&RouteTarget> {
        let fits = |route: &&Route| {
            let scope = route.scope();
            scope.source.is_none_or(|source| source.contains(&flow.source))
                && (scope.tos == 0 || scope.tos == flow.tos & ROUTE_TOS_MASK)
                && !(assumption == Assumption::Bound && route.way == RouteTarget::Elsewhere)
        };
        let route =
            self.tables.get(&lookup.table)?.matches(flow.destination).find_map(|candidates| {
                // Where a prefix other than the default has source-specific routes, the kernel does
                // not try its other routes.
                let is_specific = |route: &Route| route.scope().source.is_some();
                let only_specific = candidates
                    .first()
                    .is_some_and(|it| is_specific(it) && it.prefix.prefix_len() > 0);
                candidates.iter().filter(|route| !only_specific || is_specific(route)).find(fits)
            })?;
        let is_too_short =
            lookup.suppress_length.is_some_and(|it| u32::from(route.prefix.prefix_len()) <= it);
        let is_ignored = match route.way {
            RouteTarget::Throw => true,
            RouteTarget::Reject => false,
            RouteTarget::Hops(_) | RouteTarget::Broadcast => is_too_short || lookup.suppresses_link,
            RouteTarget::Local | RouteTarget::Elsewhere => {
                is_too_short || lookup.may_suppress_others
            }
        };
        (!is_ignored).then_some(&route.way)
    }
}

impl CompiledRule {
    /// Splits `cases` into those in which the rule may apply to a packet, and those in which it may
    /// be skipped. A case can be in both.
    fn divide(&self, cases: CaseSet, flow: &Flow, assumption: Assumption) -> (CaseSet, CaseSet) {
        let is_selected = self.rule.selector.selects(flow, assumption == Assumption::Rewritten);
        let (matches, fails) = match is_selected {
            Some(true) => (cases & self.may_match, cases & self.may_fail),
            Some(false) => (0, cases),
            None => (cases & self.may_match, cases),
        };
        if self.rule.is_inverted { (fails, matches) } else { (matches, fails) }
    }
}
