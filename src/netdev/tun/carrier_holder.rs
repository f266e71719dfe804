//! Keeps a device's carrier on while one daemon replaces another.
//!
//! The kernel turns the carrier off when the last descriptor of a device is closed, so one
//! descriptor stays open throughout. Only the first descriptor that attaches turns the carrier on,
//! so other descriptors can be opened and closed without any effect on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_setfd};

use super::{Tun, TunKind, attach, check, flags, request};
use crate::netdev::sockopt::ifreq_for;
use crate::packet::{self, VIRTIO_HEADER};

/// The device number of `/dev/net/tun`.
const TUN_DEVICE: (u32, u32) = (10, 200);
/// The most packets that are discarded from a queue, in case new ones keep coming.
const MAX_DISCARDED: usize = 1024;

/// A descriptor that holds a device open. On a multi-queue device it is detached from the queues,
/// so it receives no packets.
pub struct CarrierHolder(Arc<OwnedFd>);

impl CarrierHolder {
    /// Makes a holder from the device's first descriptor. The next program that this process
    /// executes inherits it.
    pub fn leave(tun: &Tun) -> io::Result<Self> {
        // Unlike the original, the copy stays open across `exec`.
        Ok(Self::detached(Arc::new(rustix::io::dup(&tun.first)?)))
    }

    /// Finds the holder of the device `name` among the descriptors that this process has inherited.
    /// Nothing else in the process may own any of them.
    pub fn inherit(inherited: &[RawFd], name: &str) -> Option<Self> {
        let fd = inherited.iter().copied().find(|&fd| is_attached_to(fd, name))?;
        // SAFETY: an ioctl on the descriptor has just succeeded, so it is open. It was inherited,
        // so no other value in this program owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        fcntl_setfd(&fd, FdFlags::CLOEXEC).ok()?;
        Some(Self(Arc::new(fd)))
    }

    /// Opens the device that an earlier daemon left, without giving it carrier.
    pub fn attach(name: &str, mode: packet::Mode) -> io::Result<Self> {
        attach(name, flags(mode) | libc::IFF_NO_CARRIER).map(Self::detached)
    }

    fn detached(fd: Arc<OwnedFd>) -> Self {
        // This fails on a single-queue device. The next daemon then uses the descriptor as its
        // queue.
        let _ = request(&fd, libc::TUNSETQUEUE, "", libc::IFF_DETACH_QUEUE);
        Self(fd)
    }

    /// Opens the device's queues, and leaves its carrier as it is.
    pub fn into_tun(self, name: &str, kind: TunKind, queues: u16) -> io::Result<Tun> {
        if !kind.is_multi_queue {
            return Tun::with_one_queue(self.0, kind.has_header);
        }
        let tun = Tun::take_over(name, kind.mode, queues)?;
        // The kernel redistributes the flows whenever a queue is attached. A packet that was queued
        // before the last one was attached could be overtaken by a later packet of its flow, so
        // such packets are discarded.
        let mut buffer = vec![0; VIRTIO_HEADER + usize::from(u16::MAX)];
        for queue in tun.queues() {
            for _ in 0..MAX_DISCARDED {
                if queue.read(&mut buffer).is_err() {
                    break;
                }
            }
        }
        Ok(tun)
    }
}

impl AsFd for CarrierHolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn is_attached_to(fd: RawFd, name: &str) -> bool {
    let device = rustix::fs::stat(format!("/proc/self/fd/{fd}")).map(|file| file.st_rdev);
    if device != Ok(rustix::fs::makedev(TUN_DEVICE.0, TUN_DEVICE.1)) {
        return false;
    }
    let mut ifreq = ifreq_for("");
    // SAFETY: on a TUN descriptor, this request writes one `ifreq`.
    let answered = check(unsafe { libc::ioctl(fd, libc::TUNGETIFF, &raw mut ifreq) });
    answered.is_ok() && ifreq.ifr_name == ifreq_for(name).ifr_name
}
