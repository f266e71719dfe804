//! A rail, as the control thread sees it: one local address on one fabric. It starts, fails and
//! stops on its own, while the workers and their counters live on.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::LaneId;
use super::messages::{Command, News};
use super::{Adapter, ConnId, OpenError, Queue};
use super::{PortState, Site};
use super::{RailInfo, RailState};
use crate::pool::Buffer;
use crate::ring::Killed;
use crate::util::mailbox::Post;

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
    /// Its connections are being destroyed. None has been since `since`.
    Closing {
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
pub(crate) enum Need {
    Nothing,
    /// Ask each worker for its queue.
    Queues,
    /// It cannot be stopped, so only a new process gets rid of it.
    NewProcess,
}

/// One rail, and the way to its thread.
pub struct Rail<Q: Queue> {
    state: State<Q>,
    /// `None` while its place is unused.
    site: Option<Site>,
    /// Whether it has ever run there.
    has_run: bool,
    not_before: Option<Instant>,
    /// Why it did not start.
    error: Option<OpenError>,
    commands: Post<Command<Q>>,
    news: mpsc::Receiver<News<Q>>,
    /// How many rings and connections its thread has yet to destroy.
    closing: usize,
    undrained: u64,
    halts_ordered: u64,
    halts_done: u64,
}

impl<Q: Queue> Rail<Q> {
    pub(crate) fn new(commands: Post<Command<Q>>, news: mpsc::Receiver<News<Q>>) -> Self {
        Self {
            state: State::Stopped,
            site: None,
            has_run: false,
            not_before: None,
            error: None,
            commands,
            news,
            closing: 0,
            undrained: 0,
            halts_ordered: 0,
            halts_done: 0,
        }
    }

    /// Has it run at a site, and start again after each failure. If it has begun to stop meanwhile, it
    /// still stops first.
    pub fn set_site(&mut self, site: Option<Site>) {
        let old = std::mem::replace(&mut self.site, site);
        let stays = old.zip(site).is_some_and(|(old, new)| old.is_same_place(&new));
        self.has_run &= stays;
        if !stays || !self.is_wanted() {
            self.restart();
        }
    }

    /// Where it is to run.
    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref()
    }

    /// Whether it has ever run there.
    pub fn has_run(&self) -> bool {
        self.has_run
    }

    fn is_wanted(&self) -> bool {
        self.site.is_some_and(|site| site.port != PortState::Missing)
    }

    /// Has it stop, and then start afresh if it can.
    pub fn restart(&mut self) {
        self.error = None;
        self.close();
    }

    /// What the state machine is to know of it.
    pub(crate) fn as_known(&self) -> Option<RailInfo> {
        let site = self.site?;
        Some(site.with_state(if self.has_carrier() {
            RailState::Up
        } else if site.port != PortState::Missing && (self.has_run || !site.is_optional) {
            RailState::Down
        } else {
            RailState::Absent
        }))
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

    /// Whether it runs, and both its port and that of its RDMA device are up.
    pub fn has_carrier(&self) -> bool {
        matches!(self.state, State::Running { port_is_up: true, .. })
            && self.site.is_some_and(|site| site.port == PortState::Carrier)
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

    pub(crate) fn news(&self) -> Option<News<Q>> {
        self.news.try_recv().ok()
    }

    pub(crate) fn send(&self, command: Command<Q>) {
        self.commands.send(command);
    }

    pub(crate) fn halt(&mut self, id: ConnId) {
        self.halts_ordered += 1;
        self.send(Command::Halt(id));
    }

    pub(crate) fn destroy(&mut self, id: ConnId, connection: Option<Q::Connection>) {
        self.closing += 1;
        self.send(Command::Destroy(id, connection));
    }

    pub(crate) fn destroy_ring(&mut self, lane: LaneId, killed: Killed<Q::Connection, Buffer>) {
        self.closing += 1;
        self.halts_ordered += 1;
        self.send(Command::DestroyRing(lane, killed));
    }

    pub(crate) fn halted(&mut self, count: u64) {
        self.halts_done = count;
    }

    pub(crate) fn destroyed(&mut self, now: Instant) {
        self.closing -= 1;
        if let State::Closing { since: Some(since) } = &mut self.state {
            *since = now;
        }
    }

    pub(crate) fn count_undrained(&mut self) {
        self.undrained += 1;
    }

    pub(crate) fn started(&mut self, adapter: Option<Adapter>, port_is_up: bool) {
        let is_stale = matches!(self.state, State::Starting { is_stale: true });
        self.state = State::Running { adapter, port_is_up };
        self.error = None;
        if is_stale {
            self.close();
        } else {
            self.has_run = true;
        }
    }

    pub(crate) fn not_started(&mut self, error: OpenError, now: Instant) {
        let is_stale = matches!(self.state, State::Starting { is_stale: true });
        self.state = State::Stopped;
        self.error = (!is_stale).then_some(error);
        self.hold_back(now);
    }

    pub(crate) fn set_port(&mut self, is_up: bool) {
        if let State::Running { port_is_up, .. } = &mut self.state {
            *port_is_up = is_up;
        }
    }

    /// Its device or one of its queues is beyond use, so it stops and starts again.
    pub(crate) fn fail(&mut self, now: Instant) {
        self.hold_back(now);
        self.close();
    }

    fn close(&mut self) {
        match &mut self.state {
            State::Starting { is_stale } => *is_stale = true,
            State::Running { .. } => self.state = State::Closing { since: None },
            _ => {}
        }
    }

    /// Whether the link is to give up its handshakes, as [`Self::advance`] has yet to wait for them.
    pub(crate) fn has_begun_to_close(&self) -> bool {
        matches!(self.state, State::Closing { since: None })
    }

    /// A worker has given its queue back.
    pub(crate) fn detached(&mut self, queue: Option<Q>) {
        let State::Detaching { queues, awaited } = &mut self.state else { return };
        queues.extend(queue);
        *awaited -= 1;
        if *awaited == 0 {
            self.commands.send(Command::Stop(std::mem::take(queues)));
            self.state = State::Stopping;
        }
    }

    pub(crate) fn stopped(&mut self) {
        self.state = State::Stopped;
    }

    /// Takes the next step, given whether the link has connections on it, and how many workers.
    pub(crate) fn advance(&mut self, is_in_use: bool, workers: usize, now: Instant) -> Need {
        let wanted = self.site.filter(|_| self.is_wanted());
        match &mut self.state {
            State::Stopped if self.not_before.is_none_or(|at| at <= now) => {
                if let Some(site) = wanted {
                    self.send(Command::Start(site));
                    self.state = State::Starting { is_stale: false };
                }
            }
            State::Closing { .. } if !is_in_use && self.closing == 0 => {
                self.state = State::Detaching { queues: Vec::new(), awaited: workers };
                return Need::Queues;
            }
            State::Closing { since: since @ None } => *since = Some(now),
            State::Closing { since: Some(since) } if now >= *since + CLOSE_TIMEOUT => {
                return Need::NewProcess;
            }
            _ => {}
        }
        Need::Nothing
    }

    /// When [`Self::advance`] is due.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        match self.state {
            State::Stopped if self.is_wanted() => Some(self.not_before.unwrap_or(now)),
            State::Closing { since } => Some(since.map_or(now, |since| since + CLOSE_TIMEOUT)),
            _ => None,
        }
    }
}
