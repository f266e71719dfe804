//! The request and the reply that open a connection.
//!
//! Both travel as the connection manager's private data, which arrives padded with zeros. A later
//! version may therefore add fields at the end, as long as zero means "absent". Nothing in them is
//! authenticated until the handshake that follows has bound them.

use super::Tag;
use super::field::take;
use crate::packet::{Malformed, Mode};

/// The only version of the protocol that this build speaks.
pub const VERSION: u8 = 3;
const MAGIC: [u8; 4] = *b"IBTN";

/// The queue that a ping names. No worker has this number, so a ping replaces no ring's connection.
pub const PING_QUEUE: u16 = u16::MAX;
/// The queue of a connection that is made only to send a probe.
pub const PROBE_QUEUE: u16 = u16::MAX - 1;

const ETHERNET: u8 = 1;
const USES_TLS: u8 = 2;
const ENCRYPTS: u8 = 4;
const ASKS_BACK: u8 = 8;

fn flag(is_set: bool, bit: u8) -> u8 {
    if is_set { bit } else { 0 }
}

/// A sender's request.
///
/// ```text
/// 0      4        5        6      8            12    16      18      19         20
/// │ IBTN │ newest │ oldest │ port │ network id │ MTU │ queue │ flags │ affinity │
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The newest version that the sender speaks.
    pub newest: u8,
    /// The oldest version that the sender speaks.
    pub oldest: u8,
    /// The port number at which the sender listens. With its source address, this is its endpoint.
    pub port: u16,
    /// The network that the sender belongs to.
    pub network_id: u32,
    /// The MTU of the sender's device.
    pub mtu: u32,
    /// Which of the sender's queues this connection serves.
    pub queue: u16,
    /// The number from which the receiver chooses its worker. It is the same on all of the sender's
    /// rails.
    pub affinity: u8,
    /// Whether the sender carries IP packets or Ethernet frames.
    pub mode: Mode,
    /// Whether the sender will begin a TLS handshake.
    pub uses_tls: bool,
    /// Whether the sender asks for encryption.
    pub encrypts: bool,
    /// Whether the receiver of this ping should make a ping in return.
    pub asks_back: bool,
}

impl Hello {
    /// A request in IP mode and without TLS, which offers the version of this build.
    pub fn new(port: u16, network_id: u32, mtu: u32, queue: u16) -> Self {
        Self {
            newest: VERSION,
            oldest: VERSION,
            port,
            network_id,
            mtu,
            queue,
            affinity: 0,
            mode: Mode::Ip,
            uses_tls: false,
            encrypts: false,
            asks_back: false,
        }
    }

    /// Whether the sender speaks the version of this build.
    pub fn offers_our_version(&self) -> bool {
        (self.oldest..=self.newest).contains(&VERSION)
    }

    /// Whether the connection carries a worker's packets, and is not a ping or a probe.
    pub fn carries_packets(&self) -> bool {
        ![PING_QUEUE, PROBE_QUEUE].contains(&self.queue)
    }

    /// Reads a request.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Malformed)?;
        let [newest, oldest] = take(&mut rest)?;
        let port = u16::from_be_bytes(take(&mut rest)?);
        let network_id = u32::from_be_bytes(take(&mut rest)?);
        let mtu = u32::from_be_bytes(take(&mut rest)?);
        let queue = u16::from_be_bytes(take(&mut rest)?);
        let [flags, affinity] = take(&mut rest)?;
        Ok(Self {
            newest,
            oldest,
            port,
            network_id,
            mtu,
            queue,
            affinity,
            mode: if flags & ETHERNET == 0 { Mode::Ip } else { Mode::Ethernet },
            uses_tls: flags & USES_TLS != 0,
            encrypts: flags & ENCRYPTS != 0,
            asks_back: flags & ASKS_BACK != 0,
        })
    }

    /// Writes a request.
    pub fn emit(&self) -> Vec<u8> {
        let flags = flag(self.mode == Mode::Ethernet, ETHERNET)
            | flag(self.uses_tls, USES_TLS)
            | flag(self.encrypts, ENCRYPTS)
            | flag(self.asks_back, ASKS_BACK);
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[self.newest, self.oldest],
            &self.port.to_be_bytes(),
            &self.network_id.to_be_bytes(),
            &self.mtu.to_be_bytes(),
            &self.queue.to_be_bytes(),
            &[flags, self.affinity],
        ];
        fields.concat()
    }
}

/// What is wrong with a certificate. Each message completes the words "the certificate".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum CertificateFault {
    #[error("is missing")]
    Missing = 16,
    #[error("is malformed")]
    Malformed,
    #[error("has expired")]
    Expired,
    #[error("is not yet valid")]
    NotYetValid,
    #[error("has been revoked")]
    Revoked,
    #[error("is from an authority that is not trusted")]
    UnknownAuthority,
    #[error("is of X.509 version 1")]
    Version1,
    #[error("is limited to client use or to server use")]
    Usage,
    #[error("has neither a DNS name nor a common name")]
    NoName,
    #[error("fails verification")]
    Invalid,
}

impl CertificateFault {
    const ALL: [Self; 10] = [
        Self::Missing,
        Self::Malformed,
        Self::Expired,
        Self::NotYetValid,
        Self::Revoked,
        Self::UnknownAuthority,
        Self::Version1,
        Self::Usage,
        Self::NoName,
        Self::Invalid,
    ];

    /// The fault's code in JSON output.
    pub fn code(self) -> &'static str {
        match self {
            Self::Expired | Self::NotYetValid => "expired",
            Self::Revoked => "revoked",
            _ => "certificate",
        }
    }

    /// What the owner of the certificate can do.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Missing => "set `tls-cert` and `tls-key`",
            Self::Expired => "renew it, or check the clocks of both hosts",
            Self::NotYetValid => "check the clocks of both hosts",
            Self::Revoked => "issue a new certificate, with a new key",
            Self::UnknownAuthority => {
                "compare `tls-ca` on both links, and put any intermediates into `tls-cert`"
            }
            Self::Usage => "issue one that allows both `clientAuth` and `serverAuth`",
            Self::Malformed | Self::Version1 | Self::NoName | Self::Invalid => {
                "issue a version 3 certificate with a name, for example with `ibtun cert issue`"
            }
        }
    }
}

/// Why one end refuses the other. The messages are those that the refused end shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Verdict 1.
    #[error("the peer does not list this endpoint; run `ibtun neigh add` or set `allow` there")]
    Unlisted,
    /// Verdict 2.
    #[error("the peer speaks no protocol version that this ibtun does; upgrade the older one")]
    Version,
    /// Verdict 3, with the receiver's network id.
    #[error("the peer is in network {0}; give both links the same `network-id`")]
    NetworkId(u32),
    /// Verdict 4.
    #[error("the peer's link is down; run `ibtun link set NAME up` there")]
    Down,
    /// Verdict 5.
    #[error("the peer cannot take another connection just now")]
    Busy,
    /// Verdict 6.
    #[error("the peer does not accept this link's key, or its lack of one; compare `key-file`")]
    Key,
    /// Verdict 8.
    #[error("the peer is in the other mode; give both links the same `mode`")]
    Mode,
    /// Verdict 9.
    #[error(
        "the peer has `encrypt on`, and this link proves no key to encrypt with; \
         put a secret on the first line of its `key-file`"
    )]
    Encryption,
    /// Verdicts 16 to 25.
    #[error("the peer refused this link, whose certificate {0}; {advice}", advice = .0.advice())]
    Certificate(CertificateFault),
    /// A verdict from a later version.
    #[error("the peer refused with code {0}, which this ibtun does not know")]
    Unknown(u8),
}

impl Refusal {
    pub(super) fn from_verdict(verdict: u8, network_id: u32) -> Self {
        match verdict {
            1 => Self::Unlisted,
            2 => Self::Version,
            3 => Self::NetworkId(network_id),
            4 => Self::Down,
            5 => Self::Busy,
            6 => Self::Key,
            8 => Self::Mode,
            9 => Self::Encryption,
            other => {
                let fault = CertificateFault::ALL.into_iter().find(|&fault| fault as u8 == other);
                fault.map_or(Self::Unknown(other), Self::Certificate)
            }
        }
    }

    pub(super) fn verdict(self) -> u8 {
        match self {
            Self::Unlisted => 1,
            Self::Version => 2,
            Self::NetworkId(_) => 3,
            Self::Down => 4,
            Self::Busy => 5,
            Self::Key => 6,
            Self::Mode => 8,
            Self::Encryption => 9,
            Self::Certificate(fault) => fault as u8,
            Self::Unknown(verdict) => verdict,
        }
    }
}

/// The terms on which a receiver lets the handshake begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The version that the connection speaks.
    pub version: u8,
    /// What each message must begin with.
    pub tag: Tag,
    /// The MTU of the receiver's device.
    pub mtu: u32,
    /// Whether the receiver asks for encryption.
    pub encrypts: bool,
}

/// A receiver's answer. Verdict 0 accepts, and the detail is then the tag.
///
/// ```text
/// 0      4         5         6       7      8        12    16
/// │ IBTN │ version │ verdict │ flags │ zero │ detail │ MTU │
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply(pub Result<Welcome, Refusal>);

impl Reply {
    /// Reads a reply. A welcome in a version that was not offered counts as a refusal.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Malformed)?;
        let [version, verdict, flags, _] = take(&mut rest)?;
        let detail = u32::from_be_bytes(take(&mut rest)?);
        let mtu = u32::from_be_bytes(take(&mut rest)?);
        Ok(Self(match verdict {
            0 if version == VERSION => {
                Ok(Welcome { version, tag: Tag(detail), mtu, encrypts: flags & ENCRYPTS != 0 })
            }
            0 => Err(Refusal::Version),
            other => Err(Refusal::from_verdict(other, detail)),
        }))
    }

    /// Writes a reply.
    pub fn emit(&self) -> Vec<u8> {
        let (head, detail, mtu) = match self.0 {
            Ok(Welcome { version, tag, mtu, encrypts }) => {
                ([version, 0, flag(encrypts, ENCRYPTS), 0], tag.0, mtu)
            }
            Err(refusal) => {
                let detail = if let Refusal::NetworkId(ours) = refusal { ours } else { 0 };
                ([VERSION, refusal.verdict(), 0, 0], detail, 0)
            }
        };
        [MAGIC, head, detail.to_be_bytes(), mtu.to_be_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_keeps_its_bytes_and_padding_is_ignored() {
        let hello = Hello {
            affinity: 7,
            mode: Mode::Ethernet,
            uses_tls: true,
            asks_back: true,
            ..Hello::new(0x0102, 3, 1500, 4)
        };
        let recorded = b"IBTN\x03\x03\x01\x02\0\0\0\x03\0\0\x05\xdc\0\x04\x0b\x07";
        assert_eq!(hello.emit(), recorded);
        assert_eq!(Hello::parse(&[&recorded[..], &[0; 36]].concat()), Ok(hello));
        assert_eq!(Hello::parse(&recorded[..19]), Err(Malformed));
    }

    #[test]
    fn a_reply_keeps_its_bytes_and_every_refusal_survives() {
        let welcome = Reply(Ok(Welcome { version: 3, tag: Tag(9), mtu: 1500, encrypts: true }));
        assert_eq!(welcome.emit(), b"IBTN\x03\0\x04\0\0\0\0\x09\0\0\x05\xdc");
        assert_eq!(Reply::parse(&welcome.emit()), Ok(welcome));
        for verdict in 1..=u8::MAX {
            let refusal = Refusal::from_verdict(verdict, 5);
            assert_eq!(refusal.verdict(), verdict);
            assert_eq!(Reply::parse(&Reply(Err(refusal)).emit()), Ok(Reply(Err(refusal))));
        }
        assert_eq!(Refusal::Certificate(CertificateFault::Revoked).verdict(), 20);
    }

    #[test]
    fn the_request_and_the_welcome_of_protocol_2_are_refused_for_their_version() {
        let request = [&b"IBTN\x02\x01\x12\x93\0\0\0\0\0\0\xff\xf0\0\0"[..], &[0; 32]].concat();
        assert!(!Hello::parse(&request).unwrap().offers_our_version());
        let welcome = [&b"IBTN\x02\0\0\0\0\0\0\x01\0\0\xff\xf0"[..], &[0; 16]].concat();
        assert_eq!(Reply::parse(&welcome), Ok(Reply(Err(Refusal::Version))));
    }
}
