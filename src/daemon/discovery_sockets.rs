//! The UDP sockets for discovery. Each underlay port has a unicast socket at the link's endpoint,
//! and a socket in the multicast group.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, SockRef, Socket, Type};

use crate::control::Outgoing;
use crate::netdev::Port;
use crate::rail::OpenError;

/// The multicast group always uses this UDP port, whatever a link's `port` setting is.
const GROUP_PORT: u16 = 4755;
const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 255, 47, 55);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0x4755);
/// This is large enough for every member's answer to one discovery request.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// The most datagrams that one step of the control thread reads from the unicast sockets, and again
/// from the multicast sockets.
const RECEIVES_PER_STEP: usize = 32;

/// The sockets on all ports. Clones share the sockets, and the last clone to be dropped closes
/// them.
#[derive(Clone, Default)]
pub(super) struct DiscoverySockets {
    open: Vec<Arc<PortSockets>>,
    /// Why the sockets of some port could not be opened.
    pub error: Option<String>,
}

impl DiscoverySockets {
    /// Keeps only the sockets of these ports. The sockets of an address that has moved to another
    /// device are dropped too, because a multicast membership stays with the old device.
    pub(super) fn retain(&mut self, ports: &[Port]) {
        self.open.retain(|sockets| ports.iter().any(|port| sockets.is_on(port)));
    }

    pub(super) fn is_open_on(&self, port: &Port) -> bool {
        self.open.iter().any(|sockets| sockets.is_on(port))
    }

    /// Opens the missing sockets at this UDP port number. A failure on one port does not stop the
    /// others.
    pub(super) fn open(&mut self, ports: &[Port], number: u16) -> Result<(), OpenError> {
        let mut outcome = Ok(());
        for port in ports {
            if !self.is_open_on(port) {
                let sockets =
                    PortSockets::open(SocketAddr::new(port.address.addr(), number), port.index);
                outcome = sockets.map(|sockets| self.open.push(Arc::new(sockets))).and(outcome);
            }
        }
        self.error = outcome.as_ref().err().map(OpenError::to_string);
        outcome
    }

    /// Logs each failure to join the multicast group, except on the ports that were already open in
    /// `before`.
    pub(super) fn log_multicast_failures(&self, before: &Self) {
        for sockets in
            self.open.iter().filter(|it| !before.open.iter().any(|old| Arc::ptr_eq(it, old)))
        {
            if let Err(error) = &sockets.multicast {
                tracing::warn!(
                    "cannot join the multicast group, so discovery needs a `seed`: {error}"
                );
            }
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open.iter().flat_map(|sockets| sockets.both()).map(AsFd::as_fd)
    }

    /// Calls `each` with the sender, our own endpoint and the bytes of each datagram that has
    /// arrived.
    pub(super) fn receive(&self, mut each: impl FnMut(SocketAddr, SocketAddr, &[u8])) {
        let mut bytes = [0; 1500];
        for sockets in &self.open {
            for socket in sockets.both() {
                for _ in 0..RECEIVES_PER_STEP.div_ceil(self.open.len()) {
                    let Ok((len, from)) = socket.recv_from(&mut bytes) else { break };
                    let from = SocketAddr::new(from.ip(), from.port());
                    each(from, sockets.local, bytes.get(..len).unwrap_or_default());
                }
            }
        }
    }

    pub(super) fn send(&self, Outgoing { from, to, bytes }: &Outgoing) {
        let Some(sockets) = self.open.iter().find(|sockets| sockets.local == *from) else { return };
        let to = to.or(sockets.multicast.as_ref().ok().map(|it| it.group));
        if let Some(Err(error)) = to.map(|to| sockets.unicast.send_to(bytes, to)) {
            // Discovery repeats its datagrams, so this is no worse than a loss in the network.
            tracing::trace!("cannot send a datagram: {error}");
        }
    }
}

/// The sockets on one underlay port.
struct PortSockets {
    local: SocketAddr,
    /// The index of the port's network device.
    index: u32,
    unicast: UdpSocket,
    /// This is an error if the underlay has no multicast.
    multicast: io::Result<GroupSocket>,
}

struct GroupSocket {
    group: SocketAddr,
    socket: UdpSocket,
}

fn bind(address: SocketAddr, shared: bool) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    socket.set_reuse_address(shared)?;
    // These calls need CAP_NET_ADMIN. With smaller buffers, discovery only has to repeat more
    // requests.
    let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER_BYTES);
    let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER_BYTES);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn join_group(own: &UdpSocket, local: IpAddr, index: u32) -> io::Result<GroupSocket> {
    match local {
        IpAddr::V4(local) => {
            let group = (GROUP_V4, GROUP_PORT).into();
            let socket = bind(group, true)?;
            SockRef::from(&socket).set_multicast_all_v4(false)?;
            socket.join_multicast_v4(&GROUP_V4, &local)?;
            SockRef::from(own).set_multicast_if_v4(&local).map(|()| GroupSocket { group, socket })
        }
        IpAddr::V6(_) => {
            let group = SocketAddrV6::new(GROUP_V6, GROUP_PORT, 0, index).into();
            let socket = bind(group, true)?;
            socket.join_multicast_v6(&GROUP_V6, index).map(|()| GroupSocket { group, socket })
        }
    }
}

impl PortSockets {
    fn open(local: SocketAddr, index: u32) -> Result<Self, OpenError> {
        let own = bind(local, false).map_err(|error| OpenError::from_bind(local, error))?;
        Ok(Self { local, index, multicast: join_group(&own, local.ip(), index), unicast: own })
    }

    fn is_on(&self, port: &Port) -> bool {
        (self.local.ip(), self.index) == (port.address.addr(), port.index)
    }

    fn both(&self) -> impl Iterator<Item = &UdpSocket> {
        [&self.unicast].into_iter().chain(self.multicast.as_ref().ok().map(|it| &it.socket))
    }
}
