//! A mirror of the kernel's routes through one device, and of its routing rules.
//!
//! A notification that may concern them is only a cue to read them all again. The kernel does not
//! announce every deletion, and drops notifications when they come too fast; neither matters this
//! way. Those that cannot concern them are passed over, most of them inside the kernel.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use netlink_packet_core::NLM_F_REPLACE;
use socket2::{SockFilter, SockRef};

use super::Address;
use super::monitor::{Monitor, Notification};
use super::route_list::KernelRoute;
use super::route_objects::Object;
use super::route_reader::{Reading, RouteReader};
use crate::packet::routing::Routes;
use crate::util::mailbox::Post;

/// After each reading the thread rests this many times as long, in case routes never stop changing.
const REST: u32 = 4;
/// More IPv6 routes than this may come in several parts. The kernel then finds its place again by
/// counting, so a change to any route meanwhile can make it skip one.
const ONE_PART: usize = 16;
/// The group for next-hop objects, and their messages.
const NEXT_HOP_GROUP: i32 = 1 << 31;
const NEXT_HOP_MESSAGES: [u16; 2] = [104, 105];
/// The groups for the rules of IPv4 and of IPv6.
const RULE_GROUPS: i32 = 1 << (libc::RTNLGRP_IPV4_RULE - 1) | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
/// The instruction of classic BPF that ends a filter, with the number of bytes to keep.
const RETURN: u16 = 0x06;

/// The sockets of a mirror that has yet to start.
pub struct RouteMirror {
    reader: RouteReader,
    monitor: Monitor,
    index: u32,
}

impl RouteMirror {
    /// Opens one in this thread's namespace, for the device with this index.
    pub fn open(index: u32) -> io::Result<Self> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE | RULE_GROUPS;
        let monitor =
            Monitor::open(routes | libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | NEXT_HOP_GROUP)?;
        SockRef::from(&monitor).attach_filter(&filter(index))?;
        Ok(Self { reader: RouteReader::open(index)?, monitor, index })
    }

    /// Starts a thread that posts the routes now, and after each change. It lasts as long as the
    /// process.
    pub fn start(self, post: Post<Arc<Routes>>) -> io::Result<()> {
        let thread = std::thread::Builder::new().name("ibtun-routes".into());
        thread.spawn(move || self.follow(&post)).map(drop)
    }

    fn follow(&self, post: &Post<Arc<Routes>>) {
        let mut last = Reading::default();
        let mut is_first = true;
        loop {
            let began = Instant::now();
            let mut reading = match self.read() {
                Ok(reading) => reading,
                // The device is gone, and the daemon is about to end.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return,
                Err(error) => {
                    tracing::warn!("cannot read the routes, and will try again: {error}");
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
            std::thread::sleep(began.elapsed() * REST);
            let old = std::mem::replace(&mut last, reading).routes;
            if has_changed {
                free(old);
            }
            if !(has_changed && last.ipv6_routes > ONE_PART) {
                self.wait_for_change(&last);
            }
        }
    }

    /// Reads the routes, and has the kernel pass the notifications that may concern them.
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
                // Of a replacement, only the new route is told.
                let replaces = notification.flags & NLM_F_REPLACE != 0;
                route.hops.iter().any(|hop| hop.device == self.index)
                    || (route.next_hop_object.is_some() && route.hops.is_empty())
                    || (replaces && last.routes.has(route.prefix))
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => Address::parse(notification.payload)
                .is_none_or(|it| is_involved(it.index) || last.sources.contains(&it.net.addr())),
            kind if NEXT_HOP_MESSAGES.contains(&kind) => {
                last.has_next_hop_objects
                    || Object::parse(notification.payload).is_none_or(|it| it.may_use(self.index))
            }
            _ => notification
                .link()
                .is_some_and(|link| last.has_rules_on_devices || is_involved(link.index)),
        }
    }
}

/// Gives the other threads a moment to let go of an old table, so that it is this one which takes
/// the time to free it.
fn free(routes: Arc<Routes>) {
    let deadline = Instant::now() + Duration::from_millis(200);
    while Arc::strong_count(&routes) > 1 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(routes);
}

/// A socket filter that drops the news of a route through one other device, unless it replaces one.
fn filter(index: u32) -> [SockFilter; 14] {
    // Classic BPF: load a half word, a word, a word at X + k, and a constant into A and into X.
    const LOAD_16: u16 = 0x28;
    const LOAD_32: u16 = 0x20;
    const LOAD_32_AT_X: u16 = 0x40;
    const SET_A: u16 = 0x00;
    const SET_X: u16 = 0x01;
    const A_TO_X: u16 = 0x07;
    const IF_EQUAL: u16 = 0x15;
    const IF_ANY_BIT: u16 = 0x45;
    // A load from here gives the offset of attribute X among those that begin at A, or zero.
    const FIND_ATTRIBUTE: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR).cast_unsigned();
    const TYPE: u32 = 4;
    const FLAGS: u32 = 6;
    const ATTRIBUTES: u32 = 28;
    const ATTRIBUTE_VALUE: u32 = 4;

    // Loads are big-endian, and netlink is not.
    let half = |value: u16| u32::from(value.to_be());
    let step = |code, operand| SockFilter::new(code, 0, 0, operand);
    // The numbers are how many steps to skip if the test holds, and if it does not.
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
