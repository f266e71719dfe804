//! What follows from how a link stands, outside of it: the device's carrier, the log, the service
//! manager and the heap. Each call that can wait is a chore.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::chores::Chores;
use super::running::RunningLink;
use super::service::{self, Watchdog};
use crate::netdev::Tun;

pub(super) struct Housekeeping {
    chores: Chores,
    tun: Arc<Tun>,
    watchdog: Watchdog,
    /// Why the link had no carrier when that was last told.
    waiting_for: Option<String>,
    /// Why it was not ready when the service manager was last told.
    unready: Option<String>,
    /// Whether a rail has yet to finish its first attempt to start. Until it has, the device keeps
    /// any carrier that the previous daemon left it with.
    is_starting: bool,
    /// The most connections that there have been since the heap was last trimmed.
    most_connections: usize,
}

impl Housekeeping {
    /// Sets the carrier for the first time, and waits until it is.
    pub(super) fn start(tun: Arc<Tun>, link: &RunningLink) -> io::Result<Self> {
        let housekeeping = Self {
            chores: Chores::start()?,
            tun,
            watchdog: Watchdog::new(Instant::now()),
            waiting_for: link.waiting_for(),
            unready: link.unready(),
            is_starting: link.errors_of_start().is_none(),
            most_connections: 0,
        };
        housekeeping.tell_carrier();
        housekeeping.tell_readiness();
        housekeeping.chores.wait();
        Ok(housekeeping)
    }

    /// Logs why a link that has just started has no carrier.
    pub(super) fn log_start(&self) {
        if let Some(why) = &self.waiting_for {
            tracing::warn!("waiting: {why}");
        }
    }

    pub(super) fn follow(&mut self, link: &RunningLink, now: Instant) {
        if self.watchdog.is_due(now) {
            self.chores.add(service::report_alive);
        }
        self.follow_carrier(link.waiting_for());
        if self.is_starting && (self.waiting_for.is_none() || link.errors_of_start().is_some()) {
            self.is_starting = false;
            self.tell_carrier();
        }
        let unready = link.unready();
        if unready != self.unready {
            self.unready = unready;
            self.tell_readiness();
        }
        self.trim_heap(link.connections());
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.watchdog.deadline()
    }

    fn follow_carrier(&mut self, waiting_for: Option<String>) {
        match (&self.waiting_for, &waiting_for) {
            (before, now) if before == now => return,
            (_, None) => tracing::info!("carrier is on"),
            (None, Some(why)) => tracing::warn!("carrier is lost: {why}"),
            (Some(_), Some(why)) => tracing::warn!("waiting: {why}"),
        }
        self.waiting_for = waiting_for;
        self.tell_carrier();
    }

    fn tell_carrier(&self) {
        let (tun, waiting_for) = (Arc::clone(&self.tun), self.waiting_for.clone());
        let is_known = waiting_for.is_none() || !self.is_starting;
        self.chores.add(move || {
            if is_known {
                // This fails only if the device is gone, which the configurator tells.
                let _ = tun.set_carrier(waiting_for.is_none());
            }
        });
    }

    fn tell_readiness(&self) {
        let unready = self.unready.clone();
        self.chores.add(move || service::report(unready.as_deref()));
    }

    /// Gives memory back, each time that half of many connections have gone.
    fn trim_heap(&mut self, connections: usize) {
        self.most_connections = self.most_connections.max(connections);
        if self.most_connections >= 2 * connections + 16 {
            self.most_connections = connections;
            self.chores.add(crate::util::heap::trim);
        }
    }
}
