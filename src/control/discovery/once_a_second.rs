//! A limit on how often something is done for each endpoint.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::control::peers::MAX_PEERS;

const INTERVAL: Duration = Duration::from_secs(1);

/// Allows each endpoint once in a second, and as many endpoints as there may be peers.
#[derive(Default)]
pub struct OnceASecond {
    /// Those of the current interval, and when that ends.
    endpoints: FxHashSet<SocketAddr>,
    interval_ends: Option<Instant>,
}

impl OnceASecond {
    /// Whether it may be done now. If so, it is counted.
    pub fn allows(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        if self.interval_ends.is_none_or(|end| end <= now) {
            self.endpoints = FxHashSet::default();
            self.interval_ends = Some(now + INTERVAL);
        }
        self.endpoints.len() < MAX_PEERS && self.endpoints.insert(endpoint)
    }
}
