//! Reapers: threads that destroy QPs, because that call can block for seconds.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The most reaper threads of one rail. Each dead peer can occupy one for a few seconds.
const MAX_THREADS: usize = 64;

/// A call that may block.
pub type ReaperJob = Box<dyn FnOnce() + Send>;

/// Runs jobs outside the rail's thread.
pub trait Reaper: Send {
    /// Queues `job`, which will run eventually.
    fn submit(&mut self, job: ReaperJob);
}

/// Starts a thread for each job, up to a limit. A thread ends when no job waits.
#[derive(Default)]
pub(crate) struct ReaperThreads(Arc<Mutex<JobQueue>>);

#[derive(Default)]
struct JobQueue {
    jobs: VecDeque<ReaperJob>,
    threads: usize,
}

fn lock(queue: &Mutex<JobQueue>) -> MutexGuard<'_, JobQueue> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}

fn work(queue: &Mutex<JobQueue>) {
    loop {
        let mut locked = lock(queue);
        let Some(job) = locked.jobs.pop_front() else {
            locked.threads -= 1;
            return;
        };
        drop(locked);
        job();
    }
}

impl Reaper for ReaperThreads {
    fn submit(&mut self, job: ReaperJob) {
        let mut locked = lock(&self.0);
        locked.jobs.push_back(job);
        if locked.threads == MAX_THREADS {
            return;
        }
        locked.threads += 1;
        drop(locked);
        let queue = Arc::clone(&self.0);
        let thread = std::thread::Builder::new().name("ibtun-reaper".into());
        if thread.spawn(move || work(&queue)).is_err() {
            // No thread can be started. Blocking the caller is better than never getting the
            // buffers back.
            work(&self.0);
        }
    }
}
