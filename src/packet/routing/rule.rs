//! One rule of the kernel's routing policy, as `ip rule` lists it.

use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::metadata::MetadataCondition;
use super::route::{Flow, MAIN_TABLE};

/// One routing rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// Whether it is for IPv6, and not for IPv4.
    pub is_ipv6: bool,
    /// Its priority, by which other rules jump to it.
    pub priority: u32,
    /// The conditions on a packet's headers.
    pub selector: Selector,
    /// The conditions on a packet's metadata.
    pub metadata: Vec<MetadataCondition>,
    /// Whether the rule has `not`, and so applies to the packets that do not match its conditions.
    pub is_inverted: bool,
    /// What the rule does with a packet.
    pub action: Action,
    /// The rule as `ip rule` prints it, for messages.
    pub text: String,
}

/// What a rule does with a packet that it applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    /// Nothing.
    #[default]
    Nop,
    /// Look for a route in a table. If there is none, continue with the next rule.
    Lookup(Lookup),
    /// Continue at the first rule with this priority, if there is one.
    Goto(u32),
    /// Discard the packet.
    Reject,
}

/// A table, and the results from it that a rule ignores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lookup {
    /// The table's number.
    pub table: u32,
    /// A route is ignored unless its prefix is longer than this.
    pub suppress_length: Option<u32>,
    /// Whether routes through the link are ignored, because of its device group.
    pub suppresses_link: bool,
    /// Whether routes through other devices may be ignored, because of their device groups.
    pub may_suppress_others: bool,
}

/// Conditions on a packet's headers. The default selects every packet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the selectors of `ip rule`")]
pub struct Selector {
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub tos: u8,
    /// The bits of the packet's field that are compared with `tos`.
    pub tos_mask: u8,
    pub protocol: Option<u8>,
    pub source_ports: Option<Ports>,
    pub destination_ports: Option<Ports>,
}

/// A range of ports, or one port with a mask.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ports {
    /// The range.
    pub range: RangeInclusive<u16>,
    /// If there is a mask, these bits are compared with the start of the range.
    pub mask: Option<u16>,
}

impl Rule {
    /// The rule that looks every packet up in the main table.
    pub fn main(is_ipv6: bool) -> Self {
        let action = Action::Lookup(Lookup { table: MAIN_TABLE, ..Lookup::default() });
        let text = "32766: from all lookup main".into();
        Self { is_ipv6, priority: 32766, action, text, ..Self::default() }
    }

    pub(super) fn table(&self) -> Option<u32> {
        if let Action::Lookup(lookup) = self.action { Some(lookup.table) } else { None }
    }
}

impl Ports {
    fn contains(&self, port: u16) -> bool {
        self.mask.map_or(self.range.contains(&port), |mask| (port ^ self.range.start()) & mask == 0)
    }
}

impl Selector {
    /// Whether a packet matches, or `None` if that depends on a field that is unknown.
    ///
    /// `is_rewritten` means that the headers may have changed since the kernel routed the packet.
    /// Only the destination address is then known.
    pub(super) fn selects(&self, flow: &Flow, is_rewritten: bool) -> Option<bool> {
        if self.to.is_some_and(|to| !to.contains(&flow.destination)) {
            return Some(false);
        }
        let ports = flow.ports;
        // The outer option is `None` where there is no condition.
        let answers = [
            self.from.map(|from| Some(from.contains(&flow.source))),
            (self.tos_mask != 0).then_some(Some(flow.tos & self.tos_mask == self.tos)),
            self.protocol.map(|wanted| flow.protocol.map(|protocol| protocol == wanted)),
            self.source_ports.as_ref().map(|it| ports.map(|(port, _)| it.contains(port))),
            self.destination_ports.as_ref().map(|it| ports.map(|(_, port)| it.contains(port))),
        ];
        let mut result = Some(true);
        for answer in answers.into_iter().flatten() {
            match answer.filter(|_| !is_rewritten) {
                Some(false) => return Some(false),
                Some(true) => {}
                None => result = None,
            }
        }
        result
    }
}
