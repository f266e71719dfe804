//! A worker's thread: rounds while there is work, then busy polling, and then sleep.
//!
//! No wake-up may be lost. The bell and the device stay readable while they have something, but a
//! completion queue tells only of completions that come after it was armed. So a worker that has
//! had to arm its queue polls it once more before it sleeps.

use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::device::Device;
use super::worker::{Step, Worker};
use crate::fabric::{Notify, Queue};
use crate::mail::{self, Bell};

/// What a worker's thread does after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Another round.
    Round,
    /// Another round, after letting other threads have the CPU.
    Yield,
    /// Another round, after this sleep.
    Sleep(Sleep),
    /// It ends.
    Stop,
}

/// What ends a sleep, besides mail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sleep {
    /// This time.
    pub until: Option<Instant>,
    /// Whether the queue's notification does.
    pub on_completion: bool,
    /// Whether a packet on the device does.
    pub on_packet: bool,
}

impl<Q: Queue + Notify, D: Device> Worker<Q, D> {
    /// Does one round, and arms the queue if it is time to sleep. It never blocks.
    pub fn advance(&mut self, now: Instant) -> Next {
        let until = match self.step(now) {
            Step::Busy => return Next::Round,
            Step::Stop => return Next::Stop,
            Step::Idle(_) if self.is_busy_polling(now) => return Next::Yield,
            Step::Idle(until) => until,
        };
        let on_packet = self.is_reading();
        let Some(queue) = self.queue() else {
            return Next::Sleep(Sleep { until, on_completion: false, on_packet });
        };
        match queue.arm() {
            Ok(true) => Next::Round,
            Ok(false) => Next::Sleep(Sleep { until, on_completion: true, on_packet }),
            Err(error) => {
                self.fail_queue(error);
                Next::Round
            }
        }
    }

    /// Takes the notification that has ended a sleep, so that the queue can be armed again.
    pub fn acknowledge(&mut self) {
        if let Some(queue) = self.queue() {
            queue.acknowledge();
        }
    }
}

impl<Q: Queue + Notify, D: Device + AsFd> Worker<Q, D> {
    /// Works until told to stop. `bell` rings for each piece of mail.
    pub fn run(&mut self, bell: &Bell) {
        loop {
            match self.advance(Instant::now()) {
                Next::Round => {}
                // The program that is to answer may be waiting for this CPU.
                Next::Yield => std::thread::yield_now(),
                Next::Sleep(sleep) => self.sleep(bell, sleep),
                Next::Stop => return,
            }
        }
    }

    fn sleep(&mut self, bell: &Bell, sleep: Sleep) {
        // The bell stands in for what is not to be watched.
        let (queue, device) = self.queue_and_device();
        let completions = queue.filter(|_| sleep.on_completion).map_or(bell.as_fd(), Q::as_fd);
        let packets = if sleep.on_packet { device.as_fd() } else { bell.as_fd() };
        let mut sources = [bell.as_fd(), completions, packets]
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        mail::sleep(&mut sources, sleep.until);
        let [has_mail, has_completion, _] = sources.map(|source| !source.revents().is_empty());
        if has_mail {
            bell.silence();
        }
        if has_completion && sleep.on_completion {
            self.acknowledge();
        }
    }
}
