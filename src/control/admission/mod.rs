//! Admission: who may join the link, and which keys are accepted.

mod handshake;
mod nonces;

use std::net::SocketAddr;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

use crate::control::neighbour::check_endpoint;
use crate::packet::PrefixSet;
use crate::wire::{Encryption, Key, Keys};

pub use handshake::{CheckedRequest, read_rejection};
pub use nonces::Nonces;

/// The settings that decide who may join.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// Whether neighbours are discovered without being listed.
    pub discover: bool,
    /// The endpoints that are asked for their members. They count as listed.
    pub seeds: Vec<SocketAddr>,
    /// Underlay addresses that may join without being listed.
    pub allow: Vec<IpNet>,
    /// The keys of which a peer must prove one. The first is the one that this link proves.
    pub keys: Keys,
    /// Whether connections may or must be encrypted.
    pub encryption: Encryption,
}

impl Membership {
    /// The key that this link proves.
    pub(crate) fn own_key(&self) -> Option<&Key> {
        self.keys.first()?.as_ref()
    }

    /// The keys that a peer may prove. `None` stands for a peer without a key.
    pub(crate) fn accepted(&self) -> &[Option<Key>] {
        if self.keys.is_empty() { &[None] } else { &self.keys }
    }

    fn needs_key(&self) -> bool {
        !self.accepted().contains(&None)
    }
}

/// Identifies one unbroken period in which a key, or the lack of one, is accepted. A key that is
/// revoked and then restored gets a new id, so the connections that it admitted earlier are still
/// closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyId(u64);

/// What a peer may prove: one of the link's keys, or `None` if no key is needed.
#[derive(Clone, Copy)]
pub struct Credential {
    pub id: KeyId,
    pub key: Option<Key>,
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
    /// Whether the link's own key or its encryption setting has changed.
    pub own_key_changed: bool,
    /// Whether everything that discovery has learned must be forgotten.
    pub invalidates_members: bool,
}

pub struct Admission {
    local: SocketAddr,
    membership: Membership,
    seeds: FxHashSet<SocketAddr>,
    allowed: PrefixSet,
    credentials: Vec<Credential>,
    last_key_id: u64,
    nonces: Nonces,
}

impl Admission {
    pub fn new(local: SocketAddr, nonces: Nonces) -> Self {
        Self {
            local,
            membership: Membership::default(),
            seeds: FxHashSet::default(),
            allowed: PrefixSet::default(),
            credentials: vec![Credential { id: KeyId(0), key: None }],
            last_key_id: 0,
            nonces,
        }
    }

    pub fn set_local(&mut self, local: SocketAddr) {
        self.local = local;
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    /// Applies new settings to every check from now on. Returns `None` if nothing has changed.
    pub fn set_membership(&mut self, new: Membership) -> Option<MembershipChange> {
        let old = &self.membership;
        if *old == new {
            return None;
        }
        let shares_a_key = old.accepted().iter().any(|key| new.accepted().contains(key));
        let difference = MembershipChange {
            own_key_changed: old.own_key() != new.own_key() || old.encryption != new.encryption,
            invalidates_members: !new.discover || !shares_a_key,
        };
        if old.seeds != new.seeds {
            self.seeds = new.seeds.iter().copied().collect();
        }
        if old.allow != new.allow {
            self.allowed = new.allow.iter().copied().collect();
        }
        self.credentials = new.accepted().iter().map(|&key| self.credential_for(key)).collect();
        self.membership = new;
        Some(difference)
    }

    fn credential_for(&mut self, key: Option<Key>) -> Credential {
        if let Some(&known) = self.credentials.iter().find(|known| known.key == key) {
            return known;
        }
        self.last_key_id += 1;
        Credential { id: KeyId(self.last_key_id), key }
    }

    /// Whether a key has been accepted without interruption since it was proved.
    pub fn still_accepts(&self, id: KeyId) -> bool {
        self.credentials.iter().any(|credential| credential.id == id)
    }

    /// Whether an endpoint may join, provided that it proves a key where one is needed.
    pub fn may_join(&self, endpoint: SocketAddr, is_listed: bool) -> bool {
        let Membership { discover, allow, .. } = &self.membership;
        let is_allowed = if allow.is_empty() {
            *discover && self.membership.needs_key()
        } else {
            self.allowed.contains(endpoint.ip())
        };
        (is_listed || is_allowed || self.seeds.contains(&endpoint))
            && check_endpoint(self.local, endpoint).is_ok()
    }
}
