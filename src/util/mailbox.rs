//! Mailboxes: channels that wake a receiver that is sleeping in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// An `eventfd` for waking a thread. It is readable from a wake-up until it is cleared.
pub struct EventFd(OwnedFd);

impl EventFd {
    /// Creates an `eventfd` that is not readable.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Resets the descriptor. Check the mailbox after this call and not before it, or a wake-up can
    /// be lost.
    pub fn clear(&self) {
        // This fails only if the descriptor is already clear.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        // This fails only if the descriptor is already readable.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The sending end of a mailbox.
pub struct MailboxSender<T> {
    sender: mpsc::Sender<T>,
    waker: Waker,
}

/// Creates a mailbox whose receiver is woken through `waker`. Checking the mailbox takes no lock.
pub fn mailbox<T>(waker: Waker) -> (MailboxSender<T>, mpsc::Receiver<T>) {
    let (sender, receiver) = mpsc::channel();
    (MailboxSender { sender, waker }, receiver)
}

impl<T> MailboxSender<T> {
    /// Sends a message and wakes the receiver. If the receiver has been dropped, the message is
    /// discarded.
    pub fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            self.waker.wake_by_ref();
        }
    }
}

impl<T> Clone for MailboxSender<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), waker: self.waker.clone() }
    }
}

/// Builds the argument for [`sleep`] that waits until one of these descriptors is readable.
pub fn readable<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> Vec<PollFd<'a>> {
    descriptors.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect()
}

/// Sleeps until a source is ready or the deadline has passed. It may also return early.
pub fn sleep(sources: &mut [PollFd<'_>], deadline: Option<Instant>) {
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let _ = poll(sources, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
}
