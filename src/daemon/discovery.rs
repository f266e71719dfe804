//! The UDP sockets of discovery: on each port, one at the link's endpoint and one in the multicast
//! group.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, SockRef, Socket, Type};

use crate::control::Outgoing;
use crate::netdev::Port;
use crate::rail::OpenError;

/// Links on any port meet in the group at this one.
const GROUP_PORT: u16 = 4755;
const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 255, 47, 55);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0x4755);
/// Room for every member's answer to a roll call.
const BUFFER: usize = 8 << 20;
/// The most datagrams from the sockets of one kind in one step of the control thread.
const PER_STEP: usize = 32;

/// The sockets on all ports. Each is closed by whoever lets go of it last.
#[derive(Clone, Default)]
pub(super) struct Discovery {
    open: Vec<Arc<Sockets>>,
    /// Why a port has none.
    pub error: Option<String>,
}

impl Discovery {
    /// Keeps only the sockets of these ports. A place in a multicast group stays with the device that
    /// had it, so those of an address that has moved go too.
    pub(super) fn retain(&mut self, ports: &[Port]) {
        self.open.retain(|sockets| ports.iter().any(|port| sockets.is_on(port)));
    }

    pub(super) fn is_open_on(&self, port: &Port) -> bool {
        self.open.iter().any(|sockets| sockets.is_on(port))
    }

    /// Opens those that it lacks, at this port number. One that fails stops no other.
    pub(super) fn open(&mut self, ports: &[Port], number: u16) -> Result<(), OpenError> {
        let mut outcome = Ok(());
        for port in ports {
            if !self.is_open_on(port) {
                let sockets =
                    Sockets::open(SocketAddr::new(port.address.addr(), number), port.index);
                outcome = sockets.map(|sockets| self.open.push(Arc::new(sockets))).and(outcome);
            }
        }
        self.error = outcome.as_ref().err().map(OpenError::to_string);
        outcome
    }

    /// Logs why it does not hear the group, where it has sockets that `before` lacked.
    pub(super) fn warn(&self, before: &Self) {
        for sockets in
            self.open.iter().filter(|it| !before.open.iter().any(|old| Arc::ptr_eq(it, old)))
        {
            if let Err(error) = &sockets.group {
                tracing::warn!(
                    "cannot join the multicast group, so discovery needs a `seed`: {error}"
                );
            }
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open.iter().flat_map(|sockets| sockets.both()).map(AsFd::as_fd)
    }

    /// Gives `each` what has arrived, with its sender and our endpoint.
    pub(super) fn receive(&self, mut each: impl FnMut(SocketAddr, SocketAddr, &[u8])) {
        let mut bytes = [0; 1500];
        for sockets in &self.open {
            for socket in sockets.both() {
                for _ in 0..PER_STEP.div_ceil(self.open.len()) {
                    let Ok((len, from)) = socket.recv_from(&mut bytes) else { break };
                    let from = SocketAddr::new(from.ip(), from.port());
                    each(from, sockets.local, bytes.get(..len).unwrap_or_default());
                }
            }
        }
    }

    pub(super) fn send(&self, Outgoing { from, to, bytes }: &Outgoing) {
        let Some(sockets) = self.open.iter().find(|sockets| sockets.local == *from) else { return };
        let to = to.or(sockets.group.as_ref().ok().map(|&(group, _)| group));
        if let Some(Err(error)) = to.map(|to| sockets.own.send_to(bytes, to)) {
            // Like any other datagram that is lost, it is made up for by the next.
            tracing::trace!("cannot send a datagram: {error}");
        }
    }
}

/// Those on one port.
struct Sockets {
    local: SocketAddr,
    /// That of the device.
    index: u32,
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

impl Sockets {
    fn open(local: SocketAddr, index: u32) -> Result<Self, OpenError> {
        let own = bind(local, false).map_err(|error| OpenError::from_bind(local, error))?;
        Ok(Self { local, index, group: join(&own, local.ip(), index), own })
    }

    fn is_on(&self, port: &Port) -> bool {
        (self.local.ip(), self.index) == (port.address.addr(), port.index)
    }

    fn both(&self) -> impl Iterator<Item = &UdpSocket> {
        [&self.own].into_iter().chain(self.group.as_ref().ok().map(|(_, socket)| socket))
    }
}
