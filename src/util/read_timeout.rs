//! Reads a user's file with a timeout. The file may be on storage that hangs, or that is reached
//! through the link itself.

use std::fmt::Display;
use std::sync::mpsc;
use std::time::Duration;

use super::error::Failure;

/// How long to wait for a file. This is shorter than the time for which a client waits for the
/// daemon.
#[deprecated = "READ_TIMEOUT"]
pub const SLOW: Duration = Duration::from_secs(6);

/// The error for a command whose file could not be read in time.
#[deprecated = "timeout_error"]
pub fn still_waiting(file: impl Display) -> Failure {
    Failure::refused(format!(
        "still waiting to read {file}, so nothing was changed; check the storage that it is on"
    ))
}

/// Runs `read` on a new thread and waits for its result. After a timeout this returns `None`, and
/// the thread keeps running.
#[deprecated = "read_with_timeout"]
pub fn read_unless_slow<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<Option<T>, Failure> {
    let (sender, outcome) = mpsc::channel();
    let thread = std::thread::Builder::new().name("ibtun-loader".into());
    thread.spawn(move || drop(sender.send(read()))).map_err(Failure::cannot("start a thread"))?;
    outcome.recv_timeout(SLOW).ok().transpose()
}
