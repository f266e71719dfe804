//! Putting off SIGINT and SIGTERM until the daemons are gone.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{Timespec, poll};

use crate::util::mailbox;

fn signals() -> SigSet {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM])
}

/// While it lives, the two signals stay pending. Once it is dropped they have their usual effect.
pub(super) struct Interrupt(SignalFd);

impl Interrupt {
    /// Call this before any thread is started, so that all have the signals blocked.
    pub(super) fn defer() -> io::Result<Self> {
        let descriptor = SignalFd::with_flags(&signals(), SfdFlags::SFD_CLOEXEC)?;
        signals().thread_block()?;
        Ok(Self(descriptor))
    }

    /// Whether one has come, or comes within this time.
    pub(super) fn comes_within(&self, time: Duration) -> bool {
        let time = Timespec::try_from(time).unwrap_or_default();
        poll(&mut mailbox::readable([self.0.as_fd()]), Some(&time)) == Ok(1)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // This fails only for a set that is not valid.
        let _ = signals().thread_unblock();
    }
}
