//! The control thread's loop. It waits for nothing but its poll, and each step is bounded.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::engine::Alarm;
use super::events::Publisher;
use super::housekeeping::Housekeeping;
use super::learnt_file::LearntFile;
use super::logging::Log;
use super::messages::{Call, Refused, Task, Update};
use super::proxies::ProxyReader;
use super::requests::Requests;
use super::running::RunningLink;
use super::signals::Signals;
use super::steps::{Steps, cpu_time};
use crate::api::Server;
use crate::netdev::{Local, Port, Underlay};
use crate::packet::routing::Routes;
use crate::util::mailbox::{self, Bell, Post};

/// How long an exit waits for connections to close in order.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why the loop ends.
#[derive(Clone, Copy)]
pub(super) enum End {
    Signal,
    Restart,
    /// The link, its device or its namespace, as named, has been deleted.
    Deleted(&'static str),
    /// Only a new process can go on.
    Alarm(Alarm),
}

impl From<Alarm> for End {
    fn from(alarm: Alarm) -> Self {
        if alarm == Alarm::DeviceGone { Self::Deleted("device") } else { Self::Alarm(alarm) }
    }
}

/// The mailboxes in which other threads leave what they have found. Each rings the bell.
pub(super) struct Inputs {
    pub bell: Arc<Bell>,
    pub routes: mpsc::Receiver<Arc<Routes>>,
    pub proxies: mpsc::Receiver<Arc<BTreeSet<IpAddr>>>,
    /// Only a link in IP mode has one.
    pub proxy_reader: Option<ProxyReader>,
    pub underlay: mpsc::Receiver<Underlay>,
    /// Tells the thread that follows the underlay what to look for.
    pub locals: Post<Vec<Local>>,
    pub calls: mpsc::Receiver<Call>,
}

pub(super) struct ControlLoop {
    link: RunningLink,
    inputs: Inputs,
    configurator: Post<Task>,
    /// What the configurator waits to hear of its last update.
    reply: Option<(mpsc::Sender<Refused>, Refused)>,
    server: Server,
    requests: Requests,
    publisher: Publisher,
    housekeeping: Housekeeping,
    learnt: LearntFile,
    log: Log,
    steps: Steps,
}

impl ControlLoop {
    pub(super) fn new(
        link: RunningLink,
        inputs: Inputs,
        configurator: Post<Task>,
        server: Server,
        housekeeping: Housekeeping,
        learnt: LearntFile,
        log: Log,
    ) -> Self {
        let (requests, publisher) = (Requests::new(configurator.clone()), Publisher::new(&link));
        let steps = Steps::default();
        Self {
            link,
            inputs,
            configurator,
            reply: None,
            server,
            requests,
            publisher,
            housekeeping,
            learnt,
            log,
            steps,
        }
    }

    pub(super) fn run(&mut self, signals: &Signals) -> End {
        self.housekeeping.log_start();
        loop {
            let began = cpu_time();
            match self.step(signals, Instant::now()) {
                Ok(listing) => self.steps.record(cpu_time().saturating_sub(began + listing)),
                Err(end) => return end,
            }
            self.sleep(signals);
        }
    }

    /// Whether a SIGHUP has yet to have its effect.
    pub(super) fn owes_reload(&self) -> bool {
        self.requests.owes_reload()
    }

    /// Returns the CPU time that went into listings, which are as long as their tables.
    fn step(&mut self, signals: &Signals, now: Instant) -> Result<Duration, End> {
        self.inputs.bell.silence();
        if signals.take_stop() {
            return Err(End::Signal);
        }
        if signals.take_reload() {
            self.requests.reload();
        }
        self.follow_kernel(now);
        if let Ok(Call { update, reply }) = self.inputs.calls.try_recv() {
            self.reply = Some((reply, self.take_update(update, now)?));
        }
        let listing = self.serve(signals, now);
        self.link.turn(now)?;
        if let Some(reader) = self.inputs.proxy_reader.as_ref().filter(|_| self.link.has_heard()) {
            reader.cue();
        }
        // So that the configurator's next update finds the room that this one has made.
        if let Some((reply, refused)) = self.reply.take_if(|_| !self.link.link().is_settling()) {
            let _ = reply.send(refused);
        }

        self.housekeeping.follow(&self.link, now);
        self.learnt.follow(self.link.link_mut(), now);
        self.publisher.publish(&mut self.link, &mut self.server, &self.configurator);
        for ticket in self.requests.take_settled(&self.link) {
            self.server.conclude(ticket, Ok(()));
        }
        self.server.flush();
        Ok(listing)
    }

    fn follow_kernel(&mut self, now: Instant) {
        if let Some(routes) = self.inputs.routes.try_iter().last() {
            self.link.set_routes(routes, now);
        }
        if let Some(proxies) = self.inputs.proxies.try_iter().last() {
            self.link.link_mut().set_proxies(proxies, now);
        }
        while let Ok(underlay) = self.inputs.underlay.try_recv() {
            self.change_rails(|link| link.set_underlay(underlay));
        }
    }

    /// Tells the configurator if a change has made the link's addresses come, go or move.
    fn change_rails(&mut self, change: impl FnOnce(&mut RunningLink)) {
        let places = |ports: &[Port]| {
            ports.iter().map(|it| (it.address.addr(), it.index)).collect::<Vec<_>>()
        };
        let before = places(&self.link.ports());
        change(&mut self.link);
        let ports = self.link.ports();
        if places(&ports) != before {
            self.configurator.send(Task::Underlay(ports, self.link.lacks_ports()));
        }
    }

    fn take_update(&mut self, update: Update, now: Instant) -> Result<Refused, End> {
        match update {
            Update::Neighbours(changes) => return Ok(self.link.set_neighbours(changes, now)),
            Update::Peers(peers, are_listed) => {
                return Ok(self.link.set_peers(peers, are_listed, now));
            }
            Update::ForgetPeer(endpoint) => {
                let error = self.link.link_mut().forget_peer(endpoint, now).err();
                return Ok(error.map(|error| (endpoint.ip(), error)).into_iter().collect());
            }
            Update::FindHolder { address, asks, reply } => {
                let _ = reply.send(self.link.find_holder(address, asks, now));
            }
            Update::Settings(applied) => {
                self.log.set_level(applied.settings.log);
                if !applied.settings.locals().eq(self.link.applied().settings.locals()) {
                    self.inputs.locals.send(applied.settings.locals().cloned().collect());
                }
                self.change_rails(|link| link.set_settings(*applied, now));
            }
            Update::Device(device) => self.link.set_device(*device),
            Update::Discovery(discovery) => self.link.set_discovery(discovery),
            Update::Done(origin, outcome) => {
                if let Some((ticket, failure)) = self.requests.done(origin, outcome) {
                    self.server.conclude::<()>(ticket, Err(failure));
                }
            }
            Update::Restart(origin) => {
                self.requests.done(origin, Ok(()));
                return Err(End::Restart);
            }
            Update::Deleted(what) => return Err(End::Deleted(what)),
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
        let descriptors = [self.inputs.bell.as_fd()].into_iter().chain(signals.descriptors());
        let mut sources = mailbox::readable(descriptors.chain(self.link.descriptors()));
        sources.extend(self.server.sources());
        let deadlines = [
            self.link.deadline(Instant::now()),
            self.server.deadline(),
            self.housekeeping.deadline(),
            self.learnt.deadline(self.link.link()),
        ];
        mailbox::sleep(&mut sources, deadlines.into_iter().flatten().min());
    }

    /// Stops the configurator, and takes its updates until it has finished the change that is under
    /// way. So each change is either checked, made and answered, or not begun.
    pub(super) fn finish_change(&mut self) {
        self.configurator.send(Task::Stop);
        if let Some((reply, refused)) = self.reply.take() {
            let _ = reply.send(refused);
        }
        while let Ok(Call { update, reply }) = self.inputs.calls.recv() {
            // An error is another reason to end, and the first one stands.
            let refused = self.take_update(update, Instant::now()).unwrap_or_default();
            let _ = reply.send(refused);
        }
    }

    /// Answers every client, and stops listening. Call it after [`Self::finish_change`]. What is
    /// left of the link is returned, with the bell that it rings.
    pub(super) fn close(mut self, is_restart: bool) -> Closing {
        for ticket in self.requests.take_held() {
            self.server.conclude(ticket, Ok(()));
        }
        self.server.close();
        self.learnt.close(&mut self.link, is_restart);
        Closing { link: self.link, bell: self.inputs.bell }
    }
}

/// A link whose loop has ended.
pub(super) struct Closing {
    link: RunningLink,
    bell: Arc<Bell>,
}

impl Closing {
    /// Has the members forget a link that is deleted. [`Self::close_connections`] sends that.
    pub(super) fn say_goodbye(&mut self) {
        self.link.link_mut().say_goodbye(Instant::now());
    }

    /// Tells the peers, so that they need not wait for a timeout.
    pub(super) fn close_connections(&mut self) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        self.link.shut_down(Instant::now());
        loop {
            self.bell.silence();
            let now = Instant::now();
            let is_stuck = self.link.turn(now).is_err_and(|alarm| alarm != Alarm::DeviceGone);
            if is_stuck || now >= deadline || self.link.is_quiet() {
                return;
            }
            let until = self.link.deadline(now).map_or(deadline, |due| due.min(deadline));
            mailbox::sleep(&mut mailbox::readable([self.bell.as_fd()]), Some(until));
        }
    }
}
