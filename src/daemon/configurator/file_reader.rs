//! Reads config files and credential files, each on a thread of its own.
//!
//! Later changes wait for a read, so that all changes are made in order. But a file may be on
//! storage that hangs. So once a read has become slow, later changes overtake it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::config::credential_files::Reader;
use crate::config::credentials::LoadedCredentials;
use crate::config::file;
use crate::daemon::reconcile::wanted::FileToRead;
use crate::daemon::thread_messages::{LinkChange, LoadedFiles, Origin, Task};
use crate::util::error::Failure;
use crate::util::mailbox::MailboxSender;
use crate::util::read_timeout::{READ_TIMEOUT, timeout_error};

/// The most threads that read at once.
const MAX_READS: usize = 32;
/// A read never counts as slow before it has run for this long.
const MIN_READ_TIME: Duration = Duration::from_millis(500);

/// A change that has yet to be made.
pub(super) struct Job {
    pub origin: Origin,
    pub change: LinkChange,
    pub requested: Instant,
}

/// A file that is being read for a change.
pub(super) struct FileRead {
    /// Reads are numbered in the order in which they start.
    pub number: u64,
    pub file: FileToRead,
    pub job: Job,
    /// When the read starts to count as slow.
    slow_at: Instant,
}

/// A client's change that was given up because its file is too slow to read.
pub(super) struct TimedOut {
    pub origin: Origin,
    pub failure: Failure,
}

pub(super) struct FileReader {
    tasks: MailboxSender<Task>,
    /// The read that later changes wait for.
    current: Option<FileRead>,
    /// The slow reads, by number. `None` means that the read's change was given up.
    slow: BTreeMap<u64, Option<FileRead>>,
    last_number: u64,
}

impl FileReader {
    pub(super) fn new(tasks: MailboxSender<Task>) -> Self {
        Self { tasks, current: None, slow: BTreeMap::new(), last_number: 0 }
    }

    /// Whether the next change must wait.
    pub(super) fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// Starts a read, whose result arrives as [`Task::FilesRead`]. The reader must not be busy.
    pub(super) fn start(
        &mut self,
        file: FileToRead,
        job: Job,
        now: Instant,
    ) -> Result<(), Failure> {
        if self.slow.len() >= MAX_READS {
            return Err(Failure::refused(format!(
                "{MAX_READS} earlier changes still wait for a file; check the storage that it is on"
            )));
        }
        self.last_number += 1;
        let (number, tasks, to_read) = (self.last_number, self.tasks.clone(), file.clone());
        let work = move || tasks.send(Task::FilesRead(number, Box::new(read(to_read))));
        let thread = std::thread::Builder::new().name("ibtun-loader".into());
        thread.spawn(work).map_err(Failure::cannot("start a thread"))?;
        // While storage hangs, the time that a change has spent in the queue counts towards its
        // limit. Otherwise each change would wait for the full limits of all changes before it.
        let since = if self.slow.is_empty() { now } else { job.requested };
        let slow_at = (since + READ_TIMEOUT).max(now + MIN_READ_TIME);
        self.current = Some(FileRead { number, file, job, slow_at });
        Ok(())
    }

    /// Removes a read that has finished, and returns it unless its change was given up.
    pub(super) fn finish(&mut self, number: u64) -> Option<FileRead> {
        let current = self.current.take_if(|read| read.number == number);
        current.or_else(|| self.slow.remove(&number)?)
    }

    /// Lets later changes overtake a read that has become slow. If a client asked for that read, its
    /// change is given up. Any other change is still made when its read finishes.
    pub(super) fn set_slow_aside(&mut self, now: Instant) -> Option<TimedOut> {
        let read = self.current.take_if(|read| read.slow_at <= now)?;
        let file = match &read.file {
            FileToRead::Config { path, .. } => format!("{path:?} or its credential files"),
            FileToRead::Credentials(paths) => {
                paths.values().map(|path| format!("{path:?}")).collect::<Vec<_>>().join(" or ")
            }
        };
        tracing::warn!("still waiting to read {file}; the link keeps working meanwhile");
        let origin = read.job.origin;
        let is_from_client = matches!(origin, Origin::Client(_));
        self.slow.insert(read.number, (!is_from_client).then_some(read));
        is_from_client.then(|| TimedOut { origin, failure: timeout_error(file) })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().map(|read| read.slow_at)
    }
}

fn read(to_read: FileToRead) -> Result<LoadedFiles, Failure> {
    let mut files = LoadedFiles::default();
    let paths = match to_read {
        FileToRead::Config { path, protection } => {
            let config = files.config.insert(file::read(&path)?);
            let mut settings = config.settings.clone();
            protection.keep_in(&mut settings, &config.waivers);
            settings.credential_paths()
        }
        FileToRead::Credentials(paths) => paths,
    };
    files.credentials = Some(LoadedCredentials::read(paths, Reader::ThisUser)?);
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_the_queue_counts_against_a_read_only_while_storage_hangs() {
        let mut reader =
            FileReader::new(crate::util::mailbox::mailbox(std::task::Waker::noop().clone()).0);
        let requested = Instant::now();
        let mut time_given = |now| {
            let job =
                Job { origin: Origin::Client(1), change: LinkChange::Reload(None), requested };
            reader.start(FileToRead::Credentials(BTreeMap::new()), job, now).unwrap();
            let slow_at = reader.deadline().unwrap();
            assert!(reader.set_slow_aside(now).is_none() && reader.is_busy());
            assert!(reader.set_slow_aside(slow_at).is_some() && !reader.is_busy());
            slow_at - now
        };
        assert_eq!(
            [time_given(requested + READ_TIMEOUT), time_given(requested + 2 * READ_TIMEOUT)],
            [READ_TIMEOUT, MIN_READ_TIME]
        );
    }
}
