//! Reads a user's file with a timeout. The file may be on storage that hangs, or that is reached
//! through the link itself.

use std::fmt::Display;
use std::sync::mpsc;
use std::time::Duration;

use super::error::Failure;

/// How long to wait for a file. This is shorter than the time for which a client waits for the
/// daemon.
pub const READ_TIMEOUT: Duration = Duration::from_secs(6);

/// The error for a command whose file could not be read in time.
pub fn timeout_error(file: impl Display) -> Failure {
    Failure::refused(format!(
        "still waiting to read {file}, so nothing was changed; check the storage that it is on"
    ))
}

/// Runs `read` on a new thread and waits for its result. After a timeout this returns `None`, and
/// the thread keeps running.
pub fn read_with_timeout<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<Option<T>, Failure> {
    let (sender, outcome) = mpsc::channel();
    let thread = std::thread::Builder::new().name("ibtun-loader".into());
    thread.spawn(move || drop(sender.send(read()))).map_err(Failure::cannot("start a thread"))?;
    outcome.recv_timeout(READ_TIMEOUT).ok().transpose()
}
