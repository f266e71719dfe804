//! The log: standard error, with a level that can change.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

pub(super) struct Log(reload::Handle<LevelFilter, Registry>);

impl Log {
    /// A log that is silent until it is given a level, so that a failed start is one line.
    pub(super) fn start() -> Self {
        let (filter, handle) = reload::Layer::new(LevelFilter::OFF);
        // A full disk or a closed pipe loses the line, and must not end the daemon.
        let lines = fmt::layer()
            .with_writer(std::io::stderr)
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
