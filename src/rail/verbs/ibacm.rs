//! librdmacm's connection to `ibacm`, the daemon that caches InfiniBand paths.
//!
//! If that daemon runs, `rdma_resolve_route` asks it first. The library has one socket for this, and
//! holds a lock for the whole process until the answer comes, with no timeout. One slow answer thus
//! delays every other lookup, whichever thread makes it.
//!
//! The library has no call that turns this off. But once the socket is shut down, the lookup that
//! waits and all later lookups go to the kernel. The kernel runs them concurrently, and asks `ibacm`
//! itself over netlink, so the cache is still used.

use std::fs;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;

use socket2::{SockAddr, SockRef};

/// If this file exists, `ibacm` listens at that TCP port on loopback, and not on a Unix socket.
const PORT_FILE: &str = "/run/ibacm.port";
/// The name that librdmacm connects to, and the name that it is a symbolic link to.
const SOCKET_NAMES: [&str; 2] = ["ibacm.sock", "ibacm-unix.sock"];

/// Shuts down librdmacm's socket to `ibacm`, if it has one. The library never reconnects.
///
/// If `ibacm` is running, `rdma_resolve_route` asks it first. The library has one socket for this,
/// and holds a process-wide lock until the answer arrives, with no timeout. So one slow answer
/// delays the lookups of every other thread.
///
/// The library has no call that turns this off. But once the socket is shut down, the waiting
/// lookup and all later ones go to the kernel. The kernel runs them concurrently and asks `ibacm`
/// over netlink, so the cache is still used.
pub(super) fn disconnect() {
    let port = fs::read_to_string(PORT_FILE).ok().and_then(|text| text.trim().parse().ok());
    let Ok(descriptors) = fs::read_dir("/proc/self/fd") else { return };
    for entry in descriptors.flatten() {
        let Ok(number @ 0..) = entry.file_name().to_string_lossy().parse::<RawFd>() else {
            continue;
        };
        // SAFETY: another thread may close or reuse this number, but `getpeername` has no effect on
        // any descriptor. Only the library's socket is changed, and the library never closes that
        // socket. A duplicate cannot be used instead, because closing it would release the
        // process's locks on a file.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&descriptor);
        if socket.peer_addr().is_ok_and(|peer| is_ibacm(&peer, port)) {
            tracing::debug!("ibacm is slow to answer, so the kernel looks up paths from now on");
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn is_ibacm(peer: &SockAddr, port: Option<u16>) -> bool {
    match peer.as_pathname().and_then(Path::file_name) {
        Some(name) => SOCKET_NAMES.iter().any(|known| name == *known),
        None => port.is_some_and(|port| {
            peer.as_socket() == Some(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
        }),
    }
}
