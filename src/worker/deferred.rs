//! Work that must wait until the completion queues have been drained of all that is in them now.

use std::collections::VecDeque;

struct Entry<T> {
    work: T,
    /// Once this many completions have been polled, those that it waits for are among them, even
    /// if the queue has never been empty.
    polled_by: usize,
}

pub(super) struct Deferred<T> {
    entries: VecDeque<Entry<T>>,
    /// How many of the oldest entries need wait only for the last poll's completions.
    due: usize,
    /// How many completions have been polled, and how many the largest queue can hold.
    polled: usize,
    queue_size: usize,
}

impl<T> Deferred<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), due: 0, polled: 0, queue_size: 0 }
    }

    /// There is now a queue that holds so many completions.
    pub(super) fn add_queue(&mut self, completions: usize) {
        self.queue_size = self.queue_size.max(completions);
    }

    /// Adds work. Only a later poll can make it due, as the last may have come too early.
    pub(super) fn push(&mut self, work: T) {
        self.entries.push_back(Entry { work, polled_by: self.polled + self.queue_size });
    }

    /// Notes a poll, by the fewest completions that it took from a queue in which it left some.
    #[inline]
    pub(super) fn note_poll(&mut self, least_of_undrained: Option<usize>) {
        let is_drained = least_of_undrained.is_none();
        self.polled += least_of_undrained.unwrap_or(0);
        while let Some(entry) = self.entries.get(self.due)
            && (is_drained || self.polled >= entry.polled_by)
        {
            self.due += 1;
        }
    }

    /// The oldest work that is due. The last poll's completions must have been handled.
    #[inline]
    pub(super) fn pop_due(&mut self) -> Option<T> {
        self.due = self.due.checked_sub(1)?;
        let entry = self.entries.pop_front()?;
        self.entries.shrink_to(4 * self.entries.len() + 16);
        Some(entry.work)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_waits_for_a_later_poll_that_drains_the_queue_or_for_a_whole_queue_of_completions() {
        let mut deferred = Deferred::new();
        deferred.add_queue(100);
        deferred.note_poll(None);
        deferred.push("first");
        assert_eq!(deferred.pop_due(), None);
        deferred.note_poll(Some(64));
        deferred.push("second");
        assert_eq!(deferred.pop_due(), None);
        deferred.note_poll(Some(36));
        assert_eq!([deferred.pop_due(), deferred.pop_due()], [Some("first"), None]);
        deferred.note_poll(None);
        assert_eq!(deferred.pop_due(), Some("second"));
    }
}
