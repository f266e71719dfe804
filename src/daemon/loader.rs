//! Reading a user's files, each time on a thread of its own.
//!
//! A file may be on storage that hangs, or that is reached through this very link. Then only the
//! change that needs the file waits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::messages::{Change, Loaded, Origin, Task};
use crate::config::{file, keys};
use crate::failure::Failure;
use crate::mail::Post;

/// The most threads that read at once.
const MAX_READINGS: usize = 32;
/// A reading is slow after this. That is before a client gives up on the daemon.
const SLOW: Duration = Duration::from_secs(6);

/// The file to read. A config file names the key file to read after it.
#[derive(Clone)]
pub(super) enum Source {
    Config(PathBuf),
    Keys(PathBuf),
}

impl Source {
    fn read(self) -> Result<Loaded, Failure> {
        let (config, key_file) = match self {
            Self::Config(path) => {
                let config = file::read(&path)?;
                let key_file = config.settings.key_file.clone();
                (Some(config), key_file)
            }
            Self::Keys(path) => (None, Some(path)),
        };
        let keys = key_file.map(|path| keys::load(&path).map(|keys| (path, keys))).transpose()?;
        Ok(Loaded { config, keys })
    }

    fn describe(&self) -> String {
        match self {
            Self::Config(path) => format!("{path:?} or its key file"),
            Self::Keys(path) => format!("{path:?}"),
        }
    }
}

struct Reading {
    source: Source,
    /// The change that waits for it, unless that was given up.
    waiting: Option<(Origin, Change)>,
    /// When it will be slow, unless it is already.
    slow_at: Option<Instant>,
}

pub(super) struct Loader {
    tasks: Post<Task>,
    readings: BTreeMap<u64, Reading>,
    serial: u64,
}

impl Loader {
    pub(super) fn new(tasks: Post<Task>) -> Self {
        Self { tasks, readings: BTreeMap::new(), serial: 0 }
    }

    /// Starts to read for a change. [`Task::Loaded`] follows, with a number that only grows.
    pub(super) fn start(
        &mut self,
        source: Source,
        origin: Origin,
        change: Change,
    ) -> Result<(), Failure> {
        if self.readings.len() >= MAX_READINGS {
            return Err(Failure::refused(format!(
                "{MAX_READINGS} earlier changes still wait for a file; check the storage that it is on"
            )));
        }
        self.serial += 1;
        let (number, tasks, to_read) = (self.serial, self.tasks.clone(), source.clone());
        let read = move || tasks.send(Task::Loaded(number, Box::new(to_read.read())));
        let thread = std::thread::Builder::new().name("ibtun-loader".into());
        thread.spawn(read).map_err(Failure::cannot("start a thread"))?;
        let (waiting, slow_at) = (Some((origin, change)), Some(Instant::now() + SLOW));
        self.readings.insert(number, Reading { source, waiting, slow_at });
        Ok(())
    }

    /// Forgets a reading that has ended, and gives the change that still waits for it.
    pub(super) fn finish(&mut self, number: u64) -> Option<(Origin, Change)> {
        self.readings.remove(&number)?.waiting
    }

    /// Logs the readings that have become slow. The changes of clients are given up, and returned
    /// with their answers. Any other waits on.
    pub(super) fn give_up_slow(&mut self, now: Instant) -> Vec<(Origin, Failure)> {
        let mut given_up = Vec::new();
        for reading in self.readings.values_mut() {
            if reading.slow_at.take_if(|at| *at <= now).is_none() {
                continue;
            }
            let file = reading.source.describe();
            tracing::warn!("still waiting to read {file}; the link works on meanwhile");
            let is_clients = |(origin, _): &mut _| matches!(origin, Origin::Client(_));
            if let Some((origin, _)) = reading.waiting.take_if(is_clients) {
                let message = format!(
                    "still waiting to read {file}, so nothing was changed; check the storage that it is on"
                );
                given_up.push((origin, Failure::refused(message)));
            }
        }
        given_up
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.readings.values().filter_map(|reading| reading.slow_at).min()
    }
}
