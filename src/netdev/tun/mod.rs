//! A link's TUN or TAP device. A device that ibtun creates has several queues and virtio-net
//! headers. An adopted device may have neither.
#![allow(unsafe_code)]

mod carrier_holder;
pub mod owner_tag;

use std::ffi::{c_int, c_short, c_ulong};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::sockopt::ifreq_for;
use crate::packet::{self, Offloads, VIRTIO_HEADER};

pub use carrier_holder::CarrierHolder;

/// `TUN_F_UDP_TUNNEL_GSO` and `TUN_F_UDP_TUNNEL_GSO_CSUM`.
const TUNNEL_OFFLOADS: u32 = 0x180;
/// The size of the virtio-net header on a new device.
const DEFAULT_HEADER: usize = 10;

fn flags(mode: packet::Mode) -> c_int {
    let kind = match mode {
        packet::Mode::Ip => libc::IFF_TUN,
        packet::Mode::Ethernet => libc::IFF_TAP,
    };
    kind | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE
}

/// The flags with which a device was created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunKind {
    /// TUN or TAP.
    pub mode: packet::Mode,
    /// Whether it can have more than one queue.
    pub is_multi_queue: bool,
    /// Whether a virtio-net header comes before each packet.
    pub has_header: bool,
    /// How many descriptors are open on the device. The kernel reports this only for a multi-queue
    /// device.
    pub descriptors: u32,
}

/// One queue of the device. Callers always see a virtio-net header before each packet. If the
/// device uses none, the queue adds and removes it.
#[derive(Clone)]
pub struct TunQueue {
    reader: Arc<OwnedFd>,
    /// This descriptor is detached from the device's queues, because a write through an attached
    /// queue would move the packet's flow to that queue.
    writer: Arc<OwnedFd>,
    has_header: bool,
}

impl TunQueue {
    /// Reads the next packet, without blocking.
    #[inline]
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.has_header {
            return Ok(rustix::io::read(&self.reader, buffer)?);
        }
        let (header, room) = buffer.split_first_chunk_mut().ok_or(io::ErrorKind::InvalidInput)?;
        *header = [0; VIRTIO_HEADER];
        Ok(VIRTIO_HEADER + rustix::io::read(&self.reader, room)?)
    }

    /// Delivers a packet to the kernel's network stack.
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

/// An open device. Unless it is persistent, the kernel deletes it when its last descriptor is
/// closed.
pub struct Tun {
    first: Arc<OwnedFd>,
    queues: Vec<TunQueue>,
}

impl Tun {
    /// Creates a device in this thread's namespace. Fails if the name is in use.
    pub fn create(name: &str, mode: packet::Mode, queues: u16) -> io::Result<Self> {
        let tun = Self::open(name, queues, flags(mode) | libc::IFF_TUN_EXCL, flags(mode))?;
        // Any user could attach to a device that has no owner.
        set(&tun.first, libc::TUNSETOWNER, rustix::process::geteuid().as_raw().into())?;
        Ok(tun)
    }

    /// Attaches to the device that an earlier daemon left, without giving it carrier.
    pub fn take_over(name: &str, mode: packet::Mode, queues: u16) -> io::Result<Self> {
        let flags = flags(mode) | libc::IFF_NO_CARRIER;
        Self::open(name, queues, flags, flags)
    }

    /// Attaches to a device that someone else has created. The device's owner needs no capability
    /// for this.
    pub fn adopt(name: &str, kind: TunKind, queues: u16) -> io::Result<Self> {
        let TunKind { mode, is_multi_queue, has_header, .. } = kind;
        let first = match (is_multi_queue, has_header) {
            (true, _) => return Self::take_over(name, mode, queues),
            (false, true) => attach(name, flags(mode) & !libc::IFF_MULTI_QUEUE)?,
            (false, false) => attach_plain(name, mode)?,
        };
        Self::with_one_queue(first, has_header)
    }

    fn with_one_queue(first: Arc<OwnedFd>, has_header: bool) -> io::Result<Self> {
        set_header_size(&first, VIRTIO_HEADER)?;
        let only = TunQueue { reader: Arc::clone(&first), writer: Arc::clone(&first), has_header };
        Ok(Self { first, queues: vec![only] })
    }

    fn open(name: &str, count: u16, first_flags: c_int, flags: c_int) -> io::Result<Self> {
        let first = attach(name, first_flags)?;
        set_header_size(&first, VIRTIO_HEADER)?;
        let mut queues = Vec::new();
        for index in 0..count {
            // The kernel records each packet as received on the queue number that its writer had
            // when it was detached. RPS and XDP warn if the device has no such queue. So the writer
            // attaches first, and gets the number `index`. Detaching it gives the reader that
            // number.
            let writer = if index == 0 { Arc::clone(&first) } else { attach(name, flags)? };
            let reader = attach(name, flags)?;
            request(&writer, libc::TUNSETQUEUE, "", libc::IFF_DETACH_QUEUE)?;
            queues.push(TunQueue { reader, writer, has_header: true });
        }
        Ok(Self { first, queues })
    }

    /// The device's queues.
    pub fn queues(&self) -> &[TunQueue] {
        &self.queues
    }

    /// Sets whether the device outlives the daemon.
    pub fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        set(&self.first, libc::TUNSETPERSIST, persistent.into())
    }

    /// Turns on all offloads that the kernel supports, or turns them all off. Returns those that
    /// are on.
    pub fn set_offloads(&self, on: bool) -> io::Result<Offloads> {
        let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
        let udp = libc::TUN_F_USO4 | libc::TUN_F_USO6;
        let offer = |flags: u32| set(&self.first, libc::TUNSETOFFLOAD, flags.into());
        if !on || self.queues.iter().any(|queue| !queue.has_header) {
            return offer(0).map(|()| Offloads::NONE);
        }
        offer(tcp | udp | TUNNEL_OFFLOADS)
            .map(|()| Offloads::ALL)
            .or_else(|_| offer(tcp | udp).map(|()| Offloads { tunnels: false, ..Offloads::ALL }))
            .or_else(|_| offer(tcp).map(|()| Offloads::TCP))
    }

    /// Restores the offloads and the header size of a new device, which the next program may expect. The
    /// queues must not be used afterwards.
    pub fn restore_defaults(&self) -> io::Result<()> {
        self.set_offloads(false)?;
        set_header_size(&self.first, DEFAULT_HEADER)
    }

    /// Turns the device's carrier on or off.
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

/// A device keeps the header size that its last user has set.
fn set_header_size(fd: &OwnedFd, size: usize) -> io::Result<()> {
    set_int(fd, libc::TUNSETVNETHDRSZ, c_int::try_from(size).map_err(io::Error::other)?)
}

fn attach_plain(name: &str, mode: packet::Mode) -> io::Result<Arc<OwnedFd>> {
    let mode = match mode {
        packet::Mode::Ip => tun_tap::Mode::Tun,
        packet::Mode::Ethernet => tun_tap::Mode::Tap,
    };
    let device = tun_tap::Iface::without_packet_info(name, mode)?;
    // SAFETY: `into_raw_fd` returns an open descriptor that nothing else owns.
    let fd = unsafe { OwnedFd::from_raw_fd(device.into_raw_fd()) };
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(Arc::new(fd))
}

/// Makes an ioctl whose argument is a `struct ifreq`.
#[expect(clippy::cast_possible_truncation, reason = "the flags are 16 bits, the highest included")]
fn request(fd: &OwnedFd, request: libc::Ioctl, name: &str, flags: c_int) -> io::Result<()> {
    let mut ifreq = ifreq_for(name);
    ifreq.ifr_ifru.ifru_flags = flags as c_short;
    // SAFETY: these requests read and write one `ifreq`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut ifreq) })
}

/// Makes an ioctl whose argument is a number.
fn set(fd: &OwnedFd, request: libc::Ioctl, value: c_ulong) -> io::Result<()> {
    // SAFETY: these requests do not use their argument as a pointer.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, value) })
}

/// Makes an ioctl whose argument is a pointer to an `int`.
fn set_int(fd: &OwnedFd, request: libc::Ioctl, value: c_int) -> io::Result<()> {
    // SAFETY: these requests read one `int`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw const value) })
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The kinds of super-packet into which ibtun may merge packets, for a device with these offloads.
///
/// Before Linux 6.9, a VXLAN or Geneve socket treats a UDP super-packet as a single datagram, and
/// so corrupts the packets inside. The kernel cannot be asked about this, so its version decides.
pub fn safe_to_merge(offloads: Offloads) -> Offloads {
    safe_to_merge_on(&rustix::system::uname().release().to_string_lossy(), offloads)
}

fn safe_to_merge_on(release: &str, offloads: Offloads) -> Offloads {
    let numbers = release.split(['.', '-']).map_while(|word| word.parse::<u32>().ok());
    Offloads { udp: offloads.udp && numbers.ge([6, 9]), ..offloads }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagrams_are_merged_from_linux_6_9_on() {
        let merges = |release| safe_to_merge_on(release, Offloads::ALL).udp;
        assert_eq!(["5.14.0-503.el9", "6.8.0-51-generic", "odd"].map(merges), [false; 3]);
        assert_eq!(["6.9-rc7", "6.12.22+deb12-amd64", "7.0.0"].map(merges), [true; 3]);
    }
}
