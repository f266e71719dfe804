//! Work that must wait until the completion queue has been drained of all that is in it now.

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
    /// How many completions have been polled, and how many the queue can hold.
    polled: usize,
    queue_size: usize,
}

impl<T> Deferred<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), due: 0, polled: 0, queue_size: 0 }
    }

    pub(super) fn set_queue_size(&mut self, completions: usize) {
        self.queue_size = completions;
    }

    /// Adds work. Only a later poll can make it due, as the last may have come too early.
    pub(super) fn push(&mut self, work: T) {
        self.entries.push_back(Entry { work, polled_by: self.polled + self.queue_size });
    }

    /// Notes how many completions a poll took, and whether it left none behind.
    #[inline]
    pub(super) fn note_poll(&mut self, completions: usize, is_drained: bool) {
        self.polled += completions;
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
        deferred.set_queue_size(100);
        deferred.note_poll(1, true);
        deferred.push("first");
        assert_eq!(deferred.pop_due(), None);
        deferred.note_poll(64, false);
        deferred.push("second");
        assert_eq!(deferred.pop_due(), None);
        deferred.note_poll(36, false);
        assert_eq!([deferred.pop_due(), deferred.pop_due()], [Some("first"), None]);
        deferred.note_poll(0, true);
        assert_eq!(deferred.pop_due(), Some("second"));
    }
}
