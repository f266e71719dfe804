//! Looking host names up, each on a thread of its own, since a name server may hang.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::messages::Task;
use crate::config::{HostName, Settings};
use crate::util::mailbox::Post;

/// The most lookups at once.
const MAX_RUNNING: usize = 64;
/// A name is not looked up again sooner than this. While that fails, the gap doubles up to the longest.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
/// A seed is looked up at least this often too, as nothing tells that one cannot be reached.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// How often a name that resolves is looked up again.
const REFRESH: Duration = Duration::from_secs(10);
/// Every host of a fleet looks up every other, so with many names both kinds of repetition slow down:
/// to 10 lookups a second in all, and to 50 while unlisted endpoints are being refused.
const REFRESH_PER_NAME: Duration = Duration::from_millis(100);
const DOUBT_PER_NAME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
enum State {
    Due(Instant),
    Running,
}

struct Entry {
    state: State,
    gap: Duration,
    /// When its last lookup ended.
    ended: Instant,
}

pub(super) struct Lookups {
    tasks: Post<Task>,
    names: BTreeMap<HostName, Entry>,
    /// Those of them that are due, in that order.
    queue: BTreeSet<(Instant, HostName)>,
    /// How many threads there are, also for names that are no longer wanted.
    running: usize,
    /// When all names were last due because of a refusal, or will be.
    all_doubted: Option<Instant>,
}

impl Lookups {
    pub(super) fn new(tasks: Post<Task>) -> Self {
        Self {
            tasks,
            names: BTreeMap::new(),
            queue: BTreeSet::new(),
            running: 0,
            all_doubted: None,
        }
    }

    /// These are the link's names now. The new ones are looked up.
    pub(super) fn set_names(&mut self, names: &BTreeSet<HostName>, now: Instant) {
        self.names.retain(|name, _| names.contains(name));
        self.queue.retain(|(_, name)| names.contains(name));
        for name in names {
            if !self.names.contains_key(name) {
                self.names.insert(
                    name.clone(),
                    Entry { state: State::Due(now), gap: SHORTEST_GAP, ended: now },
                );
                self.queue.insert((now, name.clone()));
            }
        }
    }

    /// Has every name looked up by this time.
    pub(super) fn refresh(&mut self, at: Instant) {
        for name in self.names.keys().cloned().collect::<Vec<_>>() {
            self.schedule(&name, at);
        }
    }

    /// The host behind a name cannot be reached, so the name may have another address by now.
    pub(super) fn doubt(&mut self, name: &HostName, now: Instant) {
        if let Some(entry) = self.names.get(name) {
            self.schedule(name, now.max(entry.ended + SHORTEST_GAP));
        }
    }

    /// An endpoint was refused as not listed, so any name may have that address by now.
    pub(super) fn doubt_all(&mut self, now: Instant) {
        if self.all_doubted.is_some_and(|at| at > now) {
            return;
        }
        let gap = SHORTEST_GAP.max(self.for_each_name(DOUBT_PER_NAME));
        let at = self.all_doubted.map_or(now, |last| now.max(last + gap));
        self.all_doubted = Some(at);
        self.refresh(at);
    }

    fn for_each_name(&self, time: Duration) -> Duration {
        time.saturating_mul(self.names.len().try_into().unwrap_or(u32::MAX))
    }

    /// Brings a name's next lookup forward to `at`, unless it is sooner or is running.
    fn schedule(&mut self, name: &HostName, at: Instant) {
        if let Some(entry) = self.names.get_mut(name)
            && let State::Due(old) = entry.state
            && at < old
        {
            entry.state = State::Due(at);
            self.queue.remove(&(old, name.clone()));
            self.queue.insert((at, name.clone()));
        }
    }

    /// Starts those that are due. [`Task::LookedUp`] follows for each.
    pub(super) fn advance(&mut self, settings: &Settings, now: Instant) {
        while self.deadline().is_some_and(|at| at <= now)
            && let Some((_, name)) = self.queue.pop_first()
        {
            if let Some(entry) = self.names.get_mut(&name) {
                entry.state = State::Running;
            }
            self.running += 1;
            let (tasks, own, local) = (self.tasks.clone(), name.clone(), settings.endpoint().ip());
            let work = move || tasks.send(Task::LookedUp(own.clone(), own.look_up(local)));
            let thread = std::thread::Builder::new().name("ibtun-lookup".into());
            if let Err(error) = thread.spawn(work) {
                self.tasks
                    .send(Task::LookedUp(name, Err(format!("cannot start a thread: {error}"))));
            }
        }
    }

    /// Takes the end of a lookup. False if the name is no longer wanted.
    pub(super) fn finish(
        &mut self,
        name: &HostName,
        found: &Result<Vec<IpAddr>, String>,
        settings: &Settings,
        now: Instant,
    ) -> bool {
        self.running -= 1;
        let refresh = REFRESH.max(self.for_each_name(REFRESH_PER_NAME));
        let Some(entry) = self.names.get_mut(name) else { return false };
        // It may have been dropped and added again meanwhile, and then has another lookup coming.
        let State::Running = entry.state else { return true };
        let gap = std::mem::replace(&mut entry.gap, SHORTEST_GAP);
        let wait = if let Err(why) = found {
            if gap == SHORTEST_GAP {
                tracing::warn!("cannot look up {name}, and will try again: {why}");
            }
            entry.gap = LONGEST_GAP.min(2 * gap);
            gap
        } else if settings.seed.iter().any(|seed| seed.name() == Some(name)) {
            refresh.min(LONGEST_GAP)
        } else {
            refresh
        };
        (entry.state, entry.ended) = (State::Due(now + wait), now);
        self.queue.insert((now + wait, name.clone()));
        true
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.queue.first().filter(|_| self.running < MAX_RUNNING).map(|&(at, _)| at)
    }
}
