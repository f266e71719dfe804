//! All that is known of the paths to one peer.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::choice::{self, Candidate, Path, Seat};
use super::health::{Health, RAIL_DOWN, Standing};
use super::local_rails::LocalRails;
use crate::rail::FabricKind;
use crate::wire::{MAX_ENDS, RailEnd};

/// How a path stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PathState {
    /// A ring is open on it.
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
    /// The bytes of the packets that were sent on it.
    pub tx_bytes: u64,
}

struct PathRecord {
    path: Path,
    health: Health,
    /// On the rings that have closed.
    tx_bytes: u64,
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
            self.records.push(PathRecord { path, health: Health::default(), tx_bytes: 0 });
        }
        if let Some(record) = self.records.iter_mut().find(|record| record.path == path) {
            change(record);
        }
    }

    pub fn change_health(&mut self, path: Path, change: impl FnOnce(&mut Health)) {
        self.with_record(path, |record| change(&mut record.health));
    }

    pub fn count_sent(&mut self, path: Path, bytes: u64) {
        self.with_record(path, |record| record.tx_bytes += bytes);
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

    /// The path that a lane is to take.
    ///
    /// Its first choice takes no account of faults, so that one path's fault moves only the lanes
    /// that were on it. If every path has failed, they take turns.
    pub fn choose(&self, candidates: &[Candidate], seat: Seat) -> Option<Candidate> {
        let is = |it: &Candidate, least| it.rail.is_up() && self.standing(it.path) <= least;
        let among = |least| choice::choose(candidates.iter().filter(move |it| is(it, least)), seat);
        let in_turn = || {
            let up = candidates.iter().filter(|it| it.rail.is_up());
            up.min_by_key(|it| self.health(it.path).and_then(Health::last_failure))
        };
        let first = choice::choose(candidates.iter(), seat).filter(|it| is(it, Standing::Untested));
        first
            .or_else(|| among(Standing::Untested))
            .or_else(|| among(Standing::Recovering))
            .or_else(in_turn)
            .copied()
    }

    /// How a path stands. `sent` is what the rings that are open on it have sent, if there are any.
    pub fn view(&self, candidate: &Candidate, all: &[Candidate], sent: Option<u64>) -> PathView {
        let Candidate { path, rank, rail, .. } = *candidate;
        let record = self.record(path);
        let cause =
            if rail.is_up() { record.and_then(|it| it.health.cause()) } else { Some(RAIL_DOWN) };
        let state = match (sent, cause) {
            (Some(_), _) => PathState::Active,
            (None, Some(_)) => PathState::Failed,
            (None, None) if all.iter().any(|other| other.rank < rank) => PathState::Standby,
            (None, None) => PathState::Idle,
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
            tx_bytes: record.map_or(0, |record| record.tx_bytes) + sent.unwrap_or(0),
        }
    }
}
