//! The request and the reply that open a connection.
//!
//! Both travel as connection private data, which arrives padded with zeros. A later version may
//! therefore add fields at the end, as long as zero means "absent", and this one ignores them.

use std::net::SocketAddr;

use super::field::{endpoint_bytes, take};
use super::{Encryption, Key, Mac, Nonce, Tag};
use crate::packet::{Malformed, Mode};

/// The only version of the protocol that this build speaks.
pub const VERSION: u8 = 2;
/// What a refusal has in its version field. No version has been agreed, and readers ignore it.
const REFUSAL_VERSION: u8 = 1;
const MAGIC: [u8; 4] = *b"IBTN";

/// A sender's request.
///
/// ```text
/// 0      4        5        6      8            12    16      18     26      34    50      51     54
/// │ IBTN │ newest │ oldest │ port │ network id │ MTU │ queue │ salt │ stamp │ MAC │ flags │ rails │
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The newest version that the sender speaks.
    pub newest: u8,
    /// The oldest.
    pub oldest: u8,
    /// Where the sender listens. With its source address, this is its identity.
    pub port: u16,
    /// The network that it belongs to.
    pub network_id: u32,
    /// Its device's MTU.
    pub mtu: u32,
    /// Which of its queues this connection serves.
    pub queue: u16,
    /// All zeros from a sender that has no key.
    pub proof: Proof,
    /// The optional fields after the MAC.
    pub additions: Additions,
}

/// The end of a request. The MAC does not cover it, but a greeting's proof does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Additions {
    /// Flag 1.
    pub rails: Option<RailNews>,
    /// Flag 2 is for Ethernet.
    pub mode: Mode,
    /// Flag 4: the receiver of this ping is to make one in return.
    pub asks_back: bool,
    /// Flag 8 is for `prefer`, and both that and 16 for `on`.
    pub encryption: Encryption,
}

impl Additions {
    fn parse([flags, affinity, high, low]: [u8; 4]) -> Self {
        let news = RailNews { affinity, up: u16::from_be_bytes([high, low]) };
        let mode = if flags & 2 == 0 { Mode::Ip } else { Mode::Ethernet };
        let encryption = match flags & (8 | 16) {
            0 => Encryption::Off,
            8 => Encryption::Prefer,
            _ => Encryption::On,
        };
        Self {
            rails: (flags & 1 != 0).then_some(news),
            mode,
            asks_back: flags & 4 != 0,
            encryption,
        }
    }

    fn emit(self) -> Vec<u8> {
        let flags = u8::from(self.rails.is_some())
            | u8::from(self.mode == Mode::Ethernet) << 1
            | u8::from(self.asks_back) << 2
            | u8::from(self.encryption != Encryption::Off) << 3
            | u8::from(self.encryption == Encryption::On) << 4;
        let RailNews { affinity, up } = self.rails.unwrap_or_default();
        let [high, low] = up.to_be_bytes();
        if flags == 0 { Vec::new() } else { vec![flags, affinity, high, low] }
    }
}

/// The queue that a ping names. No worker has this number, so it replaces no ring's connection.
pub const PING_QUEUE: u16 = u16::MAX;
/// The same for a connection that is made only to send a probe.
pub const PROBE_QUEUE: u16 = u16::MAX - 1;

/// What a request says about the rails of its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailNews {
    /// The same on all of them, for the receiver to choose its worker by.
    pub affinity: u8,
    /// A bit for the place of each that has carrier.
    pub up: u16,
}

/// What a sender that has a key adds to its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// Not zero, and new each time, so that a recorded welcome is of no use.
    pub salt: u64,
    /// That of the receiver's nonce. Zero asks for one.
    pub stamp: u64,
    /// See [`Hello::signed`].
    pub mac: Mac,
}

impl Hello {
    /// A request that offers the version of this build.
    pub fn new(port: u16, network_id: u32, mtu: u32, queue: u16) -> Self {
        let proof = Proof::default();
        Self {
            newest: VERSION,
            oldest: VERSION,
            port,
            network_id,
            mtu,
            queue,
            proof,
            additions: Additions::default(),
        }
    }

    /// The same from a link in this mode.
    #[must_use]
    pub fn in_mode(self, mode: Mode) -> Self {
        Self { additions: Additions { mode, ..self.additions }, ..self }
    }

    /// The same from a link with this setting.
    #[must_use]
    pub fn with_encryption(self, encryption: Encryption) -> Self {
        Self { additions: Additions { encryption, ..self.additions }, ..self }
    }

    /// Whether its sender has a key, and has not been told what to prove with it.
    pub fn awaits_challenge(&self) -> bool {
        self.proof.salt != 0 && self.proof.stamp == 0
    }

    /// Its MAC is over itself, with zeros for the MAC, the two endpoints and the receiver's nonce.
    fn covered(mut self, ends: [SocketAddr; 2], nonce: Nonce) -> Vec<u8> {
        self.proof.mac = Mac::default();
        self.additions = Additions::default();
        let [from, to] = ends.map(endpoint_bytes);
        [self.emit(), from, to, nonce.emit().into()].concat()
    }

    /// The request as an answer to `nonce`, from the first of `ends` to the second.
    #[must_use]
    pub fn signed(mut self, key: &Key, ends: [SocketAddr; 2], nonce: Nonce) -> Self {
        self.proof.stamp = nonce.stamp;
        self.proof.mac = key.sign(&[&self.covered(ends, nonce)]);
        self
    }

    /// Whether it was so signed.
    pub fn proves(&self, key: &Key, ends: [SocketAddr; 2], nonce: Nonce) -> bool {
        key.verifies(&[&self.covered(ends, nonce)], &self.proof.mac)
    }

    /// Whether the sender speaks the version of this build.
    pub fn offers_our_version(&self) -> bool {
        (self.oldest..=self.newest).contains(&VERSION)
    }

    /// Reads a request.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Malformed)?;
        let [newest, oldest] = take(&mut rest)?;
        Ok(Self {
            newest,
            oldest,
            port: u16::from_be_bytes(take(&mut rest)?),
            network_id: u32::from_be_bytes(take(&mut rest)?),
            mtu: u32::from_be_bytes(take(&mut rest)?),
            queue: u16::from_be_bytes(take(&mut rest)?),
            proof: Proof {
                salt: u64::from_be_bytes(take(&mut rest)?),
                stamp: u64::from_be_bytes(take(&mut rest)?),
                mac: take(&mut rest)?,
            },
            additions: take(&mut rest).map(Additions::parse).unwrap_or_default(),
        })
    }

    /// Writes a request.
    pub fn emit(&self) -> Vec<u8> {
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[self.newest, self.oldest],
            &self.port.to_be_bytes(),
            &self.network_id.to_be_bytes(),
            &self.mtu.to_be_bytes(),
            &self.queue.to_be_bytes(),
            &self.proof.salt.to_be_bytes(),
            &self.proof.stamp.to_be_bytes(),
            &self.proof.mac,
            &self.additions.emit(),
        ];
        fields.concat()
    }
}

/// Why a receiver says no.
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
    /// Verdict 7: ask again, with a proof for this nonce.
    #[error("the peer did not take the answer to its challenge in time")]
    Challenge(Nonce),
    /// Verdict 8.
    #[error("the peer is in the other mode; give both links the same `mode`")]
    Mode,
    /// Verdict 9.
    #[error(
        "one link has `encrypt on`, and the other does not encrypt; both need `encrypt` and a key"
    )]
    Encryption,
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
            other => Self::Unknown(other),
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
            Self::Challenge(_) => 7,
            Self::Mode => 8,
            Self::Encryption => 9,
            Self::Unknown(verdict) => verdict,
        }
    }
}

/// The terms on which a receiver says yes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The version that the connection speaks.
    pub version: u8,
    /// What each message must begin with.
    pub tag: Tag,
    /// The MTU of the receiver's device.
    pub mtu: u32,
    /// Zeros, or the MAC of this reply, with those zeros, and of the request.
    pub mac: Mac,
}

impl Welcome {
    fn covered(self, hello: &Hello) -> Vec<u8> {
        let hello = Hello { additions: Additions::default(), ..*hello };
        [Reply(Ok(Self { mac: Mac::default(), ..self })).emit(), hello.emit()].concat()
    }

    /// The welcome as an answer to `hello`, by a receiver that has its key.
    #[must_use]
    pub fn signed(self, key: &Key, hello: &Hello) -> Self {
        Self { mac: key.sign(&[b"welcome", &self.covered(hello)]), ..self }
    }

    /// Whether it was so signed.
    pub fn proves(&self, key: &Key, hello: &Hello) -> bool {
        key.verifies(&[b"welcome", &self.covered(hello)], &self.mac)
    }
}

/// A receiver's answer. Verdict 0 accepts, and the detail is then the tag.
///
/// ```text
/// 0       4         5         6      8        12    16             32
/// │ IBTN  │ version │ verdict │ zero │ detail │ MTU │ MAC or nonce │
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply(pub Result<Welcome, Refusal>);

impl Reply {
    /// Reads a reply. A welcome in a version that was not offered counts as a refusal.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Malformed)?;
        let [version, verdict, _, _] = take(&mut rest)?;
        let detail = u32::from_be_bytes(take(&mut rest)?);
        let mtu = u32::from_be_bytes(take(&mut rest)?);
        Ok(Self(match verdict {
            0 if version == VERSION => {
                Ok(Welcome { version, tag: Tag(detail), mtu, mac: take(&mut rest)? })
            }
            0 => Err(Refusal::Version),
            7 => Err(Refusal::Challenge(Nonce::take(&mut rest)?)),
            other => Err(Refusal::from_verdict(other, detail)),
        }))
    }

    /// Writes a reply.
    pub fn emit(&self) -> Vec<u8> {
        let fields = match self.0 {
            Ok(Welcome { version, tag, mtu, mac }) => {
                ReplyFields { version, verdict: 0, detail: tag.0, mtu, mac_or_nonce: mac }
            }
            Err(refusal) => ReplyFields::refusing(refusal),
        };
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[fields.version, fields.verdict, 0, 0],
            &fields.detail.to_be_bytes(),
            &fields.mtu.to_be_bytes(),
            &fields.mac_or_nonce,
        ];
        fields.concat()
    }
}

/// What a welcome and a refusal both come down to.
#[derive(Default)]
struct ReplyFields {
    version: u8,
    verdict: u8,
    detail: u32,
    mtu: u32,
    mac_or_nonce: [u8; 16],
}

impl ReplyFields {
    fn refusing(refusal: Refusal) -> Self {
        let plain =
            Self { version: REFUSAL_VERSION, verdict: refusal.verdict(), ..Self::default() };
        match refusal {
            Refusal::NetworkId(ours) => Self { detail: ours, ..plain },
            Refusal::Challenge(nonce) => Self { mac_or_nonce: nonce.emit(), ..plain },
            _ => plain,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELLO: &[u8] = b"IBTN\x02\x02\x12\x93\0\0\0\x07\0\0\xff\xf0\0\x02\
        \0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

    #[test]
    fn requests_keep_their_bytes() {
        let hello = Hello::new(4755, 7, 65520, 2);
        assert_eq!(hello.emit(), HELLO);
        assert_eq!(Hello::parse(HELLO), Ok(hello));
    }

    #[test]
    fn additions_keep_their_bytes_and_do_not_change_the_proofs() {
        let (key, nonce, ends) =
            (Key::new(b"a"), Nonce::default(), [([192, 0, 2, 1], 1).into(); 2]);
        let old = Hello::parse(HELLO).unwrap();
        let rails = Some(RailNews { affinity: 7, up: 258 });
        let new = Hello {
            additions: Additions {
                rails,
                mode: Mode::Ethernet,
                asks_back: true,
                encryption: Encryption::Off,
            },
            ..old
        };
        assert_eq!(new.emit(), [HELLO, b"\x07\x07\x01\x02"].concat());
        assert_eq!(Hello::parse(&new.emit()), Ok(new));
        assert_eq!(Hello::parse(&[HELLO, &[0; 6]].concat()), Ok(old));
        assert_eq!(new.signed(&key, ends, nonce).proof, old.signed(&key, ends, nonce).proof);
        let welcome = Welcome { version: 2, tag: Tag(3), mtu: 1500, mac: [0; 16] };
        assert_eq!(welcome.signed(&key, &new), welcome.signed(&key, &old));
    }

    #[test]
    fn replies_keep_their_bytes() {
        let welcome = Welcome { version: 2, tag: Tag(0x0102_0304), mtu: 1500, mac: [0; 16] };
        for (verdict, bytes) in [
            (Ok(welcome), b"IBTN\x02\0\0\0\x01\x02\x03\x04\0\0\x05\xdc"),
            (Err(Refusal::Unlisted), b"IBTN\x01\x01\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Version), b"IBTN\x01\x02\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::NetworkId(9)), b"IBTN\x01\x03\0\0\0\0\0\x09\0\0\0\0"),
            (Err(Refusal::Down), b"IBTN\x01\x04\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Busy), b"IBTN\x01\x05\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Key), b"IBTN\x01\x06\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Challenge(Nonce::default())), b"IBTN\x01\x07\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Encryption), b"IBTN\x01\x09\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Mode), b"IBTN\x01\x08\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Unknown(77)), b"IBTN\x01\x4d\0\0\0\0\0\0\0\0\0\0"),
        ] {
            let bytes = [*bytes, [0; 16]].concat();
            assert_eq!(Reply(verdict).emit(), bytes);
            assert_eq!(Reply::parse(&bytes), Ok(Reply(verdict)));
        }
    }

    #[test]
    fn proofs_keep_their_values_and_hold_for_one_key_nonce_and_pair_of_endpoints() {
        let (key, nonce) = (Key::new(b"secret"), Nonce { stamp: 5, check: 6 });
        let [from, to] = [1, 2].map(|n| SocketAddr::from(([192, 0, 2, n], 4755)));
        // A MAC covers the version fields whatever they hold. The values below were recorded with 1.
        let proof = Proof { salt: 4, ..Proof::default() };
        let hello = Hello { newest: 1, oldest: 1, proof, ..Hello::parse(HELLO).unwrap() };
        let hello = hello.signed(&key, [from, to], nonce);
        let welcome =
            Welcome { version: 1, tag: Tag(3), mtu: 1500, mac: [0; 16] }.signed(&key, &hello);
        assert_eq!(
            [hello.proof.mac, welcome.mac].map(u128::from_be_bytes),
            [0x37c9_0f91_5959_d693_8c21_971b_655a_c64a, 0xaadf_5bf6_11df_0bda_d887_b032_c722_a047]
        );

        assert!(hello.proves(&key, [from, to], nonce) && welcome.proves(&key, &hello));
        assert!(!hello.proves(&Key::new(b"other"), [from, to], nonce));
        assert!(!hello.proves(&key, [to, from], nonce));
        assert!(!hello.proves(&key, [from, to], Nonce { check: 7, ..nonce }));
        assert!(!welcome.proves(&key, &Hello { proof: Proof { salt: 5, ..hello.proof }, ..hello }));
    }

    #[test]
    fn a_request_offers_our_version_only_if_its_range_includes_it() {
        let offers = |(oldest, newest)| {
            let mut request = [HELLO, b"fields of version 3"].concat();
            request[4..6].copy_from_slice(&[newest, oldest]);
            Hello::parse(&request).unwrap().offers_our_version()
        };
        assert_eq!([(2, 2), (1, 2), (2, 3)].map(offers), [true; 3]);
        assert_eq!([(1, 1), (3, 3), (3, 1)].map(offers), [false; 3]);
    }

    #[test]
    fn a_welcome_in_a_version_that_was_not_offered_is_a_refusal() {
        for version in [VERSION - 1, VERSION + 1] {
            let reply = Reply(Ok(Welcome { version, tag: Tag(1), mtu: 1500, mac: [0; 16] }));
            assert_eq!(Reply::parse(&reply.emit()), Ok(Reply(Err(Refusal::Version))));
        }
    }

    #[test]
    fn a_cut_or_foreign_handshake_is_malformed() {
        for len in 0..HELLO.len() {
            assert_eq!(Hello::parse(&HELLO[..len]), Err(Malformed));
        }
        assert_eq!(Hello::parse(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"), Err(Malformed));
        assert_eq!(Reply::parse(&[0; 148]), Err(Malformed));
    }
}
