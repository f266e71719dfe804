//! Listing the kernel's routing rules, as they apply to the packets of one link.

use std::collections::BTreeMap;
use std::io;

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NlasIterator, Parseable};
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::rule::{
    RuleAction, RuleAttribute, RuleFlags, RuleHeader, RuleMessage, RulePortRange,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use crate::netdev::{LinkInfo, Netlink};
use crate::packet::routing::{Action, Lookup, MetadataCondition, Ports, Rule};

/// The attributes `FRA_*` that the netlink crate does not know.
const PAD: u16 = 18;
const DSCP: u16 = 25;
const FLOW_LABEL: u16 = 26;
const FLOW_LABEL_MASK: u16 = 27;
const SOURCE_PORT_MASK: u16 = 28;
const DESTINATION_PORT_MASK: u16 = 29;
const DSCP_MASK: u16 = 30;
/// The bits that the selector `tos` compares in IPv4. In IPv6 it compares the whole DSCP.
const IPV4_TOS_BITS: u8 = 0x1c;
const DSCP_BITS: u8 = 0xfc;

/// The rules of both families, in the kernel's order.
pub(super) struct RuleList {
    pub rules: Vec<Rule>,
    /// Whether a change to any device can change what they mean.
    pub depends_on_devices: bool,
}

/// The properties of devices that a rule can match on.
#[derive(Default)]
struct Devices {
    link_name: String,
    link_group: u32,
    /// The table of each VRF, by its name.
    vrfs: BTreeMap<String, u32>,
}

/// A rule as the kernel lists it.
struct KernelRule {
    header: RuleHeader,
    attributes: Vec<RuleAttribute>,
    /// The attributes that the netlink crate cannot parse, by type.
    unknown: BTreeMap<u16, Vec<u8>>,
}

/// Lists the rules for the device with this index.
pub(super) fn dump_rules(netlink: &Netlink, index: u32) -> io::Result<RuleList> {
    let (mut listed, mut rules) = (Vec::new(), Vec::new());
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = RuleMessage::default();
        request.header.family = family;
        let each = |payload: &[u8]| listed.extend(KernelRule::parse(payload));
        match netlink.dump(RouteNetlinkMessage::GetRule(request), each) {
            // This kernel has no policy routing for the family.
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EOPNOTSUPP)) =>
            {
                rules.push(Rule::main(family == AddressFamily::Inet6));
            }
            other => other.map(drop)?,
        }
    }
    let depends_on_devices = listed.iter().any(KernelRule::depends_on_devices);
    let devices =
        if depends_on_devices { Devices::dump(netlink, index)? } else { Devices::default() };
    rules.extend(listed.iter().flat_map(|rule| rule.translate(&devices)));
    Ok(RuleList { rules, depends_on_devices })
}

impl Devices {
    fn dump(netlink: &Netlink, index: u32) -> io::Result<Self> {
        let link = netlink.link(index)?.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        let mut vrfs = BTreeMap::new();
        netlink.dump(RouteNetlinkMessage::GetLink(LinkMessage::default()), |payload| {
            if let Ok(LinkInfo { name, vrf_table: Some(table), .. }) = LinkInfo::parse(payload) {
                vrfs.insert(name, table);
            }
        })?;
        Ok(Self { link_name: link.name, link_group: link.group, vrfs })
    }
}

impl KernelRule {
    fn parse(payload: &[u8]) -> Option<Self> {
        let header = RuleHeader::parse(payload).ok()?;
        let (mut attributes, mut unknown) = (Vec::new(), BTreeMap::new());
        for raw in NlasIterator::new(payload.get(header.buffer_len()..)?).map_while(Result::ok) {
            match RuleAttribute::parse(&raw) {
                Ok(RuleAttribute::Other(_)) | Err(_) => {
                    unknown.insert(raw.kind(), raw.value().to_vec());
                }
                Ok(attribute) => attributes.push(attribute),
            }
        }
        Some(Self { header, attributes, unknown })
    }

    fn depends_on_devices(&self) -> bool {
        self.attributes.iter().any(|attribute| {
            matches!(
                attribute,
                RuleAttribute::Iifname(_) | RuleAttribute::Oifname(_) | RuleAttribute::L3MDev(true)
            ) || matches!(attribute, RuleAttribute::SuppressIfGroup(group) if *group != u32::MAX)
        })
    }

    /// Converts the rule to the form that the lookup uses. An `l3mdev` rule becomes one rule for
    /// each VRF.
    fn translate(&self, devices: &Devices) -> Vec<Rule> {
        let is_ipv6 = self.header.family == AddressFamily::Inet6;
        let is_inverted = self.header.flags.contains(RuleFlags::Invert);
        let (mut rule, mut words) = (Rule { is_ipv6, is_inverted, ..Rule::default() }, Vec::new());
        self.read_selector(&mut rule, &mut words);
        let can_match = self.read_metadata_conditions(devices, &mut rule, &mut words);
        self.read_action(devices, &mut rule, &mut words);
        let from = rule.selector.from.map_or("all".into(), prefix_text);
        let not = if is_inverted { "not " } else { "" };
        rule.text = format!("{}: {not}from {from} {}", rule.priority, words.join(" "));

        // A rule that never applies can still be the target of a jump.
        let nop = Rule { is_ipv6, priority: rule.priority, ..Rule::default() };
        if !can_match {
            let action = if is_inverted { rule.action } else { Action::Nop };
            return vec![Rule { action, text: rule.text, ..nop }];
        }
        if !self.attributes.contains(&RuleAttribute::L3MDev(true)) {
            return vec![rule];
        }
        if is_inverted {
            rule.metadata.push(MetadataCondition::Other("l3mdev".into()));
            return vec![rule];
        }
        let for_vrf = |&table: &u32| {
            let mut rule = rule.clone();
            rule.metadata.push(MetadataCondition::Vrf(table));
            if let Action::Lookup(lookup) = &mut rule.action {
                lookup.table = table;
            }
            rule
        };
        devices.vrfs.values().map(for_vrf).chain([nop]).collect()
    }

    /// Reads the conditions on a packet's headers.
    fn read_selector(&self, rule: &mut Rule, words: &mut Vec<String>) {
        let (header, selector) = (&self.header, &mut rule.selector);
        let mut ports = |name, &RulePortRange { start, end }: &RulePortRange, mask| {
            let mask = self.value(mask).map(u16::from_ne_bytes).filter(|&it| it != 0);
            words.push(match mask {
                Some(mask) if mask != u16::MAX => format!("{name} {start:#x}/{mask:#x}"),
                _ if start == end => format!("{name} {start}"),
                _ => format!("{name} {start}-{end}"),
            });
            Some(Ports { range: start..=end, mask })
        };
        for attribute in &self.attributes {
            match attribute {
                RuleAttribute::Source(it) => selector.from = IpNet::new(*it, header.src_len).ok(),
                RuleAttribute::Destination(it) => {
                    selector.to = IpNet::new(*it, header.dst_len).ok();
                }
                RuleAttribute::IpProtocol(it) => selector.protocol = Some((*it).into()),
                RuleAttribute::SourcePortRange(it) => {
                    selector.source_ports = ports("sport", it, SOURCE_PORT_MASK);
                }
                RuleAttribute::DestinationPortRange(it) => {
                    selector.destination_ports = ports("dport", it, DESTINATION_PORT_MASK);
                }
                _ => {}
            }
        }
        words.splice(..0, selector.to.map(|to| format!("to {}", prefix_text(to))));
        words.extend(selector.protocol.map(|protocol| format!("ipproto {protocol}")));
        if let Some([dscp]) = self.value(DSCP) {
            selector.tos = dscp << 2;
            selector.tos_mask = self.value(DSCP_MASK).map_or(DSCP_BITS, |[mask]| mask << 2);
            words.push(format!("dscp {dscp}"));
        } else if header.tos != 0 {
            selector.tos = header.tos;
            selector.tos_mask = if rule.is_ipv6 { DSCP_BITS } else { IPV4_TOS_BITS };
            words.push(format!("tos {:#04x}", header.tos));
        }
    }

    /// Reads the conditions on a packet's metadata. Returns false if no packet in the link can
    /// match them.
    fn read_metadata_conditions(
        &self,
        devices: &Devices,
        rule: &mut Rule,
        words: &mut Vec<String>,
    ) -> bool {
        let detached = RuleFlags::IifDetached | RuleFlags::OifDetached;
        let mut can_match = !self.header.flags.intersects(detached);
        let mut add = |text: String, condition: Option<MetadataCondition>| {
            rule.metadata.push(condition.unwrap_or_else(|| MetadataCondition::Other(text.clone())));
            words.push(text);
        };
        // A rule that names a VRF also selects the VRF's ports, so it does not exclude their rules.
        let is_plain = |name: &String| !devices.vrfs.contains_key(name);
        let (mut value, mut mask) = (0, 0);
        for attribute in &self.attributes {
            match attribute {
                RuleAttribute::FwMark(it) => value = *it,
                RuleAttribute::FwMask(it) => mask = *it,
                RuleAttribute::UidRange(it) => {
                    let text = format!("uidrange {}-{}", it.start, it.end);
                    add(text, Some(MetadataCondition::Uid(it.start..=it.end)));
                }
                RuleAttribute::Iifname(name) => {
                    add(
                        format!("iif {name}"),
                        is_plain(name).then(|| MetadataCondition::Iif(name.clone())),
                    );
                }
                RuleAttribute::Oifname(name) => {
                    // An IPv4 packet from a socket that is bound to another device cannot be routed
                    // into the link. IPv6 may treat the device as only a preference.
                    can_match &= rule.is_ipv6 || *name == devices.link_name || !is_plain(name);
                    add(
                        format!("oif {name}"),
                        is_plain(name).then(|| MetadataCondition::Oif(name.clone())),
                    );
                }
                RuleAttribute::TunId(id) => add(format!("tun_id {id}"), None),
                _ => {}
            }
        }
        if mask != 0 {
            let suffix = if mask == u32::MAX { String::new() } else { format!("/{mask:#x}") };
            add(
                format!("fwmark {value:#x}{suffix}"),
                Some(MetadataCondition::Mark { value, mask }),
            );
        }
        for (&kind, bytes) in &self.unknown {
            match kind {
                PAD
                | DSCP
                | DSCP_MASK
                | SOURCE_PORT_MASK
                | DESTINATION_PORT_MASK
                | FLOW_LABEL_MASK => {}
                // The kernel gives most packets their flow label only after it has routed them.
                FLOW_LABEL => {
                    let [label, mask] = [FLOW_LABEL, FLOW_LABEL_MASK]
                        .map(|kind| self.value(kind).map_or(0, u32::from_be_bytes));
                    add(format!("flowlabel {label:#x}/{mask:#x}"), None);
                }
                // A newer kernel may have more selectors. Whether a packet matches one is unknown.
                _ => add(format!("selector {kind} {bytes:02x?}"), None),
            }
        }
        can_match
    }

    fn read_action(&self, devices: &Devices, rule: &mut Rule, words: &mut Vec<String>) {
        let mut lookup = Lookup { table: self.header.table.into(), ..Lookup::default() };
        let (mut target, mut suppressions) = (0, Vec::new());
        for attribute in &self.attributes {
            match *attribute {
                RuleAttribute::Priority(priority) => rule.priority = priority,
                RuleAttribute::Table(table) => lookup.table = table,
                RuleAttribute::Goto(priority) => target = priority,
                // The kernel lists -1 for a rule that suppresses nothing.
                RuleAttribute::SuppressPrefixLen(length) if length.cast_signed() >= 0 => {
                    lookup.suppress_length = Some(length);
                    suppressions.push(format!("suppress_prefixlength {length}"));
                }
                RuleAttribute::SuppressIfGroup(group) if group != u32::MAX => {
                    lookup.suppresses_link = group == devices.link_group;
                    lookup.may_suppress_others = true;
                    suppressions.push(format!("suppress_ifgroup {group}"));
                }
                _ => {}
            }
        }
        let (action, text) = match self.header.action {
            RuleAction::ToTable => (Action::Lookup(lookup), lookup_text(lookup.table)),
            RuleAction::Goto => (Action::Goto(target), format!("goto {target}")),
            RuleAction::Nop => (Action::Nop, "nop".into()),
            RuleAction::Unreachable => (Action::Reject, "unreachable".into()),
            RuleAction::Prohibit => (Action::Reject, "prohibit".into()),
            _ => (Action::Reject, "blackhole".into()),
        };
        rule.action = action;
        words.push(text);
        words.append(&mut suppressions);
    }

    /// The value of an attribute that the netlink crate does not know.
    fn value<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        self.unknown.get(&kind)?.as_slice().try_into().ok()
    }
}

fn prefix_text(net: IpNet) -> String {
    if net.prefix_len() == net.max_prefix_len() { net.addr().to_string() } else { net.to_string() }
}

fn lookup_text(table: u32) -> String {
    match table {
        0 => "lookup [l3mdev-table]".into(),
        253 => "lookup default".into(),
        254 => "lookup main".into(),
        255 => "lookup local".into(),
        _ => format!("lookup {table}"),
    }
}
