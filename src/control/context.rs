//! The link's settings, and the context that every part of the state machine is given.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use super::admission::{Admission, EncryptionPolicy};
use super::connect::Lingering;
use super::neighbour::{Lladdr, NeighbourError, check_endpoint};
use super::output::Output;
use super::paths::LocalRails;
use super::peer::ErrorLog;
use crate::packet::Mode;
use crate::rail::{ConnectionParams, PeerId};
use crate::util::timers::Deadlines;
use crate::wire::{Greeting, Hello, Proof};

/// The settings of the state machine, other than those of admission.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The endpoint at which the link's first rail listens.
    pub local: SocketAddr,
    /// Whether the link carries IP packets or Ethernet frames.
    pub mode: Mode,
    /// The number of workers.
    pub queues: u16,
    /// The number of slots in each ring.
    pub txring: u16,
    /// The device's MTU.
    pub mtu: u32,
    /// The id of the network that the link belongs to.
    pub network_id: u32,
    /// The traffic class of new connections.
    pub tos: u8,
    /// How long a peer may be silent.
    pub peer_timeout: Duration,
    /// How long a peer may be silent on the first tcp connection after a ring has stalled. TCP
    /// needs this time to discover that the path carries only smaller packets.
    pub timeout_after_stall: Duration,
}

impl Config {
    /// How long the peer may be silent on a connection.
    pub(super) fn silence_timeout(&self, follows_stall: bool) -> Duration {
        if follows_stall {
            self.peer_timeout.max(self.timeout_after_stall)
        } else {
            self.peer_timeout
        }
    }

    /// The parameters of a new connection on this worker.
    pub(super) fn terms(&self, queue: usize) -> ConnectionParams {
        ConnectionParams { queue, depth: self.txring, tos: self.tos, timeout: self.peer_timeout }
    }
}

/// The date and time of day at one instant. Only certificates need it.
#[derive(Clone, Copy)]
pub struct WallClock {
    pub time: SystemTime,
    pub at: Instant,
}

/// The current time, the link's settings, and the services that all parts of the state machine
/// share.
pub struct Context {
    /// The time of the input that is being handled, as the link's caller gave it.
    pub now: Instant,
    pub wall_clock: WallClock,
    pub config: Config,
    /// Whether the device is administratively up and has carrier.
    pub up: bool,
    pub rails: LocalRails,
    /// The node id that the link sends in its greetings.
    pub node: u128,
    /// The base of the link's stream ids. It is random, so that a receiver cannot mistake a stream
    /// of an earlier daemon for a stream of this one.
    pub first_stream: u64,
    pub admission: Admission,
    pub errors: ErrorLog,
    pub output: Output,
    /// The outbound connections that have been given up, and are left open for a moment.
    pub lingering: Lingering,
    /// When the paths to each peer are next reviewed.
    pub reviews: Deadlines<PeerId>,
    /// The source of jitter. It is not suitable for secrets.
    pub random: fastrand::Rng,
}

impl Context {
    /// Schedules a review of a peer's paths, unless an earlier one is scheduled.
    pub fn review_by(&mut self, peer: PeerId, latest: Instant) {
        self.reviews.set_if_earlier(peer, latest);
    }

    /// Checks that an endpoint is valid for a peer, and is not one of this link's own.
    pub fn check_remote_endpoint(&self, endpoint: SocketAddr) -> Result<(), NeighbourError> {
        check_endpoint(self.config.local, endpoint)?;
        if self.rails.has_endpoint(endpoint) { Err(NeighbourError::Own(endpoint)) } else { Ok(()) }
    }

    /// Makes the same check for each endpoint of a neighbour.
    pub fn check_remote_lladdr(&self, lladdr: &Lladdr) -> Result<(), NeighbourError> {
        for &endpoint in lladdr.iter() {
            self.check_remote_endpoint(endpoint)?;
        }
        Ok(())
    }

    /// The current date and time of day.
    pub fn wall_time(&self) -> SystemTime {
        self.wall_clock.time + self.now.saturating_duration_since(self.wall_clock.at)
    }

    /// Whether the link asks for its connections to be encrypted.
    pub fn encrypts(&self) -> bool {
        self.admission.membership().encryption != EncryptionPolicy::Off
    }

    /// Builds the request for a connection that serves this queue.
    pub fn hello(&self, queue: u16) -> Hello {
        let Config { local, network_id, mtu, mode, .. } = self.config;
        Hello {
            affinity: self.rails.affinity(),
            mode,
            uses_tls: self.admission.credentials().own_proof() != Proof::None,
            encrypts: self.encrypts(),
            ..Hello::new(local.port(), network_id, mtu, queue)
        }
    }

    /// Builds the greeting for a link that has shown `proof`. On a connection that will carry packets
    /// to a peer, the greeting names the stream of that peer.
    pub fn greeting(&self, to: Option<PeerId>, proof: Option<&Proof>) -> Greeting {
        // A worker numbers its messages from zero for each peer that it is told of.
        let stream = to.map_or(0, |peer| self.first_stream.wrapping_add(peer.0));
        let discovery_key = match proof {
            Some(Proof::Certificate(theirs)) => Some(self.admission.discovery_key_for(theirs)),
            _ => None,
        };
        Greeting {
            ends: self.rails.ends().to_vec(),
            discovery_key,
            ..Greeting::new(self.node, stream)
        }
    }
}
