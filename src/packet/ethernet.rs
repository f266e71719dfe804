//! Ethernet headers and their addresses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Malformed;

/// The length of an untagged header: two addresses and the type field.
pub const ETHERNET_HEADER: usize = 14;
/// The length of a header with two VLAN tags, which is the most that the parser skips.
pub const LONGEST_ETHERNET_HEADER: usize = ETHERNET_HEADER + 2 * TAG;

const TAG: usize = 4;
const VLAN_TYPES: [u16; 2] = [0x8100, 0x88a8];
const IP_TYPES: [u16; 2] = [0x0800, 0x86dd];

/// A MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct MacAddress(pub [u8; 6]);

impl MacAddress {
    /// A locally administered address that depends on nothing but `name`.
    pub fn derive(name: &str) -> Self {
        let mut bytes = [0; 6];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
        bytes[0] = bytes[0] & 0xfc | 0x02;
        Self(bytes)
    }

    /// Whether this can be the address of a single interface.
    #[inline]
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self.0 != [0; 6]
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl FromStr for MacAddress {
    type Err = String;

    /// The error says what would have been valid.
    fn from_str(word: &str) -> Result<Self, String> {
        let byte = |part: &str| {
            let is_hex = part.len() <= 2 && part.bytes().all(|it| it.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| is_hex)
        };
        let bytes: Option<Vec<u8>> = word.split([':', '-']).map(byte).collect();
        let address = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        address
            .filter(|address| address.is_unicast())
            .ok_or_else(|| "a unicast MAC address, like 02:00:00:00:00:01".into())
    }
}

impl TryFrom<String> for MacAddress {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        word.parse().map_err(|expected| format!("{word:?} is not {expected}"))
    }
}

impl From<MacAddress> for String {
    fn from(address: MacAddress) -> Self {
        address.to_string()
    }
}

/// The header of an Ethernet frame, including its VLAN tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EthernetHeader {
    /// The destination address.
    pub destination: MacAddress,
    /// The source address.
    pub source: MacAddress,
    /// The VLAN id in the outer tag, or zero if the frame has no tag.
    pub vlan: u16,
    /// The header's length in bytes, including the tags.
    pub len: usize,
    /// Whether an IP packet follows it.
    pub is_ip: bool,
}

impl EthernetHeader {
    /// Parses the header at the start of a frame.
    #[inline]
    pub fn of(frame: &[u8]) -> Result<Self, Malformed> {
        let (destination, rest) = frame.split_first_chunk().ok_or(Malformed)?;
        let source = rest.first_chunk().ok_or(Malformed)?;
        let word_before = |end: usize| {
            let bytes = frame.get(..end).and_then(<[u8]>::last_chunk).ok_or(Malformed)?;
            Ok(u16::from_be_bytes(*bytes))
        };
        let mut len = ETHERNET_HEADER;
        while len < LONGEST_ETHERNET_HEADER && VLAN_TYPES.contains(&word_before(len)?) {
            len += TAG;
        }
        let is_tagged = len > ETHERNET_HEADER;
        Ok(Self {
            destination: MacAddress(*destination),
            source: MacAddress(*source),
            vlan: if is_tagged { word_before(ETHERNET_HEADER + 2)? & 0x0fff } else { 0 },
            len,
            is_ip: IP_TYPES.contains(&word_before(len)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_two_tags_are_skipped_and_the_outer_one_names_the_vlan() {
        let read = |types: &[u8]| {
            let frame = [b"dddddd", b"ssssss", types].concat();
            EthernetHeader::of(&frame).map(|it| (it.vlan, it.len, it.is_ip))
        };
        assert_eq!(read(b"\x08\x06"), Ok((0, 14, false)));
        assert_eq!(read(b"\x81\0\xe0\x05\x86\xdd"), Ok((5, 18, true)));
        assert_eq!(read(b"\x88\xa8\0\x07\x81\0\0\x05\x08\0"), Ok((7, 22, true)));
        assert_eq!(read(b"\x81\0\0\x07\x81\0\0\x05\x81\0\0\x01\x08\0"), Ok((7, 22, false)));
        assert_eq!([read(b"\x08"), read(b"\x81\0\0\x05\x08")], [Err(Malformed); 2]);
    }

    #[test]
    fn common_mac_notations_are_parsed_and_the_derived_address_is_stable() {
        for word in ["02:00:00:00:0a:FF", "2:0:0:0:a:ff", "02-00-00-00-0A-FF"] {
            assert_eq!(word.parse::<MacAddress>().unwrap().to_string(), "02:00:00:00:0a:ff");
        }
        for word in ["", "2:0:0:0:0", "2:0:0:0:0:0:0", "2:0:0:0:0:+1", "1:0:0:0:0:1", "0:0:0:0:0:0"]
        {
            assert!(word.parse::<MacAddress>().is_err(), "{word}");
        }
        assert_eq!(MacAddress::derive("192.0.2.1:4755").to_string(), "86:25:d1:05:82:10");
    }
}
