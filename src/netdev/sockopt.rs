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

/// A `struct ethtool_cmd`. Word 0 is the command. The low half of the speed begins word 3, and the high
/// half begins word 7.
type EthtoolCommand = [[u8; 4]; 11];
const ETHTOOL_GSET: u32 = 1;
const ETHTOOL_SSET: u32 = 2;

fn ethtool(
    socket: BorrowedFd<'_>,
    name: &str,
    number: u32,
    mut command: EthtoolCommand,
) -> io::Result<EthtoolCommand> {
    command[0] = number.to_ne_bytes();
    let mut ifreq = ifreq_for(name);
    ifreq.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: this request reads one `ifreq`, and reads or writes one `ethtool_cmd` where that points.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut ifreq) };
    if status == 0 { Ok(command) } else { Err(io::Error::last_os_error()) }
}

/// The speed of a device in the socket's namespace, in Mbit/s.
pub(super) fn speed(socket: BorrowedFd<'_>, name: &str) -> Option<u32> {
    let command = ethtool(socket, name, ETHTOOL_GSET, EthtoolCommand::default()).ok()?;
    let half = |[first, second, ..]: [u8; 4]| u32::from(u16::from_ne_bytes([first, second]));
    Some(half(command[7]) << 16 | half(command[3])).filter(|speed| !matches!(*speed, 0 | u32::MAX))
}

/// Sets the speed that a TUN device in the socket's namespace reports, in Mbit/s.
pub(super) fn set_speed(socket: BorrowedFd<'_>, name: &str, speed: u32) -> io::Result<()> {
    let mut command = ethtool(socket, name, ETHTOOL_GSET, EthtoolCommand::default())?;
    let set_half = |[first, second, ..]: &mut [u8; 4], half: u32| {
        [*first, *second] = u16::try_from(half & 0xffff).unwrap_or(0).to_ne_bytes();
    };
    set_half(&mut command[3], speed);
    set_half(&mut command[7], speed >> 16);
    ethtool(socket, name, ETHTOOL_SSET, command).map(drop)
}
