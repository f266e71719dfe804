//! Reserves some file descriptors for commands, however many connections there are.
//!
//! A connection may take a descriptor only if [`RESERVE`] more stay free. That is not enough if the
//! limit is lowered while the daemon runs, because the kernel then allocates only numbers below the
//! new limit. So the daemon also holds some low numbers as spares, and closes them in a shortage.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

/// How many descriptors connections must leave free.
pub const RESERVE: usize = 8;

/// The spare descriptors. The lock is held only to open or close them, which never blocks.
static SPARES: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// Opens the spares, unless they are open or descriptors are still scarce.
pub fn keep_spares() {
    let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    let open = || eventfd(0, EventfdFlags::CLOEXEC).ok();
    if spares.is_empty() && are_free(3 * RESERVE) {
        spares.extend(std::iter::from_fn(open).take(RESERVE));
    }
}

/// Whether `count` more descriptors can be opened. If necessary, this closes the spares.
pub fn has_room_for(count: usize) -> bool {
    if are_free(count) {
        return true;
    }
    let spares = std::mem::take(&mut *SPARES.lock().unwrap_or_else(PoisonError::into_inner));
    if !spares.is_empty() {
        tracing::warn!("{}", shortage(limit()));
    }
    drop(spares);
    are_free(count)
}

/// Fails with `EMFILE` if another connection would use up the reserve.
pub fn check_room_for_connection() -> io::Result<()> {
    if has_room_for(RESERVE + 1) { Ok(()) } else { Err(Errno::MFILE.into()) }
}

/// This process's limit on descriptors.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The message for a daemon that has reached this limit.
pub fn shortage(limit: u64) -> String {
    format!("the daemon has run out of file descriptors, as its limit on open files is {limit}")
}

/// Whether `count` descriptor numbers are free. It finds them by duplicating a descriptor, and
/// holds only one copy at a time so that it does not cause a shortage for another thread.
fn are_free(count: usize) -> bool {
    // Rust's runtime makes sure that standard input is open.
    let any = rustix::stdio::stdin();
    let next_free = |lowest, _| Some(fcntl_dupfd_cloexec(any, lowest).ok()?.as_raw_fd() + 1);
    (0..count).try_fold(0, next_free).is_some()
}
