//! Sets the device's carrier, notifies systemd and trims the heap as the link's state changes.
//!
//! These calls can block, for example on the kernel's RTNL lock. So the control thread only decides
//! on them, and a separate thread makes them.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::running_link::RunningLink;
use crate::daemon::process::systemd::{self, SystemdWatchdog};
use crate::netdev::{Netlink, Tun};

pub(crate) struct BackgroundTasks {
    thread: TaskThread,
    tun: Arc<Tun>,
    /// A socket in the device's namespace, and the device's index.
    device: Arc<(Netlink, u32)>,
    /// The speed that the device was last given.
    speed: u32,
    watchdog: SystemdWatchdog,
    /// Why the link had no carrier when the carrier was last set.
    waiting_for: Option<String>,
    /// Why the link was not ready when systemd was last notified.
    unready: Option<String>,
    /// Whether a rail has yet to finish its first attempt to start. Until it has, the device keeps
    /// any carrier that the previous daemon left it with.
    is_starting: bool,
    /// The most connections that there have been since the heap was last trimmed.
    most_connections: usize,
}

impl BackgroundTasks {
    /// Starts the thread, sets the carrier for the first time, and waits until that is done.
    pub(crate) fn start(
        tun: Arc<Tun>,
        device: (Netlink, u32),
        link: &RunningLink,
    ) -> io::Result<Self> {
        let tasks = Self {
            thread: TaskThread::start()?,
            tun,
            device: Arc::new(device),
            speed: 0,
            watchdog: SystemdWatchdog::new(Instant::now()),
            waiting_for: link.waiting_for(),
            unready: link.unready(),
            is_starting: link.rail_start_errors().is_none(),
            most_connections: 0,
        };
        tasks.set_carrier();
        tasks.report_readiness();
        tasks.thread.wait();
        Ok(tasks)
    }

    /// Logs why a link that has just started has no carrier.
    pub(super) fn log_start(&self) {
        if let Some(why) = &self.waiting_for {
            tracing::warn!("waiting: {why}");
        }
    }

    pub(super) fn follow(&mut self, link: &RunningLink, now: Instant) {
        if self.watchdog.is_due(now) {
            self.thread.run(systemd::report_alive);
        }
        self.follow_speed(link.speed());
        self.follow_carrier(link.waiting_for());
        if self.is_starting && (self.waiting_for.is_none() || link.rail_start_errors().is_some()) {
            self.is_starting = false;
            self.set_carrier();
        }
        let unready = link.unready();
        if unready != self.unready {
            self.unready = unready;
            self.report_readiness();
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
        self.set_carrier();
    }

    /// Makes the device report the speed of its working ports. Bridges and bonds choose paths by it.
    fn follow_speed(&mut self, speed: u32) {
        if speed == 0 || std::mem::replace(&mut self.speed, speed) == speed {
            return;
        }
        let device = Arc::clone(&self.device);
        self.thread.run(move || {
            let (netlink, index) = &*device;
            // The user of an adopted device may lack CAP_NET_ADMIN, and the link works regardless.
            if let Err(error) = netlink.set_speed(*index, speed) {
                tracing::debug!("cannot set the device's speed: {error}");
            }
        });
    }

    fn set_carrier(&self) {
        let (tun, waiting_for) = (Arc::clone(&self.tun), self.waiting_for.clone());
        let is_known = waiting_for.is_none() || !self.is_starting;
        self.thread.run(move || {
            if is_known {
                // This fails only if the device is gone, and the configurator reports that.
                let _ = tun.set_carrier(waiting_for.is_none());
            }
        });
    }

    fn report_readiness(&self) {
        let unready = self.unready.clone();
        self.thread.run(move || systemd::report_readiness(unready.as_deref()));
    }

    /// Returns free memory to the system whenever a large number of connections has halved.
    fn trim_heap(&mut self, connections: usize) {
        self.most_connections = self.most_connections.max(connections);
        if self.most_connections >= 2 * connections + 16 {
            self.most_connections = connections;
            self.thread.run(crate::util::heap::trim);
        }
    }
}

type BoxedTask = Box<dyn FnOnce() + Send>;

/// A thread that runs tasks in order. Dropping this waits for the last task.
struct TaskThread {
    sender: Option<mpsc::Sender<BoxedTask>>,
    thread: Option<JoinHandle<()>>,
}

impl TaskThread {
    fn start() -> io::Result<Self> {
        let (sender, tasks) = mpsc::channel::<BoxedTask>();
        let work = move || {
            for task in tasks {
                task();
            }
        };
        let thread = thread::Builder::new().name("ibtun-tasks".into()).spawn(work)?;
        Ok(Self { sender: Some(sender), thread: Some(thread) })
    }

    fn run(&self, task: impl FnOnce() + Send + 'static) {
        if let Some(sender) = &self.sender {
            // This cannot fail, because the thread runs until the sender is dropped.
            let _ = sender.send(Box::new(task));
        }
    }

    /// Waits until the queued tasks have run. The control loop must not call this.
    fn wait(&self) {
        let (done, is_done) = mpsc::channel::<()>();
        self.run(move || drop(done));
        let _ = is_done.recv();
    }
}

impl Drop for TaskThread {
    fn drop(&mut self) {
        self.sender = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
