//! The UDP sockets of discovery: one at the link's endpoint, and one in the multicast group.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, SockRef, Socket, Type};

use crate::fabric::OpenError;

/// Links on any port meet in the group at this one.
const GROUP_PORT: u16 = 4755;
const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 255, 47, 55);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0x4755);
/// Room for every member's answer to a roll call.
const BUFFER: usize = 8 << 20;
/// The most datagrams from one socket in one step of the control thread.
const PER_STEP: usize = 32;

pub(super) struct DiscoverySockets {
    own: UdpSocket,
    /// The group, and the socket that hears it, unless the underlay has no multicast.
    group: io::Result<(SocketAddr, UdpSocket)>,
}

fn bind(address: SocketAddr, shared: bool) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    socket.set_reuse_address(shared)?;
    // With smaller buffers, more questions must be repeated.
    let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER);
    let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, BUFFER);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn join(own: &UdpSocket, local: IpAddr, index: u32) -> io::Result<(SocketAddr, UdpSocket)> {
    match local {
        IpAddr::V4(local) => {
            let group = (GROUP_V4, GROUP_PORT).into();
            let socket = bind(group, true)?;
            SockRef::from(&socket).set_multicast_all_v4(false)?;
            socket.join_multicast_v4(&GROUP_V4, &local)?;
            SockRef::from(own).set_multicast_if_v4(&local).map(|()| (group, socket))
        }
        IpAddr::V6(_) => {
            let group = SocketAddrV6::new(GROUP_V6, GROUP_PORT, 0, index).into();
            let socket = bind(group, true)?;
            socket.join_multicast_v6(&GROUP_V6, index).map(|()| (group, socket))
        }
    }
}

impl DiscoverySockets {
    /// Opens them at `local`, which is on the device with this index.
    pub(super) fn open(local: SocketAddr, index: u32) -> Result<Self, OpenError> {
        let own = bind(local, false).map_err(|error| OpenError::from_bind(local, error))?;
        Ok(Self { group: join(&own, local.ip(), index), own })
    }

    /// Logs why it does not hear the group, if it does not.
    pub(super) fn warn(&self) {
        if let Err(error) = &self.group {
            tracing::warn!("cannot join the multicast group, so discovery needs a `seed`: {error}");
        }
    }

    fn sockets(&self) -> impl Iterator<Item = &UdpSocket> {
        [&self.own].into_iter().chain(self.group.as_ref().ok().map(|(_, socket)| socket))
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets().map(AsFd::as_fd)
    }

    /// Gives `each` what has arrived, with its sender.
    pub(super) fn receive(&self, mut each: impl FnMut(SocketAddr, &[u8])) {
        let mut bytes = [0; 1500];
        for socket in self.sockets() {
            for _ in 0..PER_STEP {
                let Ok((len, from)) = socket.recv_from(&mut bytes) else { break };
                let from = SocketAddr::new(from.ip(), from.port());
                each(from, bytes.get(..len).unwrap_or_default());
            }
        }
    }

    pub(super) fn send(&self, to: Option<SocketAddr>, bytes: &[u8]) {
        let to = to.or(self.group.as_ref().ok().map(|&(group, _)| group));
        if let Some(Err(error)) = to.map(|to| self.own.send_to(bytes, to)) {
            // Like any other datagram that is lost, it is made up for by the next.
            tracing::trace!("cannot send a datagram: {error}");
        }
    }
}
