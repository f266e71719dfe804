//! One run: traffic and faults, then recovery, then a check that all is back in its place.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use ibtun::control::Link;
use ibtun::packet::Offloads;
use ibtun::rail::PortState;
use ibtun::rail::{ConnId, Event, Fault};
use ibtun::ring::{self, WrId};
use ibtun::wire::Encryption;
use ibtun::wire::Hello;
use ibtun::worker::BusyPoll::{Auto, Fixed};
use ibtun::worker::{Loss, Tuning};

use crate::host::{Custom, Host, shape};
use crate::net::{Adapter, Cqe, Net, net, perform_next_task};
use crate::packets::{Flow, inner_address};
use crate::topology::{HOSTS, Topology, endpoint, host_of, port_endpoint, rail_of};

/// Once faults stop, every flow delivers within this: a watchdog, a slow destroy and a back-off.
const RECOVERY: Duration = Duration::from_secs(10);
/// The slow timer of a link whose connections were quiet, or slow to drain, may have one tick left.
const LAST_TICK: Duration = Duration::from_mins(1);
/// Invariant 8: no run is anywhere near this long unless something spins.
const MAX_STEPS: u64 = 300_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    /// A hash of which thread ran when.
    pub trace: u64,
    pub steps: u64,
    pub recovery: Duration,
    pub met: BTreeMap<&'static str, u64>,
}

/// What a run's faults may cost.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Anything may fail, and each drop must be counted.
    Hostile,
    /// Only the last host has faults, and the others must lose nothing.
    Isolated,
    /// Each host has several rails. One fails at a time, and nobody may lose anything.
    Failover,
}

struct World {
    kind: Kind,
    hosts: Vec<Host>,
    flows: Vec<Flow>,
    random: fastrand::Rng,
    epoch: Instant,
    trace: u64,
    steps: u64,
    custom: Custom,
    /// How likely a burst for a group is.
    chatter: f64,
}

pub fn run(seed: u64) -> Outcome {
    let mut random = fastrand::Rng::with_seed(seed);
    let kind = match random.u8(..6) {
        0 => Kind::Isolated,
        1 => Kind::Failover,
        _ => Kind::Hostile,
    };
    let is_gentle = kind != Kind::Hostile;
    let topology = Topology::random(if kind == Kind::Failover { 2 } else { 1 }, &mut random);
    let malice = if is_gentle { 0.0 } else { [0.1, 0.5, 1.0, 2.0][random.usize(..4)] };
    let (discover, has_multicast) = (random.bool(), random.bool());
    let keyed = random.bool();
    let encryption = if keyed && seed.is_multiple_of(2) { Encryption::On } else { Encryption::Off };
    let custom = Custom { discover, seeded: discover && !has_multicast, keyed, encryption };
    let chatter = if is_gentle || random.u8(..3) > 0 { 0.0 } else { 0.3 };
    net(|net| {
        *net = Net {
            random: random.fork(),
            malice,
            has_multicast,
            sealed: (encryption == Encryption::On).then(Default::default),
            topology,
            ..Net::default()
        }
    });
    net(|net| net.is_tracing = std::env::var_os("IBTUN_SIM_TRACE").is_some());
    let epoch = Instant::now();
    let boot = |index| Host::boot(index, shape(index, &mut random, custom, is_gentle), epoch);
    let hosts: Vec<_> = (0..HOSTS).map(boot).collect();
    let mut flows = Vec::new();
    for (from, to) in (0..HOSTS).flat_map(|from| (0..HOSTS).map(move |to| (from, to))) {
        let queues = (0..hosts[from].shape.config.queues.into()).filter(|_| from != to);
        flows.extend(queues.map(|queue| Flow { from, queue, to }));
    }
    let mut world =
        World { kind, hosts, flows, random, epoch, trace: 0, steps: 0, custom, chatter };

    net(|net| {
        net.note(format_args!("{topology:?}, discover {discover}, multicast {has_multicast}"));
    });
    if kind == Kind::Failover {
        // Only a greeting tells a host of another's further rails.
        world.recover();
    }
    for _ in 0..40 {
        world.send();
        match kind {
            _ if world.random.u8(..3) > 0 => {}
            Kind::Failover => world.fail_over(),
            _ => world.harm(),
        }
        // Now and then it is long enough for a watchdog.
        let longest = if world.random.u8(..8) == 0 { 23 } else { 21 };
        let pause = Duration::from_micros(1 << world.random.u32(3..longest));
        world.pass(pause);
        for host in &world.hosts {
            host.tally_faults();
        }
    }
    let recovery = world.recover();
    world.settle();
    Outcome { trace: world.trace, steps: world.steps, recovery, met: net(|net| net.met.clone()) }
}

impl World {
    fn now(&self) -> Instant {
        self.epoch + net(|net| net.now)
    }

    /// Lets time pass. Of all that is ready, any may run next.
    fn pass(&mut self, time: Duration) {
        let end = self.now() + time;
        let mut ready = Vec::new();
        while self.now() < end {
            let (now, mut next) = (self.now(), end);
            ready.clear();
            let mut offer =
                |who, at: Instant| if at <= now { ready.push(who) } else { next = next.min(at) };
            for (place, host) in self.hosts.iter().enumerate() {
                host.ready(now, |thread, at| offer(Some((place, thread)), at));
            }
            if let Some(at) = net(|net| net.next_task_at()) {
                offer(None, self.epoch + at);
            }
            let Some(&who) = self.random.choice(&ready) else {
                net(|net| net.now = next - self.epoch);
                continue;
            };
            net(|net| net.note(format_args!("host and thread {who:?}")));
            if let Some((host, thread)) = who {
                let before = self.tracing_drops(host);
                self.hosts[host].run(thread, now);
                for (new, _) in
                    self.tracing_drops(host).iter().zip(&before).filter(|(new, old)| new != old)
                {
                    net(|net| net.note(format_args!("host {host} has dropped {new:?}")));
                }
                self.hosts[host].check();
            } else {
                perform_next_task();
            }
            net(|net| net.now += Duration::from_micros(self.random.u64(..20)));
            self.trace = rustc_hash::FxBuildHasher.hash_one((self.trace, who, now - self.epoch));
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "something spins");
        }
    }

    /// A host's counts of drops, if they are to be printed.
    fn tracing_drops(&self, host: usize) -> Vec<(&'static str, u64)> {
        let control = self.hosts[host].control.borrow();
        let count = |loss| control.engine.workers().books().map(|(_, it)| it.dropped(loss)).sum();
        let reasons = if net(|net| net.is_tracing) { Loss::ALL } else { &[] };
        reasons.iter().map(|&(loss, name)| (name, count(loss))).collect()
    }

    fn inject(flow: Flow, count: u32) {
        net(|net| {
            for _ in 0..count {
                let packet = net.flows.next(flow);
                net.hosts[flow.from].tuns[flow.queue].push_back(packet);
            }
        });
    }

    fn must_lose_nothing(&self, flow: Flow) -> bool {
        match self.kind {
            Kind::Hostile => false,
            Kind::Isolated => flow.from.max(flow.to) < HOSTS - 1,
            Kind::Failover => true,
        }
    }

    fn send(&mut self) {
        if self.random.f64() < self.chatter {
            let flow = Flow { to: HOSTS, ..*self.random.choice(&self.flows).unwrap() };
            Self::inject(flow, self.random.u32(1..20));
        }
        // A change of key is no fault: it must cost nothing.
        if self.custom.keyed && self.random.u8(..10) == 0 {
            let membership = self.custom.membership(self.random.u8(..2));
            let host = self.random.usize(..HOSTS);
            self.command(host, |link, now| link.set_membership(membership, now));
            net(|net| net.meet("key changes", 1));
        }
        for _ in 0..2 {
            let flow = *self.random.choice(&self.flows).unwrap();
            let tally = net(|net| net.flows.0.get(&flow).copied().unwrap_or_default());
            match (self.must_lose_nothing(flow), self.random.u8(..8)) {
                // One at a time, so that no loss is of the flow's own making.
                (true, _) => Self::inject(flow, (tally.sent == tally.delivered).into()),
                (false, 0) => Self::inject(flow, 40),
                (false, _) => Self::inject(flow, self.random.u32(1..6)),
            }
        }
    }

    fn command(&self, host: usize, command: impl FnOnce(&mut Link, Instant)) {
        let mut control = self.hosts[host].control.borrow_mut();
        command(&mut control.link, self.now());
        control.turn();
    }

    fn set_up(&self, host: usize, is_up: bool) {
        self.hosts[host].control.borrow_mut().set_up(is_up);
    }

    /// Takes one rail away under traffic, for long enough that waiting for it would lose packets.
    fn fail_over(&mut self) {
        let host = self.random.usize(..HOSTS);
        let port = self.random.usize(self.hosts[host].ports());
        for &flow in &self.flows {
            Self::inject(flow, self.random.u32(..3));
        }
        let moment = Duration::from_micros(self.random.u64(..1000));
        self.pass(moment);
        match self.random.u8(..5) {
            0 => self
                .command(host, |link, now| _ = link.reset_peer(endpoint((host + 1) % HOSTS), now)),
            1 => {
                net(|net| net.note(format_args!("port {port} goes silent")));
                net(|net| net.ports[port].unplugged = true);
            }
            _ => self.break_rail(port),
        }
        for _ in 0..8 {
            self.send();
            self.pass(Duration::from_millis(500));
        }
        self.mend(host);
        self.pass(Duration::from_secs(1));
        net(|net| net.meet("lossless failover", 1));
    }

    fn harm(&mut self) {
        let host = if self.kind == Kind::Isolated { HOSTS - 1 } else { self.random.usize(..HOSTS) };
        let port = self.random.usize(self.hosts[host].ports());
        let other = (host + self.random.usize(1..HOSTS)) % HOSTS;
        let (kind, mend) = (self.random.u8(..18), self.random.u8(..3) > 0);
        net(|net| {
            net.note(format_args!("harm {kind} to host {host} or port {port}, mending: {mend}"));
        });
        match kind {
            0 | 1 => self.command(host, |link, now| _ = link.reset_peer(endpoint(other), now)),
            2 => {
                self.set_up(host, false);
                self.set_up(host, mend);
            }
            3 if self.custom.discover => self.command(host, Link::flush_neighbours),
            3 => self.command(host, |link, now| {
                link.set_neighbour(inner_address(other), None, now).unwrap();
                link.set_neighbour(inner_address(other), mend.then(|| endpoint(other).into()), now)
                    .unwrap();
            }),
            4 => {
                self.hosts[host].frozen_until =
                    self.now() + Duration::from_millis(self.random.u64(..6000));
                net(|net| net.meet("freeze", 1));
            }
            5 => net(|net| {
                let ports =
                    if self.random.bool() { port..port + 1 } else { net.topology.ports(host) };
                for port in &mut net.ports[ports] {
                    port.unplugged ^= true;
                }
                net.meet("vanish", 1);
            }),
            6 if self.random.u8(..3) == 0 => {
                self.reboot(host);
                net(|net| net.meet("reboot", 1));
            }
            6 | 7 => self.mend(host),
            8 => self.meaningless_completion(port),
            9..12 => {
                for _ in 0..4 {
                    self.stray_event(port, other);
                }
            }
            12 | 13 => self.configure(host),
            _ => self.harm_rail(port, mend),
        }
    }

    fn configure(&mut self, host: usize) {
        let tuning = Tuning {
            offloads: self.random.choice([Offloads::None, Offloads::TcpAndUdp]).unwrap(),
            merges: Offloads::None,
            mtu: self.random.choice([1280, 2100, 65520]).unwrap(),
            busy_poll: self.random.choice([Auto, Fixed(0), Fixed(30), Fixed(200)]).unwrap(),
            underlay: self.random.bool().then(|| endpoint(host).ip()).into_iter().collect(),
        };
        self.hosts[host].control.borrow().configure(&tuning);
    }

    /// Takes away a rail or a part of it.
    fn break_rail(&mut self, port: usize) {
        let faults = [
            "rail stops",
            "rail removed",
            "cable pulled",
            "device lost",
            "carrier lost",
            "queue breaks",
        ];
        // What a queue that breaks still held has been confirmed, and is lost.
        let count = faults.len() - usize::from(self.kind == Kind::Failover);
        let fault = faults[self.random.usize(..count)];
        net(|net| net.note(format_args!("{fault} on port {port}")));
        net(|net| net.meet(fault, 1));
        let set_rail = |state| self.hosts[host_of(port)].control.borrow_mut().set_rail(port, state);
        match fault {
            "rail stops" => set_rail(Some(PortState::Missing)),
            "rail removed" => set_rail(None),
            "cable pulled" => {
                net(|net| net.ports[port].unplugged = true);
                set_rail(Some(PortState::NoCarrier));
            }
            "device lost" => net(|net| net.remove_adapter(port)),
            "carrier lost" => net(|net| {
                let state = &mut net.ports[port];
                if state.adapter == Adapter::Up {
                    state.adapter = Adapter::PortDown;
                    state.announce(Event::Carrier(false));
                }
            }),
            _ => net(|net| {
                let queue = self.random.choice(&mut net.ports[port].queues).unwrap();
                queue.is_broken = true;
                queue.notify();
            }),
        }
    }

    /// The same. With `mend`, the cause is gone a moment later.
    fn harm_rail(&mut self, port: usize, mend: bool) {
        self.break_rail(port);
        // A second fault, or the mending, is to meet the rail in each of its states.
        let moment = Duration::from_micros(1 << self.random.u32(..14));
        self.pass(moment);
        if self.random.u8(..3) == 0 {
            self.harm_rail(port, mend);
        } else if mend {
            self.mend_rail(port);
        }
    }

    fn mend_rail(&self, port: usize) {
        net(|net| net.note(format_args!("port {port} is mended")));
        net(|net| {
            let state = &mut net.ports[port];
            state.unplugged = false;
            if std::mem::take(&mut state.adapter) == Adapter::PortDown {
                state.announce(Event::Carrier(true));
            }
        });
        self.hosts[host_of(port)].control.borrow_mut().set_rail(port, Some(PortState::Carrier));
    }

    fn meaningless_completion(&mut self, port: usize) {
        let (bits, index) = (self.random.u64(..), self.random.u16(..4));
        let named =
            [ring::Kind::Send, ring::Kind::Receive].map(|kind| WrId::new(kind, index, bits));
        let wr_id =
            self.random.choice([WrId(0), WrId(!0), WrId(bits), named[0], named[1]]).unwrap();
        let outcome = if self.random.bool() { Ok(self.random.usize(..)) } else { Err("nonsense") };
        net(|net| {
            net.ports[port].queues[0].push(Cqe { wr_id, outcome, qp: None, packets: 0 });
            net.meet("meaningless completion", 1);
        });
    }

    /// Any event, for a connection that exists or for any other.
    fn stray_event(&mut self, port: usize, other: usize) {
        let existing: Vec<_> =
            net(|net| net.qps.values().filter(|qp| qp.port == port).map(|qp| qp.id).collect());
        let any = ConnId(self.random.u64(..60)).on(rail_of(port));
        let id = self.random.choice(existing).filter(|_| self.random.u8(..4) > 0).unwrap_or(any);
        let garbage = (0..self.random.u8(..24)).map(|_| self.random.u8(..)).collect();
        let from = port_endpoint(self.random.usize(self.hosts[other].ports())).ip();
        let event = match self.random.u8(..7) {
            0 => Event::Arrived(id),
            1 => Event::Request(id, from, garbage),
            2 => Event::Request(id, from, Hello::new(4755, 0, 1500, self.random.u16(..3)).emit()),
            3 => Event::Established(id, garbage, None),
            4 => Event::Refused(id, garbage),
            5 => Event::Failed(id, Fault::Unreachable),
            _ => Event::Flushed(id),
        };
        net(|net| net.note(format_args!("stray {event:?}")));
        net(|net| {
            if let Event::Flushed(_) = event {
                for qp in net.qps.values_mut().filter(|qp| (qp.port, qp.id) == (port, id)) {
                    qp.was_belied = true;
                }
            }
            net.ports[port].announce(event);
            net.meet("stray event", 1);
        });
    }

    fn mend(&mut self, host: usize) {
        self.hosts[host].frozen_until = self.now();
        for port in self.hosts[host].ports() {
            self.mend_rail(port);
        }
        self.set_up(host, true);
        self.command(host, |link, now| self.custom.introduce(host, link, now));
    }

    /// Stops the faults, and says how long it takes until a new packet of every flow has arrived.
    fn recover(&mut self) -> Duration {
        net(|net| net.note(format_args!("faults stop")));
        net(|net| net.malice = 0.0);
        for host in 0..HOSTS {
            self.mend(host);
            // The senders here never make their packets smaller.
            let tuning = Tuning {
                offloads: Offloads::None,
                merges: Offloads::None,
                mtu: 65520,
                busy_poll: Auto,
                underlay: Vec::new(),
            };
            self.hosts[host].control.borrow().configure(&tuning);
        }
        let tally = |flow: &Flow| net(|net| net.flows.0.get(flow).copied().unwrap_or_default());
        let mut silent: Vec<_> = self.flows.iter().map(|flow| (*flow, tally(flow).sent)).collect();
        let start = self.now();
        while !silent.is_empty() {
            assert!(self.now() - start < RECOVERY, "traffic has not resumed on {silent:?}");
            for &(flow, _) in &silent {
                // Beside a sick peer, a tiny pool may have room for only one at a time.
                let is_waiting = tally(&flow).sent > tally(&flow).delivered;
                let is_held =
                    self.kind == Kind::Isolated && self.must_lose_nothing(flow) && is_waiting;
                Self::inject(flow, (!is_held).into());
            }
            self.pass(Duration::from_millis(100));
            silent.retain(|(flow, before)| tally(flow).newest <= *before);
        }
        self.now() - start
    }

    /// Has the hosts' rails stop, and checks that nothing is left of them.
    fn shut_down(&mut self) {
        for host in &self.hosts {
            for port in host.ports() {
                host.control.borrow_mut().set_rail(port, Some(PortState::Missing));
            }
        }
        self.pass(LAST_TICK);
        for host in &self.hosts {
            host.check_at_rest(self.now(), false);
            host.tally_counters();
        }
    }

    /// To the others, a host vanishes and is back at once. Its old self first runs on in a network
    /// of its own, until it has counted as dropped all that it held.
    fn reboot(&mut self, index: usize) {
        // With several rails, it could come back as another peer, whose packets have no order with
        // those of its old self.
        let straggles = net(|net| {
            net.topology.rails[index] == 1 && net.fault("straggler across a reboot", 1.0)
        });
        if straggles {
            self.leave_stragglers(index);
        }
        let mut old = self.hosts.remove(index);
        let shape = old.shape;
        old.frozen_until = self.now();
        let other_hosts = std::mem::replace(&mut self.hosts, vec![old]);
        let other_net = net(|net| net.isolate(index));
        self.shut_down();
        self.hosts = other_hosts;
        net(|net| net.resume(other_net));
        self.hosts.insert(index, Host::boot(index, shape, self.epoch));
        if straggles {
            self.send_from(index);
        }
    }

    /// Has a host send, until some of its messages are on the wire. After a reboot it numbers its
    /// messages anew, so a receiver must drop these once the new connection has delivered.
    fn leave_stragglers(&mut self, host: usize) {
        self.send_from(host);
        for _ in 0..200 {
            if net(|net| net.delay_last_messages(host)) {
                return;
            }
            self.pass(Duration::from_micros(20));
        }
    }

    fn send_from(&self, host: usize) {
        for &flow in self.flows.iter().filter(|flow| flow.from == host) {
            Self::inject(flow, 1);
        }
    }

    /// Lets every connection close, and checks what must hold at rest.
    fn settle(&mut self) {
        self.pass(RECOVERY);
        // A last message on each flow shows up any receive buffer that was lost.
        for _ in 0..2 {
            for &flow in &self.flows {
                Self::inject(flow, 1);
            }
            self.pass(Duration::from_millis(100));
        }
        if self.random.u8(..20) == 0 {
            self.pass(Duration::from_mins(6));
            for host in &self.hosts {
                assert_eq!(host.control.borrow().link.connections(), (0, 0));
            }
        }
        for host in 0..HOSTS {
            self.set_up(host, false);
        }
        self.pass(RECOVERY);
        for host in &self.hosts {
            host.check_closed();
        }
        self.pass(LAST_TICK);
        for host in &self.hosts {
            host.check_at_rest(self.now(), true);
        }
        self.shut_down();

        net(|net| {
            // Invariant 6. A packet that was unconfirmed, cut off or too late for its connection may be
            // counted at both ends, or be counted and then sent again.
            let lost: u64 = net.flows.0.values().map(|it| u64::from(it.sent - it.delivered)).sum();
            let counted: u64 = Loss::ALL.iter().map(|(_, name)| net.met[name]).sum();
            let doubtful: u64 =
                ["teardown", "receive_error", "unknown_connection", "doubtful", "forged"]
                    .map(|it| net.met[it])
                    .iter()
                    .sum();
            // A copy for a member that was not known yet is not counted.
            let (copies, missing) = net.flows.copies();
            net.meet("copies", copies);
            // The error that answers a packet may be dropped in its turn.
            let errors = net.met["too_big"] - net.met.get("icmp too big").unwrap_or(&0);
            assert!(
                counted - doubtful <= lost + missing + errors,
                "{counted} drops were counted for {lost} packets"
            );
            let explained = counted - net.met["multicast"] + net.swallowed;
            assert!(
                lost <= explained,
                "a drop was not counted: {lost} were lost, and {explained} explained"
            );
            for (flow, tally) in
                net.flows.0.iter().filter(|(flow, _)| self.must_lose_nothing(**flow))
            {
                assert!(
                    tally.sent == tally.delivered,
                    "{flow:?} paid for another's fault: {:?}",
                    net.met.iter().filter(|(_, count)| **count > 0).collect::<Vec<_>>()
                );
            }
        });
    }
}
