//! Reading and changing a device over netlink, and hearing of changes by others.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NLMSG_ERROR,
    NetlinkBuffer, NetlinkMessage, NlasIterator, Parseable, ParseableParametrized,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage, Stats64};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// What the kernel says about a device.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "they are netlink's attributes")]
pub struct LinkInfo {
    pub index: u32,
    pub name: String,
    pub flags: LinkFlags,
    pub mtu: u32,
    pub qdisc: String,
    pub operstate: u8,
    pub mode: u8,
    pub group: u32,
    pub txqlen: u32,
    pub stats: Stats64,
}

impl LinkInfo {
    /// Whether it is administratively up.
    pub fn is_up(&self) -> bool {
        self.flags.contains(LinkFlags::Up)
    }

    fn parse(payload: &[u8]) -> io::Result<Self> {
        let header = LinkHeader::parse(payload).map_err(io::Error::other)?;
        let mut info = Self { index: header.index, flags: header.flags, ..Self::default() };
        let attributes = NlasIterator::new(payload.get(header.buffer_len()..).unwrap_or_default());
        // One by one, so that an attribute from a newer kernel does not spoil the others.
        for attribute in attributes.map_while(Result::ok) {
            match LinkAttribute::parse_with_param(&attribute, header.interface_family) {
                Ok(LinkAttribute::IfName(name)) => info.name = name,
                Ok(LinkAttribute::Mtu(mtu)) => info.mtu = mtu,
                Ok(LinkAttribute::Qdisc(qdisc)) => info.qdisc = qdisc,
                Ok(LinkAttribute::OperState(state)) => info.operstate = state.into(),
                Ok(LinkAttribute::Mode(mode)) => info.mode = mode.into(),
                Ok(LinkAttribute::Group(group)) => info.group = group,
                Ok(LinkAttribute::TxQueueLen(length)) => info.txqlen = length,
                Ok(LinkAttribute::Stats64(stats)) => info.stats = stats,
                _ => {}
            }
        }
        Ok(info)
    }
}

/// A netlink socket. It stays with the namespace that it was opened in.
pub struct Netlink(Socket);

impl Netlink {
    /// Opens one in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self)
    }

    /// A number for the namespace that no other gets until the next boot.
    pub fn namespace_cookie(&self) -> io::Result<u64> {
        super::namespace::cookie(self.0.as_fd())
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

    /// Sends a request that gets exactly one answer, and returns that answer's payload.
    fn ask(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<u8>> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;

        let (bytes, _) = self.0.recv_from_full()?;
        let answer = NetlinkBuffer::new_checked(&bytes).map_err(io::Error::other)?;
        if answer.message_type() == NLMSG_ERROR
            && let Some(code) =
                ErrorBuffer::new_checked(answer.payload()).map_err(io::Error::other)?.code()
        {
            return Err(io::Error::from_raw_os_error(code.get().saturating_abs()));
        }
        Ok(answer.payload().to_vec())
    }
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

fn address_message(index: u32, address: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.index = index;
    message.header.prefix_len = address.prefix_len();
    message.header.family = match address.addr() {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    };
    let address = address.addr();
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    message
}

/// A subscription to changes in the namespace that it was opened in.
pub struct Monitor(Socket);

/// What a [`Monitor`] has heard since it was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Heard {
    /// Something changed.
    pub anything: bool,
    /// What was asked about has happened, if only for a moment.
    pub it: bool,
    /// The socket has overflowed, so that news was lost.
    pub gap: bool,
}

impl Monitor {
    /// Hears of devices.
    pub fn links() -> io::Result<Self> {
        Self::open(libc::RTMGRP_LINK)
    }

    /// Hears of addresses.
    pub fn addresses() -> io::Result<Self> {
        Self::open(libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
    }

    fn open(groups: i32) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups.cast_unsigned()))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Whether the device with this index has been down.
    pub fn went_down(&self, index: u32) -> Heard {
        self.drain(libc::RTM_NEWLINK, |payload| {
            LinkHeader::parse(payload)
                .is_ok_and(|it| it.index == index && !it.flags.contains(LinkFlags::Up))
        })
    }

    /// Whether this address has been deleted.
    pub fn deleted(&self, address: IpAddr) -> Heard {
        let names = [AddressAttribute::Local(address), AddressAttribute::Address(address)];
        self.drain(libc::RTM_DELADDR, |payload| {
            AddressMessage::parse(payload)
                .is_ok_and(|it| it.attributes.iter().any(|it| names.contains(it)))
        })
    }

    /// Reads what is queued, up to a bound.
    fn drain(&self, kind: u16, is_it: impl Fn(&[u8]) -> bool) -> Heard {
        let mut heard = Heard::default();
        for _ in 0..1024 {
            match self.0.recv_from_full() {
                Ok((bytes, _)) => {
                    let message = NetlinkBuffer::new_checked(&bytes);
                    heard.it |=
                        message.is_ok_and(|it| it.message_type() == kind && is_it(it.payload()));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => heard.gap = true,
            }
            heard.anything = true;
        }
        heard
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
