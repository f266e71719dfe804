//! A user's file may be on storage that hangs, or that is reached through the link itself.

use std::fmt::Display;
use std::sync::mpsc;
use std::time::Duration;

use super::failure::Failure;

/// A reading is slow after this. That is before a client gives up on the daemon.
pub const SLOW: Duration = Duration::from_secs(6);

/// What a command is told whose file is slow.
pub fn still_waiting(file: impl Display) -> Failure {
    Failure::refused(format!(
        "still waiting to read {file}, so nothing was changed; check the storage that it is on"
    ))
}

/// Has a thread `read`, and waits for it. `None` if that is slow; the thread is then left behind.
pub fn read_unless_slow<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<Option<T>, Failure> {
    let (sender, outcome) = mpsc::channel();
    let thread = std::thread::Builder::new().name("ibtun-loader".into());
    thread.spawn(move || drop(sender.send(read()))).map_err(Failure::cannot("start a thread"))?;
    outcome.recv_timeout(SLOW).ok().transpose()
}
