//! Delivers a device's asynchronous events to every rail on that device.
//!
//! librdmacm opens a device once for the whole process, so all rails on it share one event queue.
//! The rail that reads an event forwards it to the others.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use super::device::{Device, DeviceEvent};
use crate::util::mailbox::{Bell, Post, mailbox};

/// One rail's mailbox for forwarded events, and the address of its device.
struct Reader {
    device: usize,
    post: Post<DeviceEvent>,
}

static READERS: Mutex<Vec<Weak<Reader>>> = Mutex::new(Vec::new());

fn readers() -> MutexGuard<'static, Vec<Weak<Reader>>> {
    READERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether any rail would get an event if the device with this address were removed.
pub(super) fn is_watched(device: usize) -> bool {
    readers().iter().filter_map(Weak::upgrade).any(|reader| reader.device == device)
}

/// One rail's subscription to a device's events.
pub(super) struct DeviceEvents {
    device: Arc<Device>,
    /// `None` once the rail has lost the device.
    reader: Option<Arc<Reader>>,
    bell: Arc<Bell>,
    passed_on: mpsc::Receiver<DeviceEvent>,
}

impl DeviceEvents {
    pub(super) fn of(device: &Arc<Device>) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (post, passed_on) = mailbox(Arc::clone(&bell).into());
        let reader = Arc::new(Reader { device: device.address(), post });
        let mut readers = readers();
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&reader));
        Ok(Self { device: Arc::clone(device), reader: Some(reader), bell, passed_on })
    }

    /// The next event. It may concern a connection of another rail.
    pub(super) fn next(&self) -> io::Result<DeviceEvent> {
        self.bell.silence();
        if let Ok(event) = self.passed_on.try_recv() {
            return Ok(event);
        }
        let event = self.device.event()?;
        for other in readers().iter().filter_map(Weak::upgrade) {
            let is_ours = self.reader.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, &other));
            if other.device == self.device.address() && !is_ours {
                other.post.send(event);
            }
        }
        Ok(event)
    }

    /// Unsubscribes, because the rail will read no more events.
    pub(super) fn stop(&mut self) {
        self.reader = None;
    }

    /// The descriptors that become readable when an event arrives.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.device.as_fd(), self.bell.as_fd()]
    }
}
