//! Route lookups. Each runs on a thread of its own, because `rdma_resolve_route` can block.
//!
//! A lookup is never interrupted, because the next lookup would then read its answer from `ibacm`.
//! If the connection is abandoned first, the thread keeps the id until the call returns.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::cm::CmId;
use super::dialler::FailedCalls;
use super::ibacm;
use crate::rail::{ConnId, Fault};

/// How long a call may block before `ibacm` is bypassed. A cached answer takes microseconds.
const PATIENCE: Duration = Duration::from_millis(100);
/// The library keeps a message of a few hundred bytes on the stack, and may read a file.
const STACK_BYTES: usize = 128 << 10;

/// The threads of one rail's recent lookups, each with the time at which it is next checked.
#[derive(Default)]
pub(super) struct Lookups(VecDeque<(Instant, JoinHandle<()>)>);

impl Lookups {
    /// Starts a lookup. Its result arrives as an event on the id, or as an error in `failures`.
    pub(super) fn start(
        &mut self,
        name: ConnId,
        id: Arc<CmId>,
        failures: &FailedCalls,
    ) -> io::Result<()> {
        let failures = failures.post();
        let look_up = move || {
            if let Err(error) = id.resolve_route() {
                failures.send((name, Fault::during("find a route")(error)));
            }
        };
        let thread = thread::Builder::new().name("ibtun-path".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(look_up)?;
        self.0.retain(|(_, thread)| !thread.is_finished());
        self.0.push_back((Instant::now() + PATIENCE, thread));
        Ok(())
    }

    /// When [`Self::check`] is due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|(at, _)| *at)
    }

    /// Bypasses `ibacm` if a lookup has blocked for too long, so that it does not delay the others.
    pub(super) fn check(&mut self, now: Instant) {
        if self.deadline().is_none_or(|at| at > now) {
            return;
        }
        self.0.retain(|(_, thread)| !thread.is_finished());
        if self.deadline().is_some_and(|at| at <= now) {
            ibacm::disconnect();
            // Check these lookups again later, because the library may not have connected to
            // `ibacm` yet.
            for (at, _) in &mut self.0 {
                *at = now + PATIENCE;
            }
        }
    }
}

impl Drop for Lookups {
    /// Unblocks the remaining lookups. Each holds an id, which would keep the device open.
    fn drop(&mut self) {
        if self.0.iter().any(|(_, thread)| !thread.is_finished()) {
            ibacm::disconnect();
        }
    }
}
