//! The errors of a peer, with the messages and codes that `peer show` prints.

use std::net::{IpAddr, SocketAddr};

use crate::rail::Fault;
use crate::wire::{CertificateFault, Credentials, Goodbye, Refusal, Reply};

/// Why a peer cannot be reached, or was refused.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum PeerError {
    #[error("{0}{advice}", advice = advice(.0))]
    Fabric(Fault),
    #[error("the program that answers at this endpoint is not ibtun; check the endpoint's port")]
    Foreign,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "this link refused the peer because it is not listed; \
         run `ibtun neigh add` or set `allow` here"
    )]
    Unlisted,
    #[error(
        "this link refused the peer because they have no protocol version in common; \
         upgrade the older ibtun"
    )]
    Version,
    #[error(
        "this link refused the peer because it is in network {0}; \
         give both links the same `network-id`"
    )]
    NetworkId(u32),
    #[error(
        "the peer did not prove a key that this link accepts, or has a key while this link has \
         none; compare `key-file` on both links"
    )]
    Key,
    #[error(
        "this link refused the peer because it is in the other mode; \
         give both links the same `mode`"
    )]
    Mode,
    #[error(
        "this link refused the peer because it proves no key to encrypt with, and this link has \
         `encrypt on`; put a secret on the first line of the peer's `key-file`"
    )]
    Encryption,
    #[error("this link refused the peer, whose certificate {0}; on that host, {advice}", advice = .0.advice())]
    Certificate(CertificateFault),
    #[error(
        "the peer's certificate does not name the address {0}, so no packet for that address is sent \
         to the peer; issue a certificate that names it, or route it through the peer"
    )]
    Uncertified(IpAddr),
    #[error(
        "this link refused the peer because a queue has all the connections that `receive own` \
         has buffers for; raise `rxring` here"
    )]
    NoRoom,
    #[error("the peer has the address {0}, and so does {1}; remove the address from one of them")]
    Duplicate(IpAddr, SocketAddr),
    #[error(
        "the connection made no progress for `peer-timeout` seconds; \
         check that the peer is running and reachable"
    )]
    Stalled,
    #[error("this link lost its carrier before the peer had answered")]
    Abandoned,
}

fn advice(fault: &Fault) -> &'static str {
    match fault {
        Fault::Unreachable => "; check that its underlay address answers ping",
        Fault::NoListener => "; check the peer's link, `port` and `fabric`",
        _ => "",
    }
}

impl From<Fault> for PeerError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Goodbye(Goodbye::Refused(refusal)) => Self::Refused(refusal),
            Fault::Stalled => Self::Stalled,
            other => Self::Fabric(other),
        }
    }
}

impl PeerError {
    /// The error to show when this link has ended a handshake for this reason.
    pub(crate) fn from_own_goodbye(goodbye: Goodbye) -> Self {
        match goodbye {
            Goodbye::Refused(Refusal::Key) => Self::Key,
            Goodbye::Refused(Refusal::Encryption) => Self::Encryption,
            Goodbye::Refused(Refusal::Certificate(fault)) => Self::Certificate(fault),
            other => Fault::Goodbye(other).into(),
        }
    }

    /// The error in the bytes with which a peer has rejected a request from a link with these
    /// credentials.
    pub(crate) fn from_rejection(reply: &[u8], own: &Credentials) -> Self {
        // A connection manager rejects with no reason for a program that has just exited.
        if reply.iter().all(|&byte| byte == 0) {
            return Fault::Closed.into();
        }
        let needs_certificate = own.certificate().is_some() && own.keys().is_empty();
        match Reply::parse(reply) {
            // A peer that cannot answer TLS at all does not know which proof it lacks.
            Ok(Reply(Err(Refusal::Key))) if needs_certificate => {
                Self::Certificate(CertificateFault::Missing)
            }
            Ok(Reply(Err(refusal))) => Self::Refused(refusal),
            _ => Self::Foreign,
        }
    }

    /// Whether the error means that nothing has come back from the peer's host.
    pub(crate) fn is_silence(&self) -> bool {
        matches!(
            self,
            Self::Stalled | Self::Fabric(Fault::Timeout | Fault::Send(_) | Fault::Unreachable)
        )
    }

    /// Whether another path to the peer may work, after this error has ended an attempt or a ring.
    pub(crate) fn is_of_path(&self, is_attempt: bool) -> bool {
        match self {
            Self::Fabric(Fault::Closed) => is_attempt,
            Self::Fabric(
                Fault::NoListener
                | Fault::Rejected(_)
                | Fault::System(..)
                | Fault::Goodbye(Goodbye::Identity),
            )
            | Self::Refused(Refusal::Unlisted | Refusal::Down | Refusal::Busy)
            | Self::Foreign => true,
            other => other.is_silence(),
        }
    }

    /// The error's code in JSON output.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Fabric(Fault::Unreachable) => "unreachable",
            Self::Fabric(Fault::NoListener) => "no_listener",
            Self::Fabric(Fault::Timeout) => "timeout",
            Self::Fabric(Fault::Closed | Fault::Goodbye(Goodbye::Done | Goodbye::Unknown(_))) => {
                "closed"
            }
            Self::Fabric(Fault::Send(_)) => "send_failed",
            Self::Fabric(Fault::Goodbye(Goodbye::Protocol)) => "protocol",
            Self::Refused(Refusal::Mode) | Self::Mode => "mode",
            Self::Refused(Refusal::Encryption) | Self::Encryption => "encrypt",
            Self::Refused(Refusal::Certificate(fault)) | Self::Certificate(fault) => fault.code(),
            Self::Uncertified(_) => "certificate",
            Self::Fabric(Fault::Goodbye(Goodbye::Refused(refusal))) => {
                Self::Refused(*refusal).code()
            }
            Self::Fabric(Fault::Goodbye(Goodbye::Forged)) => "forged",
            Self::Fabric(Fault::Goodbye(Goodbye::Identity)) => "identity",
            Self::Fabric(Fault::Limit) | Self::NoRoom => "limit",
            Self::Fabric(Fault::System(..)) => "system",
            Self::Fabric(Fault::Rejected(_)) | Self::Refused(Refusal::Unknown(_)) => "rejected",
            Self::Foreign => "foreign",
            Self::Refused(Refusal::Unlisted) | Self::Unlisted => "unlisted",
            Self::Refused(Refusal::Version) | Self::Version => "version",
            Self::Refused(Refusal::NetworkId(_)) | Self::NetworkId(_) => "network_id",
            Self::Refused(Refusal::Key)
            | Self::Key
            | Self::Fabric(Fault::Goodbye(Goodbye::Handshake)) => "key",
            Self::Refused(Refusal::Down) => "down",
            Self::Refused(Refusal::Busy) => "busy",
            Self::Duplicate(..) => "duplicate",
            Self::Stalled | Self::Fabric(Fault::Stalled) => "stalled",
            Self::Abandoned => "abandoned",
        }
    }
}
