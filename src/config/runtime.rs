//! A link's run-time files: its lock, control socket, log, saved state and learnt state.
//!
//! They are named by namespace and interface index, which unlike the name cannot change.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::netdev::Netlink;
use crate::util::failure::Failure;

/// The environment variable that moves the directory.
pub const DIRECTORY_VARIABLE: &str = "IBTUN_RUNTIME_DIR";
/// The lock is last, as it guards the others.
const EXTENSIONS: [&str; 8] =
    ["json", "new", "learnt", "learnt-new", "sock", "log", "restart", "lock"];
/// A daemon takes its lock within this time of making the file.
const LOCKING: Duration = Duration::from_secs(10);

/// The files of one link, whether or not they exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Files {
    directory: PathBuf,
    namespace: u64,
    index: u32,
}

impl Files {
    /// Those of the device with this index in the namespace of `netlink`.
    pub fn of(netlink: &Netlink, index: u32) -> Result<Self, Failure> {
        let given = std::env::var_os(DIRECTORY_VARIABLE).filter(|path| !path.is_empty());
        let directory = std::path::absolute(given.unwrap_or_else(|| "/run/ibtun".into()));
        let directory = directory.map_err(Failure::cannot("find the run-time directory"))?;
        Self::within(directory, netlink, index)
    }

    /// The same in another directory than this process's own.
    pub fn within(directory: PathBuf, netlink: &Netlink, index: u32) -> Result<Self, Failure> {
        let namespace = netlink.namespace_cookie();
        let namespace =
            namespace.map_err(Failure::cannot("identify the namespace, which needs Linux 5.14"))?;
        Ok(Self::at(directory, namespace, index))
    }

    pub(super) fn at(directory: PathBuf, namespace: u64, index: u32) -> Self {
        Self { directory, namespace, index }
    }

    /// Those of every link that has saved state in the namespace, by index.
    pub fn all(netlink: &Netlink) -> Result<Vec<Self>, Failure> {
        let here = Self::of(netlink, 0)?;
        let all = here.neighbouring()?.into_iter();
        Ok(all.filter(|files| files.namespace == here.namespace && files.exist()).collect())
    }

    /// The cookie of each namespace in which a link has saved state.
    pub fn namespaces(netlink: &Netlink) -> Result<BTreeSet<u64>, Failure> {
        let all = Self::of(netlink, 0)?.neighbouring()?;
        Ok(all.iter().filter(|files| files.exist()).map(|files| files.namespace).collect())
    }

    /// Those of each link, in any namespace, that has a file in the same directory.
    fn neighbouring(&self) -> Result<BTreeSet<Self>, Failure> {
        let entries = match fs::read_dir(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            other => other.map_err(Failure::cannot_use("read", &self.directory))?,
        };
        let owner = |name: &str| {
            let (stem, extension) = name.split_once('.')?;
            let (namespace, index) =
                stem.split_once('-').filter(|_| EXTENSIONS.contains(&extension))?;
            Some(Self::at(self.directory.clone(), namespace.parse().ok()?, index.parse().ok()?))
        };
        Ok(entries.flatten().filter_map(|entry| owner(entry.file_name().to_str()?)).collect())
    }

    /// Removes the files that no daemon will use again: those of devices that were deleted while
    /// they had none, and those of daemons that were killed as they started.
    pub fn sweep(&self, netlink: &Netlink) {
        for files in self.neighbouring().unwrap_or_default() {
            let is_abandoned = if files.namespace == self.namespace {
                matches!(netlink.link(files.index), Ok(None))
            } else {
                // Whether its device is there cannot be seen from here.
                let made = fs::metadata(files.path("lock")).and_then(|lock| lock.modified());
                !files.exist() && made.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > LOCKING))
            };
            if is_abandoned && let Ok(Some(_lock)) = files.lock() {
                files.remove();
            }
        }
    }

    /// Where they are.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The device's interface index.
    pub fn index(&self) -> u32 {
        self.index
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.directory.join(format!("{}-{}.{extension}", self.namespace, self.index))
    }

    /// The control socket.
    pub fn socket(&self) -> PathBuf {
        self.path("sock")
    }

    /// Where a daemon in the background logs.
    pub fn log(&self) -> PathBuf {
        self.path("log")
    }

    pub(super) fn saved_state(&self) -> PathBuf {
        self.path("json")
    }

    /// Where the saved state is written before it replaces the old.
    /// The user that the link's daemon runs as, or last ran as.
    pub fn owner(&self) -> Option<u32> {
        std::fs::metadata(self.saved_state()).ok().map(|file| file.uid())
    }

    pub(super) fn draft(&self) -> PathBuf {
        self.path("new")
    }

    /// What the link has learnt from its peers.
    pub fn learnt_state(&self) -> PathBuf {
        self.path("learnt")
    }

    /// Where the learnt state is written before it replaces the old.
    pub fn learnt_draft(&self) -> PathBuf {
        self.path("learnt-new")
    }

    /// Whether the device is an ibtun link.
    pub fn exist(&self) -> bool {
        self.saved_state().exists()
    }

    /// Says that this process is about to execute a new daemon, or has. The mark is a symbolic link
    /// to the process, so it does not outlast one that dies, and needs no room on a full disk.
    pub fn mark_restart(&self, is_under_way: bool) {
        // Without the mark, a command meanwhile is told that there is no daemon.
        let _ = fs::remove_file(self.path("restart"));
        if is_under_way {
            let _ = symlink(format!("/proc/{}/cwd", std::process::id()), self.path("restart"));
        }
    }

    /// Whether a new daemon is about to listen.
    pub fn is_restarting(&self) -> bool {
        // Another user may not follow the link, but learns from that too that the process lives.
        fs::metadata(self.path("restart"))
            .map_or_else(|error| error.kind() == io::ErrorKind::PermissionDenied, |_| true)
    }

    /// Takes the lock that a daemon holds for life. `None` if one does.
    pub fn lock(&self) -> Result<Option<File>, Failure> {
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&self.directory);
        let unmade = |path: &Path, error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::refused(format!(
                "no permission to create {path:?}; run as root, or set {DIRECTORY_VARIABLE} to a \
                 directory of your own"
            )),
            _ => Failure::cannot_use("create", path)(error),
        };
        made.map_err(|error| unmade(&self.directory, error))?;
        let path = self.path("lock");
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&path);
        let file = file.map_err(|error| unmade(&path, error))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Failure::cannot_use("lock", &path)(error)),
        }
    }

    /// Removes them all. The caller holds the lock.
    pub fn remove(&self) {
        for extension in EXTENSIONS {
            // Most often it was never there.
            let _ = fs::remove_file(self.path(extension));
        }
    }
}
