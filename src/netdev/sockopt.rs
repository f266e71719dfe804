//! The socket options and ioctls for which rustix has no wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const SO_NETNS_COOKIE: libc::c_int = 71;

/// Reads a socket option that consists of `N` 32-bit words.
fn words<const N: usize>(socket: BorrowedFd<'_>, option: libc::c_int) -> io::Result<[[u8; 4]; N]> {
    let mut words = [[0; 4]; N];
    let mut size = libc::socklen_t::try_from(size_of_val(&words)).map_err(io::Error::other)?;
    let (fd, buffer) = (socket.as_raw_fd(), words.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `size` bytes to `buffer`, and any bytes are valid there.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, option, buffer, &raw mut size) } {
        0 => Ok(words),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The cookie of a socket's namespace. It needs Linux 5.14.
pub(super) fn cookie(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let [[b0, b1, b2, b3], [b4, b5, b6, b7]] = words(socket, SO_NETNS_COOKIE)?;
    Ok(u64::from_ne_bytes([b0, b1, b2, b3, b4, b5, b6, b7]))
}

/// The process id and the user id at the other end of a Unix socket.
///
/// The process id is 0 if the process is in another PID namespace. rustix's type cannot hold 0.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let [process, user, _group] = words(socket, libc::SO_PEERCRED)?.map(u32::from_ne_bytes);
    Ok((process, user))
}

/// An `ifreq` that names this device, with all other fields zero.
pub(super) fn ifreq_for(name: &str) -> libc::ifreq {
    // SAFETY: the struct is plain data.
    let mut ifreq: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in ifreq.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1).zip(name.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    ifreq
}

/// The speed of a device in the socket's namespace, in Mbit/s.
pub(super) fn speed(socket: BorrowedFd<'_>, name: &str) -> Option<u32> {
    const ETHTOOL_GSET: u32 = 1;
    // This is a `struct ethtool_cmd`. The low half of the speed is at byte 12, and the high half at
    // byte 28.
    let mut command = [[0_u8; 4]; 11];
    command[0] = ETHTOOL_GSET.to_ne_bytes();
    let mut ifreq = ifreq_for(name);
    ifreq.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: this request reads one `ifreq`, and writes one `ethtool_cmd` where that points.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut ifreq) };
    let half = |[first, second, ..]: [u8; 4]| u32::from(u16::from_ne_bytes([first, second]));
    let speed = half(command[7]) << 16 | half(command[3]);
    (status == 0 && !matches!(speed, 0 | u32::MAX)).then_some(speed)
}
