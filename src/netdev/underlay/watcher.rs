//! A thread that watches the ports that a link's `local` and `standby` settings select.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::{Local, Underlay};
use crate::netdev::netlink::{Address, Monitor, Netlink, Notification};
use crate::util::mailbox::{self, EventFd, MailboxSender, mailbox};

/// How often the underlay is read again while a port is missing. A local route can make an address
/// usable, and the watcher gets no notifications about routes.
const RECHECK: Duration = Duration::from_secs(1);

/// Reads the underlay again whenever something happens that may concern the link.
pub struct UnderlayWatcher {
    netlink: Netlink,
    monitor: Monitor,
    locals: Vec<Local>,
    /// The link's own device, if it is in this namespace.
    own_device: Option<u32>,
    underlay: Underlay,
}

impl UnderlayWatcher {
    /// Opens a watcher in this thread's namespace.
    pub fn open(locals: Vec<Local>, own_device: Option<u32>) -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        // Subscribe before the first reading, so that no change is missed between the two.
        let monitor = Monitor::open(groups)?;
        let netlink = Netlink::open()?;
        let underlay = Underlay::read(&netlink, &locals, own_device)?;
        Ok(Self { netlink, monitor, locals, own_device, underlay })
    }

    /// The underlay as it was last read.
    pub fn underlay(&self) -> &Underlay {
        &self.underlay
    }

    /// Starts a thread that sends the underlay to `post` after each change, and returns a channel
    /// for giving it new settings. The thread runs until the process exits.
    ///
    /// An address that was deleted is always reported as deleted, even if it was added again at
    /// once.
    pub fn start(self, post: MailboxSender<Underlay>) -> io::Result<MailboxSender<Vec<Local>>> {
        let bell = EventFd::new()?;
        let (settings, new_settings) = mailbox(Arc::clone(&bell).into());
        let thread = std::thread::Builder::new().name("ibtun-underlay".into());
        thread.spawn(move || self.follow(&bell, &new_settings, &post))?;
        Ok(settings)
    }

    fn follow(
        mut self,
        bell: &EventFd,
        new_settings: &mpsc::Receiver<Vec<Local>>,
        post: &MailboxSender<Underlay>,
    ) {
        let mut recheck = self.underlay.lacks_any().then(|| Instant::now() + RECHECK);
        loop {
            mailbox::sleep(&mut mailbox::readable([self.monitor.as_fd(), bell.as_fd()]), recheck);
            bell.clear();
            let mut has_changed = recheck.is_some_and(|at| at <= Instant::now());
            if let Some(locals) = new_settings.try_iter().last() {
                self.locals = locals;
                has_changed = true;
            }
            let mut deleted = Vec::new();
            let is_complete = self.monitor.read(|notification| {
                has_changed |= self.is_concerned(notification);
                if notification.kind == libc::RTM_DELADDR {
                    deleted.extend(Address::parse(notification.payload));
                }
            });
            if self.underlay.remove(&deleted) {
                post.send(self.underlay.clone());
            }
            if has_changed || !is_complete {
                let is_read = self.read(post);
                recheck = (!is_read || self.underlay.lacks_any()).then(|| Instant::now() + RECHECK);
            }
        }
    }

    fn read(&mut self, post: &MailboxSender<Underlay>) -> bool {
        match Underlay::read(&self.netlink, &self.locals, self.own_device) {
            Ok(underlay) if underlay == self.underlay => true,
            Ok(underlay) => {
                self.underlay = underlay.clone();
                post.send(underlay);
                true
            }
            Err(error) => {
                tracing::warn!(
                    "cannot read the state of the underlay's ports: {error}; trying again in 1 s"
                );
                false
            }
        }
    }

    fn is_concerned(&self, notification: &Notification<'_>) -> bool {
        if let Some(link) = notification.link() {
            return self.underlay.depends_on(link.index);
        }
        let Some(Address { index, net, .. }) = Address::parse(notification.payload) else {
            return false;
        };
        self.locals.iter().any(|local| match local {
            Local::Address(address) => net.contains(address),
            Local::Subnet(subnet) => subnet.contains(&net.addr()),
            Local::Device(_) => {
                self.underlay.depends_on(index) || self.underlay.ports(local).is_empty()
            }
        })
    }
}
