//! Authentication: how each end of a handshake, and the sender of a datagram, proves its key.

use std::net::SocketAddr;
use std::time::Instant;

use super::{Admission, Credential, RemoteLink};
use crate::control::context::Config;
use crate::control::peer::PeerError;
use crate::wire::{Datagram, Encryption, Hello, Key, Nonce, Refusal, Reply, Welcome};

/// A request that has passed every check.
#[derive(Clone, Copy)]
pub struct CheckedRequest<'a> {
    /// Where it comes from.
    pub endpoint: SocketAddr,
    pub hello: Hello,
    /// As it was received.
    pub bytes: &'a [u8],
    pub credential: Credential,
    /// Whether both ends would encrypt. Its greeting then must.
    pub is_encrypted: bool,
}

impl Admission {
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
        RemoteLink { endpoint, known_as, is_listed }: RemoteLink,
        at: SocketAddr,
        hello: Hello,
        bytes: &'a [u8],
        now: Instant,
    ) -> Result<CheckedRequest<'a>, Refusal> {
        // This check comes first, so that an unlisted sender learns nothing else about the link.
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
        Ok(CheckedRequest { endpoint, hello, bytes, credential, is_encrypted })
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
        RemoteLink { endpoint: from, known_as, is_listed }: RemoteLink,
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
