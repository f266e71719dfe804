//! Tests of connection deadlines, limits, and the order of steps. The simulator tests how they work
//! together.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::fleet::{config, new_link};
use super::other_end::{Line, OtherEnd, Outcome, ring, take_actions, welcome};
use crate::control::ClientPing;
use crate::control::ConnectionCounts;
use crate::control::connect::{MAX_PER_PEER, MAX_UNIDENTIFIED};
use crate::control::{Action, Config, Link, MAX_PEERS, NeighbourError, Notice, PeerError};
use crate::rail::LaneId;
use crate::rail::PeerId;
use crate::rail::{ConnId, FabricEvent, Fault, RailId};
use crate::wire::{Goodbye, Hello, Refusal, Reply, Tag, Welcome};
use crate::worker::{Loss, Order};

const LANE: LaneId = LaneId { peer: PeerId(1), queue: 0 };
const STEP: Duration = Duration::from_millis(1);
const BUSY: Goodbye = Goodbye::Refused(Refusal::Busy);

fn peer() -> SocketAddr {
    ([192, 0, 2, 2], 4755).into()
}

struct Rig {
    link: Link,
    now: Instant,
    /// The value of each order that has told the worker whether routes should avoid the peer.
    avoided: Vec<bool>,
}

impl Rig {
    fn new() -> Self {
        let mut rig =
            Self { link: new_link(config(), 1), now: Instant::now(), avoided: Vec::new() };
        rig.link.set_neighbour([10, 9, 0, 2].into(), Some(peer().into()), rig.now).unwrap();
        rig.link.set_up(true, rig.now);
        rig.link.advance(rig.now);
        rig.actions();
        rig
    }

    fn actions(&mut self) -> Vec<Action> {
        let all = take_actions(&mut self.link);
        self.note_avoidance(all)
    }

    /// Records the orders about avoiding the peer, and returns the other actions.
    fn note_avoidance(&mut self, all: Vec<Action>) -> Vec<Action> {
        let mut actions = Vec::new();
        for action in all {
            match action {
                Action::Order(_, Order::Failed(_, is_avoided)) => self.avoided.push(is_avoided),
                other => actions.push(other),
            }
        }
        actions
    }

    fn event(&mut self, event: FabricEvent) -> Vec<Action> {
        self.link.handle_event(event, self.now);
        self.actions()
    }

    /// Lets time pass until the link acts.
    fn wait(&mut self) -> (Duration, Vec<Action>) {
        let start = self.now;
        let mut actions = Vec::new();
        while actions.is_empty() {
            self.now = self.link.deadline().expect("something to wait for");
            while self.link.deadline().is_some_and(|at| at <= self.now) {
                self.link.advance(self.now);
            }
            actions = self.actions();
        }
        (self.now - start, actions)
    }

    fn want(&mut self) -> ConnId {
        self.link.connection_wanted(LANE, self.now);
        let [Action::Connect(id, ..)] = self.actions()[..] else { panic!("no connect") };
        id
    }

    fn open(&mut self) -> ConnId {
        let id = self.want();
        self.accept(id);
        id
    }

    /// Lets the lane reconnect after its back-off, and returns the connection and its timeout.
    fn reconnect(&mut self) -> (ConnId, Duration) {
        self.link.connection_wanted(LANE, self.now);
        let [Action::Connect(id, _, _, terms)] = self.wait().1[..] else { panic!("no connect") };
        (id, terms.timeout)
    }

    fn accept(&mut self, id: ConnId) {
        let actions = self.handshake(id);
        assert!(matches!(actions[..], [Action::Order(0, Order::Connected(..))]), "{actions:?}");
    }

    /// The peer accepts an attempt and greets. Returns what the link does apart from its flights.
    fn handshake(&mut self, id: ConnId) -> Vec<Action> {
        let line = Line { link: &mut self.link, id, local: config().local, now: self.now };
        let other = OtherEnd::at(peer());
        // Without TLS, the handshake does not depend on the exact request.
        let actions = other.accept(line, &other.request()).actions;
        self.note_avoidance(actions)
    }

    fn accept_without_greeting(&mut self, id: ConnId) {
        assert!(matches!(
            self.event(FabricEvent::Established(id, welcome(), None))[..],
            [Action::Open(..)]
        ));
        self.link.ring_opened(id, Some(ring()), self.now);
        assert!(matches!(self.actions()[..], [Action::Order(0, Order::StartHandshake(_))]));
    }

    /// A link connects, and makes its handshake. Its request must be accepted and close nothing.
    fn connect(&mut self, from: SocketAddr, n: u64) -> Outcome {
        let (other, id) = (OtherEnd::at(from), ConnId::inbound(n));
        let actions = self.event(FabricEvent::Request(id, from.ip(), other.request()));
        let [Action::Order(0, Order::Admit(_)), Action::Accept(_, reply, _)] = &actions[..] else {
            panic!("{actions:?}")
        };
        other.greet(Line { link: &mut self.link, id, local: config().local, now: self.now }, reply)
    }

    /// Tears an inbound connection down, as happens after the link has said goodbye on it.
    fn tear_down(&mut self, n: u64) {
        let id = ConnId::inbound(n);
        self.link.inbound_ended(id, None, self.now);
        self.link.handle_event(FabricEvent::Flushed(id), self.now);
        self.link.inbound_drained(id);
        self.link.connection_destroyed(id, self.now);
        self.actions();
    }

    fn request(&mut self, n: u64) -> Vec<Action> {
        self.event(FabricEvent::Request(
            ConnId::inbound(n),
            peer().ip(),
            Hello::new(4755, 0, 1500, 0).emit(),
        ))
    }

    /// The code of the error that `peer show` gives for the peer.
    fn last_error(&self) -> Option<&'static str> {
        Some(self.link.peers().next()?.last_error.as_ref()?.error.code())
    }
}

#[test]
fn the_last_error_stays_after_recovery_unless_the_peer_was_only_busy() {
    for (refusal, afterwards) in [(Refusal::Busy, None), (Refusal::Down, Some("down"))] {
        let mut rig = Rig::new();
        let id = rig.want();
        rig.event(FabricEvent::Refused(id, Reply(Err(refusal)).emit()));
        assert!(rig.last_error().is_some());
        let (id, _) = rig.reconnect();
        rig.accept(id);
        assert_eq!(rig.last_error(), afterwards);
    }
}

#[test]
fn a_peer_that_offers_only_version_2_is_refused_and_both_ends_show_why() {
    let (mut receiver, mut sender) = (Rig::new(), Rig::new());
    let request = Hello { newest: 2, oldest: 2, ..Hello::new(4755, 0, 1500, 0) }.emit();
    let actions = receiver.event(FabricEvent::Request(ConnId::inbound(0), peer().ip(), request));
    let [Action::Reject(_, reply)] = &actions[..] else { panic!("{actions:?}") };
    assert_eq!(Reply::parse(reply), Ok(Reply(Err(Refusal::Version))));

    let id = sender.want();
    sender.event(FabricEvent::Refused(id, reply.clone()));
    assert_eq!([receiver.last_error(), sender.last_error()], [Some("version"); 2]);
}

#[test]
fn a_receiver_of_version_2_gets_no_ring_whether_it_refuses_or_accepts() {
    let welcome = Welcome { version: 2, tag: Tag(1), mtu: 1500, encrypts: false };
    for accepts in [false, true] {
        let mut rig = Rig::new();
        let id = rig.want();
        let actions = rig.event(if accepts {
            FabricEvent::Established(id, Reply(Ok(welcome)).emit(), None)
        } else {
            FabricEvent::Refused(id, Reply(Err(Refusal::Version)).emit())
        });
        assert!(matches!(actions[..], [Action::Destroy(old)] if old == id), "{actions:?}");
        assert_eq!(rig.last_error(), Some("version"));
    }
}

#[test]
fn a_stale_reject_is_retried_on_a_fresh_connection_with_growing_jittered_back_off() {
    let mut rig = Rig::new();
    let mut id = rig.want();
    for longest in [10, 20, 40, 80, 160, 320, 640, 1000] {
        let actions = rig.event(FabricEvent::Failed(id, Fault::Rejected(10)));
        assert!(matches!(actions[..], [Action::Destroy(old)] if old == id));
        let (waited, actions) = rig.wait();
        let [Action::Connect(fresh, ..)] = actions[..] else { panic!("{actions:?}") };
        assert!(
            fresh != id && (STEP * longest / 2..STEP * longest).contains(&waited),
            "{waited:?}"
        );
        id = fresh;
    }
}

#[test]
fn rings_that_fail_before_the_greeting_back_off_and_their_packets_are_given_up() {
    let mut rig = Rig::new();
    let mut id = rig.want();
    for attempt in 1.. {
        rig.accept_without_greeting(id);
        rig.link.ring_died(id, Some(Fault::Limit), rig.now);
        if let [Action::Kill(..), Action::Order(0, Order::GiveUp(..))] = rig.actions()[..] {
            return assert!(attempt > 8, "given up after {attempt} attempts");
        }
        assert!(attempt < 14, "it connects without end");
        id = rig.reconnect().0;
    }
}

#[test]
fn a_peers_old_connection_is_closed_when_it_reconnects_to_a_full_queue() {
    let mut rig = Rig::new();
    let second = SocketAddr::from(([192, 0, 2, 3], 4755));
    rig.link.set_neighbour([10, 9, 0, 3].into(), Some(second.into()), rig.now).unwrap();
    rig.actions();
    // The last place is kept for handshakes, so one open connection fills this queue.
    rig.link.limit_inbound(RailId::default(), Some(2));
    assert!(rig.connect(peer(), 0).greeted.is_ok());
    assert_eq!(rig.connect(second, 1).greeted, Err(BUSY));
    rig.tear_down(1);

    let Outcome { greeted, actions, .. } = rig.connect(peer(), 2);
    assert!(greeted.is_ok());
    let [Action::Halt(old)] = actions[..] else { panic!("{actions:?}") };
    assert_eq!(old, ConnId::inbound(0));
}

#[test]
fn a_silent_peer_costs_one_timeout_and_then_the_waiting_packets() {
    let mut rig = Rig::new();
    rig.want();
    let (waited, actions) = rig.wait();
    assert_eq!(waited, STEP * 3000);
    assert!(matches!(
        actions[..],
        [Action::Destroy(_), Action::Order(0, Order::GiveUp(_, Loss::Unreachable))]
    ));
}

#[test]
fn after_a_timeout_attempts_are_quick_until_a_late_answer_shows_that_the_peer_is_only_slow() {
    let mut rig = Rig::new();
    rig.want();
    rig.wait();
    rig.link.connection_wanted(LANE, rig.now);
    let [Action::Connect(short_attempt, ..)] = rig.wait().1[..] else { panic!("no connect") };
    let (waited, actions) = rig.wait();
    let [Action::Connect(next, ..)] = actions[..] else { panic!("{actions:?}") };
    assert!(waited <= STEP * 1510, "{waited:?}");

    let actions = rig.event(FabricEvent::Established(short_attempt, Vec::new(), None));
    assert!(matches!(actions[..], [Action::Destroy(id)] if id == short_attempt));
    let (waited, actions) = rig.wait();
    assert!(waited >= STEP * 3000 && matches!(actions[0], Action::Destroy(id) if id == next));
}

#[test]
fn routes_avoid_a_peer_from_its_first_failed_attempt_until_it_greets_but_not_for_a_close() {
    let mut rig = Rig::new();
    let id = rig.want();
    rig.accept(id);
    rig.event(FabricEvent::Failed(id, Fault::Closed));
    assert!(rig.avoided.is_empty());
    for _ in 0..2 {
        let (id, _) = rig.reconnect();
        rig.event(FabricEvent::Failed(id, Fault::NoListener));
        assert_eq!(rig.avoided, [true]);
    }
    let (id, _) = rig.reconnect();
    rig.accept(id);
    rig.actions();
    assert_eq!(rig.avoided, [true, false]);
}

#[test]
fn a_ring_that_has_stalled_is_an_error_of_its_peer() {
    let mut rig = Rig::new();
    let id = rig.open();
    rig.link.ring_died(id, Some(Fault::Stalled), rig.now);
    assert_eq!(
        rig.link.peers().next().unwrap().last_error.as_ref().unwrap().error.code(),
        "stalled"
    );
}

#[test]
fn a_retired_ring_closes_without_an_error_and_the_link_then_sleeps() {
    let mut rig = Rig::new();
    let id = rig.open();
    rig.link.ring_died(id, None, rig.now);
    rig.now = rig.link.deadline().unwrap();
    rig.link.advance(rig.now);
    rig.actions();
    assert!(rig.link.peers().next().unwrap().last_error.is_none());
    assert_eq!(rig.link.deadline(), None);

    rig.connect(peer(), 0);
    assert_eq!(rig.wait().0.as_secs(), 300);
}

#[test]
fn a_connection_is_published_before_it_is_accepted_and_drained_before_it_is_destroyed() {
    let (mut rig, id) = (Rig::new(), ConnId::inbound(0));
    assert!(matches!(
        rig.request(0)[..],
        [Action::Order(0, Order::Admit { .. }), Action::Accept(..)]
    ));
    assert!(matches!(rig.event(FabricEvent::Failed(id, Fault::Closed))[..], [Action::Halt(_)]));
    assert!(matches!(
        rig.event(FabricEvent::Flushed(id))[..],
        [Action::Order(0, Order::Drain(..))]
    ));
    assert!(rig.event(FabricEvent::Flushed(id)).is_empty());
    rig.link.inbound_drained(id);
    assert!(matches!(rig.actions()[..], [Action::Destroy(_)]));
}

#[test]
fn an_event_for_an_accepted_or_unknown_connection_cannot_have_it_refused() {
    let mut rig = Rig::new();
    let outbound = rig.want();
    rig.request(0);
    for id in [ConnId::inbound(0), outbound] {
        assert!(rig.event(FabricEvent::Arrived(id)).is_empty());
        assert!(rig.event(FabricEvent::Request(id, peer().ip(), Vec::new())).is_empty());
    }
    let unknown = ConnId::inbound(99);
    assert!(rig.event(FabricEvent::Established(unknown, Vec::new(), None)).is_empty());
    assert!(rig.event(FabricEvent::Failed(unknown, Fault::Closed)).is_empty());
    assert_eq!(rig.link.connections(), ConnectionCounts { outbound: 1, inbound: 1 });
}

#[test]
fn unidentified_connections_and_the_connections_of_one_peer_are_capped() {
    let mut rig = Rig::new();
    let arrivals = (0..2000).flat_map(|n| rig.event(FabricEvent::Arrived(ConnId::inbound(n))));
    assert_eq!(arrivals.count(), 2000 - MAX_UNIDENTIFIED);
    assert_eq!(rig.wait().1.len(), MAX_UNIDENTIFIED);

    // The replaced connections never finish closing, so they all count against the peer.
    for (earlier, n) in (2000..3000).enumerate() {
        let goodbye = rig.connect(peer(), n).greeted.err();
        assert_eq!(goodbye, (earlier >= MAX_PER_PEER).then_some(BUSY), "after {earlier}");
        if goodbye.is_some() {
            rig.tear_down(n);
        }
    }
}

#[test]
fn one_peer_more_than_the_limit_is_refused() {
    let mut rig = Rig::new();
    let mut add = |n: u16| {
        let [high, low] = n.to_be_bytes();
        rig.link.set_neighbour(
            [10, 1, high, low].into(),
            Some(SocketAddr::from(([192, 0, 2, 3], n)).into()),
            rig.now,
        )
    };
    let first_refusal = (1..).find_map(|n| Some((usize::from(n), add(n).err()?)));
    assert_eq!(first_refusal, Some((MAX_PEERS, NeighbourError::Full(MAX_PEERS, "peers"))));
}

#[test]
fn a_link_that_abandons_its_handshakes_has_no_connection_left_to_wait_for() {
    let mut rig = Rig::new();
    rig.want();
    rig.event(FabricEvent::Arrived(ConnId::inbound(0)));
    rig.link
        .ping(peer(), ClientPing { ticket: 7, asks_back: false }, rig.now + STEP * 3000, rig.now)
        .unwrap();
    rig.link.set_up(false, rig.now);
    assert_eq!(rig.link.connections(), ConnectionCounts { outbound: 1, inbound: 0 });
    // The rail still listens while the link is down.
    rig.event(FabricEvent::Arrived(ConnId::inbound(1)));
    assert_eq!(rig.link.connections(), ConnectionCounts { outbound: 1, inbound: 1 });
    rig.link.abandon_handshakes(RailId::default(), rig.now);
    assert_eq!(rig.link.connections(), ConnectionCounts { outbound: 0, inbound: 0 });
    let last = std::iter::from_fn(|| rig.link.next_notice()).last();
    assert!(matches!(last, Some(Notice::Pinged(7, _, Err(PeerError::Abandoned)))));
}

#[test]
fn only_the_attempt_after_a_ring_has_failed_by_silence_gets_the_longer_timeout() {
    let (usual, longer) = (STEP * 3000, STEP * 15000);
    let mut rig = Rig::new();
    rig.link.configure(Config { timeout_after_stall: longer, ..config() }, rig.now);
    let id = rig.open();
    rig.link.ring_died(id, Some(Fault::Stalled), rig.now);
    rig.actions();

    // The worker uses the longer timeout too.
    let (id, timeout) = rig.reconnect();
    let [Action::Order(0, Order::Connected(_, opened))] = &rig.handshake(id)[..] else {
        panic!("no ring")
    };
    assert_eq!((timeout, opened.timeout), (longer, longer));
    rig.link.ring_died(id, Some(Fault::Stalled), rig.now);
    rig.actions();

    // The connect deadline does not use the longer timeout, and neither does the next attempt.
    let (unanswered, timeout) = rig.reconnect();
    assert_eq!(timeout, longer);
    let (waited, actions) = rig.wait();
    let [Action::Connect(id, _, _, terms)] = actions[..] else { panic!("{actions:?}") };
    assert_eq!((waited.as_secs(), terms.timeout), (1, usual));
    // The attempt that timed out was left open for a late answer, until the peer greets.
    let actions = rig.handshake(id);
    let [Action::Order(0, Order::Connected(..)), Action::Destroy(old)] = actions[..] else {
        panic!("{actions:?}")
    };
    assert_eq!(old, unanswered);

    // A timeout in the fabric counts as silence, but a closed connection does not.
    rig.event(FabricEvent::Failed(id, Fault::Timeout));
    let (id, timeout) = rig.reconnect();
    rig.accept(id);
    rig.event(FabricEvent::Failed(id, Fault::Closed));
    assert_eq!((timeout, rig.reconnect().1), (longer, usual));
}
