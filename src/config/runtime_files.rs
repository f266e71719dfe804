//! A link's run-time files: its lock, control socket, log, saved state and learned state.
//!
//! The files are named after the namespace and the interface index, because a device can be renamed.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::netdev::Netlink;
use crate::util::error::Failure;

/// The environment variable that selects another directory than `/run/ibtun`.
pub const DIRECTORY_VARIABLE: &str = "IBTUN_RUNTIME_DIR";
/// The files are removed in this order. The lock is last, because it protects the others.
const EXTENSIONS: [&str; 8] =
    ["json", "new", "learnt", "learnt-new", "sock", "log", "restart", "lock"];
/// A daemon locks its lock file within this time of creating it.
const TIME_TO_LOCK: Duration = Duration::from_secs(10);

/// The paths of one link's run-time files, whether or not the files exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuntimeFiles {
    directory: PathBuf,
    namespace: u64,
    index: u32,
}

impl RuntimeFiles {
    /// The files of the device with this index in the namespace of `netlink`.
    pub fn of(netlink: &Netlink, index: u32) -> Result<Self, Failure> {
        let given = std::env::var_os(DIRECTORY_VARIABLE).filter(|path| !path.is_empty());
        let directory = std::path::absolute(given.unwrap_or_else(|| "/run/ibtun".into()));
        let directory = directory.map_err(Failure::cannot("find the run-time directory"))?;
        Self::within(directory, netlink, index)
    }

    /// Like [`Self::of`], but in the given directory.
    pub fn within(directory: PathBuf, netlink: &Netlink, index: u32) -> Result<Self, Failure> {
        let namespace = netlink.namespace_cookie();
        let namespace =
            namespace.map_err(Failure::cannot("identify the namespace, which needs Linux 5.14"))?;
        Ok(Self::at(directory, namespace, index))
    }

    pub(super) fn at(directory: PathBuf, namespace: u64, index: u32) -> Self {
        Self { directory, namespace, index }
    }

    /// The files of every link that has saved state in this namespace, ordered by interface index.
    pub fn all(netlink: &Netlink) -> Result<Vec<Self>, Failure> {
        let here = Self::of(netlink, 0)?;
        let all = here.all_in_directory()?.into_iter();
        Ok(all.filter(|files| files.namespace == here.namespace && files.exist()).collect())
    }

    /// The cookie of each namespace in which a link has saved state.
    pub fn namespaces(netlink: &Netlink) -> Result<BTreeSet<u64>, Failure> {
        let all = Self::of(netlink, 0)?.all_in_directory()?;
        Ok(all.iter().filter(|files| files.exist()).map(|files| files.namespace).collect())
    }

    /// The files of every link, in any namespace, that has a file in the same directory.
    fn all_in_directory(&self) -> Result<BTreeSet<Self>, Failure> {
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

    /// Removes the files that no daemon will use again. Such files remain when a device is deleted
    /// while it has no daemon, and when a daemon is killed during its start.
    pub fn sweep(&self, netlink: &Netlink) {
        for files in self.all_in_directory().unwrap_or_default() {
            let is_abandoned = if files.namespace == self.namespace {
                matches!(netlink.link(files.index), Ok(None))
            } else {
                // A device in another namespace cannot be looked up from here. So only the files of a
                // daemon that never saved its state are removed.
                let made = fs::metadata(files.path("lock")).and_then(|lock| lock.modified());
                !files.exist()
                    && made.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > TIME_TO_LOCK))
            };
            if is_abandoned && let Ok(Some(_lock)) = files.lock() {
                files.remove();
            }
        }
    }

    /// The directory that holds the files.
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

    /// The log of a daemon that runs in the background.
    pub fn log(&self) -> PathBuf {
        self.path("log")
    }

    pub(super) fn saved_state(&self) -> PathBuf {
        self.path("json")
    }

    /// The user that the link's daemon runs as, or last ran as.
    pub fn owner(&self) -> Option<u32> {
        std::fs::metadata(self.saved_state()).ok().map(|file| file.uid())
    }

    /// The temporary file that is renamed to replace the saved state.
    pub(super) fn draft(&self) -> PathBuf {
        self.path("new")
    }

    /// The file with what the link has learned from its peers.
    pub fn learnt_state(&self) -> PathBuf {
        self.path("learnt")
    }

    /// The temporary file that is renamed to replace the learned state.
    pub fn learnt_draft(&self) -> PathBuf {
        self.path("learnt-new")
    }

    /// Whether saved state exists, which is what makes a device an ibtun link.
    pub fn exist(&self) -> bool {
        self.saved_state().exists()
    }

    /// Sets or clears the mark that says that this process is executing a new daemon. The mark is a
    /// symbolic link into `/proc`, so it dangles if the process dies, and it needs no space on a full
    /// disk.
    pub fn mark_restart(&self, is_under_way: bool) {
        // Errors are ignored. Without the mark, a command during the restart only reports that there is
        // no daemon.
        let _ = fs::remove_file(self.path("restart"));
        if is_under_way {
            let _ = symlink(format!("/proc/{}/cwd", std::process::id()), self.path("restart"));
        }
    }

    /// Whether a restart is under way, so that a new daemon is about to listen.
    pub fn is_restarting(&self) -> bool {
        // Another user is not allowed to follow the link, but that refusal also shows that the process
        // is alive.
        fs::metadata(self.path("restart"))
            .map_or_else(|error| error.kind() == io::ErrorKind::PermissionDenied, |_| true)
    }

    /// Takes the lock that a daemon holds for as long as it runs. Returns `None` if a daemon holds it.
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

    /// Removes all of the link's files. The caller must hold the lock.
    pub fn remove(&self) {
        for extension in EXTENSIONS {
            // The usual error is that the file never existed.
            let _ = fs::remove_file(self.path(extension));
        }
    }
}
