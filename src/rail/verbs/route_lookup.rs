//! Route lookups. Each runs on a thread of its own, because `rdma_resolve_route` can block.
//!
//! A lookup is never interrupted, because the next lookup would then read its answer from `ibacm`.
//! If the connection is abandoned first, the thread keeps the id until the call returns.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use socket2::{SockAddr, SockRef};

use super::cm::CmId;
use super::connect_thread::CallErrors;
use crate::rail::{ConnId, Fault};

/// How long a call may block before `ibacm` is bypassed. A cached answer takes microseconds.
const IBACM_TIMEOUT: Duration = Duration::from_millis(100);
/// The library keeps a message of a few hundred bytes on the stack, and may read a file.
const STACK_BYTES: usize = 128 << 10;

/// The threads of one rail's recent lookups, each with the time at which it is next checked.
#[derive(Default)]
pub(super) struct RouteLookups(VecDeque<(Instant, JoinHandle<()>)>);

impl RouteLookups {
    /// Starts a lookup. Its result arrives as an event on the id, or as an error in `failures`.
    pub(super) fn start(
        &mut self,
        conn_id: ConnId,
        id: Arc<CmId>,
        failures: &CallErrors,
    ) -> io::Result<()> {
        let failures = failures.sender();
        let look_up = move || {
            if let Err(error) = id.resolve_route() {
                failures.send((conn_id, Fault::during("find a route")(error)));
            }
        };
        let thread = thread::Builder::new().name("ibtun-path".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(look_up)?;
        self.0.retain(|(_, thread)| !thread.is_finished());
        self.0.push_back((Instant::now() + IBACM_TIMEOUT, thread));
        Ok(())
    }

    /// When [`Self::check`] is due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|(at, _)| *at)
    }

    /// Bypasses `ibacm` if a lookup has blocked for too long, so that it does not delay the others.
    pub(super) fn check(&mut self, now: Instant) {
        if self.deadline().is_none_or(|at| at > now) {
            return;
        }
        self.0.retain(|(_, thread)| !thread.is_finished());
        if self.deadline().is_some_and(|at| at <= now) {
            bypass_ibacm();
            // Check these lookups again later, because the library may not have connected to
            // `ibacm` yet.
            for (at, _) in &mut self.0 {
                *at = now + IBACM_TIMEOUT;
            }
        }
    }
}

impl Drop for RouteLookups {
    /// Unblocks the remaining lookups. Each holds an id, which would keep the device open.
    fn drop(&mut self) {
        if self.0.iter().any(|(_, thread)| !thread.is_finished()) {
            bypass_ibacm();
        }
    }
}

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
fn bypass_ibacm() {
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
