//! The loop of a worker's thread: it runs rounds while there is work, then busy-polls, and then
//! sleeps.
//!
//! No wake-up may be lost. The mailbox's descriptor and the device stay readable while they have
//! anything to read. A completion queue, however, notifies only of completions that arrive after it
//! was armed. So a worker that has just armed a queue polls it once more before it sleeps.

use std::os::fd::AsFd;
use std::time::Instant;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};

use super::device::Device;
use super::round::{Step, Worker};
use crate::rail::{MAX_RAILS, Notify, Queue, RailId};
use crate::util::mailbox::{self, EventFd};

/// What a worker's thread does after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// It runs another round at once.
    Round,
    /// It lets other threads have the CPU, and then runs another round.
    Yield,
    /// It sleeps, and then runs another round.
    Sleep(Sleep),
    /// It exits.
    Stop,
}

/// What ends a sleep. A command, or a notification from a working queue, always does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sleep {
    /// The time at which the sleep ends.
    pub until: Option<Instant>,
    /// Whether a packet on the device ends the sleep.
    pub on_packet: bool,
}

impl<Q: Queue + Notify, D: Device> Worker<Q, D> {
    /// Runs one round, and arms the queues if it is time to sleep. It never blocks.
    pub fn advance(&mut self, now: Instant) -> Next {
        let until = match self.step(now) {
            Step::Busy => return Next::Round,
            Step::Stop => return Next::Stop,
            Step::Idle(_) if self.busy_poller.should_spin(now) => return Next::Yield,
            Step::Idle(until) => until,
        };
        let mut next = Next::Sleep(Sleep { until, on_packet: self.transmitter.is_reading() });
        for rail in RailId::all().take(self.rails.queues.len()) {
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

    /// Consumes the notification that ended a sleep, so that the rail's queue can be armed again.
    pub fn acknowledge(&mut self, rail: RailId) {
        if let Some(queue) = self.queue(rail) {
            queue.acknowledge();
        }
    }

    fn queue(&mut self, rail: RailId) -> Option<&mut Q> {
        self.rails.queues.get_mut(rail.index())?.working()
    }
}

impl<Q: Queue + Notify, D: Device + AsFd> Worker<Q, D> {
    /// Runs until the worker is told to stop. `bell` becomes readable when a command is sent.
    pub fn run(&mut self, bell: &EventFd) {
        loop {
            match self.advance(Instant::now()) {
                Next::Round => {}
                // The program that will send the next packet may be waiting for this CPU.
                Next::Yield => std::thread::yield_now(),
                Next::Sleep(sleep) => self.sleep(bell, sleep),
                Next::Stop => return,
            }
        }
    }

    fn sleep(&mut self, bell: &EventFd, sleep: Sleep) {
        // The mailbox's descriptor takes the place of any that is not to be watched, so that each
        // source keeps its position in the list.
        let queues = &mut self.rails.queues;
        let packets = if sleep.on_packet { self.device.as_fd() } else { bell.as_fd() };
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
        let [has_command, _, notified @ ..] = ready.as_slice() else { return };
        if *has_command {
            bell.clear();
        }
        for (rail, &is_notified) in RailId::all().zip(notified) {
            if is_notified {
                self.acknowledge(rail);
            }
        }
    }
}
