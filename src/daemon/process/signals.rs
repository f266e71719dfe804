//! The daemon's signals: SIGTERM and SIGINT stop it, and SIGHUP reloads its files.
//!
//! The signals are blocked, and are read from signalfd descriptors. SIGHUP stays blocked while the
//! daemon executes its successor, so it remains pending. A handler would be reset by `exec`, and
//! the signal would then kill the process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process;
use signal_hook::flag::register_conditional_shutdown;

fn stop_signals() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT])
}

/// Blocks SIGHUP until the control loop can read it. SIGTERM and SIGINT still end the process,
/// because the start may hang on a file.
pub(super) fn prepare_start() -> io::Result<()> {
    SigSet::from(Signal::SIGHUP).thread_block()?;
    // The kernel discards a signal to the first process of a container, unless it has a handler.
    if process::getpid().is_init() {
        for signal in &stop_signals() {
            register_conditional_shutdown(signal as i32, 0, Arc::new(true.into()))?;
        }
    }
    Ok(stop_signals().thread_unblock()?)
}

/// Sets the signal mask that the next program inherits. SIGTERM and SIGINT are normally unblocked,
/// because the next program might not unblock them. In the first process of a container they are
/// blocked, because the kernel would otherwise discard them until that program installs its handler.
pub(super) fn prepare_exec() {
    // These calls fail only for an invalid signal set.
    let _ = if process::getpid().is_init() {
        stop_signals().thread_block()
    } else {
        stop_signals().thread_unblock()
    };
}

/// Blocks SIGTERM and SIGINT in a thread that starts before [`Signals::catch`] and may still run
/// afterwards.
pub(super) fn block_stop() -> io::Result<()> {
    Ok(stop_signals().thread_block()?)
}

/// Raises SIGHUP again, so that the next daemon in this process makes the reload.
pub(super) fn requeue_reload() {
    // A process may always signal itself.
    let _ = process::kill_process(process::getpid(), process::Signal::HUP);
}

pub(crate) struct Signals {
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
    pub(crate) fn take_stop(&self) -> bool {
        matches!(self.stop.read_signal(), Ok(Some(_)))
    }

    /// Whether SIGHUP has come since the last call.
    pub(crate) fn take_reload(&self) -> bool {
        matches!(self.reload.read_signal(), Ok(Some(_)))
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.stop.as_fd(), self.reload.as_fd()]
    }
}
