//! What a service manager is told. Without one, nothing is.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use crate::netdev::Anchor;

/// The name of the device's descriptor in systemd's file descriptor store.
const STORED_DEVICE: &str = "device";

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

/// The link is ready only once it has carrier and its addresses, so that what is ordered after it
/// can use it.
pub(super) fn report(waiting_for: Option<&str>) {
    match waiting_for {
        Some(why) => notify(&[NotifyState::Status(&format!("Waiting: {why}"))]),
        None => notify(&[NotifyState::Ready, NotifyState::Status("Carrier is on")]),
    }
}

pub(super) fn report_alive() {
    notify(&[NotifyState::Watchdog]);
}

/// Asks systemd to hold the device open. During `systemctl restart` that keeps the carrier, and the
/// next daemon inherits the descriptor. After `systemctl stop`, systemd closes it at once.
pub(super) fn store_device(anchor: &Anchor) {
    let states = [NotifyState::FdStore, NotifyState::FdName(STORED_DEVICE)];
    if let Err(error) = sd_notify::notify_with_fds(&states, &[anchor.as_fd()]) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

/// Has systemd close its copy of that descriptor, so that the carrier goes if this daemon fails.
pub(super) fn release_device() {
    notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(STORED_DEVICE)]);
}

/// When the service manager wants to hear that the control thread is alive.
pub(super) struct Watchdog {
    interval: Duration,
    due: Option<Instant>,
}

impl Watchdog {
    pub(super) fn new(now: Instant) -> Self {
        let limit = sd_notify::watchdog_enabled();
        Self { interval: limit.unwrap_or_default() / 3, due: limit.map(|_| now) }
    }

    /// Whether it is time. If so, the next time is set.
    pub(super) fn is_due(&mut self, now: Instant) -> bool {
        let is_due = self.due.is_some_and(|due| due <= now);
        if is_due {
            self.due = Some(now + self.interval);
        }
        is_due
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }
}
