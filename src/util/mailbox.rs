//! Messages between threads that sleep on descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// A descriptor that is readable from a wake-up until it is silenced.
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Silences it. Read the mail afterwards, or a wake-up is lost.
    pub fn silence(&self) {
        // This fails only if it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // This fails only if it is ringing already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The sending end of a mailbox.
pub struct Post<T> {
    sender: mpsc::Sender<T>,
    waker: Waker,
}

/// Makes a mailbox whose reader is woken through `waker`. Checking it takes no lock.
pub fn mailbox<T>(waker: Waker) -> (Post<T>, mpsc::Receiver<T>) {
    let (sender, receiver) = mpsc::channel();
    (Post { sender, waker }, receiver)
}

impl<T> Post<T> {
    /// Sends and wakes. A reader that has stopped has no use for the message.
    pub fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            self.waker.wake_by_ref();
        }
    }
}

impl<T> Clone for Post<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), waker: self.waker.clone() }
    }
}

/// What to give [`sleep`] in order to wait until one of these can be read.
pub fn readable<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> Vec<PollFd<'a>> {
    descriptors.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect()
}

/// Sleeps until a source is ready or the deadline has come. It may also return for no reason.
pub fn sleep(sources: &mut [PollFd<'_>], deadline: Option<Instant>) {
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let _ = poll(sources, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
}
