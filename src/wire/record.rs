//! Records: the control messages of a connection.
//!
//! Each record has a type and a length. So a reader can skip the types that it does not know, and
//! any bytes after the fields that it knows.
//!
//! ```text
//! 0      1        3
//! │ type │ length │ value
//! ```

use std::net::SocketAddr;

use super::Mac;
use super::field::{endpoint_bytes, parse_endpoint, take};
use super::noise::NoiseMessage;
use crate::packet::{Malformed, Mode};

const GREETING: u8 = 1;
const PROOF: u8 = 2;
const CREDIT: u8 = 3;
const PROBE: u8 = 4;
const ECHO: u8 = 5;
const GOODBYE: u8 = 6;
const END: u8 = 7;
const NOISE: u8 = 8;

/// The identity of one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The link's random node id, which is the same at all of its endpoints.
    pub node: u128,
    /// In a sender's greeting, a number that changes whenever its sequence numbers for this peer
    /// restart.
    pub stream: u64,
    /// The link's [`Mode`], which says whether frames hold IP packets or Ethernet frames.
    pub mode: u8,
    /// One bit for each optional feature that the link supports.
    pub features: u32,
}

impl Greeting {
    /// The greeting of this release in IP mode.
    pub fn new(node: u128, stream: u64) -> Self {
        Self { node, stream, mode: Mode::Ip as u8, features: 0 }
    }
}

/// One of a link's rails, as the link advertises it to its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RailEnd {
    /// The rail's number within its link.
    pub place: u8,
    /// The address and port number at which the rail listens.
    pub endpoint: SocketAddr,
    /// Whether its fabric is tcp, and not verbs.
    pub is_tcp: bool,
    /// Whether it is only for peers that no other rail reaches.
    pub is_standby: bool,
    /// Whether it has carrier.
    pub is_up: bool,
    /// The speed of its port, in Mbit/s.
    pub speed: u32,
}

impl RailEnd {
    fn take(value: &mut &[u8]) -> Result<Self, Malformed> {
        let [place, flags] = take(value)?;
        let [is_up, is_tcp, is_standby] = [1, 2, 4].map(|flag| flags & flag != 0);
        let (endpoint, speed) = (parse_endpoint(&take(value)?), u32::from_be_bytes(take(value)?));
        Ok(Self { place, endpoint, is_tcp, is_standby, is_up, speed })
    }

    fn emit(self) -> Vec<u8> {
        let flags =
            u8::from(self.is_up) | u8::from(self.is_tcp) << 1 | u8::from(self.is_standby) << 2;
        [&[self.place, flags][..], &endpoint_bytes(self.endpoint), &self.speed.to_be_bytes()]
            .concat()
    }
}

/// The reason why one end closes a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Goodbye {
    /// Reason 0.
    #[error("the peer said goodbye")]
    Done,
    /// Reason 1.
    #[error("a message broke the protocol")]
    Protocol,
    /// Reason 2.
    #[error("a greeting failed authentication, because the handshake was altered in transit")]
    Key,
    /// Reason 3.
    #[error("the two links are in different modes; give both the same `mode`")]
    Mode,
    /// Reason 4.
    #[error("one of the peer's endpoints belongs to another link")]
    Identity,
    /// Reason 5.
    #[error(
        "one link has `encrypt on`, and the other does not encrypt; both need `encrypt` and a key"
    )]
    Encryption,
    /// Reason 6.
    #[error("an encrypted message was altered, replayed or dropped in transit")]
    Forged,
    /// A reason from a later release.
    #[error("the peer said goodbye with reason {0}, which this ibtun does not know")]
    Unknown(u8),
}

impl Goodbye {
    fn from_reason(reason: u8) -> Self {
        match reason {
            0 => Self::Done,
            1 => Self::Protocol,
            2 => Self::Key,
            3 => Self::Mode,
            4 => Self::Identity,
            5 => Self::Encryption,
            6 => Self::Forged,
            other => Self::Unknown(other),
        }
    }

    fn reason(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Protocol => 1,
            Self::Key => 2,
            Self::Mode => 3,
            Self::Identity => 4,
            Self::Encryption => 5,
            Self::Forged => 6,
            Self::Unknown(reason) => reason,
        }
    }
}

impl From<Malformed> for Goodbye {
    fn from(_: Malformed) -> Self {
        Self::Protocol
    }
}

/// One control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// The first record that each end sends.
    Greeting(Greeting),
    /// Part of a greeting: one of the link's rails.
    End(RailEnd),
    /// Part of a greeting: one message of the key exchange.
    Noise(NoiseMessage),
    /// The MAC that ends a greeting and authenticates it.
    Proof(Mac),
    /// The sender may send this many more messages.
    Credit(u16),
    /// Asks for an echo of the first number. The second is the number of padding bytes that follow.
    Probe(u64, u16),
    /// The answer to a probe.
    Echo(u64),
    /// The connection is being closed.
    Goodbye(Goodbye),
    /// A record of this type, which only a later release knows.
    Unknown(u8),
}

impl Record {
    /// Removes the first record from `bytes`, and parses it.
    pub fn take(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let [kind] = take(bytes)?;
        let len = u16::from_be_bytes(take(bytes)?);
        let value = &mut bytes.split_off(..usize::from(len)).ok_or(Malformed)?;
        Ok(match kind {
            GREETING => Self::Greeting(Greeting {
                node: u128::from_be_bytes(take(value)?),
                stream: u64::from_be_bytes(take(value)?),
                mode: u8::from_be_bytes(take(value)?),
                features: u32::from_be_bytes(take(value)?),
            }),
            END => Self::End(RailEnd::take(value)?),
            NOISE => Self::Noise(take(value)?),
            PROOF => Self::Proof(take(value)?),
            CREDIT => Self::Credit(u16::from_be_bytes(take(value)?)),
            PROBE => Self::Probe(u64::from_be_bytes(take(value)?), len - 8),
            ECHO => Self::Echo(u64::from_be_bytes(take(value)?)),
            GOODBYE => Self::Goodbye(Goodbye::from_reason(u8::from_be_bytes(take(value)?))),
            other => Self::Unknown(other),
        })
    }

    /// Appends the record to `out`.
    pub fn emit(self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, fields: &[&[u8]], padding: u16| {
            let len: usize = fields.iter().map(|field| field.len()).sum();
            let len = u16::try_from(len + usize::from(padding)).unwrap_or(u16::MAX);
            out.push(kind);
            out.extend(len.to_be_bytes());
            let end = out.len() + usize::from(len);
            out.extend(fields.iter().copied().flatten());
            out.resize(end, 0);
        };
        match self {
            Self::Greeting(Greeting { node, stream, mode, features }) => {
                let fields: [&[u8]; _] =
                    [&node.to_be_bytes(), &stream.to_be_bytes(), &[mode], &features.to_be_bytes()];
                put(GREETING, &fields, 0);
            }
            Self::End(end) => put(END, &[&end.emit()], 0),
            Self::Noise(message) => put(NOISE, &[&message], 0),
            Self::Proof(mac) => put(PROOF, &[&mac], 0),
            Self::Credit(count) => put(CREDIT, &[&count.to_be_bytes()], 0),
            Self::Probe(number, padding) => put(PROBE, &[&number.to_be_bytes()], padding),
            Self::Echo(number) => put(ECHO, &[&number.to_be_bytes()], 0),
            Self::Goodbye(goodbye) => put(GOODBYE, &[&[goodbye.reason()]], 0),
            Self::Unknown(kind) => put(kind, &[], 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_keep_their_bytes() {
        let greeting = Greeting { node: 1 << 120 | 2, stream: 3, mode: 4, features: 5 };
        let endpoint = ([192, 0, 2, 1], 4755).into();
        let end = RailEnd {
            place: 9,
            endpoint,
            is_tcp: false,
            is_standby: true,
            is_up: true,
            speed: 258,
        };
        let recorded: [(Record, &[u8]); _] = [
            (
                Record::Greeting(greeting),
                b"\x01\0\x1d\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\x04\0\0\0\x05",
            ),
            (
                Record::End(end),
                b"\x07\0\x18\x09\x05\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x12\x93\0\0\x01\x02",
            ),
            (Record::Proof(*b"sixteen byte mac"), b"\x02\0\x10sixteen byte mac"),
            (Record::Credit(258), b"\x03\0\x02\x01\x02"),
            (Record::Probe(7, 2), b"\x04\0\x0a\0\0\0\0\0\0\0\x07\0\0"),
            (Record::Echo(7), b"\x05\0\x08\0\0\0\0\0\0\0\x07"),
            (Record::Goodbye(Goodbye::Done), b"\x06\0\x01\0"),
            (Record::Goodbye(Goodbye::Protocol), b"\x06\0\x01\x01"),
            (Record::Goodbye(Goodbye::Key), b"\x06\0\x01\x02"),
            (Record::Goodbye(Goodbye::Mode), b"\x06\0\x01\x03"),
            (Record::Goodbye(Goodbye::Identity), b"\x06\0\x01\x04"),
            (Record::Goodbye(Goodbye::Unknown(9)), b"\x06\0\x01\x09"),
        ];
        for (record, bytes) in recorded {
            let mut emitted = Vec::new();
            record.emit(&mut emitted);
            assert_eq!(emitted, bytes);
            assert_eq!(Record::take(&mut &*emitted), Ok(record));
            for len in 0..bytes.len() {
                assert_eq!(Record::take(&mut &bytes[..len]), Err(Malformed));
            }
        }
    }

    #[test]
    fn records_and_fields_of_a_later_release_are_skipped() {
        let mut bytes = &b"\x77\0\x03new\x03\0\x06\0\x09more\x03\0\x01\x09"[..];
        let records = [(); 3].map(|()| Record::take(&mut bytes));
        assert_eq!(records, [Ok(Record::Unknown(0x77)), Ok(Record::Credit(9)), Err(Malformed)]);
    }
}
