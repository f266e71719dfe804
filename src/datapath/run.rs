//! A worker's thread: rounds while there is work, and sleep when there is none.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Device, Report, Step, Worker};
use crate::fabric::{Notify, Queue};
use crate::mail::Bell;

impl<Q: Queue + Notify, D: Device + AsFd> Worker<Q, D> {
    /// Works until told to stop. `bell` rings for each order.
    pub fn run(&mut self, bell: &Bell) {
        let mut last_busy = Instant::now();
        loop {
            let now = Instant::now();
            match self.step(now) {
                Step::Busy => last_busy = now,
                // The program that is to answer may be waiting for this CPU.
                Step::Idle(_) if now - last_busy < self.busy_poll => std::thread::yield_now(),
                Step::Idle(until) => {
                    if let Err(error) = self.sleep(bell, until) {
                        return self.shared.report(Report::Broken(error));
                    }
                }
                Step::Stop => return,
            }
        }
    }

    fn sleep(&mut self, bell: &Bell, until: Option<Instant>) -> io::Result<()> {
        if self.queue.arm()? {
            return Ok(());
        }
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let sources = [bell.as_fd(), self.queue.as_fd(), self.device.as_fd()];
        let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let [always @ .., _] = &mut sources;
        let watched: &mut [_] = if self.is_reading() { &mut sources } else { always };
        match poll(watched, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [rang, completed, _] = sources.map(|source| !source.revents().is_empty());
        if rang {
            bell.silence();
        }
        if completed {
            self.queue.acknowledge();
        }
        Ok(())
    }
}
