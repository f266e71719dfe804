//! Hearing over netlink of changes that others make.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NetlinkBuffer, Parseable};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use rustix::event::{PollFd, PollFlags, poll};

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

    /// Hears of all that can change a route.
    pub(super) fn routes() -> io::Result<Self> {
        const NEXT_HOPS: i32 = 1 << 31;
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        Self::open(routes | libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | NEXT_HOPS)
    }

    /// Sleeps until it has heard something.
    pub(super) fn wait(&self) {
        // If this is cut short, the caller looks in vain.
        let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], None);
        self.drain(0, |_| false);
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
