//! The thread that changes a link. It may wait for the kernel and for the saved state, and it may
//! take long over large tables, since the control thread goes on meanwhile.
//!
//! Changes are made in the order in which they were asked for. Only one whose file is slow to read
//! can be overtaken.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::interface::Interface;
use super::loader::{Job, Loader, Reading};
use super::lookups::Lookups;
use super::messages::{Change, Loaded, Origin, Task, Update};
use super::reconfigure::Configured;
use crate::config::{Endpoint, HostName};
use crate::control::Lladdr;
use crate::util::failure::Failure;
use crate::util::mailbox::{self, Bell, Post, mailbox};
use crate::wire::Keys;

/// How soon keys or sockets that could not be had are tried again.
const RETRY: Duration = Duration::from_millis(500);
/// How often a namespace's name is looked for.
const NAMESPACE_CHECK: Duration = Duration::from_secs(2);

/// The thread, as its owner has it.
pub(super) struct Configurator {
    tasks: Post<Task>,
    thread: JoinHandle<(Interface, Keys)>,
}

impl Configurator {
    pub(super) fn start(link: Configured) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (tasks, inbox) = mailbox(Arc::clone(&bell).into());
        let mut lookups = Lookups::new(tasks.clone());
        let names = link.saved().names();
        lookups.set_names(&names, Instant::now());
        let work = Work {
            link,
            lookups,
            found: Vec::new(),
            loader: Loader::new(tasks.clone()),
            jobs: VecDeque::new(),
            last_applied: 0,
            last_reload: 0,
            next_retry: Some(Instant::now() + RETRY),
            next_namespace_check: Instant::now() + NAMESPACE_CHECK,
            has_ended: false,
        };
        let span = tracing::Span::current();
        let (running, is_running) = mpsc::channel::<()>();
        let run = move || {
            drop(running);
            span.in_scope(|| work.run(&inbox, &bell))
        };
        let thread = thread::Builder::new().name("ibtun-config".into()).spawn(run)?;
        // A thread that lacks memory as it starts aborts the process, which must fail `link add`.
        let _ = is_running.recv();
        Ok(Self { tasks, thread })
    }

    pub(super) fn tasks(&self) -> Post<Task> {
        self.tasks.clone()
    }

    /// Waits for the thread, which has been sent [`Task::Stop`].
    pub(super) fn join(self) -> Option<(Interface, Keys)> {
        self.thread.join().ok()
    }
}

struct Work {
    link: Configured,
    loader: Loader,
    lookups: Lookups,
    /// The lookups that have ended since the link last took any. It takes many at once.
    found: Vec<(HostName, Result<Vec<IpAddr>, String>)>,
    /// The changes that have not begun.
    jobs: VecDeque<Job>,
    /// The number of the newest reading whose change has been made.
    last_applied: u64,
    /// The same among reloads.
    last_reload: u64,
    /// `None` while the key file is being read again.
    next_retry: Option<Instant>,
    next_namespace_check: Instant,
    /// Whether the link is deleted, or is the next daemon's to change.
    has_ended: bool,
}

impl Work {
    fn run(mut self, inbox: &mpsc::Receiver<Task>, bell: &Bell) -> (Interface, Keys) {
        let mut tasks = VecDeque::new();
        loop {
            bell.silence();
            // Before the mail, so that a reading which has ended by now is not taken for slow.
            let now = Instant::now();
            tasks.extend(inbox.try_iter());
            if tasks.iter().any(|task| matches!(task, Task::Stop)) {
                return self.link.close();
            }
            // First, so that a change sees what `ip` has done before it.
            self.follow_kernel(now);
            if self.has_ended {
                mailbox::sleep(&mut mailbox::readable([bell.as_fd()]), None);
            } else if let Some(task) = tasks.pop_front() {
                self.perform(task, now);
            } else if !self.found.is_empty() {
                self.link.follow_lookups(std::mem::take(&mut self.found));
            } else if self.lookups.deadline().is_some_and(|at| at <= now) {
                self.lookups.advance(self.link.settings(), now);
            } else if let Some((origin, failure)) = self.loader.set_slow_aside(now) {
                self.answer(origin, Err(failure));
            } else if !self.loader.is_busy()
                && let Some(job) = self.jobs.pop_front()
            {
                self.begin(job);
            } else if self.link.address_deadline().is_some_and(|at| at <= now) {
                self.link.follow_addresses();
            } else {
                let sources = [bell.as_fd(), self.link.interface().as_fd()];
                mailbox::sleep(&mut mailbox::readable(sources), self.deadline());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let lacks_something = self.link.lacks_keys() || self.link.lacks_sockets();
        let is_anchored = self.link.interface().namespace().is_anchored();
        let deadlines = [
            self.loader.deadline(),
            self.lookups.deadline(),
            self.link.address_deadline(),
            self.next_retry.filter(|_| lacks_something),
            is_anchored.then_some(self.next_namespace_check),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn follow_kernel(&mut self, now: Instant) {
        if self.has_ended {
            return;
        }
        if !self.link.follow_device() {
            return self.end(Update::Deleted("device"));
        }
        if self.next_namespace_check <= now {
            self.next_namespace_check = now + NAMESPACE_CHECK;
            if self.link.interface().namespace().is_abandoned() {
                return self.end(Update::Deleted("namespace"));
            }
        }
        if self.next_retry.is_some_and(|at| at <= now) {
            self.next_retry = Some(now + RETRY);
            if self.link.lacks_sockets() {
                self.link.open_sockets();
            }
            if self.link.lacks_keys() {
                self.next_retry = None;
                self.jobs.push_back(Job {
                    origin: Origin::Itself,
                    change: Change::LoadKeys,
                    asked: now,
                });
            }
        }
    }

    fn perform(&mut self, task: Task, now: Instant) {
        match task {
            Task::Change(origin, change) => self.jobs.push_back(Job { origin, change, asked: now }),
            Task::Loaded(number, loaded) => {
                if let Some(reading) = self.loader.finish(number) {
                    self.apply(reading, *loaded, now);
                }
            }
            Task::Underlay(ports, lacks_ports) => self.link.follow_underlay(ports, lacks_ports),
            Task::LookedUp(name, found) => {
                if self.lookups.finish(&name, &found, self.link.settings(), now) {
                    self.found.push((name, found));
                }
            }
            Task::Unreached(host) => {
                for name in self.link.directory().names_of(host) {
                    self.lookups.doubt(name, now);
                }
            }
            Task::Unlisted => self.lookups.doubt_all(now),
            Task::AddressLost(address, member) => self.link.concede(address, member),
            Task::Stop => {}
        }
    }

    /// Has the link's new names looked up, and forgets those that it no longer has.
    fn follow_names(&mut self) {
        let names = self.link.saved().names();
        self.lookups.set_names(&names, Instant::now());
        self.link.change_directory(|directory| directory.retain(&names));
    }

    /// Makes a change, or starts to read the files that it needs.
    fn begin(&mut self, job: Job) {
        let origin = job.origin;
        match self.link.source(&job.change) {
            Ok(None) => _ = self.make(job, Loaded::default()),
            Ok(Some(source)) => {
                if let Err(failure) = self.loader.start(source, job, Instant::now()) {
                    self.answer(origin, Err(failure));
                }
            }
            Err(failure) => self.answer(origin, Err(failure)),
        }
    }

    /// Makes the change of a reading that has ended, unless later ones have left it out of date.
    fn apply(&mut self, reading: Reading, loaded: Result<Loaded, Failure>, now: Instant) {
        let Reading { number, source, job } = reading;
        let is_reload = matches!(job.change, Change::Reload(_));
        if is_reload && number < self.last_reload {
            // That one has done the same, with files that are newer.
            return self.answer(job.origin, Ok(()));
        }
        if number < self.last_applied || self.link.source(&job.change) != Ok(Some(source)) {
            return self.jobs.push_front(Job { asked: now, ..job });
        }
        let is_made = match loaded {
            Ok(loaded) => self.make(job, loaded),
            Err(failure) => return self.answer(job.origin, Err(failure)),
        };
        if is_made {
            self.last_applied = number;
        }
        if is_made && is_reload {
            self.last_reload = number;
        }
    }

    /// Makes a change and answers it. False if it has failed.
    fn make(&mut self, Job { origin, change, .. }: Job, loaded: Loaded) -> bool {
        let is_restart = matches!(change, Change::Restart(..));
        let is_reload = matches!(change, Change::Reload(_));
        let is_delete = matches!(change, Change::Delete);
        // To go through all neighbours for each that is added would take ever longer.
        let may_change_names = match &change {
            Change::AddNeighbour { address, lladdr, .. } => {
                has_name(lladdr) || self.link.saved().neighbours.get(address).is_some_and(has_name)
            }
            Change::DeleteNeighbour(address, _) => {
                self.link.saved().neighbours.get(address).is_some_and(has_name)
            }
            // These settings are the next daemon's.
            Change::Restart(..) => false,
            _ => true,
        };
        let outcome = self.link.change(change, loaded);
        let is_made = outcome.is_ok();
        if is_made && may_change_names {
            self.follow_names();
        }
        if !(is_made && is_restart) {
            self.link.follow_addresses();
        }
        if is_made && is_reload {
            self.lookups.refresh(Instant::now());
        }
        if is_made && is_restart {
            self.end(Update::Restart(origin));
        } else {
            self.answer(origin, outcome);
        }
        if is_delete {
            self.end(Update::Deleted("link"));
        }
        is_made
    }

    fn answer(&mut self, origin: Origin, outcome: Result<(), Failure>) {
        if origin == Origin::Itself {
            self.next_retry = Some(Instant::now() + RETRY);
        } else {
            self.link.control().call(Update::Done(origin, outcome));
        }
    }

    fn end(&mut self, why: Update) {
        self.has_ended = true;
        self.link.control().call(why);
    }
}

fn has_name(lladdr: &Lladdr<Endpoint>) -> bool {
    lladdr.iter().any(|endpoint| endpoint.name().is_some())
}
