//! A thread that keeps a copy of the kernel's routing rules, and of its routes through one device.
//!
//! Whenever a notification may concern them, the thread reads them all again. It does not apply
//! changes one by one, because the kernel does not announce every deletion, and drops notifications
//! that come too fast. Irrelevant notifications are discarded, most of them by a socket filter
//! inside the kernel.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use netlink_packet_core::NLM_F_REPLACE;
use socket2::{SockFilter, SockRef};

use super::dump::KernelRoute;
use super::next_hop_objects::NextHopObject;
use super::reader::{Reading, RouteReader};
use crate::netdev::netlink::{Address, Monitor, Notification};
use crate::packet::routing::Routes;
use crate::util::mailbox::MailboxSender;

/// After each reading, the thread sleeps this many times as long as the reading took. That limits
/// its use of the CPU if the routes never stop changing.
const SLEEP_FACTOR: u32 = 4;
/// A dump of more IPv6 routes than this may come in several parts. The kernel resumes such a dump
/// by counting entries, so it can skip a route if any route changes meanwhile. After a change, a
/// larger dump is therefore repeated until two readings agree.
const MAX_IPV6_ROUTES_IN_ONE_PART: usize = 16;
/// The multicast group for next-hop objects, and the types `RTM_NEWNEXTHOP` and `RTM_DELNEXTHOP`.
const NEXT_HOP_GROUP: i32 = 1 << 31;
const NEXT_HOP_MESSAGES: [u16; 2] = [104, 105];
/// The multicast groups for IPv4 and IPv6 routing rules.
const RULE_GROUPS: i32 = 1 << (libc::RTNLGRP_IPV4_RULE - 1) | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
/// The classic BPF instruction that ends a filter. Its operand is the number of bytes to keep.
const RETURN: u16 = 0x06;

/// A mirror whose sockets are open, and whose thread has not started yet.
pub struct RouteMirror {
    reader: RouteReader,
    monitor: Monitor,
    index: u32,
}

impl RouteMirror {
    /// Opens a mirror in this thread's namespace, for the device with this index.
    pub fn open(index: u32) -> io::Result<Self> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE | RULE_GROUPS;
        let monitor =
            Monitor::open(routes | libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | NEXT_HOP_GROUP)?;
        SockRef::from(&monitor).attach_filter(&filter(index))?;
        Ok(Self { reader: RouteReader::open(index)?, monitor, index })
    }

    /// Starts a thread that sends the routes at once, and again after each change. The thread runs
    /// until the process exits.
    pub fn start(self, post: MailboxSender<Arc<Routes>>) -> io::Result<()> {
        let thread = std::thread::Builder::new().name("ibtun-routes".into());
        thread.spawn(move || self.follow(&post)).map(drop)
    }

    fn follow(&self, post: &MailboxSender<Arc<Routes>>) {
        let mut last = Reading::default();
        let mut is_first = true;
        loop {
            let began = Instant::now();
            let mut reading = match self.read() {
                Ok(reading) => reading,
                // The device is gone, and the daemon is about to end.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return,
                Err(error) => {
                    tracing::warn!("cannot read the kernel's routes: {error}; trying again in 1 s");
                    std::thread::sleep(Duration::from_secs(1));
                    continue;
                }
            };
            let has_changed = std::mem::take(&mut is_first) || reading.routes != last.routes;
            if has_changed {
                post.send(Arc::clone(&reading.routes));
            } else {
                reading.routes = Arc::clone(&last.routes);
            }
            std::thread::sleep(began.elapsed() * SLEEP_FACTOR);
            let old = std::mem::replace(&mut last, reading).routes;
            if has_changed {
                free_old_routes(old);
            }
            if !(has_changed && last.ipv6_routes > MAX_IPV6_ROUTES_IN_ONE_PART) {
                self.wait_for_change(&last);
            }
        }
    }

    /// Reads the routes, and sets the socket filter to let through all notifications that may
    /// concern them.
    fn read(&self) -> io::Result<Reading> {
        self.reader.read(|needs_all_routes| {
            let socket = SockRef::from(&self.monitor);
            if needs_all_routes {
                socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, u32::MAX)])
            } else {
                socket.attach_filter(&filter(self.index))
            }
        })
    }

    fn wait_for_change(&self, last: &Reading) {
        let mut may_have_changed = false;
        while !may_have_changed {
            self.monitor.wait(None);
            let is_complete = self.monitor.read(|notification| {
                may_have_changed = may_have_changed || self.may_concern(notification, last);
            });
            may_have_changed |= !is_complete;
        }
    }

    fn may_concern(&self, notification: &Notification<'_>, last: &Reading) -> bool {
        let is_involved = |index| index == self.index || last.devices.contains(&index);
        match notification.kind {
            _ if last.has_all_routes => true,
            libc::RTM_NEWRULE | libc::RTM_DELRULE => true,
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                let Some(route) = KernelRoute::parse(notification.payload) else { return true };
                // When a route is replaced, the notification describes only the new route.
                let replaces = notification.flags & NLM_F_REPLACE != 0;
                route.hops.iter().any(|hop| hop.device == self.index)
                    || (route.next_hop_object.is_some() && route.hops.is_empty())
                    || (replaces && last.routes.has(route.prefix))
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => Address::parse(notification.payload)
                .is_none_or(|it| is_involved(it.index) || last.sources.contains(&it.net.addr())),
            kind if NEXT_HOP_MESSAGES.contains(&kind) => {
                last.has_next_hop_objects
                    || NextHopObject::parse(notification.payload)
                        .is_none_or(|it| it.may_use(self.index))
            }
            _ => notification
                .link()
                .is_some_and(|link| last.has_rules_on_devices || is_involved(link.index)),
        }
    }
}

/// Frees an old table. That can take long, so this waits briefly for the other threads to drop
/// their references, and then does the work on this thread.
fn free_old_routes(routes: Arc<Routes>) {
    let deadline = Instant::now() + Duration::from_millis(200);
    while Arc::strong_count(&routes) > 1 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(routes);
}

/// A socket filter that drops the notifications about routes that lead through a single other
/// device, unless such a route replaces an existing one.
fn filter(index: u32) -> [SockFilter; 14] {
    // Opcodes of classic BPF, which has an accumulator A and an index register X.
    const LOAD_16: u16 = 0x28;
    const LOAD_32: u16 = 0x20;
    const LOAD_32_AT_X: u16 = 0x40;
    const SET_A: u16 = 0x00;
    const SET_X: u16 = 0x01;
    const A_TO_X: u16 = 0x07;
    const IF_EQUAL: u16 = 0x15;
    const IF_ANY_BIT: u16 = 0x45;
    // A load from this offset searches the netlink attributes that begin at A for type X. It gives
    // the attribute's offset, or zero if there is none.
    const FIND_ATTRIBUTE: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR).cast_unsigned();
    const TYPE: u32 = 4;
    const FLAGS: u32 = 6;
    const ATTRIBUTES: u32 = 28;
    const ATTRIBUTE_VALUE: u32 = 4;

    // BPF loads are big-endian, while netlink uses the host's byte order.
    let half = |value: u16| u32::from(value.to_be());
    let step = |code, operand| SockFilter::new(code, 0, 0, operand);
    // `then` and `otherwise` are the numbers of instructions to skip if the test is true or false.
    let test = |code, operand, then, otherwise| SockFilter::new(code, then, otherwise, operand);
    [
        step(LOAD_16, TYPE),
        test(IF_EQUAL, half(libc::RTM_NEWROUTE), 1, 0),
        test(IF_EQUAL, half(libc::RTM_DELROUTE), 0, 10),
        step(LOAD_16, FLAGS),
        test(IF_ANY_BIT, half(NLM_F_REPLACE), 8, 0),
        step(SET_A, ATTRIBUTES),
        step(SET_X, libc::RTA_OIF.into()),
        step(LOAD_32, FIND_ATTRIBUTE),
        test(IF_EQUAL, 0, 4, 0),
        step(A_TO_X, 0),
        step(LOAD_32_AT_X, ATTRIBUTE_VALUE),
        test(IF_EQUAL, index.to_be(), 1, 0),
        step(RETURN, 0),
        step(RETURN, u32::MAX),
    ]
}
