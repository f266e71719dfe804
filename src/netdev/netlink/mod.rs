//! Reading and changing devices, addresses and routes over netlink.

mod address;
mod link;
mod monitor;
mod rdma;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use ipnet::IpNet;
use netlink_packet_core::{
    ErrorBuffer, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REQUEST,
    NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, Parseable,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecUnspec, InetDevConf, LinkAttribute, LinkFlags, LinkMessage, Prop, State,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use crate::packet::MacAddress;

pub use address::Address;
pub use link::LinkInfo;
pub use monitor::{DeviceEvent, DeviceMonitor};
pub(super) use monitor::{Monitor, Notification};
pub use rdma::is_gsi_qp_in_error;

/// How many times a dump is tried, if the kernel reports each time that the list changed while it
/// was read.
const DUMP_TRIES: usize = 100;

/// A routing netlink socket. It always acts on the namespace in which it was opened.
pub struct Netlink(Socket);

impl Netlink {
    /// Opens a socket in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        // Without strict checking, the kernel ignores the filter in a dump request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self(socket))
    }

    /// A number that identifies the namespace. The kernel does not reuse it until the next boot.
    pub fn namespace_cookie(&self) -> io::Result<u64> {
        super::sockopt::cookie(self.0.as_fd())
    }

    /// The index of the device with this name.
    pub fn index(&self, name: &str) -> io::Result<Option<u32>> {
        none_if_errno(
            rustix::net::netdevice::name_to_index(&self.0, name).map_err(Into::into),
            libc::ENODEV,
        )
    }

    /// The device with this index.
    pub fn link(&self, index: u32) -> io::Result<Option<LinkInfo>> {
        let answer = self.ask(RouteNetlinkMessage::GetLink(link_message(index)), 0);
        none_if_errno(answer.and_then(|payload| LinkInfo::parse(&payload)), libc::ENODEV)
    }

    /// Every device in the namespace.
    pub fn links(&self) -> io::Result<Vec<LinkInfo>> {
        let request = RouteNetlinkMessage::GetLink(LinkMessage::default());
        self.consistent_dump("devices", &request, |payload| LinkInfo::parse(payload).ok())
    }

    /// The speed of the device with this name in Mbit/s, if its driver reports one.
    pub fn speed(&self, name: &str) -> Option<u32> {
        super::sockopt::speed(self.0.as_fd(), name)
    }

    /// Sets the speed that the TUN device with this index reports, in Mbit/s.
    pub fn set_speed(&self, index: u32, speed: u32) -> io::Result<()> {
        let link = self.link(index)?.ok_or(io::ErrorKind::NotFound)?;
        super::sockopt::set_speed(self.0.as_fd(), &link.name, speed)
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
        self.set_attribute(index, LinkAttribute::Mtu(mtu))
    }

    /// Sets a device's MAC address.
    pub fn set_mac(&self, index: u32, mac: MacAddress) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Address(mac.0.into()))
    }

    /// Changes the operstate of a device that has carrier from `UNKNOWN` to `UP`. After that, the
    /// kernel updates the operstate whenever the carrier changes.
    pub fn set_operstate_up(&self, index: u32) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::OperState(State::Up))
    }

    /// Makes the kernel keep a device's other IPv4 addresses in a subnet when the first is deleted.
    /// Unlike the sysctl of this name, it works in a container, where `/proc/sys` is read-only.
    pub fn promote_secondaries(&self, index: u32) -> io::Result<()> {
        // Only the values that are not zero are sent.
        let mut values = InetDevConf::default();
        values.promote_secondaries = 1;
        let ipv4 = AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(values)]);
        self.set_attribute(index, LinkAttribute::AfSpecUnspec(vec![ipv4]))
    }

    /// Gives a device an alternative name.
    pub fn add_alternative_name(&self, index: u32, name: &str) -> io::Result<()> {
        self.ask(RouteNetlinkMessage::NewLinkProp(name_message(index, name)), NLM_F_ACK).map(drop)
    }

    /// Removes an alternative name from a device.
    pub fn delete_alternative_name(&self, index: u32, name: &str) -> io::Result<()> {
        self.ask(RouteNetlinkMessage::DelLinkProp(name_message(index, name)), NLM_F_ACK).map(drop)
    }

    /// Deletes a device, if it is still there.
    pub fn delete(&self, index: u32) -> io::Result<()> {
        let answer = self.ask(RouteNetlinkMessage::DelLink(link_message(index)), NLM_F_ACK);
        none_if_errno(answer, libc::ENODEV).map(drop)
    }

    /// Adds an address to a device, unless the device already has it.
    pub fn add_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let message = RouteNetlinkMessage::NewAddress(address_message(index, address));
        none_if_errno(self.ask(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL), libc::EEXIST)
            .map(drop)
    }

    /// Deletes an address from a device, if the device has it.
    pub fn delete_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let message = RouteNetlinkMessage::DelAddress(address_message(index, address));
        // `ENXIO` means that the device has no IPv6 at all.
        let deleted = none_if_errno(self.ask(message, NLM_F_ACK), libc::EADDRNOTAVAIL);
        none_if_errno(deleted, libc::ENXIO).map(drop)
    }

    /// Adds a static route through a device, unless the route already exists.
    pub fn add_route(&self, index: u32, prefix: IpNet, gateway: IpAddr) -> io::Result<()> {
        let mut message = route_message(index, prefix, gateway);
        message.header.flags = RouteFlags::Onlink;
        let added = self.ask(RouteNetlinkMessage::NewRoute(message), NLM_F_ACK | NLM_F_CREATE);
        none_if_errno(added, libc::EEXIST).map(drop)
    }

    /// Deletes a static route through a device, if the route exists.
    pub fn delete_route(&self, index: u32, prefix: IpNet, gateway: IpAddr) -> io::Result<()> {
        let message = RouteNetlinkMessage::DelRoute(route_message(index, prefix, gateway));
        none_if_errno(self.ask(message, NLM_F_ACK), libc::ESRCH).map(drop)
    }

    /// The index of the device by which a packet with these addresses would leave.
    pub fn output_device(&self, from: IpAddr, to: IpAddr) -> io::Result<Option<u32>> {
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
        let request = RouteNetlinkMessage::GetAddress(AddressMessage::default());
        self.consistent_dump("addresses", &request, Address::parse)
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

    fn set_attribute(&self, index: u32, attribute: LinkAttribute) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(attribute);
        self.ask(RouteNetlinkMessage::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Repeats a dump until the list has not changed while it was read. `what` names the entries.
    fn consistent_dump<T>(
        &self,
        what: &str,
        request: &RouteNetlinkMessage,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_TRIES {
            let mut entries = Vec::new();
            if self.dump(request.clone(), |payload| entries.extend(parse(payload)))? {
                return Ok(entries);
            }
        }
        Err(io::Error::other(format!(
            "the host's {what} changed during each of {DUMP_TRIES} attempts to list them; try again"
        )))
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
        Ok(first_message(&bytes)?.payload().to_vec())
    }

    /// Sends a dump request, and calls `each` with the payload of each entry. Returns false if the
    /// list changed while it was read, so that an entry may be missing.
    pub(super) fn dump(
        &self,
        request: RouteNetlinkMessage,
        each: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        self.send(request, NLM_F_DUMP)?;
        read_dump(&self.0, each)
    }
}

/// Reads the answer to a dump request, and calls `each` with the payload of each entry. Returns
/// false if the list changed while it was read.
pub(super) fn read_dump(socket: &Socket, mut each: impl FnMut(&[u8])) -> io::Result<bool> {
    // The kernel puts at most 32 KiB of a dump into one datagram.
    let mut bytes = Vec::with_capacity(32 << 10);
    let mut is_consistent = true;
    loop {
        bytes.clear();
        match socket.recv(&mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let message = first_message(rest)?;
            is_consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
            if message.message_type() == NLMSG_DONE {
                return Ok(is_consistent);
            }
            each(message.payload());
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The first message in `bytes`, or the error that it reports.
fn first_message(bytes: &[u8]) -> io::Result<NetlinkBuffer<&[u8]>> {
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

fn none_if_errno<T>(result: io::Result<T>, errno: i32) -> io::Result<Option<T>> {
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
