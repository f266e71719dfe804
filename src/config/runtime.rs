//! A link's run-time files: its lock, control socket, log and saved state.
//!
//! They are named by namespace and interface index, which unlike the name cannot change.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Saved;
use crate::failure::Failure;
use crate::netdev::Netlink;

/// The environment variable that moves the directory.
pub const DIRECTORY_VARIABLE: &str = "IBTUN_RUNTIME_DIR";

/// The files of one link, whether or not they exist.
#[derive(Clone, Debug)]
pub struct Files {
    directory: PathBuf,
    namespace: u64,
    /// The device's interface index.
    pub index: u32,
}

impl Files {
    /// Those of the device with this index in the namespace of `netlink`.
    pub fn of(netlink: &Netlink, index: u32) -> Result<Self, Failure> {
        let given = std::env::var_os(DIRECTORY_VARIABLE).filter(|path| !path.is_empty());
        let directory = std::path::absolute(given.unwrap_or_else(|| "/run/ibtun".into()));
        let directory = directory.map_err(Failure::cannot("find the run-time directory"))?;
        let namespace = netlink.namespace_cookie();
        let namespace =
            namespace.map_err(Failure::cannot("identify the namespace, which needs Linux 5.14"))?;
        Ok(Self { directory, namespace, index })
    }

    /// Those of every link that has saved state in the namespace, by index.
    pub fn all(netlink: &Netlink) -> Result<Vec<Self>, Failure> {
        let template = Self::of(netlink, 0)?;
        let entries = match fs::read_dir(&template.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.map_err(Failure::cannot_use("read", &template.directory))?,
        };
        let prefix = format!("{}-", template.namespace);
        let index = |name: &str| name.strip_prefix(&prefix)?.strip_suffix(".json")?.parse().ok();
        let indexes = entries.flatten().filter_map(|entry| index(entry.file_name().to_str()?));
        let mut all: Vec<_> = indexes.map(|index| Self { index, ..template.clone() }).collect();
        all.sort_by_key(|files| files.index);
        Ok(all)
    }

    /// Removes the files of devices that were deleted while they had no daemon.
    pub fn sweep(netlink: &Netlink) {
        for files in Self::all(netlink).unwrap_or_default() {
            if let Ok(None) = netlink.link(files.index)
                && let Ok(Some(_lock)) = files.lock()
            {
                files.remove();
            }
        }
    }

    /// Where they are.
    pub fn directory(&self) -> &Path {
        &self.directory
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

    /// Whether the device is an ibtun link.
    pub fn exist(&self) -> bool {
        self.path("json").exists()
    }

    /// Takes the lock that a daemon holds for life. `None` if one does.
    pub fn lock(&self) -> Result<Option<File>, Failure> {
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&self.directory);
        made.map_err(Failure::cannot_use("create", &self.directory))?;
        let path = self.path("lock");
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&path);
        let file = file.map_err(Failure::cannot_use("create", &path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Failure::cannot_use("lock", &path)(error)),
        }
    }

    /// Reads the saved state.
    pub fn load(&self) -> Result<Saved, Failure> {
        let path = self.path("json");
        fs::read(&path).and_then(|bytes| Saved::parse(&bytes)).map_err(|error| {
            Failure::refused(format!(
                "cannot read {path:?}: {error}; `ibtun link del` removes the link"
            ))
        })
    }

    /// Replaces the saved state in one step. It is of no use after a reboot, so it is not synced.
    pub fn save(&self, saved: &Saved) -> Result<(), Failure> {
        let (draft, path) = (self.path("new"), self.path("json"));
        let write = || {
            File::create(&draft)?.write_all(&serde_json::to_vec_pretty(saved)?)?;
            fs::rename(&draft, &path)
        };
        write().map_err(Failure::cannot_use("write", &path))
    }

    /// Removes them all. The caller holds the lock.
    pub fn remove(&self) {
        for extension in ["json", "new", "sock", "log", "lock"] {
            // Most often it was never there.
            let _ = fs::remove_file(self.path(extension));
        }
    }
}
