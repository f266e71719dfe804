//! Reads files again every few seconds, so that they can be replaced without a command. These are the
//! `tls-` files, and with `watch` also the config file and the key file.
//!
//! It compares their contents, which also reveals a rename or a swapped symbolic link. Each read has a
//! thread of its own, and a file is not read again until its last read has ended. So storage that hangs
//! costs one thread for each file, and delays neither the other files nor any command.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use zeroize::Zeroizing;

use crate::config::credential_files::{CredentialFile, Reader};
use crate::config::renewal::Readings;
use crate::config::{Saved, file};
use crate::daemon::thread_messages::{Task, WatchedFileRead};
use crate::util::mailbox::MailboxSender;
use crate::util::read_timeout::READ_TIMEOUT;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// New contents count only if a second read finds them too, this much later. A file that is being
/// written in place could otherwise be taken without its last authority or revocation list.
const SETTLE_TIME: Duration = Duration::from_millis(200);

/// One of a link's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WatchedFile {
    Config,
    Credential(CredentialFile),
}

pub(super) type Paths = BTreeMap<WatchedFile, PathBuf>;
/// A file's contents or their hash, or why the file could not be read.
type Reading = Result<Vec<u8>, String>;

/// The hashes of the config file and of any key file.
#[derive(PartialEq, Eq)]
pub(super) struct ConfigHashes {
    pub config: Reading,
    pub key: Option<Reading>,
}

/// Reads a config file, and returns its hash as [`ConfigHashes`] has it.
pub(crate) fn config_hash(path: &Path) -> Reading {
    WatchedFile::Config.read(path)
}

/// The files to watch for a link with this state. `watch` says whether its daemon has that keyword.
pub(super) fn files_of(saved: &Saved, watch: bool) -> Paths {
    let credentials = saved.settings.credential_paths().into_iter();
    let mut paths: Paths =
        credentials.map(|(it, path)| (WatchedFile::Credential(it), path)).collect();
    paths.extend(saved.config.clone().map(|path| (WatchedFile::Config, path)));
    paths.retain(|file, _| watch || file.as_tls().is_some());
    paths
}

impl WatchedFile {
    fn as_tls(self) -> Option<CredentialFile> {
        match self {
            Self::Config | Self::Credential(CredentialFile::Secrets) => None,
            Self::Credential(file) => Some(file),
        }
    }

    /// Returns the contents of a `tls-` file. A reload reads the other files itself, so their hash is
    /// enough, and no copy of a secret is kept.
    fn read(self, path: &Path) -> Reading {
        let contents = match self {
            Self::Config => file::read_bytes(path),
            Self::Credential(file) => file.read(path, Reader::ThisUser),
        };
        let contents = contents.map_err(|failure| failure.message)?;
        if self.as_tls().is_some() {
            return Ok(contents);
        }
        Ok(blake3::hash(&Zeroizing::new(contents)).as_bytes().into())
    }

    fn describe(self, path: &Path) -> String {
        match self {
            Self::Config => format!("the config file {path:?}"),
            Self::Credential(file) => file.describe(path),
        }
    }
}

/// A read that has not ended.
struct RunningRead {
    file: WatchedFile,
    path: PathBuf,
    started: Instant,
    /// Whether a command may have read newer contents since this read started.
    is_outdated: bool,
}

pub(super) struct FileWatcher {
    tasks: MailboxSender<Task>,
    paths: Paths,
    /// The reads by their numbers, including those of files that the link no longer has.
    running: BTreeMap<u64, RunningRead>,
    last_number: u64,
    /// The result of each file's last read.
    latest: BTreeMap<WatchedFile, Reading>,
    /// The last result of each file that two reads in a row agreed on.
    settled: BTreeMap<WatchedFile, Reading>,
    next_poll: Instant,
}

impl FileWatcher {
    pub(super) fn new(tasks: MailboxSender<Task>, now: Instant) -> Self {
        Self {
            tasks,
            paths: Paths::new(),
            running: BTreeMap::new(),
            last_number: 0,
            latest: BTreeMap::new(),
            settled: BTreeMap::new(),
            next_poll: now,
        }
    }

    /// Forgets what has been read, and watches these files from now on.
    pub(super) fn watch(&mut self, paths: Paths, now: Instant) {
        self.paths = paths;
        self.latest.clear();
        self.settled.clear();
        for read in self.running.values_mut() {
            read.is_outdated = true;
        }
        self.next_poll = now + SETTLE_TIME;
    }

    /// When [`Self::poll`] is due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        (!self.paths.is_empty()).then_some(self.next_poll)
    }

    /// Starts the next reads, whose results arrive as [`Task::WatchedFileRead`].
    pub(super) fn poll(&mut self, now: Instant) {
        self.next_poll = now + POLL_INTERVAL;
        for (file, path) in self.paths.clone() {
            match self.running.values().find(|read| read.file == file && read.path == path) {
                None => self.start(file, path, now),
                Some(read) if read.started + READ_TIMEOUT <= now => {
                    let why = format!(
                        "still waiting to read {}; check the storage that it is on",
                        file.describe(&path)
                    );
                    self.settled.insert(file, Err(why));
                }
                Some(_) => {}
            }
        }
    }

    /// What the reads so far have found in the `tls-` files.
    pub(super) fn tls_files(&self) -> Readings {
        self.settled
            .iter()
            .filter_map(|(file, found)| Some((file.as_tls()?, found.clone())))
            .collect()
    }

    /// Returns `None` if the config file is not watched, or until it and any key file have been read.
    pub(super) fn config_hashes(&self) -> Option<ConfigHashes> {
        let key_file = WatchedFile::Credential(CredentialFile::Secrets);
        let config = self.settled.get(&WatchedFile::Config)?.clone();
        let key = self.settled.get(&key_file).cloned();
        (key.is_some() == self.paths.contains_key(&key_file))
            .then_some(ConfigHashes { config, key })
    }

    fn start(&mut self, file: WatchedFile, path: PathBuf, now: Instant) {
        self.last_number += 1;
        let (number, tasks, to_read) = (self.last_number, self.tasks.clone(), path.clone());
        self.running.insert(number, RunningRead { file, path, started: now, is_outdated: false });
        let work = move || {
            let contents = file.read(&to_read);
            tasks.send(Task::WatchedFileRead(WatchedFileRead { number, contents }));
        };
        if let Err(error) = std::thread::Builder::new().name("ibtun-loader".into()).spawn(work) {
            let contents = Err(format!("cannot start a thread to read a file: {error}"));
            self.tasks.send(Task::WatchedFileRead(WatchedFileRead { number, contents }));
        }
    }

    /// Takes the result of a read. A change brings the next poll forward.
    pub(super) fn finish(
        &mut self,
        WatchedFileRead { number, contents }: WatchedFileRead,
        now: Instant,
    ) {
        let Some(RunningRead { file, is_outdated: false, .. }) = self.running.remove(&number)
        else {
            return;
        };
        if self.latest.get(&file) != Some(&contents) {
            self.latest.insert(file, contents);
        } else if self.settled.get(&file) != Some(&contents) {
            self.settled.insert(file, contents);
        } else {
            return;
        }
        self.next_poll = self.next_poll.min(now + SETTLE_TIME);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const CA: WatchedFile = WatchedFile::Credential(CredentialFile::Ca);
    const CRL: WatchedFile = WatchedFile::Credential(CredentialFile::Crl);

    struct Rig {
        directory: tempfile::TempDir,
        watcher: FileWatcher,
        inbox: mpsc::Receiver<Task>,
        now: Instant,
    }

    impl Rig {
        fn new(files: &[WatchedFile]) -> Self {
            let (tasks, inbox) = crate::util::mailbox::mailbox(std::task::Waker::noop().clone());
            let (directory, now) = (tempfile::tempdir().unwrap(), Instant::now());
            let mut watcher = FileWatcher::new(tasks, now);
            let paths = files.iter().map(|&it| (it, directory.path().join(format!("{it:?}"))));
            watcher.watch(paths.collect(), now);
            Self { directory, watcher, inbox, now }
        }

        fn write(&self, file: WatchedFile, text: &str) {
            std::fs::write(self.directory.path().join(format!("{file:?}")), text).unwrap();
        }

        /// Polls, and delivers the results of all new reads but those of the `hung` file.
        fn poll(&mut self, hung: Option<WatchedFile>) {
            self.now = self.watcher.deadline().unwrap();
            let before = self.watcher.last_number;
            self.watcher.poll(self.now);
            for _ in before..self.watcher.last_number {
                let Ok(Task::WatchedFileRead(read)) = self.inbox.recv() else { panic!() };
                if Some(self.watcher.running[&read.number].file) != hung {
                    self.watcher.finish(read, self.now);
                }
            }
        }
    }

    #[test]
    fn the_config_file_and_the_key_file_are_watched_only_on_request() {
        let text = "local = '192.0.2.1'\nkey-file = 'key'\ntls-ca = 'ca'";
        let saved = file::parse(text, "/etc/ibtun/a.toml".as_ref()).unwrap();
        let watched = |watch| files_of(&saved, watch).into_keys().collect::<Vec<_>>();
        let key = WatchedFile::Credential(CredentialFile::Secrets);
        assert_eq!((watched(false), watched(true)), (vec![CA], vec![WatchedFile::Config, key, CA]));
    }

    #[test]
    fn contents_count_once_two_reads_in_a_row_have_found_them() {
        let mut rig = Rig::new(&[CA]);
        for (on_disk, settled) in
            [("a", None), ("a", Some("a")), ("b", Some("a")), ("b", Some("b"))]
        {
            rig.write(CA, on_disk);
            rig.poll(None);
            assert_eq!(rig.watcher.settled.get(&CA).cloned(), settled.map(|it| Ok(it.into())));
        }
        rig.poll(None);
        assert_eq!(rig.watcher.deadline(), Some(rig.now + POLL_INTERVAL));
    }

    #[test]
    fn a_file_that_hangs_is_reported_and_holds_one_thread_and_no_other_file() {
        let mut rig = Rig::new(&[CA, CRL]);
        rig.write(CRL, "list");
        for _ in 0..10 {
            rig.poll(Some(CA));
        }
        assert_eq!(rig.watcher.running.len(), 1);
        assert!(rig.watcher.settled[&CA].as_ref().unwrap_err().contains("still waiting"));
        assert_eq!(rig.watcher.settled[&CRL], Ok("list".into()));
    }

    #[test]
    fn a_read_that_a_command_has_overtaken_is_ignored() {
        let mut rig = Rig::new(&[CA]);
        rig.poll(Some(CA));
        rig.watcher.watch(rig.watcher.paths.clone(), rig.now);
        rig.watcher.finish(WatchedFileRead { number: 1, contents: Ok("old".into()) }, rig.now);
        assert!(rig.watcher.latest.is_empty() && rig.watcher.running.is_empty());
    }
}
