//! All that is known of the paths to one peer.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::choice::{self, Candidate, Path};
use super::health::{Health, RAIL_DOWN, Standing};
use super::local_rails::LocalRails;
use crate::control::connect::OpenRing;
use crate::rail::FabricKind;
use crate::wire::{MAX_ENDS, RailEnd};
use crate::worker::RingCounters;

/// How a path stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PathState {
    /// A ring is open on it, and answers.
    Active,
    /// It is used only when better ones have failed.
    Standby,
    /// No ring is open on it.
    Idle,
    /// It has failed, and has not proved steady since.
    Failed,
}

/// A path, as `peer show` tells of it. The names are JSON keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathView {
    /// The address of its rail.
    pub local: IpAddr,
    /// The peer's end of it.
    pub endpoint: SocketAddr,
    /// What it runs on.
    pub fabric: FabricKind,
    /// How it stands.
    pub state: PathState,
    /// Why it has failed.
    pub cause: Option<String>,
    /// Whether it has failed, answers again, and has yet to prove steady.
    pub held_back: bool,
    /// What has been sent on it.
    #[serde(flatten)]
    pub traffic: PathTraffic,
}

/// What has been sent on a path, and what its open rings measure. The names are JSON keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathTraffic {
    /// The bytes of the packets that were sent on it.
    pub tx_bytes: u64,
    /// How many messages were retransmitted on it, because another ring had died or was late.
    pub retransmissions: u64,
    /// The bytes of those messages.
    pub retransmitted_bytes: u64,
    /// Its rate in bits a second, once a ring has carried enough to measure that.
    pub rate: Option<u64>,
    /// Its round-trip time in microseconds, including the time in the peer's daemon.
    pub rtt_us: Option<u64>,
}

impl PathTraffic {
    fn add_counts(&mut self, ring: &RingCounters) {
        self.tx_bytes += ring.tx_bytes.get();
        self.retransmissions += ring.retransmissions.get();
        self.retransmitted_bytes += ring.retransmitted_bytes.get();
    }

    /// The rings of several queues share a path, so their rates add up.
    fn add_open_ring(&mut self, ring: &RingCounters) {
        self.add_counts(ring);
        let rate = self.rate.unwrap_or(0).saturating_add(ring.rate.get().saturating_mul(8));
        self.rate = Some(rate).filter(|&rate| rate > 0);
        let rtt_us = Some(ring.round_trip_ns.get().div_ceil(1000)).filter(|&time| time > 0);
        self.rtt_us = self.rtt_us.into_iter().chain(rtt_us).min();
    }
}

struct PathRecord {
    path: Path,
    health: Health,
    /// On the rings that have closed.
    traffic: PathTraffic,
}

#[derive(Default)]
pub struct Paths {
    /// What the peer's last greeting has said.
    node: Option<u128>,
    ends: Box<[RailEnd]>,
    /// Its other endpoints, from the neighbour table and from discovery.
    listed: Box<[SocketAddr]>,
    heard: Vec<SocketAddr>,
    /// Only for those to which something has happened.
    records: Vec<PathRecord>,
}

impl Paths {
    pub fn node(&self) -> Option<u128> {
        self.node
    }

    pub fn ends(&self) -> &[RailEnd] {
        &self.ends
    }

    pub fn heard(&self) -> &[SocketAddr] {
        &self.heard
    }

    pub fn set_greeting(&mut self, node: u128, ends: Vec<RailEnd>) {
        self.node = Some(node);
        self.ends = ends.into();
        self.heard = Vec::new();
    }

    pub fn forget_greeting(&mut self) {
        self.node = None;
        self.ends = Box::default();
        self.heard = Vec::new();
    }

    /// Returns true if the endpoints have changed.
    pub fn set_listed(&mut self, endpoints: Box<[SocketAddr]>) -> bool {
        std::mem::replace(&mut self.listed, endpoints) != self.listed
    }

    /// Whether an endpoint is known to be the peer's by more than its own word.
    pub fn is_proved(&self, endpoint: SocketAddr) -> bool {
        self.unvouched().any(|other| other == endpoint)
    }

    /// Discovery has heard the peer at another endpoint. False if there is no room for that.
    pub fn add_heard(&mut self, endpoint: SocketAddr) -> bool {
        let has_room = self.heard.len() < MAX_ENDS;
        self.heard.extend(has_room.then_some(endpoint));
        has_room
    }

    /// An endpoint has turned out to be another link's.
    pub fn disown(&mut self, endpoint: SocketAddr) {
        self.ends = self.ends.iter().copied().filter(|end| end.endpoint != endpoint).collect();
        self.heard.retain(|&other| other != endpoint);
    }

    /// Every endpoint but the peer's first, each once.
    pub fn other_endpoints(&self, first: SocketAddr) -> Vec<SocketAddr> {
        let vouched = self.ends.iter().map(|end| end.endpoint);
        let mut others: Vec<_> =
            vouched.chain(self.unvouched()).filter(|&it| it != first).collect();
        others.sort_unstable();
        others.dedup();
        others
    }

    fn unvouched(&self) -> impl Iterator<Item = SocketAddr> {
        self.listed.iter().chain(&self.heard).copied()
    }

    /// Every path to the peer that is known by the endpoint `first`.
    pub fn candidates(&self, rails: &LocalRails, first: SocketAddr) -> Vec<Candidate> {
        let mut candidates = choice::vouched(rails, &self.ends);
        candidates.extend(choice::guesses(
            rails,
            [first].into_iter().chain(self.unvouched().filter(|&other| other != first)),
            &self.ends,
        ));
        candidates
    }

    fn record(&self, path: Path) -> Option<&PathRecord> {
        self.records.iter().find(|record| record.path == path)
    }

    pub fn health(&self, path: Path) -> Option<&Health> {
        self.record(path).map(|record| &record.health)
    }

    pub fn standing(&self, path: Path) -> Standing {
        self.health(path).map(Health::standing).unwrap_or_default()
    }

    fn with_record(&mut self, path: Path, change: impl FnOnce(&mut PathRecord)) {
        if self.record(path).is_none() {
            self.records.reserve_exact(1);
            self.records.push(PathRecord {
                path,
                health: Health::default(),
                traffic: PathTraffic::default(),
            });
        }
        if let Some(record) = self.records.iter_mut().find(|record| record.path == path) {
            change(record);
        }
    }

    pub fn change_health(&mut self, path: Path, change: impl FnOnce(&mut Health)) {
        self.with_record(path, |record| change(&mut record.health));
    }

    pub fn count_closed_ring(&mut self, path: Path, ring: &RingCounters) {
        self.with_record(path, |record| record.traffic.add_counts(ring));
    }

    /// Whether a path's rail is up, and nothing is known against the path.
    pub fn is_usable(&self, candidate: &Candidate) -> bool {
        candidate.rail.is_up() && self.standing(candidate.path) <= Standing::Untested
    }

    /// Forgets the paths that are not candidates any more. It also forgets the failures of routed
    /// paths that have never worked and are not needed, since most likely no such router exists.
    pub fn prune(&mut self, candidates: &[Candidate]) {
        let good = candidates
            .iter()
            .filter(|it| it.rail.is_up() && self.standing(it.path) == Standing::Good);
        let best = good.map(|it| it.rank).min();
        let is_spare = |it: &Candidate| {
            !it.rail.is_on_subnet_of(it.path.to) && best.is_some_and(|best| best < it.rank)
        };
        self.records.retain(|record| {
            let candidate = candidates.iter().find(|it| it.path == record.path);
            candidate.is_some_and(|it| record.health.has_worked() || !is_spare(it))
        });
    }

    /// The best of these paths for a lane that has connections on those in `taken`. `turn` decides among
    /// equal paths, so that lightly used lanes are spread over the ports. Paths that have failed take turns.
    pub fn choose<'a>(
        &self,
        candidates: impl Iterator<Item = &'a Candidate>,
        taken: &[Path],
        turn: usize,
    ) -> Option<Candidate> {
        let failed = self.records.iter().filter(|it| it.health.standing() == Standing::Failed);
        let mut free: Vec<_> =
            candidates.filter(|it| it.rail.is_up() && !taken.contains(&it.path)).collect();
        let held_back = free.iter().filter(|it| self.standing(it.path) == Standing::Recovering);
        let held_back = held_back.map(|it| it.rank).min();
        let cost = |it: &Candidate| {
            // A path that is held back has just answered a ping. So it is more likely to work than an endpoint
            // which the peer does not advertise, or a route through a router which may not exist.
            let own = self.standing(it.path);
            let is_routed = !it.rail.is_on_subnet_of(it.path.to);
            let is_unlikely = it.end.is_none() || is_routed && own == Standing::Untested;
            let yields = is_unlikely && held_back.is_some_and(|rank| rank < it.rank);
            let standing = own.max(if yields { Standing::Recovering } else { Standing::Untested });
            let last_failure = self.health(it.path).and_then(Health::last_failure);
            // A port that is full or has failed on one path is so on all of its paths.
            let beside_taken = taken.iter().filter(|other| other.shares_an_end(it.path)).count();
            let beside_failed =
                failed.clone().filter(|other| other.path.shares_an_end(it.path)).count();
            let last_failure = last_failure.filter(|_| standing == Standing::Failed);
            (standing, last_failure, it.rank, beside_taken, beside_failed, Reverse(it.speed()))
        };
        let least = free.iter().map(|it| cost(it)).min()?;
        free.retain(|it| cost(it) == least);
        free.get(turn % free.len()).copied().copied()
    }

    /// How a path stands, given the rings that are open on it.
    pub fn view<'a>(
        &self,
        candidate: &Candidate,
        all: &[Candidate],
        rings: impl Iterator<Item = &'a OpenRing>,
    ) -> PathView {
        let Candidate { path, rank, rail, .. } = *candidate;
        let record = self.record(path);
        let cause =
            if rail.is_up() { record.and_then(|it| it.health.cause()) } else { Some(RAIL_DOWN) };
        let (mut traffic, mut is_active) = (record.map(|it| it.traffic).unwrap_or_default(), false);
        for ring in rings {
            traffic.add_open_ring(&ring.counters);
            is_active |= !ring.is_silent;
        }
        let state = match cause {
            _ if is_active => PathState::Active,
            Some(_) => PathState::Failed,
            None if all.iter().any(|other| other.rank < rank) => PathState::Standby,
            None => PathState::Idle,
        };
        PathView {
            local: rail.endpoint.ip(),
            endpoint: path.to,
            fabric: rail.fabric,
            state,
            cause: cause.filter(|_| state == PathState::Failed).map(String::from),
            held_back: state == PathState::Failed
                && rail.is_up()
                && self.standing(path) == Standing::Recovering,
            traffic,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::rail::{RailId, RailInfo, RailState};

    #[test]
    fn a_path_that_is_held_back_is_chosen_before_an_untested_router_or_a_withdrawn_endpoint() {
        let endpoint = |subnet, host| SocketAddr::from(([198, 18, subnet, host], 4755));
        let mut rails = LocalRails::default();
        for id in RailId::all().take(2) {
            let endpoint = endpoint(id.number(), 1);
            let rail = RailInfo {
                endpoint,
                subnet: ipnet::IpNet::new(endpoint.ip(), 24).unwrap(),
                fabric: FabricKind::Tcp,
                is_standby: false,
                speed: 1,
                state: RailState::Up,
            };
            rails.set(id, Some(rail));
        }
        // The peer has lost its first port.
        let left = endpoint(1, 2);
        let end = RailEnd {
            place: 1,
            endpoint: left,
            is_tcp: true,
            is_standby: false,
            is_up: true,
            speed: 1,
        };
        let mut paths = Paths::default();
        paths.set_greeting(1, vec![end]);
        let direct = Path { rail: RailId::all().nth(1).unwrap(), to: left };
        paths.change_health(direct, |health| {
            health.fail("timeout", Instant::now());
            health.succeed(Instant::now());
        });
        let candidates = paths.candidates(&rails, endpoint(0, 2));
        assert_eq!(candidates.len(), 3);
        let chosen = paths.choose(candidates.iter(), &[], 0).map(|it| it.path);
        assert_eq!(chosen, Some(direct), "an unlikely path was chosen");
    }
}
