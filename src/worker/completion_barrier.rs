//! Holds work back until every completion that was queued before it has been handled.

use std::collections::VecDeque;

struct PendingWork<T> {
    work: T,
    /// A busy completion queue may never be empty. Once this many completions have been polled in
    /// total, they must include all that the work waits for.
    polled_by: usize,
}

pub(super) struct CompletionBarrier<T> {
    entries: VecDeque<PendingWork<T>>,
    /// How many of the oldest entries wait only for the completions of the last poll to be handled.
    due: usize,
    /// How many completions have been polled in total.
    polled: usize,
    /// How many completions the largest queue can hold.
    queue_size: usize,
}

impl<T> CompletionBarrier<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), due: 0, polled: 0, queue_size: 0 }
    }

    /// Takes account of a new queue that can hold this many completions.
    pub(super) fn add_queue(&mut self, completions: usize) {
        self.queue_size = self.queue_size.max(completions);
    }

    /// Adds work. Only a later poll can make it due, because completions may have arrived since the
    /// last poll.
    pub(super) fn push(&mut self, work: T) {
        self.entries.push_back(PendingWork { work, polled_by: self.polled + self.queue_size });
    }

    /// Records a poll of all queues. `least_of_undrained` is the smallest number of completions
    /// that it took from a queue that still has more, or `None` if it emptied every queue.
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

    /// Takes the oldest work that is due. The caller must first handle the completions of the last
    /// poll.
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
