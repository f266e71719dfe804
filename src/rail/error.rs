//! Why a fabric cannot be opened, and why a connection fails.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::netdev::{Local, Unusable};
use crate::wire::Goodbye;

/// The device file of the RDMA connection manager.
const CM_DEVICE: &str = "/dev/infiniband/rdma_cm";

/// Why a rail's fabric cannot be opened.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the error messages document the variants")]
pub enum OpenError {
    #[error("{0} is not an address of this host; give `local` one that `ip address` lists")]
    NotLocal(IpAddr),
    #[error(
        "the underlay has no device {0:?} with an address of the link's IP version, which is 4 \
         unless `local` or `standby` has an IPv6 value; see `ip address`"
    )]
    NoAddressOn(String),
    #[error("the underlay has no address in {0}; give `local` a subnet that `ip address` lists")]
    NoAddressIn(IpNet),
    #[error(
        "{0} is tentative, as duplicate address detection has not finished; that takes a second or \
         two once its port has carrier"
    )]
    Tentative(IpAddr),
    #[error(
        "{0} failed duplicate address detection, as another host has it; `ip address` shows it as \
         `dadfailed`. Give one of the hosts another address"
    )]
    DuplicateAddress(IpAddr),
    #[error(
        "no RDMA device has the address {0}; add one with \
         `rdma link add rxe0 type rxe netdev DEV`, or use `fabric tcp`"
    )]
    NoDevice(IpAddr),
    #[error(
        "cannot open {CM_DEVICE}: {0}; a container must be given the RDMA devices, with the \
         permission to open them"
    )]
    DeviceFile(io::Error),
    #[error("{0} is in use by another link or program; choose another `port`")]
    PortTaken(SocketAddr),
    #[error("no permission to listen at {0}; run as root, or choose a `port` above 1023")]
    PortForbidden(SocketAddr),
    #[error(
        "the locked-memory limit is {limit} KiB and this link needs {needed} KiB; \
         raise it with `ulimit -l {needed}`, or lower `queues`, `txring` and `rxring`"
    )]
    LockedMemory { limit: u64, needed: u64 },
    #[error(
        "with the receive queues that {device} needs, the buffers would take {mebibytes} MiB a \
         queue, which in total is over half of the memory that the daemon may use; lower \
         `queues`, `txring` or `rxring`"
    )]
    Memory { device: String, mebibytes: u64 },
    #[error("{device} cannot have `receive shared`, as {reason}; use `receive auto`")]
    NotShared { device: String, reason: &'static str },
    #[error("{device} allows {most} {what}, and this link needs {needed}; lower {settings}")]
    DeviceLimit {
        device: String,
        what: &'static str,
        most: u64,
        needed: u64,
        settings: &'static str,
    },
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

impl OpenError {
    /// Classifies an error from binding to `local` or listening there.
    pub fn from_bind(local: SocketAddr, error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::AddrNotAvailable => Self::NotLocal(local.ip()),
            ErrorKind::AddrInUse => Self::PortTaken(local),
            ErrorKind::PermissionDenied => Self::PortForbidden(local),
            _ => Self::System("listen", error),
        }
    }

    /// The error for an address at which rdma-core finds no device. That library also finds none if
    /// the kernel has devices, and this process cannot open their files.
    pub fn no_device(local: IpAddr) -> Self {
        let kernel_has =
            |path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
        let has_rdma = kernel_has("/sys/class/infiniband") && kernel_has("/sys/class/misc/rdma_cm");
        match File::options().read(true).write(true).open(CM_DEVICE) {
            Err(error) if has_rdma => Self::DeviceFile(error),
            _ => Self::NoDevice(local),
        }
    }

    /// The error for a value of `local` or `standby` that matches no usable address.
    pub fn no_usable_address(local: &Local, unusable: Option<Unusable>) -> Self {
        match (unusable, local) {
            (Some(Unusable::Tentative(address)), _) => Self::Tentative(address),
            (Some(Unusable::Duplicate(address)), _) => Self::DuplicateAddress(address),
            (None, Local::Address(address)) => Self::NotLocal(*address),
            (None, Local::Device(name)) => Self::NoAddressOn(name.clone()),
            (None, Local::Subnet(subnet)) => Self::NoAddressIn(*subnet),
        }
    }

    /// For `map_err`: wraps a system error with the step that failed.
    pub fn during(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| Self::System(step, error)
    }

    /// Whether the settings ask for something that the device can never do.
    pub fn is_caused_by_settings(&self) -> bool {
        matches!(self, Self::Memory { .. } | Self::NotShared { .. } | Self::DeviceLimit { .. })
    }

    /// Whether the port number is in use, or is one that this process may not use.
    pub fn is_caused_by_port(&self) -> bool {
        matches!(self, Self::PortTaken(_) | Self::PortForbidden(_))
    }

    /// Whether the cause is a missing address or device, which may still appear.
    pub fn is_missing_resource(&self) -> bool {
        matches!(
            self,
            Self::NotLocal(_)
                | Self::NoAddressOn(_)
                | Self::NoAddressIn(_)
                | Self::Tentative(_)
                | Self::DuplicateAddress(_)
                | Self::NoDevice(_)
                | Self::DeviceFile(_)
        )
    }
}

/// Why a connection could not be opened, or has ended.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the error messages document the variants")]
pub enum Fault {
    #[error("the peer cannot be reached")]
    Unreachable,
    #[error("nothing listens there")]
    NoListener,
    #[error("the peer did not answer in time")]
    Timeout,
    #[error("the peer has stopped acknowledging messages")]
    Stalled,
    #[error("the peer's connection manager rejected the request with reason {0}")]
    Rejected(i32),
    #[error("the peer closed the connection")]
    Closed,
    #[error("a send failed: {0}")]
    Send(&'static str),
    #[error(transparent)]
    Goodbye(#[from] Goodbye),
    #[error("too many connections are open or still closing")]
    Limit,
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

impl Fault {
    /// For `map_err`: translates an error about the peer into its own variant, and wraps any other
    /// error with the step that failed.
    pub fn during(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Self::Unreachable,
            ErrorKind::ConnectionRefused => Self::NoListener,
            ErrorKind::TimedOut => Self::Timeout,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
                Self::Closed
            }
            _ => Self::System(step, error),
        }
    }
}
