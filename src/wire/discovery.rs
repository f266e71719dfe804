//! The UDP datagrams by which links find each other.
//!
//! ```text
//! 0      4        5      6         7          8            12        16      32    48
//! │ IBTD │ layout │ kind │ purpose │ protocol │ network id │ edition │ nonce │ MAC │ body
//! ```

use std::net::{IpAddr, SocketAddr};

use super::field::{address_bytes, endpoint_bytes, parse_address, parse_endpoint, take};
use super::{Key, Mac, Nonce, Refusal, VERSION};
use crate::packet::Malformed;

const MAGIC: [u8; 4] = *b"IBTD";
const LAYOUT: u8 = 1;
const PROTOCOL_AT: usize = 7;
const HEAD: usize = 32;

/// The most addresses or endpoints in one datagram. With this limit it fits the minimum MTU of
/// IPv6.
pub const MAX_LISTED: usize = 64;

/// The most derived addresses in one datagram, for the same reason.
pub const MAX_DERIVED: usize = 48;

/// How a discovery request was sent. The answers to it repeat this value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// To one endpoint.
    Direct = 0,
    /// To the multicast group.
    Group = 1,
    /// To one endpoint, which should also list the members that it knows.
    Seed = 2,
    /// In response to another request. This kind does not cause a further request in return.
    Return = 3,
}

/// The body of a datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DatagramBody {
    /// Kind 1: a discovery request. It asks for all members, or for the member that has this
    /// address.
    Ask(Option<IpAddr>),
    /// Kind 2: the sender is a member, and has these addresses. A list shorter than [`MAX_LISTED`]
    /// is complete.
    Have(Vec<IpAddr>),
    /// Kind 3: the endpoints of other members.
    Members(Vec<SocketAddr>),
    /// Kind 4: the receiver is not accepted as a member. This is not signed, so it is only
    /// displayed.
    No(Refusal),
    /// Kind 5: the sender's link is being deleted.
    Bye,
    /// Kind 6: the sender's derived addresses, each with the time at which it took the address, in
    /// nanoseconds since 1970.
    Derived(Vec<(IpAddr, u64)>),
}

impl DatagramBody {
    fn kind(&self) -> u8 {
        match self {
            Self::Ask(_) => 1,
            Self::Have(_) => 2,
            Self::Members(_) => 3,
            Self::No(_) => 4,
            Self::Bye => 5,
            Self::Derived(_) => 6,
        }
    }

    /// Reads the body of a datagram from the network `network_id`.
    fn parse(kind: u8, body: &[u8], network_id: u32) -> Result<Self, Malformed> {
        match kind {
            1 => Ok(Self::Ask(body.first_chunk().map(parse_address))),
            2 => Ok(Self::Have(parse_list(body, parse_address))),
            3 => Ok(Self::Members(parse_list(body, parse_endpoint))),
            4 => {
                let verdict = *body.first().ok_or(Malformed)?;
                Ok(Self::No(Refusal::from_verdict(verdict, network_id)))
            }
            5 => Ok(Self::Bye),
            6 => Ok(Self::Derived(parse_list(body, parse_derived))),
            _ => Err(Malformed),
        }
    }

    fn emit(&self) -> Vec<u8> {
        match self {
            Self::Ask(None) | Self::Bye => Vec::new(),
            Self::Ask(Some(address)) => address_bytes(*address).to_vec(),
            Self::Have(addresses) => addresses.iter().copied().flat_map(address_bytes).collect(),
            Self::Members(members) => members.iter().copied().flat_map(endpoint_bytes).collect(),
            Self::No(refusal) => vec![refusal.verdict()],
            Self::Derived(addresses) => addresses.iter().flat_map(derived_bytes).collect(),
        }
    }
}

fn derived_bytes(&(address, since): &(IpAddr, u64)) -> Vec<u8> {
    [&address_bytes(address)[..], &since.to_be_bytes()].concat()
}

fn parse_derived(bytes: &[u8; 24]) -> (IpAddr, u64) {
    let [address @ .., t0, t1, t2, t3, t4, t5, t6, t7] = *bytes;
    (parse_address(&address), u64::from_be_bytes([t0, t1, t2, t3, t4, t5, t6, t7]))
}

/// Reads up to [`MAX_LISTED`] items of `N` bytes each, and ignores what follows them.
fn parse_list<const N: usize, T>(body: &[u8], parse_item: fn(&[u8; N]) -> T) -> Vec<T> {
    let (items, _) = body.as_chunks();
    items.iter().take(MAX_LISTED).map(parse_item).collect()
}

/// One datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// How the request was sent.
    pub purpose: RequestKind,
    /// The network id of the sender.
    pub network_id: u32,
    /// A number that changes whenever the sender's addresses change.
    pub edition: u32,
    /// The nonce of the request. An answer is trusted only if it has the nonce of a recent request.
    pub nonce: Nonce,
    /// The body.
    pub payload: DatagramBody,
}

impl Datagram {
    /// Parses a datagram, without checking its MAC.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Malformed)?;
        let [LAYOUT, kind, purpose, _] = take(&mut rest)? else { return Err(Malformed) };
        let purpose = match purpose {
            0 => RequestKind::Direct,
            1 => RequestKind::Group,
            2 => RequestKind::Seed,
            3 => RequestKind::Return,
            _ => return Err(Malformed),
        };
        let network_id = u32::from_be_bytes(take(&mut rest)?);
        let edition = u32::from_be_bytes(take(&mut rest)?);
        let nonce = Nonce::take(&mut rest)?;
        let _mac: Mac = take(&mut rest)?;
        let payload = DatagramBody::parse(kind, rest, network_id)?;
        Ok(Self { purpose, network_id, edition, nonce, payload })
    }

    /// Encodes a datagram that will be sent from `source`, and signs it if there is a key.
    pub fn emit(&self, source: SocketAddr, key: Option<&Key>) -> Vec<u8> {
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[LAYOUT, self.payload.kind(), self.purpose as u8, VERSION],
            &self.network_id.to_be_bytes(),
            &self.edition.to_be_bytes(),
            &self.nonce.emit(),
        ];
        let head = fields.concat();
        let body = self.payload.emit();
        let mac = match key {
            Some(key) => key.sign(&[&head, &endpoint_bytes(source), &body]),
            None => Mac::default(),
        };
        [&head[..], &mac, &body].concat()
    }

    /// Whether the sender of a datagram speaks this program's protocol version. The keys that sign
    /// datagrams depend on the version, so this is checked first.
    pub fn is_of_this_protocol(bytes: &[u8]) -> bool {
        bytes.get(PROTOCOL_AT) == Some(&VERSION)
    }

    /// Whether the datagram was signed with `key` for the sender `source`. With no key, whether it
    /// is unsigned.
    pub fn is_signed(bytes: &[u8], source: SocketAddr, key: Option<&Key>) -> bool {
        let Some((head, rest)) = bytes.split_at_checked(HEAD) else { return false };
        let Some((mac, body)) = rest.split_first_chunk() else { return false };
        match key {
            Some(key) => key.verifies(&[head, &endpoint_bytes(source), body], mac),
            None => *mac == Mac::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    const SOURCE: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), 4755);

    fn datagram(payload: DatagramBody) -> Datagram {
        let nonce = Nonce { stamp: 5, check: 6 };
        Datagram { purpose: RequestKind::Seed, network_id: 7, edition: 9, nonce, payload }
    }

    #[test]
    fn datagrams_keep_their_bytes() {
        let (address, mapped) =
            ([10, 9, 0, 2].into(), b"\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\x09\0\x02");
        for (kind, payload, body) in [
            (1, DatagramBody::Ask(None), Vec::new()),
            (1, DatagramBody::Ask(Some(address)), mapped.to_vec()),
            (2, DatagramBody::Have(vec![address; 2]), mapped.repeat(2)),
            (
                3,
                DatagramBody::Members(vec![(address, 258).into()]),
                [&mapped[..], &[1, 2]].concat(),
            ),
            (4, DatagramBody::No(Refusal::NetworkId(7)), vec![3]),
            (5, DatagramBody::Bye, Vec::new()),
            (
                6,
                DatagramBody::Derived(vec![(address, 258)]),
                [&mapped[..], &[0; 6], &[1, 2]].concat(),
            ),
        ] {
            let rest = b"\x02\x03\0\0\0\x07\0\0\0\x09\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06";
            let bytes = [&b"IBTD\x01"[..], &[kind], rest, &[0; 16], &body].concat();
            assert_eq!(datagram(payload.clone()).emit(SOURCE, None), bytes);
            assert_eq!(Datagram::parse(&bytes), Ok(datagram(payload)));
        }
    }

    #[test]
    fn the_mac_keeps_its_value_and_covers_every_byte_and_the_source() {
        let key = Key::new(b"secret");
        let bytes = datagram(DatagramBody::Ask(Some(SOURCE.ip()))).emit(SOURCE, Some(&key));
        assert_eq!(
            u128::from_be_bytes(*bytes[HEAD..].first_chunk().unwrap()),
            0x072f_bd4c_1454_b783_3b68_70c5_525e_ad4b
        );
        assert!(Datagram::is_signed(&bytes, SOURCE, Some(&key)));
        assert!(!Datagram::is_signed(&bytes, SOURCE, None));
        assert!(!Datagram::is_signed(&bytes, (SOURCE.ip(), 1).into(), Some(&key)));
        for place in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[place] ^= 1;
            assert!(!Datagram::is_signed(&changed, SOURCE, Some(&key)));
        }
    }
}
