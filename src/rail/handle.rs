//! A rail's life cycle, as the control thread drives it.
//!
//! A rail starts, fails and stops independently, while the workers and their counters live on. It
//! goes through the variants of `RailPhase` in order, and then begins again.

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

/// How long to wait before restarting a rail that has failed or could not start.
const RETRY: Duration = Duration::from_millis(500);
/// If a closing rail destroys none of its connections for this long, it counts as impossible to
/// stop.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);

enum State<Q> {
    Stopped,
    /// The rail's thread is opening the fabric. `is_stale` is set if the rail was told to close
    /// meanwhile, for example because its address has gone.
    Starting {
        is_stale: bool,
    },
    Running {
        adapter: Option<Adapter>,
        port_is_up: bool,
    },
    /// Its connections are being destroyed. `since` is the time of the last progress, and is `None`
    /// until [`Rail::advance`] has seen this phase.
    Closing {
        since: Option<Instant>,
    },
    /// The workers are returning their queues, and `awaited` of them have not done so yet.
    Detaching {
        queues: Vec<Q>,
        awaited: usize,
    },
    /// The rail's thread is closing the fabric.
    Stopping,
}

/// What the engine must do next for a rail.
pub(crate) enum Need {
    Nothing,
    /// Ask each worker to return its queue.
    Queues,
    /// The rail cannot be stopped, so the daemon must execute itself again.
    NewProcess,
}

/// The control thread's handle to one rail, with the mailboxes to and from the rail's thread.
pub struct Rail<Q: Queue> {
    state: State<Q>,
    /// `None` while this rail id is unused.
    site: Option<Site>,
    /// Whether the rail has ever run at its current endpoint and on its current fabric.
    has_run: bool,
    not_before: Option<Instant>,
    /// Why the last start failed.
    error: Option<OpenError>,
    commands: Post<Command<Q>>,
    news: mpsc::Receiver<News<Q>>,
    /// How many rings and connections the rail's thread still has to destroy.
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

    /// Sets where the rail runs. It restarts there after each failure. A rail that has begun to
    /// stop finishes stopping first.
    pub fn set_site(&mut self, site: Option<Site>) {
        let old = std::mem::replace(&mut self.site, site);
        let stays = old.zip(site).is_some_and(|(old, new)| old.is_same_place(&new));
        self.has_run &= stays;
        if !stays || !self.is_wanted() {
            self.restart();
        }
    }

    /// Where the rail is configured to run.
    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref()
    }

    /// Whether the rail has ever run at its current endpoint and on its current fabric.
    pub fn has_run(&self) -> bool {
        self.has_run
    }

    fn is_wanted(&self) -> bool {
        self.site.is_some_and(|site| site.port != PortState::Missing)
    }

    /// Stops the rail. It then starts again if it can.
    pub fn restart(&mut self) {
        self.error = None;
        self.close();
    }

    /// The rail as the state machine should see it.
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

    /// Delays the next start by the retry interval.
    pub fn hold_back(&mut self, now: Instant) {
        self.not_before = Some(now + RETRY);
    }

    /// Whether the rail is listening and the workers have its queues.
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    /// Whether the rail has released all of its resources.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    /// Whether the rail is running, and both its network port and its RDMA port are up.
    pub fn has_carrier(&self) -> bool {
        matches!(self.state, State::Running { port_is_up: true, .. })
            && self.site.is_some_and(|site| site.port == PortState::Carrier)
    }

    /// The RDMA device, while the rail is running on one.
    pub fn adapter(&self) -> Option<&Adapter> {
        match &self.state {
            State::Running { adapter, .. } => adapter.as_ref(),
            _ => None,
        }
    }

    /// Why the last start failed, unless the rail has run or been stopped since.
    pub fn error(&self) -> Option<&OpenError> {
        self.error.as_ref()
    }

    /// How many rings and connections are being destroyed.
    pub fn closing(&self) -> usize {
        self.closing
    }

    /// How many QPs were destroyed after the wait for their completions had timed out.
    pub fn undrained(&self) -> u64 {
        self.undrained
    }

    /// How many halts have been ordered so far. Pass this as the mark to [`Self::has_halted`].
    pub fn halts_ordered(&self) -> u64 {
        self.halts_ordered
    }

    /// Whether every halt that had been ordered at the time of `mark` is done.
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

    /// Restarts the rail after a delay, because its device or one of its queues has failed.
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

    /// Whether the rail has just begun to close. The link must abandon its handshakes on the rail
    /// before [`Self::advance`] starts to wait for the connections to go.
    pub(crate) fn has_begun_to_close(&self) -> bool {
        matches!(self.state, State::Closing { since: None })
    }

    /// Takes back one worker's queue. After the last one, the rail's thread closes the fabric.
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

    /// Moves on to the next phase if that is possible. `is_in_use` says whether the link still has
    /// connections on this rail, and `workers` is the number of workers.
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
