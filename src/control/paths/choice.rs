//! Which paths there are to a peer, and what their ranks are. It keeps no state.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::local_rails::LocalRails;
use crate::rail::{FabricKind, RailId, RailInfo, RailState};
use crate::wire::RailEnd;

/// One of our rails, and an endpoint of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub rail: RailId,
    pub to: SocketAddr,
}

impl Path {
    pub fn shares_an_end(self, other: Self) -> bool {
        self.rail == other.rail || self.to == other.to
    }

    /// Whether it has ceased to be a path to its peer.
    pub fn is_gone(self, candidates: &[Candidate]) -> bool {
        candidates.iter().all(|candidate| candidate.path != self)
    }
}

/// A path is used only while none of a lower rank works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// To one of the ends in the peer's greeting.
    Vouched { is_standby: bool, is_tcp: bool, is_routed: bool },
    /// To an endpoint of which the fabric is not known. Tcp comes first, as it alone says at once if
    /// nothing listens there. The peer may take each of our addresses for another link, so all lanes
    /// begin on the same such path.
    Guessed { is_routed: bool, is_verbs: bool, order: usize },
}

impl Rank {
    /// The rank of a path as a worker knows it. Lower is better here too.
    pub fn number_of(path: Path, candidates: &[Candidate]) -> u8 {
        match candidates.iter().find(|it| it.path == path).map(|it| it.rank) {
            Some(Self::Vouched { is_standby, is_tcp, is_routed }) => {
                u8::from(is_standby) << 2 | u8::from(is_tcp) << 1 | u8::from(is_routed)
            }
            Some(Self::Guessed { .. }) | None => u8::MAX,
        }
    }
}

/// A path, and what the choice among paths goes by.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub path: Path,
    pub rank: Rank,
    pub rail: RailInfo,
    /// `None` if it is guessed.
    pub end: Option<RailEnd>,
}

impl Candidate {
    /// The speed of its slower end, in Mbit/s.
    pub fn speed(&self) -> u32 {
        self.end.map_or(self.rail.speed, |end| end.speed.min(self.rail.speed))
    }
}

fn fabric_of(end: &RailEnd) -> FabricKind {
    if end.is_tcp { FabricKind::Tcp } else { FabricKind::Verbs }
}

/// The paths to a peer's ends. No router is asked to join a rail and an end if each has a partner on
/// its own subnet: such subnets are mostly meant to be apart.
pub fn vouched(rails: &LocalRails, ends: &[RailEnd]) -> Vec<Candidate> {
    let present = rails.iter().filter(|(_, rail)| rail.state != RailState::Absent);
    let pairs = present.flat_map(|(id, rail)| {
        ends.iter()
            .filter(move |end| fabric_of(end) == rail.fabric)
            .map(move |&end| (id, rail, end))
    });
    let near: Vec<_> =
        pairs.clone().filter(|(_, rail, end)| rail.is_on_subnet_of(end.endpoint)).collect();
    let candidate = |(id, rail, end): (RailId, RailInfo, RailEnd)| {
        let is_routed = !rail.is_on_subnet_of(end.endpoint);
        let is_needless =
            is_routed && near.iter().any(|it| it.0 == id) && near.iter().any(|it| it.2 == end);
        let is_standby = rail.is_standby || end.is_standby;
        let rank = Rank::Vouched { is_standby, is_tcp: end.is_tcp, is_routed };
        let path = Path { rail: id, to: end.endpoint };
        (!is_needless).then_some(Candidate { path, rank, rail, end: Some(end) })
    };
    pairs.filter_map(candidate).collect()
}

/// One path to each of these endpoints on each of our fabrics, but for those that are among `ends`.
pub fn guesses(
    rails: &LocalRails,
    endpoints: impl Iterator<Item = SocketAddr>,
    ends: &[RailEnd],
) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (order, to) in endpoints.enumerate() {
        for fabric in [FabricKind::Tcp, FabricKind::Verbs] {
            if !ends.iter().any(|end| (end.endpoint, fabric_of(end)) == (to, fabric))
                && let Some((id, rail)) = rails.toward(to, Some(fabric))
            {
                let (is_routed, is_verbs) =
                    (!rail.is_on_subnet_of(to), fabric == FabricKind::Verbs);
                let rank = Rank::Guessed { is_routed, is_verbs, order };
                candidates.push(Candidate { path: Path { rail: id, to }, rank, rail, end: None });
            }
        }
    }
    candidates
}

/// How many connections it takes to use every port of these paths, at both ends. Guessed paths count
/// only if there are no others.
pub fn width<'a>(candidates: impl Iterator<Item = &'a Candidate> + Clone) -> usize {
    let has_vouched = candidates.clone().any(|it| it.end.is_some());
    let paths = candidates.filter(|it| it.end.is_some() == has_vouched).map(|it| it.path);
    let (rails, ends): (BTreeSet<_>, BTreeSet<_>) = paths.map(|path| (path.rail, path.to)).unzip();
    rails.len().max(ends.len())
}
