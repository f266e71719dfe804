//! The control thread's loop. A step is one pass through it. The thread blocks only in its poll,
//! and each step does a bounded amount of work.

pub(super) mod background_tasks;
mod events;
pub(super) mod learned_state;
mod proxy_entries;
mod rail_table;
mod requests;
pub(super) mod running_link;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use background_tasks::BackgroundTasks;
use events::EventPublisher;
use learned_state::LearnedStateWriter;
use proxy_entries::ProxyReader;
use requests::RequestHandler;
use running_link::RunningLink;
use rustix::time::{ClockId, clock_gettime};

use super::engine::EngineError;
use super::process::logging::Log;
use super::process::signals::Signals;
use super::reconcile::interface::Interface;
use super::thread_messages::{LinkUpdate, Origin, Refused, Task, Update, UpdateCall};
use crate::api::Server;
use crate::netdev::{Local, Netlink, Port, RouteMirror, Underlay, UnderlayWatcher};
use crate::packet::Mode;
use crate::packet::routing::Routes;
use crate::util::mailbox::{self, EventFd, MailboxSender, mailbox};

/// How long an exit waits for connections to close in order.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why the loop ends.
#[derive(Clone, Copy)]
pub(super) enum ExitReason {
    Signal,
    Restart,
    /// A watched config file has a setting that only a new daemon can apply.
    ConfigChanged,
    /// Something has been deleted. The text is "link", "device" or "namespace".
    Deleted(&'static str),
    /// The engine has a fault from which only a new process can recover.
    Alarm(EngineError),
}

impl From<EngineError> for ExitReason {
    fn from(alarm: EngineError) -> Self {
        if alarm == EngineError::DeviceGone { Self::Deleted("device") } else { Self::Alarm(alarm) }
    }
}

/// The mailboxes through which other threads reach the control thread. Each message rings the bell.
pub(super) struct Mailboxes {
    pub bell: Arc<EventFd>,
    pub routes: mpsc::Receiver<Arc<Routes>>,
    pub proxies: mpsc::Receiver<Arc<BTreeSet<IpAddr>>>,
    /// Only a link in IP mode has a proxy reader.
    proxy_reader: Option<ProxyReader>,
    underlay: mpsc::Receiver<Underlay>,
    /// Sends new values of `local` and `standby` to the thread that follows the underlay.
    locals: MailboxSender<Vec<Local>>,
    pub updates: mpsc::Receiver<UpdateCall>,
}

impl Mailboxes {
    /// Starts the threads that follow the kernel's routes, proxy entries and underlay ports.
    pub(super) fn start(
        interface: &Interface,
        mode: Mode,
        watcher: UnderlayWatcher,
        updates: mpsc::Receiver<UpdateCall>,
        bell: Arc<EventFd>,
    ) -> io::Result<Self> {
        let index = interface.files().index();
        let (route_sender, routes) = mailbox(Arc::clone(&bell).into());
        let (proxy_sender, proxies) = mailbox(Arc::clone(&bell).into());
        let mut proxy_reader = None;
        // In Ethernet mode the kernel has found the next hop before a worker sees the frame.
        if mode == Mode::Ip {
            interface.namespace().within(|| RouteMirror::open(index))?.start(route_sender)?;
            let netlink = interface.namespace().within(Netlink::open)?;
            proxy_reader = Some(ProxyReader::start(netlink, index, proxy_sender)?);
        }
        let (underlay_sender, underlay) = mailbox(Arc::clone(&bell).into());
        let locals = watcher.start(underlay_sender)?;
        Ok(Self { bell, routes, proxies, proxy_reader, underlay, locals, updates })
    }
}

/// Statistics of the loop's steps, in CPU time.
#[derive(Default)]
pub(super) struct StepStatistics {
    count: u64,
    longest: Duration,
}

impl StepStatistics {
    fn record(&mut self, step: Duration) {
        self.count += 1;
        self.longest = self.longest.max(step);
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn longest(&self) -> Duration {
        self.longest
    }
}

/// The CPU time that this thread has used.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The reply to an update that has been applied.
struct PendingReply {
    sender: mpsc::Sender<Refused>,
    refused: Refused,
}

impl PendingReply {
    fn send(self) {
        let _ = self.sender.send(self.refused);
    }
}

pub(super) struct ControlLoop {
    link: RunningLink,
    mailboxes: Mailboxes,
    configurator: MailboxSender<Task>,
    /// The reply to the configurator's last update, until it can be sent.
    reply: Option<PendingReply>,
    server: Server,
    requests: RequestHandler,
    publisher: EventPublisher,
    background: BackgroundTasks,
    learned: LearnedStateWriter,
    log: Log,
    steps: StepStatistics,
}

impl ControlLoop {
    pub(super) fn new(
        link: RunningLink,
        mailboxes: Mailboxes,
        configurator: MailboxSender<Task>,
        server: Server,
        background: BackgroundTasks,
        learned: LearnedStateWriter,
        log: Log,
    ) -> Self {
        let (requests, publisher) =
            (RequestHandler::new(configurator.clone()), EventPublisher::new(&link));
        let steps = StepStatistics::default();
        Self {
            link,
            mailboxes,
            configurator,
            reply: None,
            server,
            requests,
            publisher,
            background,
            learned,
            log,
            steps,
        }
    }

    pub(super) fn run(&mut self, signals: &Signals) -> ExitReason {
        self.background.log_start();
        loop {
            let began = cpu_time();
            match self.step(signals, Instant::now()) {
                Ok(listing) => self.steps.record(cpu_time().saturating_sub(began + listing)),
                Err(reason) => return reason,
            }
            self.sleep(signals);
        }
    }

    /// Whether a SIGHUP has yet to have its effect.
    pub(super) fn has_pending_reload(&self) -> bool {
        self.requests.has_pending_reload()
    }

    /// Runs one step. It returns the CPU time spent on listings such as `neigh show`. That time is
    /// left out of the statistics, because a listing takes as long as its table requires.
    fn step(&mut self, signals: &Signals, now: Instant) -> Result<Duration, ExitReason> {
        self.mailboxes.bell.clear();
        if signals.take_stop() {
            return Err(ExitReason::Signal);
        }
        if signals.take_reload() {
            self.requests.reload();
        }
        self.follow_kernel(now);
        if let Ok(UpdateCall { update, reply }) = self.mailboxes.updates.try_recv() {
            self.reply =
                Some(PendingReply { sender: reply, refused: self.take_update(update, now)? });
        }
        let listing = self.serve(signals, now);
        self.link.turn(now)?;
        if let Some(reader) =
            self.mailboxes.proxy_reader.as_ref().filter(|_| self.link.received_datagram())
        {
            reader.request_read();
        }
        // The reply waits until the state machine has finished with the update. The next update can
        // then use any room in the tables that this one has freed.
        if let Some(reply) = self.reply.take_if(|_| !self.link.link().has_pending_work()) {
            reply.send();
        }

        self.background.follow(&self.link, now);
        self.learned.follow(self.link.link_mut(), now);
        self.publisher.publish(&mut self.link, &mut self.server, &self.configurator);
        for ticket in self.requests.take_settled(&self.link) {
            self.server.answer_deferred(ticket, Ok(()));
        }
        self.server.flush();
        Ok(listing)
    }

    fn follow_kernel(&mut self, now: Instant) {
        if let Some(routes) = self.mailboxes.routes.try_iter().last() {
            self.link.link_mut().set_routes(routes, now);
        }
        if let Some(proxies) = self.mailboxes.proxies.try_iter().last() {
            self.link.link_mut().set_proxies(proxies, now);
        }
        while let Ok(underlay) = self.mailboxes.underlay.try_recv() {
            let before = self.link.ports();
            self.link.set_underlay(underlay);
            self.report_moved_ports(&before);
        }
    }

    /// Tells the configurator if an underlay address of the link has appeared, disappeared or moved.
    fn report_moved_ports(&self, before: &[Port]) {
        let ports = self.link.ports();
        let location = |port: &Port| (port.address.addr(), port.index);
        if !ports.iter().map(location).eq(before.iter().map(location)) {
            let lacks_ports = self.link.lacks_ports();
            self.configurator.send(Task::UnderlayChanged { ports, lacks_ports });
        }
    }

    fn take_update(&mut self, update: Update, now: Instant) -> Result<Refused, ExitReason> {
        match update {
            Update::Link(LinkUpdate::Settings(applied)) => {
                self.log.set_level(applied.settings.log);
                if !applied.settings.locals().eq(self.link.applied().settings.locals()) {
                    self.mailboxes.locals.send(applied.settings.locals().cloned().collect());
                }
                let before = self.link.ports();
                self.link.apply(LinkUpdate::Settings(applied), now);
                self.report_moved_ports(&before);
            }
            Update::Link(update) => return Ok(self.link.apply(update, now)),
            Update::Done(origin, outcome) => self.requests.done(origin, outcome, &mut self.server),
            Update::Restart(Origin::Watch) => return Err(ExitReason::ConfigChanged),
            Update::Restart(origin) => {
                self.requests.done(origin, Ok(()), &mut self.server);
                return Err(ExitReason::Restart);
            }
            Update::Deleted(what) => return Err(ExitReason::Deleted(what)),
        }
        Ok(Refused::new())
    }

    fn serve(&mut self, signals: &Signals, now: Instant) -> Duration {
        let mut listing = Duration::ZERO;
        self.server.serve(now, |request, ticket| {
            // A signal that was sent before the request may have come during this step.
            if signals.take_reload() {
                self.requests.reload();
            }
            let began = request.is_read_only().then(cpu_time);
            let answer = self.requests.answer(request, ticket, &mut self.link, &self.steps, now);
            listing += began.map_or(Duration::ZERO, |began| cpu_time().saturating_sub(began));
            answer
        });
        listing
    }

    fn sleep(&self, signals: &Signals) {
        let descriptors = [self.mailboxes.bell.as_fd()].into_iter().chain(signals.descriptors());
        let mut sources = mailbox::readable(descriptors.chain(self.link.descriptors()));
        sources.extend(self.server.sources());
        let deadlines = [
            self.link.deadline(Instant::now()),
            self.server.deadline(),
            self.background.deadline(),
            self.learned.deadline(self.link.link()),
        ];
        mailbox::sleep(&mut sources, deadlines.into_iter().flatten().min());
    }

    /// Stops the configurator, and applies its updates until it has finished the change in
    /// progress. So each change is either completed and answered, or never begun.
    pub(super) fn finish_change(&mut self) {
        self.configurator.send(Task::Stop);
        if let Some(reply) = self.reply.take() {
            reply.send();
        }
        while let Ok(UpdateCall { update, reply }) = self.mailboxes.updates.recv() {
            // An error here is only a second reason to exit, so it is ignored.
            let refused = self.take_update(update, Instant::now()).unwrap_or_default();
            let _ = reply.send(refused);
        }
    }

    /// Answers every client, stops listening, and saves the learned state. Call this after
    /// [`Self::finish_change`].
    pub(super) fn close(mut self, is_restart: bool) -> ClosingLink {
        for ticket in self.requests.take_held() {
            self.server.answer_deferred(ticket, Ok(()));
        }
        self.server.close();
        self.learned.close(&mut self.link, is_restart);
        ClosingLink { link: self.link, bell: self.mailboxes.bell }
    }
}

/// A link whose loop has ended.
pub(super) struct ClosingLink {
    link: RunningLink,
    bell: Arc<EventFd>,
}

impl ClosingLink {
    /// Queues a goodbye, so that the members forget this deleted link. [`Self::close_connections`]
    /// sends it.
    pub(super) fn say_goodbye(&mut self) {
        self.link.link_mut().say_goodbye(Instant::now());
    }

    /// Closes the connections in an orderly way, so that the peers need not wait for a timeout.
    pub(super) fn close_connections(&mut self) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        self.link.shut_down(Instant::now());
        loop {
            self.bell.clear();
            let now = Instant::now();
            let is_stuck = self.link.turn(now).is_err_and(|alarm| alarm != EngineError::DeviceGone);
            if is_stuck || now >= deadline || self.link.is_quiet() {
                return;
            }
            let until = self.link.deadline(now).map_or(deadline, |due| due.min(deadline));
            mailbox::sleep(&mut mailbox::readable([self.bell.as_fd()]), Some(until));
        }
    }
}
