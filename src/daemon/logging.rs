//! The log: standard error, with a level that can change. Under systemd that is the journal.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::config::LogLevel;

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
            io::stderr()
        };
        let (filter, handle) = reload::Layer::new(LevelFilter::OFF);
        // A full disk or a closed pipe loses the line, and must not end the daemon.
        let lines = fmt::layer().with_ansi(false).with_target(false).log_internal_errors(false);
        let lines = if is_journal() {
            lines.with_writer(Journal).without_time().with_level(false).boxed()
        } else {
            lines.with_writer(writer).boxed()
        };
        // This fails only if the program has its own subscriber, which then gets the lines.
        let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
        Self(handle)
    }

    pub(super) fn set_level(&self, level: LogLevel) {
        let _ = self.0.reload(match level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Trace => LevelFilter::TRACE,
        });
    }
}

fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// Standard error, where each line begins with its priority. The journal's own protocol would hide
/// the link and the peer in fields that `journalctl` does not show.
struct Journal;

impl MakeWriter<'_> for Journal {
    type Writer = io::StderrLock<'static>;

    fn make_writer(&self) -> Self::Writer {
        io::stderr().lock()
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self::Writer {
        let mut writer = self.make_writer();
        let _ = writer.write_all(match *metadata.level() {
            Level::ERROR => b"<3>",
            Level::WARN => b"<4>",
            Level::INFO => b"<6>",
            _ => b"<7>",
        });
        writer
    }
}
