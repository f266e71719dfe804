//! The greeting, in which each end of a connection describes its link.
//!
//! A greeting is a sequence of records with types of their own. With TLS it is application data, and
//! so is encrypted and authenticated.

use std::net::SocketAddr;

use super::Key;
use super::field::{endpoint_bytes, parse_endpoint, take};
use super::record::{put_record, take_record};
use crate::packet::Malformed;

/// The most rails in a greeting.
pub const MAX_ENDS: usize = 16;
/// The most bytes of a peer's program version that are kept.
const MAX_PROGRAM: usize = 32;

const NODE: u8 = 1;
const END: u8 = 2;
const PROGRAM: u8 = 3;
const BINDING: u8 = 4;
const DISCOVERY_KEY: u8 = 5;

/// A hash of the request, the reply and the two endpoints of a connection.
pub(super) type Binding = [u8; 32];

/// What one end of a connection says about its link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The link's random node id, which is the same at all of its endpoints.
    pub node: u128,
    /// In a sender's greeting, a number that changes whenever its sequence numbers for this peer
    /// restart.
    pub stream: u64,
    /// The link's rails.
    pub ends: Vec<RailEnd>,
    /// The version of the link's program.
    pub program: String,
    /// The key with which the other end should sign its discovery datagrams to this link. Only a
    /// peer with a certificate is given one.
    pub discovery_key: Option<Key>,
}

impl Greeting {
    /// A greeting from this program, with no rails.
    pub fn new(node: u128, stream: u64) -> Self {
        let program = env!("CARGO_PKG_VERSION").into();
        Self { node, stream, ends: Vec::new(), program, discovery_key: None }
    }

    pub(super) fn emit(&self, binding: Option<&Binding>) -> Vec<u8> {
        let mut out = Vec::new();
        put_record(&mut out, NODE, &[&self.node.to_be_bytes(), &self.stream.to_be_bytes()], 0);
        for end in self.ends.iter().take(MAX_ENDS) {
            put_record(&mut out, END, &[&end.emit()], 0);
        }
        put_record(&mut out, PROGRAM, &[self.program.as_bytes()], 0);
        if let Some(binding) = binding {
            put_record(&mut out, BINDING, &[binding], 0);
        }
        if let Some(key) = self.discovery_key {
            put_record(&mut out, DISCOVERY_KEY, &[&key.to_bytes()], 0);
        }
        out
    }

    /// Reads a greeting, and the binding in it.
    pub(super) fn parse(mut records: &[u8]) -> Result<(Self, Option<Binding>), Malformed> {
        let (NODE, mut value) = take_record(&mut records)? else { return Err(Malformed) };
        let node = u128::from_be_bytes(take(&mut value)?);
        let stream = u64::from_be_bytes(take(&mut value)?);
        let mut greeting = Self { program: String::new(), ..Self::new(node, stream) };
        let mut binding = None;
        while !records.is_empty() {
            let (kind, mut value) = take_record(&mut records)?;
            match kind {
                END if greeting.ends.len() < MAX_ENDS => {
                    greeting.ends.push(RailEnd::take(&mut value)?);
                }
                PROGRAM => {
                    let printable = value.iter().copied().filter(u8::is_ascii_graphic);
                    greeting.program = printable.take(MAX_PROGRAM).map(char::from).collect();
                }
                BINDING => binding = Some(take(&mut value)?),
                DISCOVERY_KEY => greeting.discovery_key = Some(Key::from_bytes(take(&mut value)?)),
                _ => {}
            }
        }
        Ok((greeting, binding))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_keeps_its_bytes_and_unknown_records_are_skipped() {
        let endpoint = "192.0.2.1:258".parse().unwrap();
        let end =
            RailEnd { place: 1, endpoint, is_tcp: true, is_standby: false, is_up: true, speed: 5 };
        let greeting = Greeting { ends: vec![end], program: "1.0".into(), ..Greeting::new(7, 9) };
        let recorded = [
            &b"\x01\0\x18\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09"[..],
            b"\x02\0\x18\x01\x03\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x01\x02\0\0\0\x05",
            b"\x03\0\x031.0",
        ]
        .concat();
        assert_eq!(greeting.emit(None), recorded);
        let later = [&recorded[..], b"\x63\0\x01x"].concat();
        assert_eq!(Greeting::parse(&later), Ok((greeting, None)));
    }

    #[test]
    fn a_program_version_is_kept_short_and_printable() {
        let greeting = Greeting { program: "\x1b\n9".repeat(100), ..Greeting::new(7, 9) };
        assert_eq!(Greeting::parse(&greeting.emit(None)).unwrap().0.program, "9".repeat(32));
    }
}
