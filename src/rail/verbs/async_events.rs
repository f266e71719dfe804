//! Delivers a device's asynchronous events to every rail on that device.
//!
//! librdmacm opens a device once for the whole process, so all rails on it share one event queue.
//! The rail that reads an event forwards it to the others.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use super::device::{AsyncEvent, Device};
use crate::util::mailbox::{EventFd, MailboxSender, mailbox};

/// One rail's mailbox for forwarded events, and the address of its device.
struct Subscriber {
    device: usize,
    sender: MailboxSender<AsyncEvent>,
}

static SUBSCRIBERS: Mutex<Vec<Weak<Subscriber>>> = Mutex::new(Vec::new());

fn subscribers() -> MutexGuard<'static, Vec<Weak<Subscriber>>> {
    SUBSCRIBERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether any rail would get an event if the device with this address were removed.
pub(super) fn is_watched(device: usize) -> bool {
    subscribers().iter().filter_map(Weak::upgrade).any(|subscriber| subscriber.device == device)
}

/// One rail's subscription to a device's events.
pub(super) struct DeviceEvents {
    device: Arc<Device>,
    /// `None` once the rail has lost the device.
    subscriber: Option<Arc<Subscriber>>,
    wakeup: Arc<EventFd>,
    forwarded: mpsc::Receiver<AsyncEvent>,
}

impl DeviceEvents {
    pub(super) fn of(device: &Arc<Device>) -> io::Result<Self> {
        let wakeup = EventFd::new()?;
        let (sender, forwarded) = mailbox(Arc::clone(&wakeup).into());
        let subscriber = Arc::new(Subscriber { device: device.address(), sender });
        let mut subscribers = subscribers();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&subscriber));
        Ok(Self { device: Arc::clone(device), subscriber: Some(subscriber), wakeup, forwarded })
    }

    /// The next event. It may concern a connection of another rail.
    pub(super) fn next(&self) -> io::Result<AsyncEvent> {
        self.wakeup.clear();
        if let Ok(event) = self.forwarded.try_recv() {
            return Ok(event);
        }
        let event = self.device.event()?;
        for other in subscribers().iter().filter_map(Weak::upgrade) {
            let is_ours = self.subscriber.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, &other));
            if other.device == self.device.address() && !is_ours {
                other.sender.send(event);
            }
        }
        Ok(event)
    }

    /// Unsubscribes, because the rail will read no more events.
    pub(super) fn stop(&mut self) {
        self.subscriber = None;
    }

    /// The descriptors that become readable when an event arrives.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.device.as_fd(), self.wakeup.as_fd()]
    }
}
