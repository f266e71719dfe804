//! Records: the control messages of a connection.
//!
//! Each record has a type and a length. So a reader can skip the types that it does not know, and
//! any bytes after the fields that it knows.
//!
//! ```text
//! 0      1        3
//! │ type │ length │ value
//! ```

use super::Refusal;
use super::field::take;
use crate::packet::Malformed;

const FLIGHT_PART: u8 = 1;
const FLIGHT: u8 = 2;
const CREDIT: u8 = 3;
const PADDING: u8 = 4;
const ACKNOWLEDGEMENT: u8 = 5;
const GOODBYE: u8 = 6;

/// The size of a record's type and length.
pub(super) const RECORD_HEADER: usize = 3;

/// Removes the first record from `bytes`, and returns its type and its value.
pub(super) fn take_record<'a>(bytes: &mut &'a [u8]) -> Result<(u8, &'a [u8]), Malformed> {
    let [kind] = take(bytes)?;
    let len = u16::from_be_bytes(take(bytes)?);
    Ok((kind, bytes.split_off(..usize::from(len)).ok_or(Malformed)?))
}

/// Appends a record whose value is these fields, followed by `padding` zeros.
pub(super) fn put_record(out: &mut Vec<u8>, kind: u8, fields: &[&[u8]], padding: u16) {
    let len: usize = fields.iter().map(|field| field.len()).sum();
    let len = u16::try_from(len + usize::from(padding)).unwrap_or(u16::MAX);
    out.push(kind);
    out.extend(len.to_be_bytes());
    let end = out.len() + usize::from(len);
    for field in fields {
        out.extend_from_slice(field);
    }
    out.resize(end, 0);
}

/// Why one end gives a connection up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Goodbye {
    /// Reason 0.
    #[error("the peer said goodbye")]
    Done,
    /// Reason 1.
    #[error("a message broke the protocol")]
    Protocol,
    /// Reason 2.
    #[error(
        "the TLS handshake failed; something between the hosts, such as NAT, may have changed it"
    )]
    Handshake,
    /// Reason 3. The verdict follows it.
    #[error(transparent)]
    Refused(Refusal),
    /// Reason 4.
    #[error("one of the peer's endpoints now belongs to another link")]
    Identity,
    /// Reason 6.
    #[error("a message was changed, repeated or left out on the way")]
    Forged,
    /// A reason from a later release.
    #[error("the peer said goodbye with reason {0}, which this ibtun does not know")]
    Unknown(u8),
}

impl Goodbye {
    fn parse(mut value: &[u8]) -> Result<Self, Malformed> {
        let [reason, verdict] = take(&mut value)?;
        Ok(match reason {
            0 => Self::Done,
            1 => Self::Protocol,
            2 => Self::Handshake,
            3 => Self::Refused(Refusal::from_verdict(verdict, 0)),
            4 => Self::Identity,
            6 => Self::Forged,
            other => Self::Unknown(other),
        })
    }

    fn emit(self) -> [u8; 2] {
        match self {
            Self::Done => [0, 0],
            Self::Protocol => [1, 0],
            Self::Handshake => [2, 0],
            Self::Refused(refusal) => [3, refusal.verdict()],
            Self::Identity => [4, 0],
            Self::Forged => [6, 0],
            Self::Unknown(reason) => [reason, 0],
        }
    }
}

impl From<Malformed> for Goodbye {
    fn from(_: Malformed) -> Self {
        Self::Protocol
    }
}

/// What a receiver has received, of a stream and on one of the stream's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Acknowledgement {
    /// The sequence number that the stream expects next. The sender may forget all earlier messages.
    pub next: u64,
    /// How many messages have arrived on this connection since its handshake, including those
    /// without frames.
    pub count: u64,
    /// How many bytes may be unacknowledged while the stream's messages can overtake each other.
    pub window: u32,
}

/// One control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A part of a handshake's flight, which the next reply continues.
    FlightPart(&'a [u8]),
    /// A whole flight, or its last part.
    Flight(&'a [u8]),
    /// The sender may send this many more messages.
    Credit(u16),
    /// This many zeros, with which a probe tests how large a message the path carries.
    Padding(u16),
    /// What the receiver has received.
    Acknowledgement(Acknowledgement),
    /// The connection is over.
    Goodbye(Goodbye),
    /// A record of this type, from a later release.
    Unknown(u8),
}

impl<'a> Record<'a> {
    /// Removes the first record from `bytes`, and parses it.
    pub fn take(bytes: &mut &'a [u8]) -> Result<Self, Malformed> {
        let (kind, mut value) = take_record(bytes)?;
        Ok(match kind {
            FLIGHT_PART => Self::FlightPart(value),
            FLIGHT => Self::Flight(value),
            CREDIT => Self::Credit(u16::from_be_bytes(take(&mut value)?)),
            PADDING => Self::Padding(u16::try_from(value.len()).unwrap_or(u16::MAX)),
            ACKNOWLEDGEMENT => Self::Acknowledgement(Acknowledgement {
                next: u64::from_be_bytes(take(&mut value)?),
                count: u64::from_be_bytes(take(&mut value)?),
                window: u32::from_be_bytes(take(&mut value)?),
            }),
            GOODBYE => Self::Goodbye(Goodbye::parse(value)?),
            other => Self::Unknown(other),
        })
    }

    /// Appends the record to `out`.
    pub fn emit(self, out: &mut Vec<u8>) {
        match self {
            Self::FlightPart(bytes) => put_record(out, FLIGHT_PART, &[bytes], 0),
            Self::Flight(bytes) => put_record(out, FLIGHT, &[bytes], 0),
            Self::Credit(count) => put_record(out, CREDIT, &[&count.to_be_bytes()], 0),
            Self::Padding(len) => put_record(out, PADDING, &[], len),
            Self::Acknowledgement(Acknowledgement { next, count, window }) => {
                let fields = [&next.to_be_bytes()[..], &count.to_be_bytes(), &window.to_be_bytes()];
                put_record(out, ACKNOWLEDGEMENT, &fields, 0);
            }
            Self::Goodbye(goodbye) => put_record(out, GOODBYE, &[&goodbye.emit()], 0),
            Self::Unknown(kind) => put_record(out, kind, &[], 0),
        }
    }
}
