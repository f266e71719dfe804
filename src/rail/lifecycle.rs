//! A rail's life cycle, as the control thread drives it.
//!
//! A rail starts, fails and stops independently, while the workers and their counters live on. It
//! goes through the variants of `RailPhase` in order, and then begins again.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::thread::{RailCommand, RailReport};
use super::{
    Adapter, ConnId, LaneId, OpenError, PortState, Queue, RailConfig, RailInfo, RailState,
    SharedBuffer,
};
use crate::ring::Killed;
use crate::util::mailbox::MailboxSender;

/// How long to wait before restarting a rail that has failed or could not start.
const RETRY: Duration = Duration::from_millis(500);
/// If a closing rail destroys none of its connections for this long, it counts as impossible to
/// stop.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);
/// The same while another rail works, whose traffic a new process would interrupt. The kernel's
/// connection manager can hold up a destroy for over a minute, while it retries a message.
const CLOSE_TIMEOUT_BESIDE_WORKING_RAIL: Duration = Duration::from_mins(3);

enum RailPhase<Q> {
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

/// What a rail's next step depends on in the rest of the link.
#[derive(Clone, Copy)]
pub(crate) struct LinkConditions {
    /// Whether the link still has connections on this rail.
    pub is_in_use: bool,
    /// Whether any of the link's rails has carrier.
    pub has_carrier: bool,
    /// The number of workers.
    pub workers: usize,
}

fn close_timeout(link_has_carrier: bool) -> Duration {
    if link_has_carrier { CLOSE_TIMEOUT_BESIDE_WORKING_RAIL } else { CLOSE_TIMEOUT }
}

/// What the engine must do next for a rail.
pub(crate) enum NextStep {
    Nothing,
    /// Ask each worker to return its queue.
    DetachQueues,
    /// The rail cannot be stopped, so the daemon must execute itself again.
    NewProcess,
}

/// The control thread's handle to one rail, with the mailboxes to and from the rail's thread.
pub struct Rail<Q: Queue> {
    state: RailPhase<Q>,
    /// `None` while this rail id is unused.
    site: Option<RailConfig>,
    /// Whether the rail has ever run at its current endpoint and on its current fabric.
    has_run: bool,
    not_before: Option<Instant>,
    /// Why the last start failed.
    error: Option<OpenError>,
    commands: MailboxSender<RailCommand<Q>>,
    reports: mpsc::Receiver<RailReport<Q>>,
    /// How many rings and connections the rail's thread still has to destroy.
    closing: usize,
    undrained: u64,
    halts_ordered: u64,
    halts_done: u64,
}

impl<Q: Queue> Rail<Q> {
    pub(crate) fn new(
        commands: MailboxSender<RailCommand<Q>>,
        reports: mpsc::Receiver<RailReport<Q>>,
    ) -> Self {
        Self {
            state: RailPhase::Stopped,
            site: None,
            has_run: false,
            not_before: None,
            error: None,
            commands,
            reports,
            closing: 0,
            undrained: 0,
            halts_ordered: 0,
            halts_done: 0,
        }
    }

    /// Sets where the rail runs. It restarts there after each failure. A rail that has begun to
    /// stop finishes stopping first.
    pub fn set_config(&mut self, site: Option<RailConfig>) {
        let old = std::mem::replace(&mut self.site, site);
        let keeps_listener = old.zip(site).is_some_and(|(old, new)| old.has_same_listener(&new));
        self.has_run &= keeps_listener;
        if !keeps_listener || !self.is_wanted() {
            self.restart();
        }
    }

    /// Where the rail is configured to run.
    pub fn config(&self) -> Option<&RailConfig> {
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
    pub(crate) fn info(&self) -> Option<RailInfo> {
        let site = self.site?;
        Some(site.info(if self.has_carrier() {
            RailState::Up
        } else if site.port != PortState::Missing && (self.has_run || !site.is_optional) {
            RailState::Down
        } else {
            RailState::Absent
        }))
    }

    /// Delays the next start by the retry interval.
    pub fn delay_start(&mut self, now: Instant) {
        self.not_before = Some(now + RETRY);
    }

    /// Whether the rail is listening and the workers have its queues.
    pub fn is_running(&self) -> bool {
        matches!(self.state, RailPhase::Running { .. })
    }

    /// Whether the rail has released all of its resources.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, RailPhase::Stopped)
    }

    /// Whether the rail is running, and both its network port and its RDMA port are up.
    pub fn has_carrier(&self) -> bool {
        matches!(self.state, RailPhase::Running { port_is_up: true, .. })
            && self.site.is_some_and(|site| site.port == PortState::Carrier)
    }

    /// The RDMA device, while the rail is running on one.
    pub fn adapter(&self) -> Option<&Adapter> {
        match &self.state {
            RailPhase::Running { adapter, .. } => adapter.as_ref(),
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

    pub(crate) fn next_report(&self) -> Option<RailReport<Q>> {
        self.reports.try_recv().ok()
    }

    pub(crate) fn send(&self, command: RailCommand<Q>) {
        self.commands.send(command);
    }

    pub(crate) fn halt(&mut self, id: ConnId) {
        self.halts_ordered += 1;
        self.send(RailCommand::Halt(id));
    }

    pub(crate) fn destroy(&mut self, id: ConnId, connection: Option<Q::Connection>) {
        self.closing += 1;
        self.send(RailCommand::Destroy(id, connection));
    }

    pub(crate) fn destroy_ring(
        &mut self,
        lane: LaneId,
        killed: Killed<Q::Connection, SharedBuffer>,
    ) {
        self.closing += 1;
        self.halts_ordered += 1;
        self.send(RailCommand::DestroyRing(lane, killed));
    }

    pub(crate) fn halted(&mut self, count: u64) {
        self.halts_done = count;
    }

    pub(crate) fn destroyed(&mut self, now: Instant) {
        self.closing -= 1;
        if let RailPhase::Closing { since: Some(since) } = &mut self.state {
            *since = now;
        }
    }

    pub(crate) fn count_undrained(&mut self) {
        self.undrained += 1;
    }

    pub(crate) fn started(&mut self, adapter: Option<Adapter>, port_is_up: bool) {
        let is_stale = matches!(self.state, RailPhase::Starting { is_stale: true });
        self.state = RailPhase::Running { adapter, port_is_up };
        self.error = None;
        if is_stale {
            self.close();
        } else {
            self.has_run = true;
        }
    }

    pub(crate) fn not_started(&mut self, error: OpenError, now: Instant) {
        let is_stale = matches!(self.state, RailPhase::Starting { is_stale: true });
        self.state = RailPhase::Stopped;
        self.error = (!is_stale).then_some(error);
        self.delay_start(now);
    }

    pub(crate) fn set_port(&mut self, is_up: bool) {
        if let RailPhase::Running { port_is_up, .. } = &mut self.state {
            *port_is_up = is_up;
        }
    }

    /// Restarts the rail after a delay, because its device or one of its queues has failed.
    pub(crate) fn fail(&mut self, now: Instant) {
        self.delay_start(now);
        self.close();
    }

    fn close(&mut self) {
        match &mut self.state {
            RailPhase::Starting { is_stale } => *is_stale = true,
            RailPhase::Running { .. } => self.state = RailPhase::Closing { since: None },
            _ => {}
        }
    }

    /// Whether the rail has just begun to close. The link must abandon its handshakes on the rail
    /// before [`Self::advance`] starts to wait for the connections to go.
    pub(crate) fn has_begun_to_close(&self) -> bool {
        matches!(self.state, RailPhase::Closing { since: None })
    }

    /// Takes back one worker's queue. After the last one, the rail's thread closes the fabric.
    pub(crate) fn detached(&mut self, queue: Option<Q>) {
        let RailPhase::Detaching { queues, awaited } = &mut self.state else { return };
        queues.extend(queue);
        *awaited -= 1;
        if *awaited == 0 {
            self.commands.send(RailCommand::Stop(std::mem::take(queues)));
            self.state = RailPhase::Stopping;
        }
    }

    pub(crate) fn stopped(&mut self) {
        self.state = RailPhase::Stopped;
    }

    /// Moves on to the next phase if that is possible.
    pub(crate) fn advance(&mut self, link: LinkConditions, now: Instant) -> NextStep {
        let LinkConditions { is_in_use, has_carrier, workers } = link;
        let wanted = self.site.filter(|_| self.is_wanted());
        match &mut self.state {
            RailPhase::Stopped if self.not_before.is_none_or(|at| at <= now) => {
                if let Some(site) = wanted {
                    self.send(RailCommand::Start(site));
                    self.state = RailPhase::Starting { is_stale: false };
                }
            }
            RailPhase::Closing { .. } if !is_in_use && self.closing == 0 => {
                self.state = RailPhase::Detaching { queues: Vec::new(), awaited: workers };
                return NextStep::DetachQueues;
            }
            RailPhase::Closing { since: since @ None } => *since = Some(now),
            RailPhase::Closing { since: Some(since) }
                if now >= *since + close_timeout(has_carrier) =>
            {
                return NextStep::NewProcess;
            }
            _ => {}
        }
        NextStep::Nothing
    }

    /// When [`Self::advance`] is due.
    pub(crate) fn deadline(&self, link_has_carrier: bool, now: Instant) -> Option<Instant> {
        match self.state {
            RailPhase::Stopped if self.is_wanted() => Some(self.not_before.unwrap_or(now)),
            RailPhase::Closing { since } => {
                Some(since.map_or(now, |since| since + close_timeout(link_has_carrier)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::rail::tcp::TcpQueue;
    use crate::util::mailbox::mailbox;

    #[test]
    fn a_rail_that_cannot_be_stopped_waits_longer_for_a_new_process_while_another_works() {
        let seconds_until_new_process = |has_carrier| {
            let (commands, _received) = mailbox(Waker::noop().clone());
            let mut rail = Rail::<TcpQueue>::new(commands, mpsc::channel().1);
            rail.started(None, true);
            rail.restart();
            let (link, start) =
                (LinkConditions { is_in_use: true, has_carrier, workers: 1 }, Instant::now());
            let mut now = start;
            while !matches!(rail.advance(link, now), NextStep::NewProcess) {
                now = rail.deadline(has_carrier, now).unwrap();
            }
            (now - start).as_secs()
        };
        assert_eq!([false, true].map(seconds_until_new_process), [15, 180]);
    }
}
