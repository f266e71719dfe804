//! The log: standard error, with a level that can change.

use std::fs::File;
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

/// A log file of ours starts afresh at this size, as it is in memory.
const MAX_FILE: u64 = 1 << 20;

pub(super) struct Log(reload::Handle<LevelFilter, Registry>);

impl Log {
    /// A log that is silent until it is given a level, so that a failed start is one line.
    /// Standard error may be appending to `file`.
    pub(super) fn start(file: PathBuf) -> Self {
        let writer = move || {
            if file.metadata().is_ok_and(|it| it.len() > MAX_FILE) {
                let _ = File::create(&file);
            }
            std::io::stderr()
        };
        let (filter, handle) = reload::Layer::new(LevelFilter::OFF);
        // A full disk or a closed pipe loses the line, and must not end the daemon.
        let lines = fmt::layer()
            .with_writer(writer)
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false);
        // This fails only if the program has its own subscriber, which then gets the lines.
        let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
        Self(handle)
    }

    pub(super) fn set_level(&self, level: &str) {
        let _ = self.0.reload(level.parse().unwrap_or(LevelFilter::INFO));
    }
}
