//! Netlink notifications about changes to devices, addresses and routes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use netlink_packet_core::NetlinkBuffer;
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use crate::util::mailbox;

/// The most notifications that are read in one go.
const BATCH: usize = 1024;

/// A subscription to the notifications of the namespace in which it was opened.
pub(in crate::netdev) struct Monitor(Socket);

/// One notification from the kernel.
pub(in crate::netdev) struct Notification<'a> {
    /// The message type, such as `RTM_NEWLINK`.
    pub kind: u16,
    pub flags: u16,
    pub payload: &'a [u8],
}

impl Notification<'_> {
    /// The header of the device that has changed, if the notification is about a device.
    pub(in crate::netdev) fn link(&self) -> Option<LinkHeader> {
        let is_link = matches!(self.kind, libc::RTM_NEWLINK | libc::RTM_DELLINK);
        is_link.then(|| LinkHeader::parse(self.payload).ok())?
    }
}

impl Monitor {
    /// Subscribes to these `RTMGRP_` groups.
    pub(in crate::netdev) fn open(groups: i32) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups.cast_unsigned()))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Sleeps until there is something to read, or the deadline has come.
    pub(in crate::netdev) fn wait(&self, deadline: Option<Instant>) {
        mailbox::sleep(&mut mailbox::readable([self.as_fd()]), deadline);
    }

    /// Calls `each` with up to [`BATCH`] queued notifications. Returns false if the socket has
    /// overflowed: notifications were then lost, and anything may have changed.
    pub(in crate::netdev) fn read(&self, mut each: impl FnMut(&Notification<'_>)) -> bool {
        let mut is_complete = true;
        for _ in 0..BATCH {
            match self.0.recv_from_full() {
                Ok((bytes, _)) => {
                    if let Ok(message) = NetlinkBuffer::new_checked(&bytes) {
                        let (kind, flags) = (message.message_type(), message.flags());
                        each(&Notification { kind, flags, payload: message.payload() });
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => is_complete = false,
            }
        }
        is_complete
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Watches the devices of the namespace in which it was opened.
pub struct DeviceMonitor(Monitor);

/// What has happened to one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceEvent {
    /// The device has not changed.
    None,
    /// The device has changed, or has been deleted.
    Changed,
    /// The device has changed, and it may have been down, if only for a moment.
    WasDown,
}

impl DeviceMonitor {
    /// Opens a monitor in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        Monitor::open(libc::RTMGRP_LINK).map(Self)
    }

    /// What has happened to the device with this index since the last call.
    pub fn take_event(&self, index: u32) -> DeviceEvent {
        let mut event = DeviceEvent::None;
        let is_complete = self.0.read(|notification| {
            if let Some(link) = notification.link().filter(|link| link.index == index) {
                let is_up = link.flags.contains(LinkFlags::Up);
                event = event.max(if is_up { DeviceEvent::Changed } else { DeviceEvent::WasDown });
            }
        });
        if is_complete { event } else { DeviceEvent::WasDown }
    }
}

impl AsFd for DeviceMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
