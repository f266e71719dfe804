//! A worker's thread: rounds while there is work, and sleep when there is none.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::{Device, Step, Worker};
use crate::fabric::{Notify, Queue};
use crate::mail::{self, Bell};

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
                        self.give_up_queue(error);
                    }
                }
                Step::Stop => return,
            }
        }
    }

    fn sleep(&mut self, bell: &Bell, until: Option<Instant>) -> io::Result<()> {
        let is_reading = self.is_reading();
        let mut queue = self.queue.working();
        if let Some(queue) = &mut queue
            && queue.arm()?
        {
            return Ok(());
        }
        // The bell stands in for what is not to be watched.
        let completions = queue.as_ref().map_or(bell.as_fd(), |queue| queue.as_fd());
        let packets = if is_reading { self.device.as_fd() } else { bell.as_fd() };
        let sources = [bell.as_fd(), completions, packets];
        let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        mail::sleep(&mut sources, until);
        let [rang, completed, _] = sources.map(|source| !source.revents().is_empty());
        if rang {
            bell.silence();
        }
        if let Some(queue) = queue.filter(|_| completed) {
            queue.acknowledge();
        }
        Ok(())
    }
}
