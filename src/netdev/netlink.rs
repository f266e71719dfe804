//! Reading and changing devices, addresses and routes over netlink.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use ipnet::IpNet;
use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL,
    NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, Nla, NlasIterator,
    Parseable, ParseableParametrized,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    self, InfoBond, InfoData, InfoKind, InfoTun, LinkAttribute, LinkFlags, LinkHeader, LinkMessage,
    Prop, State, Stats64,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use super::TunKind;
use crate::packet::{MacAddress, Mode, is_link_local};

/// How often a list is asked for, while the kernel says that it changed as it was read.
const DUMP_TRIES: usize = 100;

/// What the kernel says about a device.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "they are netlink's attributes")]
pub struct LinkInfo {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    pub flags: LinkFlags,
    pub mtu: u32,
    /// That of an Ethernet device.
    pub mac: Option<MacAddress>,
    pub qdisc: String,
    pub operstate: u8,
    pub mode: u8,
    pub group: u32,
    pub txqlen: u32,
    pub stats: Stats64,
    /// For a VLAN, macvlan or ipvlan, the device under it, if that is in the same namespace.
    pub lower: Option<u32>,
    /// For a TUN or TAP device, how it was made.
    pub tun: Option<TunKind>,
    /// The bridge that it is a port of.
    pub bridge: Option<u32>,
    /// Its driver, if it is a virtual device.
    pub kind: Option<InfoKind>,
    pub is_bond: bool,
    /// For a bond that uses one port at a time, the one that it uses.
    pub active_port: Option<u32>,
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

    fn parse(payload: &[u8]) -> io::Result<Self> {
        let header = LinkHeader::parse(payload).map_err(io::Error::other)?;
        let mut info = Self { index: header.index, flags: header.flags, ..Self::default() };
        let attributes = NlasIterator::new(payload.get(header.buffer_len()..).unwrap_or_default());
        let (mut is_stacked, mut is_lower_here, mut is_bridged) = (false, true, false);
        // One by one, so that an attribute from a newer kernel does not spoil the others.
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
                }
                // A name need not be UTF-8.
                Err(_) if attribute.kind() == libc::IFLA_IFNAME => {
                    info.name = String::from_utf8_lossy(attribute.value()).replace('\0', "");
                }
                _ => {}
            }
        }
        // Other kinds use the attribute too, as a veth does for its peer.
        info.lower = info.lower.filter(|_| is_stacked && is_lower_here);
        info.bridge = info.bridge.filter(|_| is_bridged);
        Ok(info)
    }
}

fn name_in(property: Prop) -> Option<String> {
    if let Prop::AltIfName(name) = property { Some(name) } else { None }
}

fn tun_kind(detail: &link::LinkInfo) -> Option<TunKind> {
    // The attributes `IFLA_TUN_*`. Only a device with several queues has the last two, of four bytes.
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

/// An address of a device.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are the kernel's independent flags")]
pub struct Address {
    /// The device's interface index.
    pub index: u32,
    /// The address, with its prefix length.
    pub net: IpNet,
    /// False until IPv6 has found that no other host has it.
    pub is_usable: bool,
    /// Whether IPv6 has made it up for a while, for privacy.
    pub is_temporary: bool,
    /// Whether it never expires, unlike one from DHCP or from a router advertisement.
    pub is_permanent: bool,
    /// Whether it was added with the address of a point-to-point peer.
    pub has_peer: bool,
    /// Whether IPv6 has found that another host has it.
    pub is_duplicate: bool,
    /// Whether its preferred lifetime is over.
    pub is_deprecated: bool,
    /// Whether it is an additional IPv4 address in a subnet that its device already has.
    pub is_secondary: bool,
}

impl Address {
    /// Whether it is an IPv6 address with a lifetime, as one from a router's advertisement is.
    pub fn is_autoconfigured(&self) -> bool {
        self.net.addr().is_ipv6() && !self.is_permanent
    }

    /// Whether a device or a subnet in `local` may stand for an address of this kind.
    pub(super) fn can_be_chosen(&self) -> bool {
        !self.is_temporary && !is_link_local(self.net.addr())
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let AddressMessage { header, attributes, .. } = AddressMessage::parse(payload).ok()?;
        let (mut local, mut other) = (None, None);
        for attribute in attributes {
            match attribute {
                AddressAttribute::Local(address) => local = Some(address),
                AddressAttribute::Address(address) => other = Some(address),
                _ => {}
            }
        }
        // Where the two differ, the second is that of a point-to-point peer.
        let address = local.or(other);
        let has = |flag| header.flags.contains(flag);
        let is_checked = !has(AddressHeaderFlags::Tentative) || has(AddressHeaderFlags::Optimistic);
        let is_usable = is_checked && !has(AddressHeaderFlags::Dadfailed);
        let net = IpNet::new(address?, header.prefix_len).ok()?;
        // IPv6 has another meaning for this flag.
        let is_temporary = net.addr().is_ipv6() && has(AddressHeaderFlags::Secondary);
        Some(Self {
            index: header.index,
            net,
            is_usable,
            is_temporary,
            has_peer: other.is_some() && other != address,
            is_permanent: has(AddressHeaderFlags::Permanent),
            is_duplicate: has(AddressHeaderFlags::Dadfailed),
            is_deprecated: has(AddressHeaderFlags::Deprecated),
            is_secondary: net.addr().is_ipv4() && has(AddressHeaderFlags::Secondary),
        })
    }
}

/// A netlink socket. It stays with the namespace that it was opened in.
pub struct Netlink(Socket);

impl Netlink {
    /// Opens one in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        // Or the kernel ignores the filter of a dump.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self(socket))
    }

    /// A number for the namespace that no other gets until the next boot.
    pub fn namespace_cookie(&self) -> io::Result<u64> {
        super::sockopt::cookie(self.0.as_fd())
    }

    /// The index of the device with this name.
    pub fn index(&self, name: &str) -> io::Result<Option<u32>> {
        absent_if(
            rustix::net::netdevice::name_to_index(&self.0, name).map_err(Into::into),
            libc::ENODEV,
        )
    }

    /// The device with this index.
    pub fn link(&self, index: u32) -> io::Result<Option<LinkInfo>> {
        let answer = self.ask(RouteNetlinkMessage::GetLink(link_message(index)), 0);
        absent_if(answer.and_then(|payload| LinkInfo::parse(&payload)), libc::ENODEV)
    }

    /// Every device in the namespace.
    pub fn links(&self) -> io::Result<Vec<LinkInfo>> {
        for _ in 0..DUMP_TRIES {
            let mut all = Vec::new();
            let request = RouteNetlinkMessage::GetLink(LinkMessage::default());
            if self.dump(request, |payload| all.extend(LinkInfo::parse(payload)))? {
                return Ok(all);
            }
        }
        Err(io::Error::other("the devices keep changing"))
    }

    /// The speed of the device with this name in Mbit/s, if it tells.
    pub fn speed(&self, name: &str) -> Option<u32> {
        super::sockopt::speed(self.0.as_fd(), name)
    }

    /// Sets a device up or down.
    pub fn set_up(&self, index: u32, up: bool) -> io::Result<()> {
        let mut message = link_message(index);
        message.header.change_mask = LinkFlags::Up;
        message.header.flags.set(LinkFlags::Up, up);
        self.ask(RouteNetlinkMessage::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Sets a device's MTU.
    pub fn set_mtu(&self, index: u32, mtu: u32) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(LinkAttribute::Mtu(mtu));
        self.ask(RouteNetlinkMessage::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Sets a device's MAC address.
    pub fn set_mac(&self, index: u32, mac: MacAddress) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(LinkAttribute::Address(mac.0.into()));
        self.ask(RouteNetlinkMessage::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Changes the operstate of a device that has carrier from `UNKNOWN` to `UP`. From then on the
    /// kernel has it follow the carrier.
    pub fn set_operstate_up(&self, index: u32) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(LinkAttribute::OperState(State::Up));
        self.ask(RouteNetlinkMessage::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Gives a device an alternative name.
    pub fn add_alternative_name(&self, index: u32, name: &str) -> io::Result<()> {
        self.ask(RouteNetlinkMessage::NewLinkProp(name_message(index, name)), NLM_F_ACK).map(drop)
    }

    /// Takes an alternative name from a device.
    pub fn delete_alternative_name(&self, index: u32, name: &str) -> io::Result<()> {
        self.ask(RouteNetlinkMessage::DelLinkProp(name_message(index, name)), NLM_F_ACK).map(drop)
    }

    /// Deletes a device, if it is still there.
    pub fn delete(&self, index: u32) -> io::Result<()> {
        let answer = self.ask(RouteNetlinkMessage::DelLink(link_message(index)), NLM_F_ACK);
        absent_if(answer, libc::ENODEV).map(drop)
    }

    /// Gives a device an address, unless it has it.
    pub fn add_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let message = RouteNetlinkMessage::NewAddress(address_message(index, address));
        absent_if(self.ask(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL), libc::EEXIST).map(drop)
    }

    /// Takes an address from a device, if it has it.
    pub fn delete_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let message = RouteNetlinkMessage::DelAddress(address_message(index, address));
        // The second is for a device that has no IPv6 at all.
        let deleted = absent_if(self.ask(message, NLM_F_ACK), libc::EADDRNOTAVAIL);
        absent_if(deleted, libc::ENXIO).map(drop)
    }

    /// Adds a route through a device, unless it is there.
    pub fn add_route(&self, index: u32, prefix: IpNet, gateway: IpAddr) -> io::Result<()> {
        let mut message = route_message(index, prefix, gateway);
        message.header.flags = RouteFlags::Onlink;
        let added = self.ask(RouteNetlinkMessage::NewRoute(message), NLM_F_ACK | NLM_F_CREATE);
        absent_if(added, libc::EEXIST).map(drop)
    }

    /// Deletes such a route, if it is there.
    pub fn delete_route(&self, index: u32, prefix: IpNet, gateway: IpAddr) -> io::Result<()> {
        let message = RouteNetlinkMessage::DelRoute(route_message(index, prefix, gateway));
        absent_if(self.ask(message, NLM_F_ACK), libc::ESRCH).map(drop)
    }

    /// The index of the device by which a packet with these addresses would leave.
    pub fn way_out(&self, from: IpAddr, to: IpAddr) -> io::Result<Option<u32>> {
        let mut message = RouteMessage::default();
        message.header.address_family = family(to);
        message.header.source_prefix_length = IpNet::from(from).prefix_len();
        message.header.destination_prefix_length = IpNet::from(to).prefix_len();
        message.attributes =
            vec![RouteAttribute::Source(from.into()), RouteAttribute::Destination(to.into())];
        let answer = self.ask(RouteNetlinkMessage::GetRoute(message), 0)?;
        let route = RouteMessage::parse(&answer).map_err(io::Error::other)?;
        Ok(route
            .attributes
            .iter()
            .find_map(|it| if let RouteAttribute::Oif(index) = it { Some(*index) } else { None }))
    }

    /// Every address in the namespace.
    pub fn addresses(&self) -> io::Result<Vec<Address>> {
        for _ in 0..DUMP_TRIES {
            let mut all = Vec::new();
            let request = RouteNetlinkMessage::GetAddress(AddressMessage::default());
            if self.dump(request, |payload| all.extend(Address::parse(payload)))? {
                return Ok(all);
            }
        }
        Err(io::Error::other("the addresses keep changing"))
    }

    /// The addresses that have a proxy entry for the device with this index, or for every device.
    pub fn proxies(&self, index: u32) -> io::Result<BTreeSet<IpAddr>> {
        let (mut request, mut all) = (NeighbourMessage::default(), BTreeSet::new());
        request.header.flags = NeighbourFlags::Proxy;
        self.dump(RouteNetlinkMessage::GetNeighbour(request), |payload| {
            let entry = NeighbourMessage::parse(payload).ok();
            let entry = entry.filter(|entry| [0, index].contains(&entry.header.ifindex));
            all.extend(entry.iter().flat_map(|it| &it.attributes).filter_map(destination));
        })?;
        Ok(all)
    }

    fn send(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send_to(&bytes, &SocketAddr::new(0, 0), 0).map(drop)
    }

    /// Sends a request that gets exactly one answer, and returns that answer's payload.
    fn ask(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<u8>> {
        self.send(request, flags)?;
        let (bytes, _) = self.0.recv_from_full()?;
        Ok(checked(&bytes)?.payload().to_vec())
    }

    /// Sends a request for a list, and gives the payload of each entry to `each`. False if the
    /// kernel says that the list changed meanwhile, so that an entry may be missing.
    pub(super) fn dump(
        &self,
        request: RouteNetlinkMessage,
        each: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        self.send(request, NLM_F_DUMP)?;
        read_dump(&self.0, each)
    }
}

/// Gives `each` the messages of a dump that has been asked for. False if it changed meanwhile.
pub(super) fn read_dump(socket: &Socket, mut each: impl FnMut(&[u8])) -> io::Result<bool> {
    // The kernel fills no more than this.
    let mut bytes = Vec::with_capacity(32 << 10);
    let mut is_whole = true;
    loop {
        bytes.clear();
        match socket.recv(&mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let message = checked(rest)?;
            is_whole &= message.flags() & NLM_F_DUMP_INTR == 0;
            if message.message_type() == NLMSG_DONE {
                return Ok(is_whole);
            }
            each(message.payload());
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The first message in `bytes`, or the error that it reports.
fn checked(bytes: &[u8]) -> io::Result<NetlinkBuffer<&[u8]>> {
    let message = NetlinkBuffer::new_checked(bytes).map_err(io::Error::other)?;
    if matches!(message.message_type(), NLMSG_ERROR | NLMSG_DONE)
        && let Some(code) =
            ErrorBuffer::new_checked(message.payload()).map_err(io::Error::other)?.code()
    {
        return Err(io::Error::from_raw_os_error(code.get().saturating_abs()));
    }
    Ok(message)
}

fn destination(attribute: &NeighbourAttribute) -> Option<IpAddr> {
    match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => Some(v4.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => Some(v6.into()),
        _ => None,
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn route_message(index: u32, prefix: IpNet, gateway: IpAddr) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: family(prefix.addr()),
        destination_prefix_length: prefix.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    let gateway = match gateway {
        IpAddr::V6(v6) if prefix.addr().is_ipv4() => RouteAttribute::Via(RouteVia::Inet6(v6)),
        _ => RouteAttribute::Gateway(gateway.into()),
    };
    let destination = RouteAttribute::Destination(prefix.addr().into());
    message.attributes = vec![destination, gateway, RouteAttribute::Oif(index)];
    message
}

fn absent_if<T>(result: io::Result<T>, errno: i32) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(errno) => Ok(None),
        other => other.map(Some),
    }
}

fn link_message(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn name_message(index: u32, name: &str) -> LinkMessage {
    let mut message = link_message(index);
    message.attributes.push(LinkAttribute::PropList(vec![Prop::AltIfName(name.into())]));
    message
}

fn address_message(index: u32, address: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.index = index;
    message.header.prefix_len = address.prefix_len();
    message.header.family = family(address.addr());
    let address = address.addr();
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    message
}
