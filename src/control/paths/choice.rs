//! Which paths there are to a peer, and how its lanes are spread over them. It keeps no state.

use std::net::SocketAddr;

use super::local_rails::LocalRails;
use crate::rail::{FabricKind, RailId, RailInfo, RailState};
use crate::wire::RailEnd;

/// A port that has less than this share of the fastest one's speed gets no lane. It would add next to
/// nothing, and hold back every flow of that lane.
const LEAST_SHARE: u64 = 16;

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
}

/// A path is used only while none of a lower rank works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// To one of the ends in the peer's greeting.
    Vouched { is_standby: bool, is_tcp: bool, is_routed: bool },
    /// To an endpoint of which the fabric is not known. Tcp comes first, as it alone says at once if
    /// nothing listens there. The peer may take each of our addresses for another link, so all lanes
    /// keep to one such path.
    Guessed { is_routed: bool, is_verbs: bool, order: usize },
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

/// A lane's place among those to its peer.
#[derive(Clone, Copy)]
pub struct Seat {
    pub queue: usize,
    pub queues: usize,
    /// With fewer queues than rails, different peers use different rails.
    pub peer: u64,
}

/// The path for one lane, among those of the best rank.
pub fn choose<'a>(
    candidates: impl Iterator<Item = &'a Candidate> + Clone,
    seat: Seat,
) -> Option<&'a Candidate> {
    let rank = candidates.clone().map(|it| it.rank).min()?;
    let best: Vec<_> = candidates.filter(|it| it.rank == rank).collect();
    let far_speed = |it: &Candidate| it.end.map_or(1, |end| u64::from(end.speed));
    let rails: Vec<_> = best.chunk_by(|one, other| one.path.rail == other.path.rail).collect();

    let seats = rails.iter().map(|paths| paths.len()).chain([rails.len(), seat.queues]).max()?;
    let first = usize::try_from(seat.peer % seats as u64).ok()? * seat.queues;
    let seat = (first + seat.queue) % seats;
    let paths = apportion(&rails, seat, |paths| {
        let own = paths.first().map_or(0, |it| it.rail.speed.into());
        paths.iter().copied().map(far_speed).sum::<u64>().min(own)
    })?;
    apportion(paths, seat, |it| far_speed(it)).copied()
}

/// Who gets a seat, if each gets one first, and every further one goes to whoever has the most speed
/// for each that it has.
fn apportion<T>(parties: &[T], seat: usize, speed: impl Fn(&T) -> u64) -> Option<&T> {
    let fastest = parties.iter().map(&speed).max()?;
    let worthwhile = parties.iter().filter(|it| speed(it) * LEAST_SHARE >= fastest);
    let mut tally: Vec<_> = worthwhile.map(|party| (party, speed(party), 0)).collect();
    let mut winner = None;
    for _ in 0..=seat {
        let (party, _, seats) = tally.iter_mut().min_by(|a, b| (a.2 * b.1).cmp(&(b.2 * a.1)))?;
        *seats += 1;
        winner = Some(*party);
    }
    winner
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many queues each rail gets, between hosts whose ports have these speeds.
    fn queues_on(near: &[u32], far: &[u32], queues: usize) -> Vec<usize> {
        let (mut rails, mut ends) = (LocalRails::default(), Vec::new());
        for (id, (&speed, &far_speed)) in RailId::all().zip(near.iter().zip(far)) {
            let [endpoint, to] =
                [1, 2].map(|host| SocketAddr::from(([198, 18, id.number(), host], 1)));
            let (subnet, fabric) =
                (ipnet::IpNet::new(endpoint.ip(), 24).unwrap(), FabricKind::Verbs);
            rails.set(
                id,
                Some(RailInfo {
                    endpoint,
                    subnet,
                    fabric,
                    is_standby: false,
                    speed,
                    state: RailState::Up,
                }),
            );
            ends.push(RailEnd {
                place: id.number(),
                endpoint: to,
                is_tcp: false,
                is_standby: false,
                is_up: true,
                speed: far_speed,
            });
        }
        let (candidates, mut counts) = (vouched(&rails, &ends), vec![0; near.len()]);
        assert_eq!(candidates.len(), near.len(), "a router is asked to join two subnets");
        for queue in 0..queues {
            let chosen = choose(candidates.iter(), Seat { queue, queues, peer: 7 }).unwrap();
            counts[chosen.path.rail.index()] += 1;
        }
        counts
    }

    #[test]
    fn queues_go_by_the_slower_end_of_each_path_and_only_a_very_slow_one_gets_none() {
        assert_eq!(queues_on(&[100; 4], &[100; 4], 4), [1; 4]);
        assert_eq!(queues_on(&[100, 25], &[100, 100], 2), [1, 1]);
        assert_eq!(queues_on(&[100, 25], &[100, 100], 5), [4, 1]);
        assert_eq!(queues_on(&[100, 100], &[25, 100], 10), [2, 8]);
        assert_eq!(queues_on(&[100, 1], &[100, 100], 4), [4, 0]);
    }
}
