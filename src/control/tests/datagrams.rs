//! Tests that other hosts cannot make a link send an unbounded number of datagrams.

use std::time::Duration;

use super::fleet::{Fleet, config, endpoint, open_to_all};
use crate::control::output::MAX_DATAGRAMS;
use crate::wire::{Datagram, DatagramBody};

/// A link with discovery on, and its first request.
fn discovering() -> (Fleet, Vec<u8>) {
    let mut fleet = Fleet::new(1, 0);
    fleet.call(|link, now| link.set_membership(open_to_all(true, &[]), now));
    fleet.settle();
    let request = fleet.datagrams.pop().unwrap().bytes;
    (fleet, request)
}

fn requests_to(fleet: &Fleet, n: u32) -> usize {
    fleet.datagrams.iter().filter(|it| it.to == Some(endpoint(n))).count()
}

#[test]
fn requests_that_arrive_faster_than_replies_leave_fill_a_bounded_queue() {
    let (Fleet { mut link, now, .. }, request) = discovering();
    let request = Datagram::parse(&request).unwrap().emit(endpoint(0), None);
    for _ in 0..=MAX_DATAGRAMS {
        link.handle_datagram(endpoint(0), config().local, &request, now);
    }
    assert_eq!(std::iter::from_fn(|| link.next_datagram()).count(), MAX_DATAGRAMS);
}

#[test]
fn a_member_that_many_seeds_name_is_asked_once_a_second() {
    let (mut fleet, request) = discovering();
    let payload = DatagramBody::Members(vec![endpoint(9)]);
    let list = Datagram { payload, ..Datagram::parse(&request).unwrap() };
    for seconds in 1..=2 {
        for seed in (0..4).map(endpoint) {
            fleet.call(|link, now| {
                link.handle_datagram(seed, config().local, &list.emit(seed, None), now);
            });
        }
        assert_eq!(requests_to(&fleet, 9), seconds);
        fleet.now += Duration::from_secs(1);
    }
}

#[test]
fn a_peer_that_makes_several_connections_is_asked_once() {
    let (mut fleet, _) = discovering();
    for _ in 0..4 {
        fleet.connect_from(0, None).unwrap();
    }
    assert_eq!(requests_to(&fleet, 0), 1);
}
