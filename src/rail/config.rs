//! A rail's configuration, and the summary of its state that the state machine gets.

use std::fmt;
use std::net::SocketAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A rail's position among the link's rails on the same fabric. Those rails divide the receive
/// buffers and the workers' CPUs among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailPosition {
    /// How many of those rails come before this one.
    pub rank: u16,
    /// How many of those rails there are.
    pub rails: u16,
}

impl RailPosition {
    /// The position of the only rail on a fabric.
    pub const WHOLE: Self = Self { rank: 0, rails: 1 };
}

/// How a rail's messages cross the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FabricKind {
    /// RDMA.
    Verbs,
    /// TCP.
    Tcp,
}

impl fmt::Display for FabricKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

/// The state of the network port under a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// No port has the address, so the rail does not run.
    Missing,
    /// The port has no carrier. The rail runs, but carries no traffic.
    NoCarrier,
    /// The rail may carry connections.
    Carrier,
}

/// Where and how a rail is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailConfig {
    /// The address and port number at which it listens.
    pub endpoint: SocketAddr,
    /// The subnet of that address.
    pub subnet: IpNet,
    /// The fabric that it uses.
    pub fabric: FabricKind,
    /// Whether it is used only for peers that no other rail reaches.
    pub is_standby: bool,
    /// Whether it may fail to start without that being an error, because a rail on the other fabric
    /// has the same endpoint.
    pub is_optional: bool,
    /// The speed of its port, in Mbit/s.
    pub speed: u32,
    /// The state of its port.
    pub port: PortState,
    /// Its position among the rails on its fabric. A change takes effect at the next start.
    pub share: RailPosition,
}

impl RailConfig {
    /// Whether a running rail can change from this configuration to `other` without a restart.
    pub(crate) fn has_same_listener(&self, other: &Self) -> bool {
        (self.endpoint, self.fabric) == (other.endpoint, other.fabric)
    }

    pub(crate) fn info(&self, state: RailState) -> RailInfo {
        let Self { endpoint, subnet, fabric, is_standby, speed, .. } = *self;
        RailInfo { endpoint, subnet, fabric, is_standby, speed, state }
    }
}

/// Whether a rail can carry connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailState {
    /// Its address is not on this host, or it is optional and has never run. It is not advertised
    /// to peers.
    Absent,
    /// It is not running, or has no carrier.
    Down,
    /// It is running, and has carrier.
    Up,
}

/// A rail as the state machine sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailInfo {
    /// The address and port number at which it listens.
    pub endpoint: SocketAddr,
    /// The subnet of that address.
    pub subnet: IpNet,
    /// The fabric that it uses.
    pub fabric: FabricKind,
    /// Whether it is used only for peers that no other rail reaches.
    pub is_standby: bool,
    /// The speed of its port, in Mbit/s.
    pub speed: u32,
    /// Whether it can carry connections.
    pub state: RailState,
}
