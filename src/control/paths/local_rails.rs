//! The link's own rails, and how they are advertised to its peers.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::rail::{FabricKind, RailId, RailInfo, RailState};
use crate::wire::RailEnd;

impl RailInfo {
    pub(crate) fn is_up(&self) -> bool {
        self.state == RailState::Up
    }

    /// Whether an endpoint is on the rail's subnet, so that no router is needed to reach it.
    pub(crate) fn is_on_subnet_of(&self, endpoint: SocketAddr) -> bool {
        self.subnet.contains(&endpoint.ip())
    }

    /// The rail as a greeting advertises it, or `None` if the rail is absent.
    fn end(&self, id: RailId) -> Option<RailEnd> {
        let Self { endpoint, is_standby, speed, .. } = *self;
        let (place, is_tcp, is_up) = (id.number(), self.fabric == FabricKind::Tcp, self.is_up());
        (self.state != RailState::Absent).then_some(RailEnd {
            place,
            endpoint,
            is_tcp,
            is_standby,
            is_up,
            speed,
        })
    }
}

/// What a change to one rail means for the peers.
#[derive(Clone, Copy)]
pub struct RailChange {
    /// The connections on the rail must be closed.
    pub is_lost: bool,
    /// The peers must be sent a new greeting.
    pub changes_ends: bool,
}

/// The number from which a receiver chooses its worker for the link at this endpoint.
fn affinity_of(endpoint: SocketAddr) -> u8 {
    let [first, ..] = rustc_hash::FxBuildHasher.hash_one(endpoint).to_le_bytes();
    first
}

#[derive(Default)]
pub struct LocalRails {
    by_id: BTreeMap<RailId, RailInfo>,
    ends: Arc<[RailEnd]>,
    /// The affinity of the link's first rail. It never changes, and is the same after a restart.
    affinity: Option<u8>,
    /// Whether the link has ever had more than one rail. Until then its greetings have told the
    /// peers nothing new, so a change of rail needs no new greeting.
    has_had_several: bool,
}

impl LocalRails {
    /// Adds, changes or removes a rail. Returns `None` if nothing has changed.
    pub fn set(&mut self, id: RailId, new: Option<RailInfo>) -> Option<RailChange> {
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
        let told = |rail: Option<RailInfo>| rail?.end(id).map(|end| RailEnd { is_up: true, ..end });
        Some(RailChange {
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

    /// Whether the link's greetings advertise this endpoint. No peer may get to know the link by an
    /// endpoint that they do not advertise.
    pub fn advertises(&self, endpoint: SocketAddr) -> bool {
        self.ends.iter().any(|end| end.endpoint == endpoint)
    }

    /// The endpoints of the rails that are up, without duplicates.
    pub fn working_endpoints(&self) -> Vec<SocketAddr> {
        let mut endpoints: Vec<_> =
            self.ends.iter().filter(|end| end.is_up).map(|end| end.endpoint).collect();
        endpoints.sort_unstable();
        endpoints.dedup();
        endpoints
    }

    /// The rail that is most likely to reach an endpoint, on the given fabric or on any.
    pub fn toward(&self, to: SocketAddr, fabric: Option<FabricKind>) -> Option<(RailId, RailInfo)> {
        let fitting = self.iter().filter(|(_, rail)| {
            rail.state != RailState::Absent && fabric.is_none_or(|fabric| fabric == rail.fabric)
        });
        fitting.min_by_key(|(_, rail)| (!rail.is_up(), !rail.is_on_subnet_of(to), rail.is_standby))
    }

    /// The rails as a greeting advertises them.
    pub fn ends(&self) -> Arc<[RailEnd]> {
        Arc::clone(&self.ends)
    }

    /// The number from which a receiver chooses its worker for this link.
    pub fn affinity(&self) -> u8 {
        self.affinity.unwrap_or(0)
    }
}
