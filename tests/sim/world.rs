//! One run of the simulator: traffic and faults, then recovery, then a check that every resource
//! has been returned.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use ibtun::control::Link;
use ibtun::packet::{Mode, Offloads};
use ibtun::rail::PortState;
use ibtun::rail::{ConnId, FabricEvent, Fault, Origin};
use ibtun::ring::{self, WrId};
use ibtun::wire::Hello;
use ibtun::worker::BusyPoll::{Auto, Fixed};
use ibtun::worker::{Loss, Tuning};

use crate::admission::{AdmissionSetup, Authentication};
use crate::host::{Host, random_setup};
use crate::net::{Adapter, Cqe, Net, net, perform_next_task};
use crate::packets::{Flow, inner_address};
use crate::topology::{HOSTS, Topology, endpoint, host_of, port_endpoint, rail_of};

/// Once the faults stop, every flow must deliver within this time. It allows for a
/// `peer-timeout`, a slow destroy and a back-off.
const RECOVERY: Duration = Duration::from_secs(10);
/// Long enough for the last round in which a link looks for idle connections.
const LAST_TICK: Duration = Duration::from_mins(1);
/// Invariant 8: a run takes this many steps only if something spins.
const MAX_STEPS: u64 = 300_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    /// A hash of which thread ran when.
    pub trace: u64,
    pub steps: u64,
    pub recovery: Duration,
    /// How often each fault and each defence occurred.
    pub coverage: BTreeMap<&'static str, u64>,
}

/// Which faults a run injects, and which losses it tolerates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scenario {
    /// Anything may fail, and each dropped packet must be counted.
    Hostile,
    /// Only the last host has faults, and the flows between the other hosts must lose nothing.
    Isolated,
    /// Each host has several rails. One rail fails at a time, and no flow may lose anything.
    Failover,
    /// Nothing fails, but hosts stop running for a while. No flow may lose anything, and no connection
    /// may be replaced.
    Slow,
}

struct World {
    scenario: Scenario,
    hosts: Vec<Host>,
    flows: Vec<Flow>,
    random: fastrand::Rng,
    epoch: Instant,
    trace: u64,
    steps: u64,
    admission: AdmissionSetup,
    /// The probability that a step of traffic includes a burst of multicast.
    multicast_rate: f64,
}

pub fn run(seed: u64) -> Outcome {
    let mut random = fastrand::Rng::with_seed(seed);
    let scenario = match random.u8(..7) {
        0 => Scenario::Isolated,
        1 => Scenario::Failover,
        2 => Scenario::Slow,
        _ => Scenario::Hostile,
    };
    let is_gentle = scenario != Scenario::Hostile;
    let topology = Topology::random(
        if matches!(scenario, Scenario::Failover | Scenario::Slow) { 2 } else { 1 },
        &mut random,
    );
    let fault_factor = if is_gentle { 0.0 } else { [0.1, 0.5, 1.0, 2.0][random.usize(..4)] };
    let has_multicast = random.bool();
    let mode = if random.u8(..4) == 0 { Mode::Ethernet } else { Mode::Ip };
    let mut admission = AdmissionSetup::random(has_multicast, &mut random);
    // A frame that is flooded before a member has been discovered misses that member, uncounted.
    admission.discover &= mode == Mode::Ip;
    admission.seeded &= admission.discover;
    let multicast_rate = if is_gentle || random.u8(..3) > 0 { 0.0 } else { 0.3 };
    net(|net| {
        *net = Net {
            random: random.fork(),
            fault_factor,
            has_multicast,
            sealed: admission.is_encrypted().then(Default::default),
            topology,
            ..Net::default()
        }
    });
    net(|net| net.flows.mode = mode);
    net(|net| net.is_tracing = std::env::var_os("IBTUN_SIM_TRACE").is_some());
    let epoch = Instant::now();
    // These runs may lose nothing, so the rings must hold all that is sent during a fault. A host that is
    // stopped also makes each lane to it open a ring on every path, which takes buffers too.
    let least_txring = match scenario {
        Scenario::Hostile => None,
        Scenario::Isolated => Some(8),
        Scenario::Failover => Some(16),
        Scenario::Slow => Some(32),
    };
    let boot =
        |index| Host::boot(index, random_setup(index, &mut random, admission, least_txring), epoch);
    let hosts: Vec<_> = (0..HOSTS).map(boot).collect();
    let mut flows = Vec::new();
    for (from, to) in (0..HOSTS).flat_map(|from| (0..HOSTS).map(move |to| (from, to))) {
        let queues = (0..hosts[from].setup.config.queues.into()).filter(|_| from != to);
        flows.extend(queues.map(|queue| Flow { from, queue, to }));
    }
    let mut world = World {
        scenario,
        hosts,
        flows,
        random,
        epoch,
        trace: 0,
        steps: 0,
        admission,
        multicast_rate,
    };

    net(|net| {
        net.trace(format_args!(
            "{scenario:?}, {mode:?}, {topology:?}, {admission:?}, multicast {has_multicast}"
        ));
        net.count_event(admission.name(), 1);
        net.count_event("run in Ethernet mode", (mode == Mode::Ethernet).into());
    });
    if matches!(scenario, Scenario::Failover | Scenario::Slow) {
        // The hosts must have discovered each other, and learn of further rails only from a greeting.
        world.recover();
    }
    for _ in 0..40 {
        world.send();
        match scenario {
            _ if world.random.u8(..3) > 0 => {}
            Scenario::Failover => world.fail_over(),
            Scenario::Slow => world.slow_down(),
            _ => world.inject_fault(),
        }
        // Now and then the pause is long enough for a ring to stall.
        let longest = if world.random.u8(..8) == 0 { 23 } else { 21 };
        let pause = Duration::from_micros(1 << world.random.u32(3..longest));
        world.pass(pause);
        for host in &world.hosts {
            host.tally_faults();
        }
    }
    let recovery = world.recover();
    if scenario == Scenario::Slow {
        world.check_that_nothing_has_failed();
    }
    world.settle();
    Outcome {
        trace: world.trace,
        steps: world.steps,
        recovery,
        coverage: net(|net| net.coverage.clone()),
    }
}

impl World {
    fn now(&self) -> Instant {
        self.epoch + net(|net| net.now)
    }

    /// Lets virtual time pass. Each step runs a thread or a network task, chosen at random from
    /// those that are ready.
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
            net(|net| net.trace(format_args!("host and thread {who:?}")));
            if let Some((host, thread)) = who {
                let before = self.tracing_drops(host);
                self.hosts[host].run(thread, now);
                for (new, _) in
                    self.tracing_drops(host).iter().zip(&before).filter(|(new, old)| new != old)
                {
                    net(|net| net.trace(format_args!("host {host} has dropped {new:?}")));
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

    /// A host's counts of dropped packets, by reason. The list is empty unless tracing is on.
    fn tracing_drops(&self, host: usize) -> Vec<(&'static str, u64)> {
        let control = self.hosts[host].control.borrow();
        let count =
            |loss| control.engine.workers().accounting().map(|(_, it)| it.dropped(loss)).sum();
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
        match self.scenario {
            Scenario::Hostile => false,
            Scenario::Isolated => flow.from.max(flow.to) < HOSTS - 1,
            Scenario::Failover | Scenario::Slow => true,
        }
    }

    fn send(&mut self) {
        if self.random.f64() < self.multicast_rate {
            let flow = Flow { to: HOSTS, ..*self.random.choice(&self.flows).unwrap() };
            Self::inject(flow, self.random.u32(1..20));
        }
        // A change of credentials is not a fault, so it must lose no packet.
        let change = match self.admission.authentication {
            Authentication::None => None,
            Authentication::Key => Some("key changes"),
            Authentication::Certificates => Some("certificate is renewed"),
        };
        if let Some(change) =
            change.filter(|_| self.scenario != Scenario::Slow && self.random.u8(..10) == 0)
        {
            let host = self.random.usize(..HOSTS);
            let membership = self.admission.membership(host, self.random.usize(..2));
            net(|net| net.trace(format_args!("{change} on host {host}")));
            self.command(host, |link, now| link.set_membership(membership, now));
            net(|net| net.count_event(change, 1));
        }
        for _ in 0..2 {
            let flow = *self.random.choice(&self.flows).unwrap();
            let tally = net(|net| net.flows.unicast.get(&flow).copied().unwrap_or_default());
            match (self.must_lose_nothing(flow), self.random.u8(..8)) {
                // Only one packet is in flight at a time, so that the flow cannot cause its own
                // loss.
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

    /// Stops a host under traffic, for less than `peer-timeout`.
    fn slow_down(&mut self) {
        for &flow in &self.flows {
            Self::inject(flow, self.random.u32(..3));
        }
        let (host, time) =
            (self.random.usize(..HOSTS), Duration::from_millis(1 << self.random.u32(..11)));
        self.hosts[host].frozen_until = self.now() + time;
        self.pass(time + Duration::from_millis(50));
        net(|net| net.count_event("slow host", 1));
    }

    /// Checks invariant 13: slowness has neither replaced a connection nor caused an error.
    fn check_that_nothing_has_failed(&self) {
        for host in &self.hosts {
            for peer in host.control.borrow().link.peers() {
                assert!(
                    peer.reconnects == 0 && peer.last_error.is_none(),
                    "a slow peer was given up"
                );
            }
        }
        net(|net| assert!(!net.coverage.contains_key("silent"), "a slow path was declared failed"));
    }

    /// Sends enough on one flow for its lane to use all of its paths.
    fn send_stream(&mut self) {
        let flow = *self.random.choice(&self.flows).unwrap();
        for _ in 0..100 {
            let tally = net(|net| net.flows.unicast.get(&flow).copied().unwrap_or_default());
            Self::inject(flow, 4_u32.saturating_sub(tally.sent - tally.delivered));
            self.pass(Duration::from_micros(300));
        }
    }

    /// Breaks one rail under traffic, for so long that waiting for its return would lose packets.
    fn fail_over(&mut self) {
        let host = self.random.usize(..HOSTS);
        let port = self.random.usize(self.hosts[host].ports());
        if self.random.u8(..4) == 0 {
            self.send_stream();
        }
        for &flow in &self.flows {
            Self::inject(flow, self.random.u32(..3));
        }
        let moment = Duration::from_micros(self.random.u64(..1000));
        self.pass(moment);
        match self.random.u8(..5) {
            0 => self
                .command(host, |link, now| _ = link.reset_peer(endpoint((host + 1) % HOSTS), now)),
            1 => {
                net(|net| net.trace(format_args!("port {port} goes silent")));
                net(|net| net.ports[port].unplugged = true);
            }
            _ => self.break_rail(port),
        }
        for _ in 0..8 {
            self.send();
            self.pass(Duration::from_millis(500));
        }
        self.repair(host);
        self.pass(Duration::from_secs(1));
        net(|net| net.count_event("lossless failover", 1));
    }

    fn inject_fault(&mut self) {
        let host = if self.scenario == Scenario::Isolated {
            HOSTS - 1
        } else {
            self.random.usize(..HOSTS)
        };
        let port = self.random.usize(self.hosts[host].ports());
        let other = (host + self.random.usize(1..HOSTS)) % HOSTS;
        let (kind, repair) = (self.random.u8(..18), self.random.u8(..3) > 0);
        net(|net| {
            net.trace(format_args!("fault {kind} on host {host} or port {port}, repair: {repair}"));
        });
        match kind {
            0 | 1 => self.command(host, |link, now| _ = link.reset_peer(endpoint(other), now)),
            2 => {
                self.set_up(host, false);
                self.set_up(host, repair);
            }
            3 if self.admission.discover => self.command(host, Link::flush_neighbours),
            3 if net(|net| net.flows.mode) == Mode::Ethernet => {}
            3 => self.command(host, |link, now| {
                link.set_neighbour(inner_address(other), None, now).unwrap();
                link.set_neighbour(
                    inner_address(other),
                    repair.then(|| endpoint(other).into()),
                    now,
                )
                .unwrap();
            }),
            4 => {
                self.hosts[host].frozen_until =
                    self.now() + Duration::from_millis(self.random.u64(..6000));
                net(|net| net.count_event("freeze", 1));
            }
            5 => net(|net| {
                let ports =
                    if self.random.bool() { port..port + 1 } else { net.topology.ports(host) };
                for port in &mut net.ports[ports] {
                    port.unplugged ^= true;
                }
                net.count_event("vanish", 1);
            }),
            6 if self.random.u8(..3) == 0 => {
                self.reboot(host);
                net(|net| net.count_event("reboot", 1));
            }
            6 | 7 => self.repair(host),
            8 => self.meaningless_completion(port),
            9..12 => {
                for _ in 0..4 {
                    self.stray_event(port, other);
                }
            }
            12 | 13 => self.configure(host),
            _ => self.inject_rail_fault(port, repair),
        }
    }

    fn configure(&mut self, host: usize) {
        let is_ip = net(|net| net.flows.mode) == Mode::Ip;
        let tuning = Tuning {
            offloads: self.random.choice([Offloads::NONE, Offloads::ALL]).unwrap(),
            merges: Offloads::NONE,
            mtu: self.random.choice([1280, 2100, 65520]).filter(|_| is_ip).unwrap_or(65520),
            busy_poll: self.random.choice([Auto, Fixed(0), Fixed(30), Fixed(200)]).unwrap(),
            underlay: self.random.bool().then(|| endpoint(host).ip()).into_iter().collect(),
            source_check: self.random.bool(),
        };
        self.hosts[host].control.borrow().configure(&tuning);
    }

    /// Breaks a rail or one of its parts.
    fn break_rail(&mut self, port: usize) {
        let faults = [
            "rail stops",
            "rail removed",
            "cable pulled",
            "device lost",
            "carrier lost",
            "queue breaks",
        ];
        let fault = self.random.choice(faults).unwrap();
        net(|net| net.trace(format_args!("{fault} on port {port}")));
        net(|net| net.count_event(fault, 1));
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
                    state.announce(FabricEvent::Carrier(false));
                }
            }),
            _ => net(|net| {
                let queue = self.random.choice(&mut net.ports[port].queues).unwrap();
                queue.is_broken = true;
                queue.notify();
            }),
        }
    }

    /// Breaks a rail. With `repair`, the fault is repaired a moment later.
    fn inject_rail_fault(&mut self, port: usize, repair: bool) {
        self.break_rail(port);
        // The delay varies so that a second fault, or the repair, finds the rail in each of its
        // states.
        let moment = Duration::from_micros(1 << self.random.u32(..14));
        self.pass(moment);
        if self.random.u8(..3) == 0 {
            self.inject_rail_fault(port, repair);
        } else if repair {
            self.repair_rail(port);
        }
    }

    fn repair_rail(&self, port: usize) {
        net(|net| net.trace(format_args!("port {port} is repaired")));
        net(|net| {
            let state = &mut net.ports[port];
            state.unplugged = false;
            if std::mem::take(&mut state.adapter) == Adapter::PortDown {
                state.announce(FabricEvent::Carrier(true));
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
        let origin = Origin(self.random.u64(..4));
        net(|net| {
            net.ports[port].queues[0].push(Cqe { wr_id, outcome, qp: None, origin, packets: 0 });
            net.count_event("meaningless completion", 1);
        });
    }

    /// Injects a random event, for an existing connection or for an unknown one.
    fn stray_event(&mut self, port: usize, other: usize) {
        let existing: Vec<_> =
            net(|net| net.qps.values().filter(|qp| qp.port == port).map(|qp| qp.id).collect());
        let any = ConnId(self.random.u64(..60)).on(rail_of(port));
        let id = self.random.choice(existing).filter(|_| self.random.u8(..4) > 0).unwrap_or(any);
        let garbage = (0..self.random.u8(..24)).map(|_| self.random.u8(..)).collect();
        let from = port_endpoint(self.random.usize(self.hosts[other].ports())).ip();
        let event = match self.random.u8(..7) {
            0 => FabricEvent::Arrived(id),
            1 => FabricEvent::Request(id, from, garbage),
            2 => FabricEvent::Request(
                id,
                from,
                Hello::new(4755, 0, 1500, self.random.u16(..3)).emit(),
            ),
            3 => FabricEvent::Established(id, garbage, None),
            4 => FabricEvent::Refused(id, garbage),
            5 => FabricEvent::Failed(id, Fault::Unreachable),
            _ => FabricEvent::Flushed(id),
        };
        net(|net| net.trace(format_args!("stray {event:?}")));
        net(|net| {
            if let FabricEvent::Flushed(_) = event {
                for qp in net.qps.values_mut().filter(|qp| (qp.port, qp.id) == (port, id)) {
                    qp.got_false_flush = true;
                }
            }
            net.ports[port].announce(event);
            net.count_event("stray event", 1);
        });
    }

    fn repair(&mut self, host: usize) {
        self.hosts[host].frozen_until = self.now();
        for port in self.hosts[host].ports() {
            self.repair_rail(port);
        }
        self.set_up(host, true);
        self.command(host, |link, now| self.admission.list_neighbours(host, link, now));
    }

    /// Stops the faults, and returns how long it takes until a new packet of every flow has
    /// arrived.
    fn recover(&mut self) -> Duration {
        net(|net| net.trace(format_args!("faults stop")));
        net(|net| net.fault_factor = 0.0);
        for host in 0..HOSTS {
            self.repair(host);
            // The simulated senders never reduce their packet size, so the largest MTU is restored.
            let tuning = Tuning {
                offloads: Offloads::NONE,
                merges: Offloads::NONE,
                mtu: 65520,
                busy_poll: Auto,
                underlay: Vec::new(),
                source_check: true,
            };
            self.hosts[host].control.borrow().configure(&tuning);
        }
        let tally =
            |flow: &Flow| net(|net| net.flows.unicast.get(flow).copied().unwrap_or_default());
        let mut silent: Vec<_> = self.flows.iter().map(|flow| (*flow, tally(flow).sent)).collect();
        let start = self.now();
        while !silent.is_empty() {
            assert!(self.now() - start < RECOVERY, "traffic has not resumed on {silent:?}");
            for &(flow, _) in &silent {
                // While another peer is faulty, a tiny pool may have room for only one packet at a
                // time.
                let is_waiting = tally(&flow).sent > tally(&flow).delivered;
                let is_held = self.scenario == Scenario::Isolated
                    && self.must_lose_nothing(flow)
                    && is_waiting;
                Self::inject(flow, (!is_held).into());
            }
            self.pass(Duration::from_millis(100));
            silent.retain(|(flow, before)| tally(flow).newest <= *before);
        }
        self.now() - start
    }

    /// Stops every host's rails, and checks that they leave nothing behind.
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

    /// Reboots a host. The other hosts see it vanish and return at once. The old instance first
    /// runs on in a network of its own, until it has counted all the packets that it held as
    /// dropped.
    fn reboot(&mut self, index: usize) {
        // A host with several rails could return as a different peer, whose packets are not ordered
        // with those of the old instance. So only a host with one rail leaves stragglers.
        let straggles = net(|net| {
            net.topology.rails[index] == 1 && net.fault("straggler across a reboot", 1.0)
        });
        if straggles {
            self.leave_stragglers(index);
        }
        let mut old = self.hosts.remove(index);
        let setup = old.setup;
        old.frozen_until = self.now();
        let other_hosts = std::mem::replace(&mut self.hosts, vec![old]);
        let other_net = net(|net| net.isolate(index));
        self.shut_down();
        self.hosts = other_hosts;
        net(|net| net.resume(other_net));
        self.hosts.insert(index, Host::boot(index, setup, self.epoch));
        if straggles {
            self.send_from(index);
        }
    }

    /// Makes a host send until some of its messages are on the wire, and delays those messages.
    /// After a reboot the host restarts its sequence numbers, so a receiver must drop the delayed
    /// messages once the new connection has delivered.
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

    /// Lets every connection close, and checks what must hold when the hosts are idle.
    fn settle(&mut self) {
        self.pass(RECOVERY);
        // A last message on each flow reveals any receive buffer that was lost.
        for _ in 0..2 {
            for &flow in &self.flows {
                Self::inject(flow, 1);
            }
            self.pass(Duration::from_millis(100));
        }
        if self.random.u8(..20) == 0 {
            self.pass(Duration::from_mins(6));
            for host in &self.hosts {
                assert_eq!(host.control.borrow().link.connections().total(), 0);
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
            assert_eq!(net.coverage["wrong_source"], 0, "a certified source was not accepted");
            // Invariant 6. A packet that was unacknowledged, truncated or too late for its connection
            // may be counted at both ends, or be counted and then retransmitted.
            let lost: u64 =
                net.flows.unicast.values().map(|it| u64::from(it.sent - it.delivered)).sum();
            let counted: u64 = Loss::ALL.iter().map(|(_, name)| net.coverage[name]).sum();
            let doubtful: u64 =
                ["teardown", "receive_error", "unknown_connection", "doubtful", "forged"]
                    .map(|it| net.coverage[it])
                    .iter()
                    .sum();
            // A multicast copy for a member that was not known yet is not counted.
            let (copies, missing) = net.flows.copies();
            net.count_event("copies", copies);
            // The ICMP error for a dropped packet may itself be dropped.
            let errors = net.coverage["too_big"] - net.coverage.get("icmp too big").unwrap_or(&0);
            // In Ethernet mode a frame may be flooded, and then each of its copies may be dropped.
            let floods = net.flows.mode == Mode::Ethernet;
            assert!(
                floods || counted - doubtful <= lost + missing + errors,
                "{counted} drops were counted for {lost} packets"
            );
            let explained =
                counted - if floods { 0 } else { net.coverage["multicast"] } + net.swallowed;
            assert!(
                lost <= explained,
                "a drop was not counted: {lost} were lost, and {explained} explained"
            );
            for (flow, tally) in
                net.flows.unicast.iter().filter(|(flow, _)| self.must_lose_nothing(**flow))
            {
                assert!(
                    tally.sent == tally.delivered,
                    "{flow:?} lost packets because of a fault elsewhere: {:?}",
                    net.coverage.iter().filter(|(_, count)| **count > 0).collect::<Vec<_>>()
                );
            }
        });
    }
}
