//! Who may join, how each end of a handshake proves it, and the record of those who could not.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::Link;
use super::PeerError;
use crate::wire::{Hello, Key, Nonce, Refusal, Reply, Welcome};

/// The most endpoints that are remembered for a refusal, and for how long.
const MAX_OUTSIDERS: usize = 256;
const OUTSIDER_LIFE: Duration = Duration::from_mins(5);

/// The settings that say who belongs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// Whether neighbours are found without being listed.
    pub discover: bool,
    /// Whom to ask. They count as listed.
    pub seeds: Vec<SocketAddr>,
    /// Underlay addresses that may join without being listed.
    pub allow: Vec<IpNet>,
    /// A peer must prove one of these, if there are any. The first is ours.
    pub keys: Vec<Key>,
}

/// How often the link has said no, to a handshake, a datagram or an address, by reason.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[expect(missing_docs, reason = "the command reference has them")]
pub struct Refusals {
    pub unlisted: u64,
    pub version: u64,
    pub network_id: u64,
    pub key: u64,
    pub duplicate: u64,
    pub neighbours_full: u64,
    pub peers_full: u64,
}

impl Link {
    /// Takes new settings, and puts out those who no longer belong.
    pub fn set_membership(&mut self, membership: Membership, now: Instant) {
        if self.membership == membership {
            return;
        }
        let old = std::mem::replace(&mut self.membership, membership);
        self.close_unproved(now);
        if old.keys.first() != self.membership.keys.first() {
            self.retire_rings(now);
        }
        let shares_a_key = old.keys.iter().any(|key| self.membership.keys.contains(key));
        if !self.membership.discover || (old.keys != self.membership.keys && !shares_a_key) {
            self.forget_members(now);
        }
        for peer in self.peers.keys().copied().collect::<Vec<_>>() {
            self.review(peer, now);
            self.hasten(peer, now);
        }
        self.announce(now);
    }

    /// Whether an endpoint is let in, if it proves what there is to prove.
    pub(super) fn may_join(&self, endpoint: SocketAddr) -> bool {
        let Membership { discover, seeds, allow, keys } = &self.membership;
        let is_allowed = if allow.is_empty() {
            *discover && !keys.is_empty()
        } else {
            allow.iter().any(|net| net.contains(&endpoint.ip()))
        };
        let peer = self.endpoints.get(&endpoint).and_then(|id| self.peers.get(id));
        let is_listed = peer.is_some_and(|peer| peer.permanent > 0) || seeds.contains(&endpoint);
        (is_listed || is_allowed) && self.check_endpoint(endpoint).is_ok()
    }

    /// Whether an endpoint can be a peer's at all.
    pub(super) fn check_endpoint(&self, endpoint: SocketAddr) -> Result<(), super::NeighbourError> {
        super::neighbours::check_endpoint(self.config.local, endpoint)
    }

    /// Our request to `to`, with a proof if it has challenged us.
    pub(super) fn hello(
        &mut self,
        to: SocketAddr,
        queue: u16,
        nonce: Option<Nonce>,
        now: Instant,
    ) -> Hello {
        let local = self.config.local;
        let mut hello = Hello::new(local.port(), self.config.network_id, self.config.mtu, queue);
        let Some(key) = self.membership.keys.first() else { return hello };
        hello.proof.salt = self.nonces.issue(now).check.max(1);
        nonce.map_or(hello, |nonce| hello.signed(key, [local, to], nonce))
    }

    /// What an acceptance of our request is worth.
    pub(super) fn judge_welcome(&self, hello: &Hello, reply: &[u8]) -> Result<Welcome, PeerError> {
        let welcome = Reply::parse(reply).map_err(|_| PeerError::Foreign)?.0?;
        let keys = &self.membership.keys;
        let is_proved = keys.is_empty() || keys.iter().any(|key| welcome.proves(key, hello));
        if is_proved { Ok(welcome) } else { Err(PeerError::Key) }
    }

    /// Checks a request. The result is the version to speak, and the key that it has proved.
    pub(super) fn judge_hello(
        &mut self,
        from: SocketAddr,
        hello: &Hello,
        now: Instant,
    ) -> Result<(u8, Option<Key>), Refusal> {
        // First, so that a stranger learns nothing else about the link.
        if !self.may_join(from) {
            return Err(Refusal::Unlisted);
        }
        let version = hello.common_version().ok_or(Refusal::Version)?;
        if hello.network_id != self.config.network_id {
            return Err(Refusal::NetworkId(self.config.network_id));
        }
        let (keys, stamp) = (&self.membership.keys, hello.proof.stamp);
        match (keys.is_empty(), hello.proof.salt == 0) {
            (true, true) => return Ok((version, None)),
            (false, false) => {}
            _ => return Err(Refusal::Key),
        }
        if !self.nonces.is_unspent(stamp, now) {
            return Err(Refusal::Challenge(self.nonces.issue(now)));
        }
        let (ends, nonce) = ([from, self.config.local], self.nonces.at(stamp));
        let key = *keys.iter().find(|key| hello.proves(key, ends, nonce)).ok_or(Refusal::Key)?;
        if self.nonces.spend(stamp, now) { Ok((version, Some(key))) } else { Err(Refusal::Busy) }
    }

    /// Counts and records that we have refused an endpoint, which is in the network `theirs`.
    pub(super) fn note_refusal(
        &mut self,
        from: SocketAddr,
        why: Refusal,
        theirs: u32,
        now: Instant,
    ) {
        let (count, fault) = match why {
            Refusal::Unlisted => (&mut self.refusals.unlisted, PeerError::Unlisted),
            Refusal::Version => (&mut self.refusals.version, PeerError::Version),
            Refusal::NetworkId(_) => (&mut self.refusals.network_id, PeerError::NetworkId(theirs)),
            Refusal::Key => (&mut self.refusals.key, PeerError::Key),
            _ => return,
        };
        *count += 1;
        self.blame(from, fault, now);
    }

    /// Keeps the last fault of an endpoint that is not a peer, and returns the one before.
    pub(super) fn note_outsider(
        &mut self,
        endpoint: SocketAddr,
        fault: PeerError,
        now: Instant,
    ) -> Option<(PeerError, Instant)> {
        let before = self.outsiders.insert(endpoint, (fault, now));
        if self.outsiders.len() > MAX_OUTSIDERS {
            let oldest = self.outsiders.iter().min_by_key(|(_, (_, at))| *at).map(|(&it, _)| it);
            self.outsiders.remove(&oldest?);
        }
        before
    }

    /// The endpoints that have lately refused or been refused, and are not peers.
    pub fn outsiders(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (SocketAddr, &(PeerError, Instant))> {
        let recent = self.outsiders.iter().filter(move |(_, (_, at))| now - *at < OUTSIDER_LIFE);
        recent.map(|(&endpoint, error)| (endpoint, error))
    }
}
