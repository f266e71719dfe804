//! The request and the reply that open a connection.
//!
//! Both travel as connection private data, which arrives padded with zeros. A later version may
//! therefore add fields at the end, as long as zero means "absent", and this one ignores them.

use crate::packet::Malformed;

/// The newest version of the protocol that this build speaks.
pub const VERSION: u8 = 1;
const OLDEST_VERSION: u8 = 1;
const MAGIC: [u8; 4] = *b"IBTN";

/// A sender's request.
///
/// ```text
/// 0       4        5        6      8            12    16      18
/// │ IBTN  │ newest │ oldest │ port │ network id │ MTU │ queue │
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
}

impl Hello {
    /// A request that offers every version of this build.
    pub fn new(port: u16, network_id: u32, mtu: u32, queue: u16) -> Self {
        Self { newest: VERSION, oldest: OLDEST_VERSION, port, network_id, mtu, queue }
    }

    /// The newest version that both the sender and this build speak.
    pub fn common_version(&self) -> Option<u8> {
        let version = self.newest.min(VERSION);
        (version >= self.oldest.max(OLDEST_VERSION)).then_some(version)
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
        ];
        fields.concat()
    }
}

/// Why a receiver says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Verdict 1.
    #[error("the peer has no neighbour with this endpoint; run `ibtun neigh add` there")]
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
    /// A verdict from a later version.
    #[error("the peer refused with code {0}, which this ibtun does not know")]
    Unknown(u8),
}

/// The terms on which a receiver says yes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The version that the connection speaks.
    pub version: u8,
    /// What each message must begin with.
    pub tag: super::Tag,
    /// The MTU of the receiver's device.
    pub mtu: u32,
}

/// A receiver's answer. Verdict 0 accepts, and the detail is then the tag.
///
/// ```text
/// 0       4         5         6      8        12    16
/// │ IBTN  │ version │ verdict │ zero │ detail │ MTU │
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
            0 if (OLDEST_VERSION..=VERSION).contains(&version) => {
                Ok(Welcome { version, tag: super::Tag(detail), mtu })
            }
            1 => Err(Refusal::Unlisted),
            0 | 2 => Err(Refusal::Version),
            3 => Err(Refusal::NetworkId(detail)),
            4 => Err(Refusal::Down),
            5 => Err(Refusal::Busy),
            other => Err(Refusal::Unknown(other)),
        }))
    }

    /// Writes a reply.
    pub fn emit(&self) -> Vec<u8> {
        let (verdict, detail) = match self.0 {
            Ok(welcome) => (0, welcome.tag.0),
            Err(Refusal::Unlisted) => (1, 0),
            Err(Refusal::Version) => (2, 0),
            Err(Refusal::NetworkId(ours)) => (3, ours),
            Err(Refusal::Down) => (4, 0),
            Err(Refusal::Busy) => (5, 0),
            Err(Refusal::Unknown(verdict)) => (verdict, 0),
        };
        let (version, mtu) = self.0.map_or((VERSION, 0), |welcome| (welcome.version, welcome.mtu));
        [MAGIC, [version, verdict, 0, 0], detail.to_be_bytes(), mtu.to_be_bytes()].concat()
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
    *bytes = rest;
    Ok(*first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Tag;

    const HELLO: &[u8] = b"IBTN\x01\x01\x12\x93\0\0\0\x07\0\0\xff\xf0\0\x02";

    #[test]
    fn version_1_requests_keep_their_bytes() {
        let hello = Hello::new(4755, 7, 65520, 2);
        assert_eq!(hello.emit(), HELLO);
        assert_eq!(Hello::parse(HELLO), Ok(hello));
    }

    #[test]
    fn version_1_replies_keep_their_bytes() {
        let welcome = Welcome { version: 1, tag: Tag(0x0102_0304), mtu: 1500 };
        for (verdict, bytes) in [
            (Ok(welcome), b"IBTN\x01\0\0\0\x01\x02\x03\x04\0\0\x05\xdc"),
            (Err(Refusal::Unlisted), b"IBTN\x01\x01\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Version), b"IBTN\x01\x02\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::NetworkId(9)), b"IBTN\x01\x03\0\0\0\0\0\x09\0\0\0\0"),
            (Err(Refusal::Down), b"IBTN\x01\x04\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Busy), b"IBTN\x01\x05\0\0\0\0\0\0\0\0\0\0"),
            (Err(Refusal::Unknown(77)), b"IBTN\x01\x4d\0\0\0\0\0\0\0\0\0\0"),
        ] {
            assert_eq!(Reply(verdict).emit(), bytes);
            assert_eq!(Reply::parse(bytes), Ok(Reply(verdict)));
        }
    }

    #[test]
    fn a_later_release_that_still_speaks_version_1_is_understood() {
        let mut later = [HELLO, b"fields of version 3"].concat();
        later[4] = 3;
        assert_eq!(Hello::parse(&later).unwrap().common_version(), Some(1));
        later[5] = 2;
        assert_eq!(Hello::parse(&later).unwrap().common_version(), None);
    }

    #[test]
    fn a_welcome_in_a_version_that_was_not_offered_is_a_refusal() {
        let reply = Reply(Ok(Welcome { version: VERSION + 1, tag: Tag(1), mtu: 1500 }));
        assert_eq!(Reply::parse(&reply.emit()), Ok(Reply(Err(Refusal::Version))));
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
