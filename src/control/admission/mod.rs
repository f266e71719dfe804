//! Admission: who may join the link, and which proofs are accepted.

mod checks;
mod nonces;

use std::net::SocketAddr;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

use crate::control::neighbour::check_endpoint;
use crate::packet::PrefixSet;
use crate::wire::{Certificate, Credentials, Key, SharedKey};

pub use checks::{Session, Signer};
pub use nonces::Nonces;

/// Which of a link's connections are encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EncryptionPolicy {
    /// Only those for which the peer asks.
    #[default]
    Off,
    /// All that use TLS. A peer without a key is served in the clear, if the key file allows one.
    WithTls,
    /// All of them.
    Required,
}

/// The settings that decide who may join.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// Whether neighbours are discovered without being listed.
    pub discover: bool,
    /// The endpoints that are asked for their members. They count as listed.
    pub seeds: Vec<SocketAddr>,
    /// Underlay addresses that may join without being listed.
    pub allow: Vec<IpNet>,
    /// What this link proves, and what it accepts as a peer's proof.
    pub credentials: Credentials,
    /// Which connections are encrypted.
    pub encryption: EncryptionPolicy,
}

impl Membership {
    /// The shared keys that a peer may prove. `None` stands for a peer that proves nothing.
    pub(crate) fn accepted_keys(&self) -> &[Option<SharedKey>] {
        match self.credentials.keys() {
            [] if !self.credentials.has_authority() => &[None],
            keys => keys,
        }
    }

    fn needs_proof(&self) -> bool {
        !self.accepted_keys().contains(&None)
    }
}

/// Counts the changes to the admission settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SettingsRevision(u64);

/// A shared key that is accepted, or `None` if no key is needed.
struct AcceptedKey {
    key: Option<SharedKey>,
    /// The key that signs discovery datagrams.
    discovery_key: Option<Key>,
    /// Since when it has been accepted without a break. A key that is removed and then restored does
    /// not keep the connections that it admitted before.
    since: SettingsRevision,
}

/// The sender of a connection request or a datagram.
#[derive(Clone, Copy)]
pub struct RemoteLink {
    /// The endpoint that the request or datagram came from.
    pub endpoint: SocketAddr,
    /// The primary endpoint of the sender's link.
    pub known_as: SocketAddr,
    /// Whether a permanent neighbour or the `peer` setting names that primary endpoint.
    pub is_listed: bool,
}

/// How new admission settings differ from the previous ones.
#[derive(Clone, Copy)]
pub struct MembershipChange {
    /// Whether the link's own key or certificate, or its encryption setting, has changed.
    pub own_proof_changed: bool,
    /// Whether everything that discovery has learned must be forgotten.
    pub invalidates_members: bool,
}

pub struct Admission {
    local: SocketAddr,
    membership: Membership,
    revision: SettingsRevision,
    seeds: FxHashSet<SocketAddr>,
    allowed: PrefixSet,
    keys: Vec<AcceptedKey>,
    /// The keys that peers with certificates are given for discovery are derived from this seed.
    seed: u128,
    pub nonces: Nonces,
}

impl Admission {
    /// `seed` must be secret.
    pub fn new(local: SocketAddr, seed: u128) -> Self {
        let revision = SettingsRevision::default();
        Self {
            local,
            membership: Membership::default(),
            revision,
            seeds: FxHashSet::default(),
            allowed: PrefixSet::default(),
            keys: vec![AcceptedKey { key: None, discovery_key: None, since: revision }],
            seed,
            nonces: Nonces::new(seed),
        }
    }

    pub fn set_local(&mut self, local: SocketAddr) {
        self.local = local;
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn credentials(&self) -> &Credentials {
        &self.membership.credentials
    }

    pub fn revision(&self) -> SettingsRevision {
        self.revision
    }

    /// Applies new settings to every check from now on. Returns `None` if nothing has changed.
    pub fn set_membership(&mut self, new: Membership) -> Option<MembershipChange> {
        let old = &self.membership;
        if *old == new {
            return None;
        }
        let keeps_a_proof = old.accepted_keys().iter().any(|key| new.accepted_keys().contains(key))
            || old.credentials.has_authority() && new.credentials.has_authority();
        let change = MembershipChange {
            own_proof_changed: old.credentials.own_proof() != new.credentials.own_proof()
                || old.encryption != new.encryption,
            invalidates_members: !new.discover || !keeps_a_proof,
        };
        if old.seeds != new.seeds {
            self.seeds = new.seeds.iter().copied().collect();
        }
        if old.allow != new.allow {
            self.allowed = new.allow.iter().copied().collect();
        }
        self.revision.0 += 1;
        self.keys = new.accepted_keys().iter().map(|&key| self.accept_key(key)).collect();
        self.membership = new;
        Some(change)
    }

    fn accept_key(&self, key: Option<SharedKey>) -> AcceptedKey {
        let before = self.keys.iter().find(|accepted| accepted.key == key);
        let since = before.map_or(self.revision, |accepted| accepted.since);
        AcceptedKey { key, discovery_key: key.map(|key| key.discovery_key()), since }
    }

    /// The key that signs this link's discovery requests.
    pub fn own_discovery_key(&self) -> Option<Key> {
        self.keys.first()?.discovery_key
    }

    /// The key with which the holder of this certificate signs its datagrams to this link. It differs
    /// for each certificate, so that the holder of a revoked one cannot sign for its successor.
    pub fn discovery_key_for(&self, certificate: &Certificate) -> Key {
        Key::new(&[&self.seed.to_be_bytes(), certificate.der()].concat())
    }

    /// Whether an endpoint may join, provided that it shows a proof where one is needed.
    pub fn may_join(&self, endpoint: SocketAddr, is_listed: bool) -> bool {
        let Membership { discover, allow, .. } = &self.membership;
        let is_allowed = if allow.is_empty() {
            *discover && self.membership.needs_proof()
        } else {
            self.allowed.contains(endpoint.ip())
        };
        (is_listed || is_allowed || self.seeds.contains(&endpoint))
            && check_endpoint(self.local, endpoint).is_ok()
    }
}
