//! The link's own rails, and what its peers are told of them.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::rail::{FabricKind, RailId};
use crate::rail::{RailInfo, RailState};
use crate::wire::{End, RailNews};

impl RailInfo {
    pub(super) fn is_up(&self) -> bool {
        self.state == RailState::Up
    }

    /// Whether it needs no router to reach an endpoint.
    pub(super) fn is_next_to(&self, endpoint: SocketAddr) -> bool {
        self.subnet.contains(&endpoint.ip())
    }

    fn end(&self, id: RailId) -> Option<End> {
        let Self { endpoint, is_standby, speed, .. } = *self;
        let (place, is_tcp, is_up) = (id.number(), self.fabric == FabricKind::Tcp, self.is_up());
        (self.state != RailState::Absent).then_some(End {
            place,
            endpoint,
            is_tcp,
            is_standby,
            is_up,
            speed,
        })
    }
}

/// What a change of one rail means for the peers.
#[derive(Clone, Copy)]
pub struct Effect {
    /// Its connections must close.
    pub is_lost: bool,
    /// They must hear a new greeting.
    pub changes_ends: bool,
}

/// The number by which a receiver chooses its worker for the link at an endpoint.
pub fn affinity_of(endpoint: SocketAddr) -> u8 {
    let [first, ..] = rustc_hash::FxBuildHasher.hash_one(endpoint).to_le_bytes();
    first
}

#[derive(Default)]
pub struct Rails {
    by_id: BTreeMap<RailId, RailInfo>,
    ends: Arc<[End]>,
    /// That of the first rail that it has had. It never changes, and is the same after a restart.
    affinity: Option<u8>,
    /// Until then, no peer has learnt anything from its ends.
    has_had_several: bool,
}

impl Rails {
    /// Adds, changes or removes one. `None` if that is no news.
    pub fn set(&mut self, id: RailId, new: Option<RailInfo>) -> Option<Effect> {
        let old = self.get(id);
        if old == new {
            return None;
        }
        self.affinity = self.affinity.or(new.map(|rail| affinity_of(rail.endpoint)));
        _ = match new {
            Some(rail) => self.by_id.insert(id, rail),
            None => self.by_id.remove(&id),
        };
        self.ends = self.iter().filter_map(|(id, rail)| rail.end(id)).collect();
        self.has_had_several |= self.by_id.len() > 1;
        let carrying = |rail: Option<RailInfo>| {
            rail.filter(RailInfo::is_up).map(|it| (it.endpoint, it.fabric))
        };
        let told = |rail: Option<RailInfo>| rail?.end(id).map(|end| End { is_up: true, ..end });
        Some(Effect {
            is_lost: carrying(old).is_some() && carrying(old) != carrying(new),
            changes_ends: self.has_had_several && told(old) != told(new),
        })
    }

    pub fn get(&self, id: RailId) -> Option<RailInfo> {
        self.by_id.get(&id).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (RailId, RailInfo)> + Clone {
        self.by_id.iter().map(|(&id, &rail)| (id, rail))
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn has_endpoint(&self, endpoint: SocketAddr) -> bool {
        self.iter().any(|(_, rail)| rail.endpoint == endpoint)
    }

    /// Whether its greetings name an endpoint. No peer may come to know it by another.
    pub fn names(&self, endpoint: SocketAddr) -> bool {
        self.ends.iter().any(|end| end.endpoint == endpoint)
    }

    /// The endpoints of those that are up, each once.
    pub fn working_endpoints(&self) -> Vec<SocketAddr> {
        let mut endpoints: Vec<_> =
            self.ends.iter().filter(|end| end.is_up).map(|end| end.endpoint).collect();
        endpoints.sort_unstable();
        endpoints.dedup();
        endpoints
    }

    /// The one that most likely reaches an endpoint, on this fabric or on any.
    pub fn toward(&self, to: SocketAddr, fabric: Option<FabricKind>) -> Option<(RailId, RailInfo)> {
        let fitting = self.iter().filter(|(_, rail)| {
            rail.state != RailState::Absent && fabric.is_none_or(|fabric| fabric == rail.fabric)
        });
        fitting.min_by_key(|(_, rail)| (!rail.is_up(), !rail.is_next_to(to), rail.is_standby))
    }

    /// For a greeting.
    pub fn ends(&self) -> Arc<[End]> {
        Arc::clone(&self.ends)
    }

    /// For a request.
    pub fn news(&self) -> RailNews {
        let up = self.ends.iter().map(|end| u16::from(end.is_up) << end.place).sum();
        RailNews { affinity: self.affinity.unwrap_or(0), up }
    }
}
