//! Opening a link's device: creating it, adopting it, or taking it over from an earlier daemon.
//!
//! A daemon never opens a device that another process has open, as the kernel would divide the
//! packets between them. Without `adopt on`, it opens only a device that ibtun has created.

use std::io;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::netdev::{CarrierHolder, LinkInfo, Netlink, Tun, TunKind, owner_tag};
use crate::util::error::Failure;

/// How long a daemon that was killed may take to close its queues.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_POLL: Duration = Duration::from_millis(2);

/// A device that already has the link's name.
pub(super) struct ExistingDevice<'a> {
    pub info: &'a LinkInfo,
    /// Whether the run-time directory has saved state for it.
    pub has_state: bool,
    /// The descriptor with which the previous daemon kept the device open.
    pub anchor: Option<CarrierHolder>,
}

/// Opens the device's queues. The device must be in the calling thread's namespace.
pub(super) fn open_device(
    name: &str,
    settings: &Settings,
    existing: Option<ExistingDevice<'_>>,
    netlink: &Netlink,
) -> Result<Tun, Failure> {
    let queues = settings.queue_count();
    let failed = |error| open_failure(name, &error);
    let Some(ExistingDevice { info, has_state, anchor }) = existing else {
        if settings.adopt {
            // The device may be created later. So this is not a mistake in the settings, and a
            // service manager should try again.
            return Err(Failure::refused(format!(
                "there is no device {name} to adopt; make it with `ip tuntap add`"
            )));
        }
        return Tun::create(name, settings.mode, queues).map_err(failed);
    };
    let may_open = settings.adopt || has_state || owner_tag::is_tagged(info);
    let Some(kind) = info.tun.filter(|_| may_open) else {
        return Err(failed(io::ErrorKind::ResourceBusy.into()));
    };
    if let Some(anchor) = anchor {
        return anchor.into_tun(name, kind, queues).map_err(failed);
    }
    let was_ours = has_state || owner_tag::is_tagged(info);
    if kind.descriptors > 0 && !(was_ours && await_close(netlink, info.index)) {
        return Err(in_use(name));
    }
    if settings.adopt {
        return adopt(name, kind, queues);
    }
    if kind.mode != settings.mode {
        return Err(Failure::refused(format!(
            "an earlier ibtun left {name} in `mode {}`, and `mode` cannot change; give that mode, \
             or delete the device with `ip link del`",
            kind.mode
        )));
    }
    let anchor = CarrierHolder::attach(name, kind.mode).map_err(failed)?;
    // A daemon with another run-time directory, and so another lock, may be starting too.
    if open_descriptors(netlink, info.index) > 1 {
        return Err(in_use(name));
    }
    anchor.into_tun(name, kind, queues).map_err(failed)
}

/// How many descriptors have the device open. If the device is gone, the next step reports that.
fn open_descriptors(netlink: &Netlink, index: u32) -> u32 {
    let kind = netlink.link(index).ok().flatten().and_then(|device| device.tun);
    kind.map_or(0, |kind| kind.descriptors)
}

/// Waits for an exiting daemon to close the device. Returns false if the device stays open.
fn await_close(netlink: &Netlink, index: u32) -> bool {
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    while open_descriptors(netlink, index) > 0 {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(CLOSE_POLL);
    }
    true
}

fn adopt(name: &str, kind: TunKind, queues: u16) -> Result<Tun, Failure> {
    Tun::adopt(name, kind, queues).map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY) => in_use(name),
        Some(libc::EPERM) => Failure::refused(format!(
            "no permission to adopt {name}; run as the user that `ip tuntap` shows for it"
        )),
        Some(libc::EACCES) => {
            Failure::refused("no permission to open /dev/net/tun; `chmod 666` it")
        }
        _ => open_failure(name, &error),
    })
}

fn in_use(name: &str) -> Failure {
    Failure::refused(format!("another program has {name} open; end it, or choose another name"))
}

fn open_failure(name: &str, error: &io::Error) -> Failure {
    Failure::refused(match error.kind() {
        io::ErrorKind::ResourceBusy => {
            format!("another device is named {name}; choose another name, or see `adopt on`")
        }
        io::ErrorKind::PermissionDenied => {
            format!("no permission to create {name}; run as root, or with CAP_NET_ADMIN")
        }
        io::ErrorKind::NotFound => "/dev/net/tun is missing; run `modprobe tun`".into(),
        _ => format!("cannot open the TUN device {name}: {error}"),
    })
}
