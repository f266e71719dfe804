//! The log: standard error, with a level that can change. Under systemd that is the journal.
//!
//! A thread of its own writes the lines, so a reader that has stopped holds up no other thread.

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

/// A log file of ours starts afresh at this size, as it is in memory.
const MAX_FILE: u64 = 1 << 20;
/// How many lines may wait to be written. Further ones are counted and dropped.
const MAX_WAITING: usize = 1024;
/// How long the end of the process waits for them.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// A statistic: it orders nothing.
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Entry {
    Line(Vec<u8>),
    /// Dropped once the lines before it are written.
    Flush(#[expect(dead_code, reason = "its end is the message")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub(super) struct Log {
    level: reload::Handle<LevelFilter, Registry>,
    entries: SyncSender<Entry>,
}

impl Log {
    /// Standard error may be appending to `file`.
    pub(super) fn start(file: PathBuf) -> io::Result<Self> {
        let (entries, waiting) = mpsc::sync_channel(MAX_WAITING);
        let thread = std::thread::Builder::new().name("ibtun-log".into());
        thread.spawn(move || write_lines(waiting, &file))?;

        let (filter, level) = reload::Layer::new(LevelFilter::ERROR);
        let is_journal = is_journal();
        let lines = fmt::layer().with_ansi(false).with_target(false).log_internal_errors(false);
        let lines = lines.with_writer(Lines { entries: entries.clone(), is_journal });
        let lines =
            if is_journal { lines.without_time().with_level(false).boxed() } else { lines.boxed() };
        // This fails only if the program has its own subscriber, which then gets the lines.
        let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
        Ok(Self { level, entries })
    }

    pub(super) fn set_level(&self, level: LogLevel) {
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

    /// Gives the lines so far a moment to be written.
    pub(super) fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        let _ = self.entries.try_send(Entry::Flush(done));
        let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn write_lines(entries: mpsc::Receiver<Entry>, file: &Path) {
    for entry in entries {
        let Entry::Line(line) = entry else { continue };
        if file.metadata().is_ok_and(|it| it.len() > MAX_FILE) {
            let _ = File::create(file);
        }
        // A full disk or a closed pipe loses the line, and must not end the daemon.
        let _ = io::stderr().write_all(&line);
        if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
            let _ = writeln!(io::stderr(), "{dropped} lines of the log were not read in time");
        }
    }
}

fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

struct Lines {
    entries: SyncSender<Entry>,
    is_journal: bool,
}

impl<'a> MakeWriter<'a> for Lines {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line { text: Vec::new(), entries: &self.entries }
    }

    /// For the journal a line begins with its priority. The journal's own protocol would hide the
    /// link and the peer in fields that `journalctl` does not show.
    fn make_writer_for(&'a self, metadata: &Metadata<'_>) -> Line<'a> {
        let priority = match *metadata.level() {
            _ if !self.is_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        Line { text: priority.into(), entries: &self.entries }
    }
}

/// One line, which is passed on when this is dropped.
struct Line<'a> {
    text: Vec<u8>,
    entries: &'a SyncSender<Entry>,
}

impl Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        let text = String::from_utf8_lossy(&self.text);
        let line = printable::line(text.strip_suffix('\n').unwrap_or(&text)) + "\n";
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}
