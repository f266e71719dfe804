//! A rail, as the control thread sees it: one local address on one fabric. It starts, fails and
//! stops on its own, while the workers and their counters live on.

use std::time::{Duration, Instant};

use super::messages::Command;
use crate::control::LaneId;
use crate::fabric::{Adapter, ConnId, OpenError, Queue};
use crate::mail::Post;
use crate::pool::Buffer;
use crate::ring::Killed;

/// How soon a rail that has failed, or could not start, is started again.
const RETRY: Duration = Duration::from_millis(500);
/// A rail cannot be stopped if, for this long, none of its connections can be destroyed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);

enum State<Q> {
    Stopped,
    /// `is_stale` if its address has gone meanwhile.
    Starting {
        is_stale: bool,
    },
    Running {
        adapter: Option<Adapter>,
        port_is_up: bool,
    },
    /// Its connections are being destroyed. `left` have been there since `since`.
    Closing {
        left: usize,
        since: Option<Instant>,
    },
    /// The workers are giving their queues back.
    Detaching {
        queues: Vec<Q>,
        awaited: usize,
    },
    Stopping,
}

/// What a rail needs of the link and the workers next.
pub(super) enum Need {
    Nothing,
    /// Ask each worker for its queue.
    Queues,
    /// It cannot be stopped, so only a new process gets rid of it.
    NewProcess,
}

/// One rail, and the way to its thread.
pub struct Rail<Q: Queue> {
    state: State<Q>,
    /// Whether it is to run.
    is_wanted: bool,
    not_before: Option<Instant>,
    /// Why it did not start.
    error: Option<OpenError>,
    commands: Post<Command<Q>>,
    /// How many rings and connections its thread has yet to destroy.
    closing: usize,
    undrained: u64,
    halts_ordered: u64,
    halts_done: u64,
}

impl<Q: Queue> Rail<Q> {
    pub(super) fn new(commands: Post<Command<Q>>) -> Self {
        Self {
            state: State::Stopped,
            is_wanted: false,
            not_before: None,
            error: None,
            commands,
            closing: 0,
            undrained: 0,
            halts_ordered: 0,
            halts_done: 0,
        }
    }

    /// Has it run, and start again after each failure.
    pub fn start(&mut self) {
        self.is_wanted = true;
    }

    /// Has it stop. If it is started again meanwhile, it still stops first.
    pub fn stop(&mut self) {
        self.is_wanted = false;
        self.error = None;
        self.close();
    }

    /// Keeps it from starting for a moment.
    pub fn hold_back(&mut self, now: Instant) {
        self.not_before = Some(now + RETRY);
    }

    /// Whether it listens, and the workers have its queues.
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    /// Whether nothing is left of it.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    /// Whether it runs, and its port is up.
    pub fn has_carrier(&self) -> bool {
        matches!(self.state, State::Running { port_is_up: true, .. })
    }

    /// Its RDMA device, while it runs on one.
    pub fn adapter(&self) -> Option<&Adapter> {
        match &self.state {
            State::Running { adapter, .. } => adapter.as_ref(),
            _ => None,
        }
    }

    /// Why its last start failed, unless it has run or been stopped since.
    pub fn error(&self) -> Option<&OpenError> {
        self.error.as_ref()
    }

    /// How many rings and connections are on their way out.
    pub fn closing(&self) -> usize {
        self.closing
    }

    /// How many QPs were destroyed after the wait for their completions had run out.
    pub fn undrained(&self) -> u64 {
        self.undrained
    }

    /// A mark for [`Self::has_halted`].
    pub fn halts_ordered(&self) -> u64 {
        self.halts_ordered
    }

    /// Whether every QP that was to be halted at the time of this mark has been.
    pub fn has_halted(&self, mark: u64) -> bool {
        self.halts_done >= mark
    }

    pub(super) fn send(&self, command: Command<Q>) {
        self.commands.send(command);
    }

    pub(super) fn halt(&mut self, id: ConnId) {
        self.halts_ordered += 1;
        self.send(Command::Halt(id));
    }

    pub(super) fn destroy(&mut self, id: ConnId, connection: Option<Q::Connection>) {
        self.closing += 1;
        self.send(Command::Destroy(id, connection));
    }

    pub(super) fn destroy_ring(&mut self, lane: LaneId, killed: Killed<Q::Connection, Buffer>) {
        self.closing += 1;
        self.halts_ordered += 1;
        self.send(Command::DestroyRing(lane, killed));
    }

    pub(super) fn halted(&mut self, count: u64) {
        self.halts_done = count;
    }

    pub(super) fn destroyed(&mut self) {
        self.closing -= 1;
    }

    pub(super) fn count_undrained(&mut self) {
        self.undrained += 1;
    }

    pub(super) fn started(&mut self, adapter: Option<Adapter>, port_is_up: bool) {
        let is_stale = matches!(self.state, State::Starting { is_stale: true });
        self.state = State::Running { adapter, port_is_up };
        self.error = None;
        if is_stale {
            self.close();
        }
    }

    pub(super) fn not_started(&mut self, error: OpenError, now: Instant) {
        self.state = State::Stopped;
        self.error = Some(error);
        self.hold_back(now);
    }

    pub(super) fn set_port(&mut self, is_up: bool) {
        if let State::Running { port_is_up, .. } = &mut self.state {
            *port_is_up = is_up;
        }
    }

    /// Its device or one of its queues is beyond use, so it stops and starts again.
    pub(super) fn fail(&mut self, now: Instant) {
        self.hold_back(now);
        self.close();
    }

    fn close(&mut self) {
        match &mut self.state {
            State::Starting { is_stale } => *is_stale = true,
            State::Running { .. } => self.state = State::Closing { left: 0, since: None },
            _ => {}
        }
    }

    /// Whether the link is to give up its handshakes, as [`Self::advance`] has yet to wait for them.
    pub(super) fn has_begun_to_close(&self) -> bool {
        matches!(self.state, State::Closing { since: None, .. })
    }

    /// A worker has given its queue back.
    pub(super) fn detached(&mut self, queue: Option<Q>) {
        let State::Detaching { queues, awaited } = &mut self.state else { return };
        queues.extend(queue);
        *awaited -= 1;
        if *awaited == 0 {
            self.commands.send(Command::Stop(std::mem::take(queues)));
            self.state = State::Stopping;
        }
    }

    pub(super) fn stopped(&mut self) {
        self.state = State::Stopped;
    }

    /// Takes the next step, given how many connections the link has, and how many workers.
    pub(super) fn advance(&mut self, connections: usize, workers: usize, now: Instant) -> Need {
        let count = connections + self.closing;
        match &mut self.state {
            State::Stopped if self.is_wanted && self.not_before.is_none_or(|at| at <= now) => {
                self.send(Command::Start);
                self.state = State::Starting { is_stale: false };
            }
            State::Closing { .. } if count == 0 => {
                self.state = State::Detaching { queues: Vec::new(), awaited: workers };
                return Need::Queues;
            }
            State::Closing { left, since } if since.is_none() || *left != count => {
                *left = count;
                *since = Some(now);
            }
            State::Closing { since: Some(since), .. } if now >= *since + CLOSE_TIMEOUT => {
                return Need::NewProcess;
            }
            _ => {}
        }
        Need::Nothing
    }

    /// When [`Self::advance`] is due.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        match self.state {
            State::Stopped if self.is_wanted => Some(self.not_before.unwrap_or(now)),
            State::Closing { since, .. } => Some(since.map_or(now, |since| since + CLOSE_TIMEOUT)),
            _ => None,
        }
    }
}
