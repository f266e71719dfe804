//! The log. It goes to standard error, which is the journal under systemd, and its level can change
//! while the daemon runs.
//!
//! A separate thread writes the lines, so a reader that has stopped reading blocks no other thread.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::config::LogLevel;
use crate::util::printable;

/// The daemon's own log file is truncated at this size, because the run-time directory is in
/// memory.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// How many lines may wait to be written. Further ones are counted and dropped.
const MAX_WAITING: usize = 1024;
/// How long an exiting daemon waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The number of dropped lines. Relaxed ordering is enough, because this counter guards no other
/// data.
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum LogEntry {
    Line(Vec<u8>),
    /// The writing thread drops this sender once all earlier lines are written.
    Flush(#[expect(dead_code, reason = "dropping the sender is the signal")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub(crate) struct Log {
    level: reload::Handle<LevelFilter, Registry>,
    entries: SyncSender<LogEntry>,
}

impl Log {
    /// Starts the log. `file` is the log file to keep small, in case standard error is redirected
    /// to it.
    pub(super) fn start(file: PathBuf) -> io::Result<Self> {
        let (entries, waiting) = mpsc::sync_channel(MAX_WAITING);
        let thread = std::thread::Builder::new().name("ibtun-log".into());
        thread.spawn(move || write_lines(waiting, &file))?;

        let (filter, level) = reload::Layer::new(LevelFilter::ERROR);
        let is_journal = is_journal();
        let lines = fmt::layer().with_ansi(false).with_target(false).log_internal_errors(false);
        let lines = lines.with_writer(LineFactory { entries: entries.clone(), is_journal });
        let lines =
            if is_journal { lines.without_time().with_level(false).boxed() } else { lines.boxed() };
        // This fails only if the program has its own subscriber, which then gets the lines.
        let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
        Ok(Self { level, entries })
    }

    pub(crate) fn set_level(&self, level: LogLevel) {
        let _ = self.level.reload(match level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Trace => LevelFilter::TRACE,
        });
    }

    pub(super) fn silence(&self) {
        let _ = self.level.reload(LevelFilter::OFF);
    }

    /// Waits, for at most [`FLUSH_TIMEOUT`], until the queued lines are written.
    pub(super) fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        let _ = self.entries.try_send(LogEntry::Flush(done));
        let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn write_lines(entries: mpsc::Receiver<LogEntry>, file: &Path) {
    for entry in entries {
        let LogEntry::Line(line) = entry else { continue };
        if file.metadata().is_ok_and(|it| it.len() > MAX_FILE_BYTES) {
            let _ = File::create(file);
        }
        // A full disk or a closed pipe loses the line, and must not end the daemon.
        let _ = io::stderr().write_all(&line);
        if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
            let _ = writeln!(
                io::stderr(),
                "{dropped} log lines were dropped, because the log was not read in time"
            );
        }
    }
}

fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

struct LineFactory {
    entries: SyncSender<LogEntry>,
    is_journal: bool,
}

impl<'a> MakeWriter<'a> for LineFactory {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter { text: Vec::new(), entries: &self.entries }
    }

    /// For the journal a line begins with its priority. The journal's own protocol would hide the
    /// link and the peer in fields that `journalctl` does not show.
    fn make_writer_for(&'a self, metadata: &Metadata<'_>) -> LineWriter<'a> {
        let priority = match *metadata.level() {
            _ if !self.is_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        LineWriter { text: priority.into(), entries: &self.entries }
    }
}

/// Collects one line, and queues it for the writing thread when it is dropped.
struct LineWriter<'a> {
    text: Vec<u8>,
    entries: &'a SyncSender<LogEntry>,
}

impl Write for LineWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for LineWriter<'_> {
    fn drop(&mut self) {
        let text = String::from_utf8_lossy(&self.text);
        let line = printable::line(text.strip_suffix('\n').unwrap_or(&text)) + "\n";
        if self.entries.try_send(LogEntry::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}
