//! The checks of a connection request, of a completed handshake, and of a discovery datagram.

use std::time::SystemTime;

use super::{Admission, EncryptionPolicy, RemoteLink, SettingsRevision};
use crate::control::context::Config;
use crate::control::peer::Peer;
use crate::wire::{Datagram, Greeted, Hello, Key, Proof, Refusal};

/// What the handshake of an open connection has established.
#[derive(Clone)]
pub struct Session {
    /// What the other end has proved.
    pub proof: Proof,
    pub is_encrypted: bool,
    /// The settings under which the handshake began.
    pub revision: SettingsRevision,
}

impl Session {
    pub fn new(greeted: &Greeted, revision: SettingsRevision) -> Self {
        Self { proof: greeted.proof.clone(), is_encrypted: greeted.is_encrypted, revision }
    }
}

/// What a datagram's signature shows about its sender.
#[derive(Clone, Copy)]
pub enum Signer {
    /// The sender is a member. Replies are signed with this key.
    Member(Option<Key>),
    /// The sender may have a certificate, but the datagram does not prove it. If a peer at its
    /// endpoint has given this link a key, replies are signed with that key.
    Unverified(Option<Key>),
}

impl Admission {
    /// Checks what can be known of a connection before its handshake.
    pub fn check_hello(
        &self,
        config: &Config,
        caller: RemoteLink,
        hello: &Hello,
    ) -> Result<(), Refusal> {
        // This comes first, so that a stranger learns nothing else about the link.
        if !self.may_join(caller.known_as, caller.is_listed) {
            return Err(Refusal::Unlisted);
        }
        if !hello.offers_our_version() {
            return Err(Refusal::Version);
        }
        if hello.network_id != config.network_id {
            return Err(Refusal::NetworkId(config.network_id));
        }
        if hello.mode != config.mode {
            return Err(Refusal::Mode);
        }
        if hello.uses_tls {
            return if self.credentials().can_answer_tls() { Ok(()) } else { Err(Refusal::Key) };
        }
        let plain = Session { proof: Proof::None, is_encrypted: false, revision: self.revision };
        self.check_session(&plain, SystemTime::UNIX_EPOCH)
    }

    /// Checks a connection against the present settings. For a certificate this verifies signatures.
    pub fn check_session(&self, session: &Session, now: SystemTime) -> Result<(), Refusal> {
        self.credentials().check(&session.proof, now)?;
        let key = match session.proof {
            Proof::None => Some(None),
            Proof::Key(key) => Some(Some(key)),
            Proof::Certificate(_) => None,
        };
        if self.keys.iter().any(|it| Some(it.key) == key && it.since > session.revision) {
            return Err(Refusal::Key);
        }
        if self.membership.encryption == EncryptionPolicy::Required && !session.is_encrypted {
            return Err(Refusal::Encryption);
        }
        Ok(())
    }

    /// Checks a handshake that has just succeeded, if the settings have changed since it began.
    pub fn check_new_session(&self, session: &Session, now: SystemTime) -> Result<(), Refusal> {
        if session.revision == self.revision { Ok(()) } else { self.check_session(session, now) }
    }

    /// Checks a datagram, which was parsed from `bytes`. `peer` is the peer at the sender's endpoint.
    pub fn check_datagram(
        &self,
        config: &Config,
        caller: RemoteLink,
        peer: Option<&Peer>,
        datagram: &Datagram,
        bytes: &[u8],
    ) -> Result<Signer, Refusal> {
        if !self.may_join(caller.known_as, caller.is_listed) {
            return Err(Refusal::Unlisted);
        }
        if datagram.network_id != config.network_id {
            return Err(Refusal::NetworkId(config.network_id));
        }
        if !Datagram::is_of_this_protocol(bytes) {
            return Err(Refusal::Version);
        }
        let is_signed =
            |key: Option<Key>| Datagram::is_signed(bytes, caller.endpoint, key.as_ref());
        if let Some(shared) = self.keys.iter().find(|it| is_signed(it.discovery_key)) {
            return Ok(Signer::Member(shared.discovery_key));
        }
        if !self.credentials().has_authority() {
            return Err(Refusal::Key);
        }
        let reply_key = peer.and_then(Peer::discovery_key);
        match peer.and_then(Peer::certificate) {
            Some(theirs) if is_signed(Some(self.discovery_key_for(theirs))) => {
                Ok(Signer::Member(reply_key))
            }
            _ => Ok(Signer::Unverified(reply_key)),
        }
    }
}
