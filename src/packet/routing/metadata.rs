//! Rule conditions on a packet's metadata, such as its firewall mark, which a TUN device does not
//! pass on.
//!
//! The lookup has to consider both outcomes of each such condition, but the conditions of different
//! rules are not independent. For example, no packet matches both `fwmark 1` and `not fwmark 1`. So
//! all packets are divided into *cases*. Each case says which conditions are true, and the rules
//! are evaluated for all cases at once.

use std::ops::RangeInclusive;

/// A set of cases, with one bit for each.
pub(super) type CaseSet = u128;

/// A condition of a rule that cannot be checked by looking at the packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MetadataCondition {
    /// The packet's mark has this value in the bits of this mask.
    #[expect(missing_docs, reason = "the variant describes them")]
    Mark { value: u32, mask: u32 },
    /// The socket belongs to one of these users.
    Uid(RangeInclusive<u32>),
    /// The packet came in on this device.
    Iif(String),
    /// The socket is bound to this device.
    Oif(String),
    /// The packet is in the VRF that has this table.
    Vrf(u32),
    /// Any other condition, as `ip rule` prints it.
    Other(String),
}

impl MetadataCondition {
    /// Whether `other` holds for every packet for which this holds.
    fn implies(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Mark { value, mask }, Self::Mark { value: wanted, mask: tested }) => {
                tested & !mask == 0 && (value ^ wanted) & tested == 0
            }
            (Self::Uid(some), Self::Uid(all)) => {
                all.contains(some.start()) && all.contains(some.end())
            }
            _ => self == other,
        }
    }

    /// Whether no packet meets both conditions.
    fn excludes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Mark { value, mask }, Self::Mark { value: wanted, mask: tested }) => {
                (value ^ wanted) & mask & tested != 0
            }
            (Self::Uid(one), Self::Uid(two)) => one.end() < two.start() || two.end() < one.start(),
            (Self::Iif(_), Self::Iif(_))
            | (Self::Oif(_), Self::Oif(_))
            | (Self::Vrf(_), Self::Vrf(_)) => self != other,
            _ => false,
        }
    }

    /// Whether every packet meets one of the two conditions, as with the two values of one bit.
    fn complements(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Mark { mask, .. }, Self::Mark { mask: tested, .. })
            if mask == tested && mask.is_power_of_two() && self.excludes(other))
    }
}

/// What is known in one case: a list of conditions, each with whether it is true.
type Facts<'a> = Vec<(&'a MetadataCondition, bool)>;

/// Whether a condition is true, or `None` if the facts do not decide that.
fn decide(facts: &Facts<'_>, condition: &MetadataCondition) -> Option<bool> {
    facts.iter().find_map(|&(fact, holds)| match holds {
        true if fact.implies(condition) => Some(true),
        true if fact.excludes(condition) => Some(false),
        false if condition.implies(fact) => Some(false),
        false if condition.complements(fact) => Some(true),
        _ => None,
    })
}

/// Cases that together cover every packet.
pub(super) struct Cases<'a>(Vec<Facts<'a>>);

impl<'a> Cases<'a> {
    /// Divides all packets into cases by these conditions.
    ///
    /// Once a [`CaseSet`] has no bits left, the remaining conditions stay undecided. That can only
    /// add possible outcomes, so it never hides a conflict.
    pub(super) fn new(conditions: impl IntoIterator<Item = &'a MetadataCondition>) -> Self {
        let mut cases = vec![Facts::new()];
        for condition in conditions {
            let room = CaseSet::BITS as usize - cases.len();
            let open = cases.iter_mut().filter(|facts| decide(facts, condition).is_none());
            let mut added = Vec::new();
            for facts in open.take(room) {
                added.push([facts.as_slice(), &[(condition, true)]].concat());
                facts.push((condition, false));
            }
            cases.append(&mut added);
        }
        Self(cases)
    }

    pub(super) fn all(&self) -> CaseSet {
        self.select(|_| true)
    }

    /// The cases in which all of these conditions may hold.
    pub(super) fn may_match(&self, conditions: &[MetadataCondition]) -> CaseSet {
        self.select(|facts| conditions.iter().all(|it| decide(facts, it) != Some(false)))
    }

    /// The cases in which one of these conditions may fail.
    pub(super) fn may_fail(&self, conditions: &[MetadataCondition]) -> CaseSet {
        self.select(|facts| conditions.iter().any(|it| decide(facts, it) != Some(true)))
    }

    fn select(&self, is_selected: impl Fn(&Facts<'a>) -> bool) -> CaseSet {
        self.0.iter().fold(0, |set, facts| set << 1 | CaseSet::from(is_selected(facts)))
    }
}
