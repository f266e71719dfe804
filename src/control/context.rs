//! What every part of the state machine is given to work with.

use super::admission::Admission;
use super::config::Config;
use super::error_log::ErrorLog;
use super::outbox::Outbox;
use crate::datapath::PeerId;
use crate::wire::{Greeting, Introduction, Key, Welcome};

/// The link's settings, and the parts that serve all the others. It holds no table.
pub struct Context {
    pub config: Config,
    /// Whether the device is administratively up and has carrier.
    pub up: bool,
    /// The name that it gives in its greetings.
    pub node: u128,
    /// Random, so that no stream of an earlier daemon is taken for one of this.
    pub first_stream: u64,
    pub admission: Admission,
    pub errors: ErrorLog,
    pub outbox: Outbox,
    /// For jitter. It is no secret.
    pub random: fastrand::Rng,
}

impl Context {
    /// What a worker needs in order to greet a peer after this handshake, unless that has chosen
    /// version 1.
    pub fn introduction(
        &self,
        peer: PeerId,
        welcome: &Welcome,
        key: Option<Key>,
        [request, reply]: [&[u8]; 2],
    ) -> Option<Box<Introduction>> {
        // A worker numbers its messages from zero for each peer that it is told of.
        let greeting = Greeting::new(self.node, self.first_stream.wrapping_add(peer.0));
        (welcome.version >= 2).then(|| Box::new(Introduction::new(greeting, key, request, reply)))
    }
}
