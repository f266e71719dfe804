//! Reading a user's files, each time on a thread of its own.
//!
//! Later changes wait for a reading, so that all are made in order. But a file may be on storage
//! that hangs, so once a reading is slow, only its own change waits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::messages::{Change, Loaded, Origin, Task};
use crate::config::protection::Protection;
use crate::config::{file, keys};
use crate::util::failure::Failure;
use crate::util::mailbox::Post;
use crate::util::slow_file::{SLOW, still_waiting};

/// The most threads that read at once.
const MAX_READINGS: usize = 32;
/// The least time that a reading is given.
const LEAST_TIME: Duration = Duration::from_millis(500);

/// The file to read. A config file names the key file to read after it.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Source {
    /// With what the link keeps if the file does not mention its key.
    Config(PathBuf, Protection),
    Keys(PathBuf),
}

impl Source {
    fn read(self) -> Result<Loaded, Failure> {
        let (config, key_file) = match self {
            Self::Config(path, protection) => {
                let config = file::read(&path)?;
                let mut settings = config.settings.clone();
                protection.keep_in(&mut settings, &config.waivers);
                (Some(config), settings.key_file)
            }
            Self::Keys(path) => (None, Some(path)),
        };
        let keys = key_file.map(|path| keys::load(&path).map(|keys| (path, keys))).transpose()?;
        Ok(Loaded { config, keys })
    }

    fn describe(&self) -> String {
        match self {
            Self::Config(path, _) => format!("{path:?} or its key file"),
            Self::Keys(path) => format!("{path:?}"),
        }
    }
}

/// A change that has yet to be made.
pub(super) struct Job {
    pub origin: Origin,
    pub change: Change,
    pub asked: Instant,
}

/// A file that is being read for a change.
pub(super) struct Reading {
    /// A reading that starts later has a higher one.
    pub number: u64,
    pub source: Source,
    pub job: Job,
}

pub(super) struct Loader {
    tasks: Post<Task>,
    /// The reading that later changes wait for, and when it will be slow.
    current: Option<(Reading, Instant)>,
    /// The slow ones, by number. `None` stands for one whose change was given up.
    slow: BTreeMap<u64, Option<Reading>>,
    serial: u64,
}

impl Loader {
    pub(super) fn new(tasks: Post<Task>) -> Self {
        Self { tasks, current: None, slow: BTreeMap::new(), serial: 0 }
    }

    /// Whether the next change must wait.
    pub(super) fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// Starts to read for a change. [`Task::Loaded`] follows. It must not be busy.
    pub(super) fn start(&mut self, source: Source, job: Job, now: Instant) -> Result<(), Failure> {
        if self.slow.len() >= MAX_READINGS {
            return Err(Failure::refused(format!(
                "{MAX_READINGS} earlier changes still wait for a file; check the storage that it is on"
            )));
        }
        self.serial += 1;
        let (number, tasks, to_read) = (self.serial, self.tasks.clone(), source.clone());
        let read = move || tasks.send(Task::Loaded(number, Box::new(to_read.read())));
        let thread = std::thread::Builder::new().name("ibtun-loader".into());
        thread.spawn(read).map_err(Failure::cannot("start a thread"))?;
        // While storage hangs, the wait for earlier readings counts, or the waits would add up.
        let since = if self.slow.is_empty() { now } else { job.asked };
        let slow_at = (since + SLOW).max(now + LEAST_TIME);
        self.current = Some((Reading { number, source, job }, slow_at));
        Ok(())
    }

    /// Forgets a reading that has ended, and gives it unless its change was given up.
    pub(super) fn finish(&mut self, number: u64) -> Option<Reading> {
        match self.current.take_if(|(reading, _)| reading.number == number) {
            Some((reading, _)) => Some(reading),
            None => self.slow.remove(&number)?,
        }
    }

    /// Stops waiting for a reading that has become slow. A client's change is given up, and its
    /// answer is returned. Any other waits on.
    pub(super) fn set_slow_aside(&mut self, now: Instant) -> Option<(Origin, Failure)> {
        let (reading, _) = self.current.take_if(|(_, slow_at)| *slow_at <= now)?;
        let (file, origin) = (reading.source.describe(), reading.job.origin);
        tracing::warn!("still waiting to read {file}; the link works on meanwhile");
        let is_clients = matches!(origin, Origin::Client(_));
        self.slow.insert(reading.number, (!is_clients).then_some(reading));
        is_clients.then(|| (origin, still_waiting(file)))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().map(|&(_, slow_at)| slow_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_behind_other_changes_counts_against_a_reading_only_while_storage_hangs() {
        let mut loader =
            Loader::new(crate::util::mailbox::mailbox(std::task::Waker::noop().clone()).0);
        let asked = Instant::now();
        let mut time_given = |now| {
            let job = Job { origin: Origin::Client(1), change: Change::Reload(None), asked };
            loader.start(Source::Keys(PathBuf::new()), job, now).unwrap();
            let slow_at = loader.deadline().unwrap();
            assert!(loader.set_slow_aside(now).is_none() && loader.is_busy());
            assert!(loader.set_slow_aside(slow_at).is_some() && !loader.is_busy());
            slow_at - now
        };
        assert_eq!([time_given(asked + SLOW), time_given(asked + 2 * SLOW)], [SLOW, LEAST_TIME]);
    }
}
