//! Notifications to systemd. They do nothing if the daemon does not run under a service manager.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use crate::netdev::CarrierHolder;

/// The name of the device's descriptor in systemd's file descriptor store.
const STORED_DEVICE: &str = "device";

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

/// Reports the link as ready, or says what it waits for. A link is ready only once it has carrier
/// and its addresses, so that units ordered after it can use it.
pub(crate) fn report_readiness(waiting_for: Option<&str>) {
    match waiting_for {
        Some(why) => notify(&[NotifyState::Status(&format!("Waiting: {why}"))]),
        None => notify(&[NotifyState::Ready, NotifyState::Status("Carrier is on")]),
    }
}

pub(crate) fn report_alive() {
    notify(&[NotifyState::Watchdog]);
}

/// Asks systemd to hold the device open. During `systemctl restart` that keeps the carrier, and the
/// next daemon inherits the descriptor. After `systemctl stop`, systemd closes it at once.
pub(crate) fn store_device(anchor: &CarrierHolder) {
    let states = [NotifyState::FdStore, NotifyState::FdName(STORED_DEVICE)];
    if let Err(error) = sd_notify::notify_with_fds(&states, &[anchor.as_fd()]) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

/// Asks systemd to close its copy of the device's descriptor, so that the carrier drops if this
/// daemon fails.
pub(crate) fn release_device() {
    notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(STORED_DEVICE)]);
}

/// The schedule on which systemd must be told that the control thread is alive.
pub(crate) struct SystemdWatchdog {
    interval: Duration,
    due: Option<Instant>,
}

impl SystemdWatchdog {
    pub(crate) fn new(now: Instant) -> Self {
        let limit = sd_notify::watchdog_enabled();
        Self { interval: limit.unwrap_or_default() / 3, due: limit.map(|_| now) }
    }

    /// Returns true if a notification is due, and then schedules the next.
    pub(crate) fn is_due(&mut self, now: Instant) -> bool {
        let is_due = self.due.is_some_and(|due| due <= now);
        if is_due {
            self.due = Some(now + self.interval);
        }
        is_due
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.due
    }
}
