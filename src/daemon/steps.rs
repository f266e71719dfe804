//! Measuring the control thread's steps, in CPU time. A step is one turn of its loop.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The CPU time that this thread has used.
pub(super) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[derive(Default)]
pub(super) struct Steps {
    count: u64,
    longest: Duration,
}

impl Steps {
    pub(super) fn record(&mut self, step: Duration) {
        self.count += 1;
        self.longest = self.longest.max(step);
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn longest(&self) -> Duration {
        self.longest
    }
}
