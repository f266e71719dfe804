//! The hosts' ports, and which of them can reach each other.

use std::net::SocketAddr;
use std::ops::Range;

use ibtun::rail::{FabricKind, RailId, RailPosition};
use ibtun::rail::{PortState, RailConfig};

pub const HOSTS: usize = 3;
/// The most rails that a host can have. Each rail has its own port, and the ports of all hosts are
/// numbered in one series.
pub const RAILS: usize = 3;

/// The most queues that a host can have.
pub const QUEUES: usize = 3;

pub fn host_of(port: usize) -> usize {
    port / RAILS
}

pub fn rail_of(port: usize) -> RailId {
    RailId::all().nth(port % RAILS).unwrap()
}

pub fn port_endpoint(port: usize) -> SocketAddr {
    let [subnet, host] = [port % RAILS, host_of(port) + 1].map(|n| u8::try_from(n).unwrap());
    ([198, 18, subnet, host], 4755).into()
}

pub fn port_at(endpoint: SocketAddr) -> Option<usize> {
    (0..HOSTS * RAILS).find(|&port| port_endpoint(port) == endpoint)
}

/// The primary endpoint of a host, by which the others list it.
pub fn endpoint(host: usize) -> SocketAddr {
    port_endpoint(host * RAILS)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Topology {
    /// How many rails each host has.
    pub rails: [usize; HOSTS],
    /// Whether all ports are on one subnet. If not, a port reaches only the ports with the same
    /// rail number.
    pub is_flat: bool,
    /// Whether each host's third rail uses tcp, and whether it is a standby rail.
    pub third_is_tcp: bool,
    pub third_is_standby: bool,
    /// The speed of each host's second rail. The other rails have a speed of 100.
    pub second_speed: u32,
}

impl Topology {
    /// Gives each host at least `least` rails. If that is 1, half of the runs give every host
    /// exactly one.
    pub fn random(least: usize, random: &mut fastrand::Rng) -> Self {
        let most = if least == 1 && random.bool() { 1 } else { RAILS };
        Self {
            rails: [(); HOSTS].map(|()| random.usize(least..=most)),
            is_flat: random.bool(),
            third_is_tcp: random.bool(),
            third_is_standby: random.bool(),
            second_speed: random.choice([1, 25, 100]).unwrap(),
        }
    }

    pub fn ports(&self, host: usize) -> Range<usize> {
        host * RAILS..host * RAILS + self.rails[host]
    }

    pub fn joins(&self, one: usize, other: usize) -> bool {
        let exists = |port| self.ports(host_of(port)).contains(&port);
        exists(one) && exists(other) && (self.is_flat || rail_of(one) == rail_of(other))
    }

    pub fn site(&self, port: usize) -> RailConfig {
        let (endpoint, place) = (port_endpoint(port), port % RAILS);
        RailConfig {
            endpoint,
            subnet: ipnet::IpNet::new(endpoint.ip(), if self.is_flat { 16 } else { 24 }).unwrap(),
            fabric: if place == 2 && self.third_is_tcp {
                FabricKind::Tcp
            } else {
                FabricKind::Verbs
            },
            is_standby: place == 2 && self.third_is_standby,
            is_optional: false,
            speed: if place == 1 { self.second_speed } else { 100 },
            port: PortState::Carrier,
            share: RailPosition::WHOLE,
        }
    }
}
