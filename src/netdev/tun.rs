//! A TUN or TAP device. One that a link makes has several queues and virtio-net headers.
#![allow(unsafe_code)]

pub mod anchor;

use std::ffi::{c_int, c_short, c_ulong};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::sockopt::ifreq_for;
use crate::packet::{self, Offloads, VIRTIO_HEADER};

fn flags(mode: packet::Mode) -> c_int {
    let kind = match mode {
        packet::Mode::Ip => libc::IFF_TUN,
        packet::Mode::Ethernet => libc::IFF_TAP,
    };
    kind | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE
}

/// How a device was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunKind {
    /// TUN or TAP.
    pub mode: packet::Mode,
    /// Whether it can have more than one queue.
    pub is_multi_queue: bool,
    /// Whether a virtio-net header comes before each packet.
    pub has_header: bool,
    /// How many descriptors are open on it. The kernel tells that only for a multi-queue device.
    pub descriptors: u32,
}

/// One queue of the device. Each packet has a virtio-net header before it, even if the device has none.
#[derive(Clone)]
pub struct TunQueue {
    reader: Arc<OwnedFd>,
    /// Detached, because a write through an attached queue would move its flow to that queue.
    writer: Arc<OwnedFd>,
    has_header: bool,
}

impl TunQueue {
    /// Takes the next packet. Never blocks.
    #[inline]
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.has_header {
            return Ok(rustix::io::read(&self.reader, buffer)?);
        }
        let (header, room) = buffer.split_first_chunk_mut().ok_or(io::ErrorKind::InvalidInput)?;
        *header = [0; VIRTIO_HEADER];
        Ok(VIRTIO_HEADER + rustix::io::read(&self.reader, room)?)
    }

    /// Delivers a packet.
    #[inline]
    pub fn write(&self, packet: &[u8]) -> io::Result<()> {
        let packet =
            if self.has_header { packet } else { packet.get(VIRTIO_HEADER..).unwrap_or_default() };
        Ok(rustix::io::write(&self.writer, packet).map(drop)?)
    }

    /// Whether a read failed only because there is no packet.
    #[inline]
    pub fn means_empty(error: &io::Error) -> bool {
        error.raw_os_error() == Some(libc::EAGAIN)
    }

    /// Whether a write failed because the device is down.
    #[inline]
    pub fn means_down(error: &io::Error) -> bool {
        error.raw_os_error() == Some(libc::EIO)
    }

    /// Whether a read or a write failed because the device has been deleted.
    #[inline]
    pub fn means_deleted(error: &io::Error) -> bool {
        error.raw_os_error() == Some(libc::EBADFD)
    }
}

impl AsFd for TunQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

/// The device. Unless it is made persistent, it goes with its last descriptor.
pub struct Tun {
    first: Arc<OwnedFd>,
    queues: Vec<TunQueue>,
}

impl Tun {
    /// Makes a device in this thread's namespace. Fails if the name is taken.
    pub fn create(name: &str, mode: packet::Mode, queues: u16) -> io::Result<Self> {
        let tun = Self::open(name, queues, flags(mode) | libc::IFF_TUN_EXCL, flags(mode))?;
        // With no owner, anyone could attach to it.
        set(&tun.first, libc::TUNSETOWNER, rustix::process::geteuid().as_raw().into())?;
        Ok(tun)
    }

    /// Attaches to the device that an earlier daemon left, without giving it carrier.
    pub fn take_over(name: &str, mode: packet::Mode, queues: u16) -> io::Result<Self> {
        let flags = flags(mode) | libc::IFF_NO_CARRIER;
        Self::open(name, queues, flags, flags)
    }

    /// Attaches to a device that someone else has made. Its owner needs no capability for that.
    pub fn adopt(name: &str, kind: TunKind, queues: u16) -> io::Result<Self> {
        let tun = Self::attach_to(name, kind, queues)?;
        // The device keeps the size that its last user has set, and QEMU's is another.
        let size = c_int::try_from(VIRTIO_HEADER).map_err(io::Error::other)?;
        set_int(&tun.first, libc::TUNSETVNETHDRSZ, size).map(|()| tun)
    }

    fn attach_to(name: &str, kind: TunKind, queues: u16) -> io::Result<Self> {
        let TunKind { mode, is_multi_queue, has_header, .. } = kind;
        let first = match (is_multi_queue, has_header) {
            (true, _) => return Self::take_over(name, mode, queues),
            (false, true) => attach(name, flags(mode) & !libc::IFF_MULTI_QUEUE)?,
            (false, false) => attach_plain(name, mode)?,
        };
        let only = TunQueue { reader: Arc::clone(&first), writer: Arc::clone(&first), has_header };
        Ok(Self { first, queues: vec![only] })
    }

    fn open(name: &str, count: u16, first_flags: c_int, flags: c_int) -> io::Result<Self> {
        let first = attach(name, first_flags)?;
        let mut queues = Vec::new();
        for index in 0..count {
            // The kernel records each packet as received on the queue number that its writer had
            // when it was detached. RPS and XDP warn if the device has no such queue. So the writer
            // attaches first, and gets the number `index`. Detaching it gives the reader that number.
            let writer = if index == 0 { Arc::clone(&first) } else { attach(name, flags)? };
            let reader = attach(name, flags)?;
            request(&writer, libc::TUNSETQUEUE, "", libc::IFF_DETACH_QUEUE)?;
            queues.push(TunQueue { reader, writer, has_header: true });
        }
        Ok(Self { first, queues })
    }

    /// Its queues.
    pub fn queues(&self) -> &[TunQueue] {
        &self.queues
    }

    /// Whether it outlives the daemon.
    pub fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        set(&self.first, libc::TUNSETPERSIST, persistent.into())
    }

    /// Turns on all the offloads that the kernel has, or none, and says which.
    pub fn set_offloads(&self, on: bool) -> io::Result<Offloads> {
        let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
        let udp = libc::TUN_F_USO4 | libc::TUN_F_USO6;
        let offer = |flags: u32| set(&self.first, libc::TUNSETOFFLOAD, flags.into());
        if !on || self.queues.iter().any(|queue| !queue.has_header) {
            return offer(0).map(|()| Offloads::None);
        }
        offer(tcp | udp)
            .map(|()| Offloads::TcpAndUdp)
            .or_else(|_| offer(tcp).map(|()| Offloads::Tcp))
    }

    /// Gives or takes its carrier.
    pub fn set_carrier(&self, carrier: bool) -> io::Result<()> {
        set_int(&self.first, libc::TUNSETCARRIER, carrier.into())
    }
}

fn attach(name: &str, flags: c_int) -> io::Result<Arc<OwnedFd>> {
    let mode = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let fd = rustix::fs::open("/dev/net/tun", mode, Mode::empty())?;
    request(&fd, libc::TUNSETIFF, name, flags)?;
    Ok(Arc::new(fd))
}

fn attach_plain(name: &str, mode: packet::Mode) -> io::Result<Arc<OwnedFd>> {
    let mode = match mode {
        packet::Mode::Ip => tun_tap::Mode::Tun,
        packet::Mode::Ethernet => tun_tap::Mode::Tap,
    };
    let device = tun_tap::Iface::without_packet_info(name, mode)?;
    // SAFETY: the device has given up its descriptor, which is open, and nothing else has it.
    let fd = unsafe { OwnedFd::from_raw_fd(device.into_raw_fd()) };
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(Arc::new(fd))
}

/// One of the requests that take a `struct ifreq`.
#[expect(clippy::cast_possible_truncation, reason = "the flags are 16 bits, the highest included")]
fn request(fd: &OwnedFd, request: libc::Ioctl, name: &str, flags: c_int) -> io::Result<()> {
    let mut ifreq = ifreq_for(name);
    ifreq.ifr_ifru.ifru_flags = flags as c_short;
    // SAFETY: these requests read and write one `ifreq`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut ifreq) })
}

/// One of the requests that take a number.
fn set(fd: &OwnedFd, request: libc::Ioctl, value: c_ulong) -> io::Result<()> {
    // SAFETY: these requests do not take their argument for a pointer.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, value) })
}

/// One of the requests that take a pointer to an `int`.
fn set_int(fd: &OwnedFd, request: libc::Ioctl, value: c_int) -> io::Result<()> {
    // SAFETY: these requests read one `int`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw const value) })
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
