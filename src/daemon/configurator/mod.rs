//! The configurator: the thread that makes every change to a running link, using the
//! [`Reconciler`]. It may wait for the kernel and the disk, and spend long on large tables, because
//! the control thread keeps running meanwhile.
//!
//! Changes are made in the order in which they were requested. A change is overtaken only if its
//! file is slow to read.

mod config_follower;
mod file_reader;
mod file_watcher;
mod name_lookups;
mod watched_changes;

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(super) use config_follower::{ConfigFollower, FailedStart};
use file_reader::{FileRead, FileReader, Job};
use file_watcher::FileWatcher;
pub(super) use file_watcher::config_hash;
use name_lookups::NameLookups;

use super::reconcile::{Reconciler, StoppedLink};
use super::thread_messages::{LinkChange, LoadedFiles, LookupResult, Origin, Task, Update};
use crate::config::Endpoint;
use crate::control::Lladdr;
use crate::util::error::Failure;
use crate::util::mailbox::{self, EventFd, MailboxSender, mailbox};

/// How soon unreadable credentials, or a discovery socket that could not be opened, are tried again.
const RETRY: Duration = Duration::from_millis(500);
/// How often the configurator checks that the device's namespace has not been deleted.
const NAMESPACE_CHECK: Duration = Duration::from_secs(2);

/// The handle of the configurator's thread.
pub(super) struct Configurator {
    tasks: MailboxSender<Task>,
    thread: JoinHandle<StoppedLink>,
}

impl Configurator {
    /// With a `follower`, the link follows changes of its config file and its key file.
    pub(super) fn start(
        mut link: Reconciler,
        follower: Option<ConfigFollower>,
    ) -> io::Result<Self> {
        link.control().wait_for_replies();
        let bell = EventFd::new()?;
        let (tasks, inbox) = mailbox(Arc::clone(&bell).into());
        let mut lookups = NameLookups::new(tasks.clone());
        let names = link.saved().names();
        lookups.set_names(&names, Instant::now());
        let mut watcher = FileWatcher::new(tasks.clone(), Instant::now());
        watcher.watch(file_watcher::files_of(link.saved(), follower.is_some()), Instant::now());
        let work = ConfiguratorLoop {
            watcher,
            follower,
            link,
            lookups,
            lookup_results: Vec::new(),
            reader: FileReader::new(tasks.clone()),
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
        // A thread that runs out of memory as it starts aborts the process. Waiting here makes that
        // happen before `link add` is told of success.
        let _ = is_running.recv();
        Ok(Self { tasks, thread })
    }

    pub(super) fn tasks(&self) -> MailboxSender<Task> {
        self.tasks.clone()
    }

    /// Waits for the thread to end after [`Task::Stop`]. Returns `None` if the thread panicked.
    pub(super) fn join(self) -> Option<StoppedLink> {
        self.thread.join().ok()
    }
}

struct ConfiguratorLoop {
    link: Reconciler,
    reader: FileReader,
    watcher: FileWatcher,
    /// Only a daemon that was started with `watch` has a follower.
    follower: Option<ConfigFollower>,
    lookups: NameLookups,
    /// The results of name lookups. They are collected here and applied in one batch.
    lookup_results: Vec<LookupResult>,
    /// The changes that have not begun.
    jobs: VecDeque<Job>,
    /// The number of the newest file read whose change has been made.
    last_applied: u64,
    /// The number of the newest file read whose reload has been made.
    last_reload: u64,
    /// `None` while the credential files are being read again.
    next_retry: Option<Instant>,
    next_namespace_check: Instant,
    /// Whether the link has been deleted or is about to restart. It must not be changed after that.
    has_ended: bool,
}

impl ConfiguratorLoop {
    fn run(mut self, inbox: &mpsc::Receiver<Task>, bell: &EventFd) -> StoppedLink {
        let mut tasks = VecDeque::new();
        loop {
            bell.clear();
            // The time is read before the mailbox, so that a read that has already finished is
            // never treated as slow.
            let now = Instant::now();
            tasks.extend(inbox.try_iter());
            if tasks.iter().any(|task| matches!(task, Task::Stop)) {
                return self.link.close();
            }
            // This comes first, so that a command sees the effect of any earlier `ip` command.
            self.follow_kernel(now);
            if self.has_ended {
                mailbox::sleep(&mut mailbox::readable([bell.as_fd()]), None);
            } else if let Some(task) = tasks.pop_front() {
                self.handle_task(task, now);
            } else if !self.lookup_results.is_empty() {
                self.link.follow_lookups(std::mem::take(&mut self.lookup_results));
            } else if self.lookups.deadline().is_some_and(|at| at <= now) {
                self.lookups.advance(self.link.settings(), now);
            } else if self.watcher.deadline().is_some_and(|at| at <= now) {
                self.watcher.poll(now);
                self.link.renew_credentials(&self.watcher.tls_files());
                self.follow_config(now);
            } else if let Some(timed_out) = self.reader.set_slow_aside(now) {
                self.answer(timed_out.origin, Err(timed_out.failure));
            } else if !self.reader.is_busy()
                && let Some(job) = self.jobs.pop_front()
            {
                self.begin_change(job);
            } else if self.link.derived_addresses_deadline().is_some_and(|at| at <= now) {
                self.link.update_derived_addresses();
            } else {
                let sources = [bell.as_fd(), self.link.interface().as_fd()];
                mailbox::sleep(&mut mailbox::readable(sources), self.deadline());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let lacks_something = self.link.lacks_credentials() || self.link.lacks_sockets();
        let is_anchored = self.link.interface().namespace().can_be_abandoned();
        let deadlines = [
            self.reader.deadline(),
            self.watcher.deadline(),
            self.lookups.deadline(),
            self.link.derived_addresses_deadline(),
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
                self.link.open_missing_sockets();
            }
            if self.link.lacks_credentials() {
                self.next_retry = None;
                self.jobs.push_back(Job {
                    origin: Origin::Retry,
                    change: LinkChange::LoadCredentials,
                    requested: now,
                });
            }
        }
    }

    fn handle_task(&mut self, task: Task, now: Instant) {
        match task {
            Task::Change(origin, change) => {
                self.jobs.push_back(Job { origin, change, requested: now });
            }
            Task::FilesRead(number, loaded) => {
                if let Some(read) = self.reader.finish(number) {
                    self.finish_read(read, *loaded, now);
                }
            }
            Task::WatchedFileRead(read) => self.watcher.finish(read, now),
            Task::UnderlayChanged { ports, lacks_ports } => {
                self.link.follow_underlay(ports, lacks_ports);
            }
            Task::LookedUp(result) => {
                if self.lookups.finish(&result, self.link.settings(), now) {
                    self.lookup_results.push(result);
                }
            }
            Task::Unreachable(host) => {
                for name in self.link.directory().names_of(host) {
                    self.lookups.recheck(name, now);
                }
            }
            Task::UnlistedRefused => self.lookups.recheck_all(now),
            Task::AddressLost { address, member } => self.link.give_up_address(address, member),
            Task::Stop => {}
        }
    }

    /// Starts lookups for the link's new host names, and forgets the names that were removed.
    fn follow_names(&mut self) {
        let names = self.link.saved().names();
        self.lookups.set_names(&names, Instant::now());
        self.link.change_directory(|directory| directory.retain(&names));
    }

    /// Makes a change, or starts to read the files that it needs.
    fn begin_change(&mut self, job: Job) {
        let origin = job.origin;
        match self
            .check_against_watch(&job.change)
            .and_then(|()| self.link.file_to_read(&job.change))
        {
            Ok(None) => _ = self.run_job(job, LoadedFiles::default()),
            Ok(Some(file)) => {
                if let Err(failure) = self.reader.start(file, job, Instant::now()) {
                    self.answer(origin, Err(failure));
                }
            }
            Err(failure) => self.answer(origin, Err(failure)),
        }
    }

    /// Makes the change for which files have been read, unless later changes have made them out of
    /// date.
    fn finish_read(&mut self, read: FileRead, loaded: Result<LoadedFiles, Failure>, now: Instant) {
        let FileRead { number, file, job, .. } = read;
        let is_reload = matches!(job.change, LinkChange::Reload(_));
        if is_reload && number < self.last_reload {
            // A later reload has already been made, with newer contents of the files.
            return self.answer(job.origin, Ok(()));
        }
        if number < self.last_applied || self.link.file_to_read(&job.change) != Ok(Some(file)) {
            // A later change has overtaken this read, so the file must be read again.
            return self.jobs.push_front(Job { requested: now, ..job });
        }
        let loaded = loaded.and_then(|loaded| {
            // SIGHUP has no output in which to show a warning, so it refuses what the watcher refuses.
            if job.origin == Origin::Signal && self.follower.is_some() {
                self.link.check_watched(loaded.config.as_ref())?;
            }
            Ok(loaded)
        });
        let is_made = match loaded {
            Ok(loaded) if job.origin == Origin::Watch => self.apply_watched(loaded),
            Ok(loaded) => self.run_job(job, loaded),
            Err(failure) => return self.answer(job.origin, Err(failure)),
        };
        if is_made {
            self.last_applied = number;
        }
        if is_made && is_reload {
            self.last_reload = number;
        }
    }

    /// Makes a change and reports its result. Returns false if the change failed.
    fn run_job(&mut self, Job { origin, change, .. }: Job, loaded: LoadedFiles) -> bool {
        let is_restart = matches!(change, LinkChange::Restart { .. });
        let is_delete = matches!(change, LinkChange::Delete);
        if let Some(follower) = self.follower.as_mut().filter(|_| loaded.config.is_some()) {
            follower.forget();
        }
        let outcome = self.make_change(change, loaded);
        let is_made = outcome.is_ok();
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

    /// Makes a change, and adapts the file watcher and the name lookups to it.
    fn make_change(&mut self, change: LinkChange, loaded: LoadedFiles) -> Result<(), Failure> {
        let is_restart = matches!(change, LinkChange::Restart { .. });
        let is_reload = matches!(change, LinkChange::Reload(_));
        // Collecting the host names takes a pass over all neighbours. Doing that for every `neigh
        // add` would make the time to fill the table quadratic.
        let may_change_names = match &change {
            LinkChange::AddNeighbour { address, lladdr, .. } => {
                has_name(lladdr) || self.link.saved().neighbours.get(address).is_some_and(has_name)
            }
            LinkChange::DeleteNeighbour { address, .. } => {
                self.link.saved().neighbours.get(address).is_some_and(has_name)
            }
            // The next daemon looks up the names in its own settings.
            LinkChange::Restart { .. } => false,
            _ => true,
        };
        let (has_read, old_paths) = (loaded.credentials.is_some(), self.files_to_watch());
        let outcome = self.link.apply(change, loaded);
        let is_made = outcome.is_ok();
        // A `link set` can fail to set the device up after it has changed the settings.
        let paths = self.files_to_watch();
        if (is_made && has_read) || paths != old_paths {
            self.watcher.watch(paths, Instant::now());
        }
        if is_made && may_change_names {
            self.follow_names();
        }
        if !(is_made && is_restart) {
            self.link.update_derived_addresses();
        }
        if is_made && is_reload {
            self.lookups.refresh(Instant::now());
        }
        outcome
    }

    fn files_to_watch(&self) -> file_watcher::Paths {
        file_watcher::files_of(self.link.saved(), self.follower.is_some())
    }

    fn answer(&mut self, origin: Origin, outcome: Result<(), Failure>) {
        match (origin, outcome) {
            (Origin::Retry, _) => self.next_retry = Some(Instant::now() + RETRY),
            (Origin::Watch, Err(failure)) => self.refuse_watched(&failure),
            // A command's reload has overtaken this one.
            (Origin::Watch, Ok(())) => {
                if let Some(follower) = &mut self.follower {
                    follower.finish(false, Instant::now());
                }
            }
            // The link already reports the error in its config file. An error in the key file is
            // reported after the config file has been corrected.
            (Origin::WatchedKey, _) => {}
            (Origin::Client(_) | Origin::Signal, outcome) => {
                self.link.control().send(Update::Done(origin, outcome));
            }
        }
    }

    fn end(&mut self, why: Update) {
        self.has_ended = true;
        self.link.control().send(why);
    }
}

fn has_name(lladdr: &Lladdr<Endpoint>) -> bool {
    lladdr.iter().any(|endpoint| endpoint.name().is_some())
}
