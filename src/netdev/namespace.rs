//! Opening, creating and entering network namespaces.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Where `ip netns` keeps its names.
const NAMES: &str = "/run/netns";

/// An open network namespace.
pub struct Namespace {
    file: File,
    identity: (u64, u64),
    /// The path from which it was opened, or `None` for the namespace that this process runs in.
    opened_as: Option<PathBuf>,
    /// The name or process that keeps the namespace alive, apart from this process.
    watched_path: Option<PathBuf>,
}

fn identify(path: impl AsRef<Path>) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

fn entries(directory: &str) -> impl Iterator<Item = String> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    all.filter_map(|entry| entry.file_name().into_string().ok())
}

/// A path in `/proc` by which other processes can open this descriptor, while it stays open.
pub fn path_of_descriptor(descriptor: BorrowedFd<'_>) -> io::Result<PathBuf> {
    Ok(fs::canonicalize("/proc/self")?.join(format!("fd/{}", descriptor.as_raw_fd())))
}

impl Namespace {
    /// Creates a namespace that has no name. Its path is valid for as long as this value lives.
    pub fn create() -> io::Result<Self> {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        };
        let creator = std::thread::Builder::new().spawn(make)?;
        let file = creator.join().map_err(|_| io::ErrorKind::Interrupted)??;
        let path = path_of_descriptor(file.as_fd())?;
        Ok(Self {
            file,
            identity: identify(&path)?,
            opened_as: Some(path.clone()),
            watched_path: Some(path),
        })
    }

    /// This thread's namespace.
    pub fn current() -> io::Result<Self> {
        let own = "/proc/thread-self/ns/net";
        let (file, identity) = (File::open(own)?, identify(own)?);
        // The host's namespace is never abandoned, even if someone gives it a name and deletes that
        // name again.
        let is_hosts = identify("/proc/1/ns/net").is_ok_and(|host| host == identity);
        let names = fs::read_dir(NAMES).into_iter().flatten().flatten().map(|entry| entry.path());
        let watched_path =
            names.filter(|_| !is_hosts).find(|name| identify(name).is_ok_and(|it| it == identity));
        Ok(Self { file, identity, opened_as: None, watched_path })
    }

    /// Opens a namespace. `which` is a name from `ip netns`, a process id, or a path.
    pub fn open(which: &str) -> io::Result<Self> {
        let named = Path::new(NAMES).join(which);
        let path = match which.parse::<u32>() {
            _ if which.contains('/') => std::path::absolute(which)?,
            Ok(pid) if !named.exists() => format!("/proc/{pid}/ns/net").into(),
            _ => named,
        };
        // The path could be a pipe, and opening a pipe would block.
        let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, rustix::fs::Mode::empty())?);
        Ok(Self {
            file,
            identity: identify(&path)?,
            opened_as: Some(path.clone()),
            watched_path: Some(path),
        })
    }

    /// The names of all namespaces that `ip netns` knows, sorted.
    pub fn names() -> impl Iterator<Item = String> {
        entries(NAMES).collect::<BTreeSet<_>>().into_iter()
    }

    /// The id of every process. Each can be given to [`Self::open`].
    pub fn processes() -> impl Iterator<Item = String> {
        entries("/proc").filter(|name| name.parse::<u32>().is_ok())
    }

    /// The device and inode numbers, which no other existing namespace has.
    pub fn identity(&self) -> (u64, u64) {
        self.identity
    }

    /// The path from which the namespace was opened.
    pub fn path(&self) -> Option<&Path> {
        self.opened_as.as_deref()
    }

    /// Whether this thread is in the namespace.
    pub fn is_current(&self) -> bool {
        identify("/proc/thread-self/ns/net").is_ok_and(|own| own == self.identity)
    }

    /// Moves this thread into the namespace.
    pub fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// Runs `work` in the namespace. Sockets and devices that `work` opens stay in the namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        if self.is_current() {
            return work();
        }
        std::thread::scope(|scope| {
            let visit = || self.enter().and_then(|()| work());
            let thread = std::thread::Builder::new().spawn_scoped(scope, visit)?;
            thread.join().map_err(|_| io::ErrorKind::Interrupted)?
        })
    }

    /// Whether the namespace depends on a name that can be deleted, or on a process that can exit.
    pub fn can_be_abandoned(&self) -> bool {
        self.watched_path.is_some()
    }

    /// Whether the namespace's name or process is gone, so that only this process keeps it alive.
    pub fn is_abandoned(&self) -> bool {
        self.watched_path.as_ref().is_some_and(|watched_path| match identify(watched_path) {
            Ok(identity) => identity != self.identity,
            Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        })
    }
}
