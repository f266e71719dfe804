//! The signals that a daemon obeys: SIGTERM and SIGINT stop it, and SIGHUP is a reload.
//!
//! They are blocked, and read from descriptors. SIGHUP stays blocked, and so pending, while the
//! daemon executes its successor, where a handler would be forgotten and the signal would kill it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process;

fn stop_signals() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT])
}

/// Keeps SIGHUP for later. The others still end the process, as its start may hang on a file.
pub(super) fn defer_reload() -> io::Result<()> {
    SigSet::from(Signal::SIGHUP).thread_block()?;
    unblock_stop()
}

/// Lets SIGTERM and SIGINT end the process. A program that this thread executes inherits its mask,
/// and may be one that does not clear it.
pub(super) fn unblock_stop() -> io::Result<()> {
    Ok(stop_signals().thread_unblock()?)
}

/// For a thread that starts before [`Signals::catch`], and may last beyond it.
pub(super) fn block_stop() -> io::Result<()> {
    Ok(stop_signals().thread_block()?)
}

/// Leaves a reload for the next daemon in this process.
pub(super) fn pass_reload_on() {
    // A process may always signal itself.
    let _ = process::kill_process(process::getpid(), process::Signal::HUP);
}

pub(super) struct Signals {
    stop: SignalFd,
    reload: SignalFd,
}

impl Signals {
    /// Call this before any thread is started, so that all have the signals blocked.
    pub(super) fn catch() -> io::Result<Self> {
        let catch = |signals: SigSet| {
            signals.thread_block()?;
            SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
        };
        Ok(Self { stop: catch(stop_signals())?, reload: catch(Signal::SIGHUP.into())? })
    }

    /// Whether SIGTERM or SIGINT has come since the last call.
    pub(super) fn take_stop(&self) -> bool {
        matches!(self.stop.read_signal(), Ok(Some(_)))
    }

    /// Whether SIGHUP has.
    pub(super) fn take_reload(&self) -> bool {
        matches!(self.reload.read_signal(), Ok(Some(_)))
    }

    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.stop.as_fd(), self.reload.as_fd()]
    }
}
