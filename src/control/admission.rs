//! Who may join, and authentication: how each end of a handshake or a datagram proves its key.

use std::net::SocketAddr;
use std::time::Instant;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

use super::config::Config;
use super::neighbour::check_endpoint;
use super::nonces::Nonces;
use super::peer_error::PeerError;
use crate::packet::PrefixSet;
use crate::wire::{Datagram, Encryption, Hello, Key, Keys, Nonce, Refusal, Reply, Welcome};

/// The settings that say who belongs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// Whether neighbours are found without being listed.
    pub discover: bool,
    /// Whom to ask. They count as listed.
    pub seeds: Vec<SocketAddr>,
    /// Underlay addresses that may join without being listed.
    pub allow: Vec<IpNet>,
    /// What a peer must prove.
    pub keys: Keys,
    /// Whether it may or must encrypt.
    pub encryption: Encryption,
}

impl Membership {
    /// The key that this link proves.
    pub(super) fn own_key(&self) -> Option<&Key> {
        self.keys.first()?.as_ref()
    }

    pub(super) fn accepted(&self) -> &[Option<Key>] {
        if self.keys.is_empty() { &[None] } else { &self.keys }
    }

    fn needs_key(&self) -> bool {
        !self.accepted().contains(&None)
    }
}

/// One unbroken period in which a key, or the lack of one, is accepted. A key that is taken away
/// and given back has a new id, so that what it let in before stays void.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyId(u64);

/// What a peer may prove: one of the link's keys, or `None` if it may do without.
#[derive(Clone, Copy)]
pub struct Credential {
    pub id: KeyId,
    pub key: Option<Key>,
}

/// A request that has passed every check.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// Where it comes from.
    pub endpoint: SocketAddr,
    pub hello: Hello,
    /// As it was received.
    pub bytes: &'a [u8],
    pub credential: Credential,
    /// Whether both ends would encrypt. Its greeting then must.
    pub is_encrypted: bool,
}

/// Who has sent a request or a datagram.
#[derive(Clone, Copy)]
pub struct Caller {
    /// Where it comes from.
    pub endpoint: SocketAddr,
    /// The endpoint by which we know its link, and whether a permanent neighbour names that.
    pub known_as: SocketAddr,
    pub is_listed: bool,
}

/// How a new membership differs from the one before.
#[derive(Clone, Copy)]
pub struct Difference {
    /// Whether the key or the encryption that it offers has changed.
    pub own_key_changed: bool,
    /// Whether nothing that discovery has learnt can be trusted any more.
    pub voids_members: bool,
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

    /// Takes new settings, which hold for every check from now on. `None` if they are not new.
    pub fn set_membership(&mut self, new: Membership) -> Option<Difference> {
        let old = &self.membership;
        if *old == new {
            return None;
        }
        let shares_a_key = old.accepted().iter().any(|key| new.accepted().contains(key));
        let difference = Difference {
            own_key_changed: old.own_key() != new.own_key() || old.encryption != new.encryption,
            voids_members: !new.discover || !shares_a_key,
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

    /// Whether a key has been accepted ever since it was proved.
    pub fn still_accepts(&self, id: KeyId) -> bool {
        self.credentials.iter().any(|credential| credential.id == id)
    }

    /// Whether an endpoint is let in, if it proves what there is to prove. It is listed if a
    /// permanent neighbour names it.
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

    /// A nonce for a question of ours.
    pub fn issue_nonce(&mut self, now: Instant) -> Nonce {
        self.nonces.issue(now)
    }

    /// Whether an answer repeats the nonce of a recent question of ours.
    pub fn is_fresh(&self, nonce: Nonce, now: Instant) -> bool {
        self.nonces.is_fresh(nonce, now)
    }

    /// Our request from the first of `ends` to the second, with a proof if it has challenged us.
    pub fn hello(
        &mut self,
        config: &Config,
        ends: [SocketAddr; 2],
        queue: u16,
        challenge: Option<Nonce>,
        now: Instant,
    ) -> Hello {
        let mut hello = Hello::new(self.local.port(), config.network_id, config.mtu, queue)
            .in_mode(config.mode)
            .with_encryption(self.membership.encryption);
        let Some(key) = self.membership.own_key() else { return hello };
        hello.proof.salt = self.nonces.issue(now).check.max(1);
        match challenge {
            Some(nonce) => hello.signed(key, ends, nonce),
            None => hello,
        }
    }

    /// Checks the reply with which a peer has accepted our request, and returns the key that it
    /// proves.
    pub fn check_welcome(
        &self,
        hello: &Hello,
        reply: &[u8],
    ) -> Result<(Welcome, Option<Key>), PeerError> {
        let welcome = Reply::parse(reply).map_err(|_| PeerError::Foreign)?.0?;
        let key =
            self.membership.keys.iter().flatten().copied().find(|key| welcome.proves(key, hello));
        if key.is_some() || self.membership.own_key().is_none() {
            Ok((welcome, key))
        } else {
            Err(PeerError::Key)
        }
    }

    /// Checks a request that has come to our endpoint `at`.
    pub fn check_hello<'a>(
        &mut self,
        config: &Config,
        Caller { endpoint, known_as, is_listed }: Caller,
        at: SocketAddr,
        hello: Hello,
        bytes: &'a [u8],
        now: Instant,
    ) -> Result<Request<'a>, Refusal> {
        // This comes first, so that a stranger learns nothing else about the link.
        if !self.may_join(known_as, is_listed) {
            return Err(Refusal::Unlisted);
        }
        if !hello.offers_our_version() {
            return Err(Refusal::Version);
        }
        if hello.network_id != config.network_id {
            return Err(Refusal::NetworkId(config.network_id));
        }
        if hello.additions.mode != config.mode {
            return Err(Refusal::Mode);
        }
        let credential = self.check_proof([endpoint, at], &hello, now)?;
        let both = [self.membership.encryption, hello.additions.encryption];
        let is_encrypted = credential.key.is_some() && !both.contains(&Encryption::Off);
        if !is_encrypted && both.contains(&Encryption::On) {
            return Err(Refusal::Encryption);
        }
        Ok(Request { endpoint, hello, bytes, credential, is_encrypted })
    }

    fn check_proof(
        &mut self,
        ends: [SocketAddr; 2],
        hello: &Hello,
        now: Instant,
    ) -> Result<Credential, Refusal> {
        if hello.proof.salt == 0 {
            let keyless = self.credentials.iter().find(|each| each.key.is_none());
            return keyless.copied().ok_or(Refusal::Key);
        }
        if self.membership.keys.is_empty() {
            return Err(Refusal::Key);
        }
        let stamp = hello.proof.stamp;
        if !self.nonces.is_unspent(stamp, now) {
            return Err(Refusal::Challenge(self.nonces.issue(now)));
        }
        let nonce = self.nonces.at(stamp);
        let is_proved_by = |key: Key| hello.proves(&key, ends, nonce);
        let proved = self.credentials.iter().find(|each| each.key.is_some_and(is_proved_by));
        let credential = *proved.ok_or(Refusal::Key)?;
        if self.nonces.spend(stamp, now) { Ok(credential) } else { Err(Refusal::Busy) }
    }

    /// Checks a datagram, which was parsed from `bytes`, and returns the key that signed it.
    pub fn check_datagram(
        &self,
        config: &Config,
        Caller { endpoint: from, known_as, is_listed }: Caller,
        datagram: &Datagram,
        bytes: &[u8],
    ) -> Result<Option<Key>, Refusal> {
        if !self.may_join(known_as, is_listed) {
            return Err(Refusal::Unlisted);
        }
        if datagram.network_id != config.network_id {
            return Err(Refusal::NetworkId(config.network_id));
        }
        let mut keys = self.credentials.iter().map(|credential| credential.key);
        keys.find(|key| Datagram::is_signed(bytes, from, key.as_ref())).ok_or(Refusal::Key)
    }
}

/// What the bytes mean with which a peer has rejected our request.
pub fn read_rejection(reply: &[u8]) -> PeerError {
    // A connection manager says no, with no reason, for a program that has just left.
    if reply.iter().all(|&byte| byte == 0) {
        return crate::rail::Fault::Closed.into();
    }
    match Reply::parse(reply) {
        Ok(Reply(Err(refusal))) => PeerError::Refused(refusal),
        _ => PeerError::Foreign,
    }
}
