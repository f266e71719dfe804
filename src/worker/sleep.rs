//! A worker's thread: rounds while there is work, then busy polling, and then sleep.
//!
//! No wake-up may be lost. The bell and the device stay readable while they have something, but a
//! completion queue tells only of completions that come after it was armed. So a worker that has
//! had to arm its queue polls it once more before it sleeps.

use std::os::fd::AsFd;
use std::time::Instant;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};

use super::device::Device;
use super::round::{Step, Worker};
use crate::rail::{MAX_RAILS, Notify, Queue, RailId};
use crate::util::mailbox::{self, Bell};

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

/// What ends a sleep, besides mail and the notification of a queue that works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sleep {
    /// This time.
    pub until: Option<Instant>,
    /// Whether a packet on the device does.
    pub on_packet: bool,
}

impl<Q: Queue + Notify, D: Device> Worker<Q, D> {
    /// Does one round, and arms the queues if it is time to sleep. It never blocks.
    pub fn advance(&mut self, now: Instant) -> Next {
        let until = match self.step(now) {
            Step::Busy => return Next::Round,
            Step::Stop => return Next::Stop,
            Step::Idle(_) if self.polling().spins(now) => return Next::Yield,
            Step::Idle(until) => until,
        };
        let mut next = Next::Sleep(Sleep { until, on_packet: self.is_reading() });
        for rail in RailId::all().take(self.queues_and_device().0.len()) {
            match self.queue(rail).map(Q::arm) {
                None | Some(Ok(false)) => {}
                Some(Ok(true)) => next = Next::Round,
                Some(Err(error)) => {
                    self.fail_queue(rail, error);
                    next = Next::Round;
                }
            }
        }
        next
    }

    /// Takes the notification that has ended a sleep, so that the queue can be armed again.
    pub fn acknowledge(&mut self, rail: RailId) {
        if let Some(queue) = self.queue(rail) {
            queue.acknowledge();
        }
    }

    fn queue(&mut self, rail: RailId) -> Option<&mut Q> {
        self.queues_and_device().0.get_mut(rail.index())?.working()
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
        let (queues, device) = self.queues_and_device();
        let packets = if sleep.on_packet { device.as_fd() } else { bell.as_fd() };
        let completions =
            queues.iter_mut().map(|queue| queue.working().map_or(bell.as_fd(), |it| Q::as_fd(it)));
        let mut sources: ArrayVec<_, { 2 + MAX_RAILS }> = [bell.as_fd(), packets]
            .into_iter()
            .chain(completions)
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        mailbox::sleep(&mut sources, sleep.until);
        let ready: ArrayVec<_, { 2 + MAX_RAILS }> =
            sources.into_iter().map(|source| !source.revents().is_empty()).collect();
        let [has_mail, _, notified @ ..] = ready.as_slice() else { return };
        if *has_mail {
            bell.silence();
        }
        for (rail, _) in RailId::all().zip(notified).filter(|(_, is_notified)| **is_notified) {
            self.acknowledge(rail);
        }
    }
}
