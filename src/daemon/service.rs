//! What a service manager is told. Without one, nothing is.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

pub(super) struct Service {
    /// How often the watchdog wants to hear from us, and when it next does.
    watchdog: Option<(Duration, Instant)>,
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

impl Service {
    pub(super) fn new(now: Instant) -> Self {
        Self { watchdog: sd_notify::watchdog_enabled().map(|limit| (limit / 3, now)) }
    }

    /// The link is ready only once it has carrier, so that what is ordered after it can use it.
    pub(super) fn report(waiting_for: Option<&str>) {
        match waiting_for {
            Some(why) => notify(&[NotifyState::Status(&format!("Waiting: {why}"))]),
            None => notify(&[NotifyState::Ready, NotifyState::Status("Carrier is on")]),
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        if let Some((interval, due)) = self.watchdog.as_mut().filter(|(_, due)| *due <= now) {
            *due = now + *interval;
            notify(&[NotifyState::Watchdog]);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.watchdog.map(|(_, due)| due)
    }
}
