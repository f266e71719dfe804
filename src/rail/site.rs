//! Where a rail is to run, and how the underlay stands there.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::{FabricKind, Share};

/// How the port under a rail stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// No port has the address, so the rail does not run.
    Missing,
    /// The rail runs, and carries nothing.
    NoCarrier,
    /// The rail may carry connections.
    Carrier,
}

/// All that a rail is told from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Where it listens.
    pub endpoint: SocketAddr,
    /// That of its address.
    pub subnet: IpNet,
    /// What it runs on.
    pub fabric: FabricKind,
    /// Whether it is only for peers that no other reaches.
    pub is_standby: bool,
    /// Whether it is no fault if it never starts, as another rail has its endpoint.
    pub is_optional: bool,
    /// That of its port, in Mbit/s.
    pub speed: u32,
    /// How that port stands.
    pub port: PortState,
    /// It counts when the rail next starts.
    pub share: Share,
}

impl Site {
    /// Whether a rail that runs here can go on there.
    pub(crate) fn is_same_place(&self, other: &Self) -> bool {
        (self.endpoint, self.fabric) == (other.endpoint, other.fabric)
    }

    pub(crate) fn with_state(&self, state: RailState) -> RailInfo {
        let Self { endpoint, subnet, fabric, is_standby, speed, .. } = *self;
        RailInfo { endpoint, subnet, fabric, is_standby, speed, state }
    }
}

/// Whether a rail can carry connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailState {
    /// Its address is not on this host, or it is optional and has never run. No peer is told of it.
    Absent,
    /// It does not run, or has no carrier.
    Down,
    /// It runs, and has carrier.
    Up,
}

/// One local address on one fabric, as the state machine knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailInfo {
    /// Where it listens.
    pub endpoint: SocketAddr,
    /// That of its address.
    pub subnet: IpNet,
    /// What it runs on.
    pub fabric: FabricKind,
    /// Whether it is only for peers that no other reaches.
    pub is_standby: bool,
    /// That of its port, in Mbit/s.
    pub speed: u32,
    /// How it stands.
    pub state: RailState,
}
