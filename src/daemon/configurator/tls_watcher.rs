//! Reads the `tls-` files again every few seconds, so that they can be replaced without a command.
//!
//! It compares their contents, which also reveals a rename or a swapped symbolic link. Each read has a
//! thread of its own, and a file is not read again until its last read has ended. So storage that hangs
//! costs one thread for each file, and delays neither the other files nor any command.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::config::credential_files::{CredentialFile, CredentialPaths, Reader};
use crate::config::renewal::Readings;
use crate::daemon::thread_messages::{Task, TlsFileRead};
use crate::util::mailbox::MailboxSender;
use crate::util::read_timeout::READ_TIMEOUT;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// New contents count only if a second read finds them too, this much later. A file that is being
/// written in place could otherwise be taken without its last authority or revocation list.
const SETTLE_TIME: Duration = Duration::from_millis(200);

/// A read that has not ended.
struct RunningRead {
    file: CredentialFile,
    path: PathBuf,
    started: Instant,
    /// Whether a command may have read newer contents since this read started.
    is_outdated: bool,
}

pub(super) struct TlsWatcher {
    tasks: MailboxSender<Task>,
    paths: CredentialPaths,
    /// The reads by their numbers, including those of files that the link no longer has.
    running: BTreeMap<u64, RunningRead>,
    last_number: u64,
    /// The result of each file's last read.
    latest: Readings,
    /// The last result of each file that two reads in a row agreed on.
    settled: Readings,
    next_poll: Instant,
}

impl TlsWatcher {
    pub(super) fn new(tasks: MailboxSender<Task>, now: Instant) -> Self {
        Self {
            tasks,
            paths: CredentialPaths::new(),
            running: BTreeMap::new(),
            last_number: 0,
            latest: Readings::new(),
            settled: Readings::new(),
            next_poll: now,
        }
    }

    /// Forgets what has been read, and watches the `tls-` files among these from now on.
    pub(super) fn watch(&mut self, mut paths: CredentialPaths, now: Instant) {
        paths.remove(&CredentialFile::Secrets);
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

    /// Starts the next reads, whose results arrive as [`Task::TlsFileRead`]. Returns what the earlier
    /// reads have found.
    pub(super) fn poll(&mut self, now: Instant) -> &Readings {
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
        &self.settled
    }

    fn start(&mut self, file: CredentialFile, path: PathBuf, now: Instant) {
        self.last_number += 1;
        let (number, tasks, to_read) = (self.last_number, self.tasks.clone(), path.clone());
        self.running.insert(number, RunningRead { file, path, started: now, is_outdated: false });
        let work = move || {
            let contents = file.read(&to_read, Reader::ThisUser).map_err(|it| it.message);
            tasks.send(Task::TlsFileRead(TlsFileRead { number, contents }));
        };
        if let Err(error) = std::thread::Builder::new().name("ibtun-loader".into()).spawn(work) {
            let contents = Err(format!("cannot start a thread to read the tls- files: {error}"));
            self.tasks.send(Task::TlsFileRead(TlsFileRead { number, contents }));
        }
    }

    /// Takes the result of a read. A change brings the next poll forward.
    pub(super) fn finish(&mut self, TlsFileRead { number, contents }: TlsFileRead, now: Instant) {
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

    use super::CredentialFile::{Ca, Crl};
    use super::*;

    struct Rig {
        directory: tempfile::TempDir,
        watcher: TlsWatcher,
        inbox: mpsc::Receiver<Task>,
        now: Instant,
    }

    impl Rig {
        fn new(files: &[CredentialFile]) -> Self {
            let (tasks, inbox) = crate::util::mailbox::mailbox(std::task::Waker::noop().clone());
            let (directory, now) = (tempfile::tempdir().unwrap(), Instant::now());
            let mut watcher = TlsWatcher::new(tasks, now);
            let paths = files.iter().map(|&it| (it, directory.path().join(it.setting())));
            watcher.watch(paths.collect(), now);
            Self { directory, watcher, inbox, now }
        }

        fn write(&self, file: CredentialFile, text: &str) {
            std::fs::write(self.directory.path().join(file.setting()), text).unwrap();
        }

        /// Polls, and delivers the results of all new reads but those of the `hung` file.
        fn poll(&mut self, hung: Option<CredentialFile>) {
            self.now = self.watcher.deadline().unwrap();
            let before = self.watcher.last_number;
            self.watcher.poll(self.now);
            for _ in before..self.watcher.last_number {
                let Ok(Task::TlsFileRead(read)) = self.inbox.recv() else { panic!() };
                if Some(self.watcher.running[&read.number].file) != hung {
                    self.watcher.finish(read, self.now);
                }
            }
        }
    }

    #[test]
    fn contents_count_once_two_reads_in_a_row_have_found_them() {
        let mut rig = Rig::new(&[Ca]);
        for (on_disk, settled) in
            [("a", None), ("a", Some("a")), ("b", Some("a")), ("b", Some("b"))]
        {
            rig.write(Ca, on_disk);
            rig.poll(None);
            assert_eq!(rig.watcher.settled.get(&Ca).cloned(), settled.map(|it| Ok(it.into())));
        }
        rig.poll(None);
        assert_eq!(rig.watcher.deadline(), Some(rig.now + POLL_INTERVAL));
    }

    #[test]
    fn a_file_that_hangs_is_reported_and_holds_one_thread_and_no_other_file() {
        let mut rig = Rig::new(&[Ca, Crl]);
        rig.write(Crl, "list");
        for _ in 0..10 {
            rig.poll(Some(Ca));
        }
        assert_eq!(rig.watcher.running.len(), 1);
        assert!(rig.watcher.settled[&Ca].as_ref().unwrap_err().contains("still waiting"));
        assert_eq!(rig.watcher.settled[&Crl], Ok("list".into()));
    }

    #[test]
    fn a_read_that_a_command_has_overtaken_is_ignored() {
        let mut rig = Rig::new(&[Ca]);
        rig.poll(Some(Ca));
        rig.watcher.watch(rig.watcher.paths.clone(), rig.now);
        rig.watcher.finish(TlsFileRead { number: 1, contents: Ok("old".into()) }, rig.now);
        assert!(rig.watcher.latest.is_empty() && rig.watcher.running.is_empty());
    }
}
