//! A network device, as netlink describes it.

use std::io;

use netlink_packet_core::{Emitable, Nla, NlasIterator, ParseableParametrized};
use netlink_packet_route::link::{
    self, InfoBond, InfoData, InfoKind, InfoTun, InfoVrf, LinkAttribute, LinkFlags, LinkHeader,
    Prop, Stats64,
};

use crate::netdev::TunKind;
use crate::packet::{MacAddress, Mode};

/// The attributes of a network device.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "they are netlink's attributes")]
pub struct LinkInfo {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    pub flags: LinkFlags,
    pub mtu: u32,
    /// The MAC address, if it is an Ethernet device.
    pub mac: Option<MacAddress>,
    pub qdisc: String,
    pub operstate: u8,
    pub mode: u8,
    pub group: u32,
    pub txqlen: u32,
    pub stats: Stats64,
    /// For a VLAN, macvlan or ipvlan, the device under it, if that is in the same namespace.
    pub lower: Option<u32>,
    /// For a TUN or TAP device, the flags with which it was created.
    pub tun: Option<TunKind>,
    /// The index of the bridge, if the device is a bridge port.
    pub bridge: Option<u32>,
    /// The kind of virtual device, such as `veth`. A physical device has none.
    pub kind: Option<InfoKind>,
    pub is_bond: bool,
    /// For a bond that uses one port at a time, the index of the active port.
    pub active_port: Option<u32>,
    /// For a VRF, its routing table.
    pub vrf_table: Option<u32>,
}

impl LinkInfo {
    /// Whether it is administratively up.
    pub fn is_up(&self) -> bool {
        self.flags.contains(LinkFlags::Up)
    }

    /// Whether it is up and has carrier.
    pub fn has_carrier(&self) -> bool {
        self.flags.contains(LinkFlags::LowerUp)
    }

    pub(in crate::netdev) fn parse(payload: &[u8]) -> io::Result<Self> {
        let header = LinkHeader::parse(payload).map_err(io::Error::other)?;
        let mut info = Self { index: header.index, flags: header.flags, ..Self::default() };
        let attributes = NlasIterator::new(payload.get(header.buffer_len()..).unwrap_or_default());
        let (mut is_stacked, mut is_lower_here, mut is_bridged) = (false, true, false);
        // Each attribute is parsed separately, so that an unknown attribute from a newer kernel
        // does not hide the others.
        for attribute in attributes.map_while(Result::ok) {
            match LinkAttribute::parse_with_param(&attribute, header.interface_family) {
                Ok(LinkAttribute::IfName(name)) => info.name = name,
                Ok(LinkAttribute::PropList(properties)) => {
                    info.alternative_names = properties.into_iter().filter_map(name_in).collect();
                }
                Ok(LinkAttribute::Mtu(mtu)) => info.mtu = mtu,
                Ok(LinkAttribute::Address(bytes)) => {
                    info.mac = bytes.try_into().ok().map(MacAddress);
                }
                Ok(LinkAttribute::Qdisc(qdisc)) => info.qdisc = qdisc,
                Ok(LinkAttribute::OperState(state)) => info.operstate = state.into(),
                Ok(LinkAttribute::Mode(mode)) => info.mode = mode.into(),
                Ok(LinkAttribute::Group(group)) => info.group = group,
                Ok(LinkAttribute::TxQueueLen(length)) => info.txqlen = length,
                Ok(LinkAttribute::Stats64(stats)) => info.stats = stats,
                Ok(LinkAttribute::Link(index)) => info.lower = Some(index),
                Ok(LinkAttribute::Controller(index)) => info.bridge = Some(index),
                Ok(LinkAttribute::LinkNetNsId(_)) => is_lower_here = false,
                Ok(LinkAttribute::LinkInfo(details)) => {
                    let is = |kind| details.contains(&link::LinkInfo::Kind(kind));
                    is_stacked =
                        is(InfoKind::Vlan) || is(InfoKind::MacVlan) || is(InfoKind::IpVlan);
                    is_bridged =
                        details.contains(&link::LinkInfo::PortKind(link::InfoPortKind::Bridge));
                    info.is_bond = is(InfoKind::Bond);
                    info.kind = details.iter().find_map(|detail| match detail {
                        link::LinkInfo::Kind(kind) => Some(kind.clone()),
                        _ => None,
                    });
                    info.tun = details.iter().find_map(tun_kind);
                    info.active_port = details.iter().find_map(active_port);
                    info.vrf_table = details.iter().find_map(vrf_table);
                }
                // A name need not be UTF-8.
                Err(_) if attribute.kind() == libc::IFLA_IFNAME => {
                    info.name = String::from_utf8_lossy(attribute.value()).replace('\0', "");
                }
                _ => {}
            }
        }
        // Both attributes have other uses too. For example, a veth names its peer in `IFLA_LINK`.
        info.lower = info.lower.filter(|_| is_stacked && is_lower_here);
        info.bridge = info.bridge.filter(|_| is_bridged);
        Ok(info)
    }
}

fn name_in(property: Prop) -> Option<String> {
    if let Prop::AltIfName(name) = property { Some(name) } else { None }
}

fn tun_kind(detail: &link::LinkInfo) -> Option<TunKind> {
    // The attributes `IFLA_TUN_*`. The first three are one byte long. The last two are four bytes
    // long, and only a multi-queue device has them.
    const TYPE: u16 = 3;
    const VNET_HDR: u16 = 5;
    const MULTI_QUEUE: u16 = 7;
    const NUM_QUEUES: u16 = 8;
    const NUM_DISABLED_QUEUES: u16 = 9;
    let link::LinkInfo::Data(InfoData::Tun(attributes)) = detail else { return None };
    let byte = |kind| {
        let is_it = |it: &&InfoTun| (it.kind(), it.value_len()) == (kind, 1);
        let mut value = [0];
        attributes.iter().find(is_it)?.emit_value(&mut value);
        Some(i32::from(value[0]))
    };
    let count = |kind| {
        let mut value = [0; 4];
        if let Some(found) = attributes.iter().find(|it| (it.kind(), it.value_len()) == (kind, 4)) {
            found.emit_value(&mut value);
        }
        u32::from_ne_bytes(value)
    };
    let mode = if byte(TYPE)? == libc::IFF_TAP { Mode::Ethernet } else { Mode::Ip };
    Some(TunKind {
        mode,
        is_multi_queue: byte(MULTI_QUEUE)? != 0,
        has_header: byte(VNET_HDR)? != 0,
        descriptors: count(NUM_QUEUES).saturating_add(count(NUM_DISABLED_QUEUES)),
    })
}

fn active_port(detail: &link::LinkInfo) -> Option<u32> {
    let link::LinkInfo::Data(InfoData::Bond(bond)) = detail else { return None };
    bond.iter()
        .find_map(|it| if let InfoBond::ActivePort(index) = it { Some(*index) } else { None })
}

fn vrf_table(detail: &link::LinkInfo) -> Option<u32> {
    let link::LinkInfo::Data(InfoData::Vrf(attributes)) = detail else { return None };
    if let [InfoVrf::TableId(table), ..] = attributes.as_slice() { Some(*table) } else { None }
}
