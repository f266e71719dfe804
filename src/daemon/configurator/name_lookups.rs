//! Resolves host names. Each lookup has a thread of its own, because a name server may hang.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::config::{HostName, Settings};
use crate::daemon::thread_messages::{LookupResult, Task};
use crate::util::mailbox::MailboxSender;

/// The most lookups at once.
const MAX_RUNNING: usize = 64;
/// The shortest time between two lookups of one name. After each failure the time doubles, up to
/// [`LONGEST_GAP`].
const SHORTEST_GAP: Duration = Duration::from_secs(1);
/// A seed's name is also looked up at least this often, because no event reports an unreachable
/// seed.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// How often a name that resolves is looked up again.
const REFRESH: Duration = Duration::from_secs(10);
/// Every host of a fleet looks up every other host, so the rate is limited when there are many
/// names. Refreshes make at most 10 lookups a second in total. While unlisted endpoints are being
/// refused, rechecks make at most 50.
const REFRESH_PER_NAME: Duration = Duration::from_millis(100);
const RECHECK_PER_NAME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
enum LookupState {
    Due(Instant),
    Running,
}

struct NameEntry {
    state: LookupState,
    /// The delay before the next lookup, if this lookup fails.
    gap: Duration,
    /// When the name's last lookup ended.
    ended: Instant,
}

pub(super) struct NameLookups {
    tasks: MailboxSender<Task>,
    names: BTreeMap<HostName, NameEntry>,
    /// The names that wait for their next lookup, ordered by its time.
    queue: BTreeSet<(Instant, HostName)>,
    /// How many lookups are running, including those of names that have since been removed.
    running: usize,
    /// The time of the latest [`Self::recheck_all`], which may be in the future.
    last_recheck: Option<Instant>,
}

impl NameLookups {
    pub(super) fn new(tasks: MailboxSender<Task>) -> Self {
        Self {
            tasks,
            names: BTreeMap::new(),
            queue: BTreeSet::new(),
            running: 0,
            last_recheck: None,
        }
    }

    /// Replaces the set of names, and schedules a lookup for each new name.
    pub(super) fn set_names(&mut self, names: &BTreeSet<HostName>, now: Instant) {
        self.names.retain(|name, _| names.contains(name));
        self.queue.retain(|(_, name)| names.contains(name));
        for name in names {
            if !self.names.contains_key(name) {
                self.names.insert(
                    name.clone(),
                    NameEntry { state: LookupState::Due(now), gap: SHORTEST_GAP, ended: now },
                );
                self.queue.insert((now, name.clone()));
            }
        }
    }

    /// Schedules a lookup of every name, at this time or sooner.
    pub(super) fn refresh(&mut self, at: Instant) {
        for name in self.names.keys().cloned().collect::<Vec<_>>() {
            self.schedule(&name, at);
        }
    }

    /// Looks a name up again soon. Its host is unreachable, so its address may have changed.
    pub(super) fn recheck(&mut self, name: &HostName, now: Instant) {
        if let Some(entry) = self.names.get(name) {
            self.schedule(name, now.max(entry.ended + SHORTEST_GAP));
        }
    }

    /// Looks all names up again soon. An endpoint was refused as not listed, and any name may have
    /// moved to that address.
    pub(super) fn recheck_all(&mut self, now: Instant) {
        if self.last_recheck.is_some_and(|at| at > now) {
            return;
        }
        let gap = SHORTEST_GAP.max(self.scaled_by_name_count(RECHECK_PER_NAME));
        let at = self.last_recheck.map_or(now, |last| now.max(last + gap));
        self.last_recheck = Some(at);
        self.refresh(at);
    }

    fn scaled_by_name_count(&self, time: Duration) -> Duration {
        time.saturating_mul(self.names.len().try_into().unwrap_or(u32::MAX))
    }

    /// Brings a name's next lookup forward to `at`, unless it is sooner or is running.
    fn schedule(&mut self, name: &HostName, at: Instant) {
        if let Some(entry) = self.names.get_mut(name)
            && let LookupState::Due(old) = entry.state
            && at < old
        {
            entry.state = LookupState::Due(at);
            self.queue.remove(&(old, name.clone()));
            self.queue.insert((at, name.clone()));
        }
    }

    /// Starts the lookups that are due. Each result arrives as [`Task::LookedUp`].
    pub(super) fn advance(&mut self, settings: &Settings, now: Instant) {
        while self.deadline().is_some_and(|at| at <= now)
            && let Some((_, name)) = self.queue.pop_first()
        {
            if let Some(entry) = self.names.get_mut(&name) {
                entry.state = LookupState::Running;
            }
            self.running += 1;
            let (tasks, own, local) = (self.tasks.clone(), name.clone(), settings.endpoint().ip());
            let work = move || {
                let addresses = own.look_up(local);
                tasks.send(Task::LookedUp(LookupResult { name: own, addresses }));
            };
            let thread = std::thread::Builder::new().name("ibtun-lookup".into());
            if let Err(error) = thread.spawn(work) {
                let addresses = Err(format!("cannot start a thread: {error}"));
                self.tasks.send(Task::LookedUp(LookupResult { name, addresses }));
            }
        }
    }

    /// Schedules the next lookup after one has finished. Returns false if the name has been
    /// removed.
    pub(super) fn finish(
        &mut self,
        LookupResult { name, addresses }: &LookupResult,
        settings: &Settings,
        now: Instant,
    ) -> bool {
        self.running -= 1;
        let refresh = REFRESH.max(self.scaled_by_name_count(REFRESH_PER_NAME));
        let Some(entry) = self.names.get_mut(name) else { return false };
        // If the name was removed and added again meanwhile, another lookup is already scheduled.
        let LookupState::Running = entry.state else { return true };
        let gap = std::mem::replace(&mut entry.gap, SHORTEST_GAP);
        let wait = if let Err(why) = addresses {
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
        (entry.state, entry.ended) = (LookupState::Due(now + wait), now);
        self.queue.insert((now + wait, name.clone()));
        true
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.queue.first().filter(|_| self.running < MAX_RUNNING).map(|&(at, _)| at)
    }
}
