//! The thread that changes a link. It may wait for the kernel and for the saved state, and it may
//! take long over large tables, since the control thread goes on meanwhile.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::interface::Interface;
use super::loader::Loader;
use super::messages::{Change, Loaded, Origin, Task, Update};
use super::reconfigure::Configured;
use crate::failure::Failure;
use crate::mail::{self, Bell, Post, mailbox};

/// How soon keys or sockets that could not be had are tried again.
const RETRY: Duration = Duration::from_millis(500);
/// How often a namespace's name is looked for.
const NAMESPACE_CHECK: Duration = Duration::from_secs(2);

/// The thread, as its owner has it.
pub(super) struct Configurator {
    tasks: Post<Task>,
    thread: JoinHandle<Interface>,
}

impl Configurator {
    pub(super) fn start(link: Configured) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (tasks, inbox) = mailbox(Arc::clone(&bell).into());
        let work = Work {
            link,
            loader: Loader::new(tasks.clone()),
            last_reload: 0,
            next_retry: Some(Instant::now() + RETRY),
            next_namespace_check: Instant::now() + NAMESPACE_CHECK,
            has_ended: false,
        };
        let span = tracing::Span::current();
        let run = move || span.in_scope(|| work.run(&inbox, &bell));
        let thread = thread::Builder::new().name("ibtun-config".into()).spawn(run)?;
        Ok(Self { tasks, thread })
    }

    pub(super) fn tasks(&self) -> Post<Task> {
        self.tasks.clone()
    }

    /// Waits for the thread, which has been sent [`Task::Stop`].
    pub(super) fn join(self) -> Option<Interface> {
        self.thread.join().ok()
    }
}

struct Work {
    link: Configured,
    loader: Loader,
    /// The number of the newest reading that a reload has applied.
    last_reload: u64,
    /// `None` while the key file is being read again.
    next_retry: Option<Instant>,
    next_namespace_check: Instant,
    /// Whether the link is deleted, or is the next daemon's to change.
    has_ended: bool,
}

impl Work {
    fn run(mut self, inbox: &mpsc::Receiver<Task>, bell: &Bell) -> Interface {
        let mut tasks = VecDeque::new();
        loop {
            bell.silence();
            tasks.extend(inbox.try_iter());
            if tasks.iter().any(|task| matches!(task, Task::Stop)) {
                return self.link.close();
            }
            // First, so that a change sees what `ip` has done before it.
            self.follow_kernel(Instant::now());
            if self.has_ended {
                mail::sleep(&mut mail::readable([bell.as_fd()]), None);
            } else if let Some(task) = tasks.pop_front() {
                self.perform(task);
            } else {
                let sources = [bell.as_fd(), self.link.interface().as_fd()];
                mail::sleep(&mut mail::readable(sources), self.deadline());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let lacks_something = self.link.lacks_keys() || self.link.lacks_sockets();
        let is_anchored = self.link.interface().namespace().is_anchored();
        let deadlines = [
            self.loader.deadline(),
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
        for (origin, failure) in self.loader.give_up_slow(now) {
            self.answer(origin, Err(failure));
        }
        if self.next_retry.is_some_and(|at| at <= now) {
            self.next_retry = Some(now + RETRY);
            if self.link.lacks_sockets() {
                self.link.open_sockets();
            }
            if self.link.lacks_keys() {
                self.next_retry = None;
                self.begin(Origin::Itself, Change::LoadKeys);
            }
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Change(origin, change) => self.begin(origin, change),
            Task::Loaded(number, loaded) => match (self.loader.finish(number), *loaded) {
                (None, _) => {}
                // A later reload has overtaken it, with files that are newer.
                (Some((origin, Change::Reload(_))), _) if number < self.last_reload => {
                    self.answer(origin, Ok(()));
                }
                (Some((origin, _)), Err(failure)) => self.answer(origin, Err(failure)),
                (Some((origin, change)), Ok(loaded)) => {
                    if let Change::Reload(_) = change {
                        self.last_reload = number;
                    }
                    self.make(origin, change, loaded);
                }
            },
            Task::Underlay(port) => self.link.follow_underlay(port),
            Task::Stop => {}
        }
    }

    /// Makes a change, or starts to read the files that it needs.
    fn begin(&mut self, origin: Origin, change: Change) {
        match self.link.source(&change) {
            Ok(None) => self.make(origin, change, Loaded::default()),
            Ok(Some(source)) => {
                if let Err(failure) = self.loader.start(source, origin, change) {
                    self.answer(origin, Err(failure));
                }
            }
            Err(failure) => self.answer(origin, Err(failure)),
        }
    }

    fn make(&mut self, origin: Origin, change: Change, loaded: Loaded) {
        let is_restart = matches!(change, Change::Restart(_));
        match self.link.change(change, loaded) {
            Ok(()) if is_restart => self.end(Update::Restart(origin)),
            outcome => self.answer(origin, outcome),
        }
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
