//! What every part of the state machine is given to work with.

use std::net::SocketAddr;
use std::time::Instant;

use super::admission::Admission;
use super::config::Config;
use super::error_log::ErrorLog;
use super::neighbour::{NeighbourError, check_endpoint};
use super::outbox::Outbox;
use super::paths::Path;
use super::rails::Rails;
use crate::rail::PeerId;
use crate::util::deadlines::Deadlines;
use crate::wire::{Encryption, Expected, Greeting, Hello, Introduction, Key, Nonce};

/// The link's settings, and the parts that serve all the others.
pub struct Context {
    pub config: Config,
    /// Whether the device is administratively up and has carrier.
    pub up: bool,
    pub rails: Rails,
    /// The name that it gives in its greetings.
    pub node: u128,
    /// Random, so that no stream of an earlier daemon is taken for one of this.
    pub first_stream: u64,
    pub admission: Admission,
    pub errors: ErrorLog,
    pub outbox: Outbox,
    /// When the paths of each peer are next looked at.
    pub reviews: Deadlines<PeerId>,
    /// For jitter. It is no secret.
    pub random: fastrand::Rng,
}

impl Context {
    pub fn review_by(&mut self, peer: PeerId, latest: Instant) {
        self.reviews.set_by(peer, latest);
    }

    /// Whether an endpoint can be that of another link.
    pub fn check_other(&self, endpoint: SocketAddr) -> Result<(), NeighbourError> {
        check_endpoint(self.config.local, endpoint)?;
        if self.rails.has_endpoint(endpoint) { Err(NeighbourError::Own(endpoint)) } else { Ok(()) }
    }

    /// Our request on a path, with a proof if the peer has challenged us.
    pub fn hello(
        &mut self,
        path: Path,
        queue: u16,
        challenge: Option<Nonce>,
        now: Instant,
    ) -> Hello {
        let from = self.rails.get(path.rail).map_or(self.config.local, |rail| rail.endpoint);
        let mut hello = self.admission.hello(&self.config, [from, path.to], queue, challenge, now);
        hello.additions.rails = Some(self.rails.news());
        hello
    }

    /// What a worker needs in order to greet a peer after this handshake.
    pub fn introduction(
        &self,
        (peer, expected): (PeerId, Option<Expected>),
        (key, encryption): (Option<Key>, Encryption),
        [request, reply]: [&[u8]; 2],
    ) -> Box<Introduction> {
        // A worker numbers its messages from zero for each peer that it is told of.
        let greeting = Greeting::new(self.node, self.first_stream.wrapping_add(peer.0));
        let greeting = Greeting { mode: self.config.mode as u8, ..greeting };
        let introduction =
            Introduction::new(greeting, key, request, reply).with_encryption(encryption);
        Box::new(introduction.with_rails(self.rails.ends(), expected))
    }
}
