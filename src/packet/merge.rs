//! Joins a run of one flow's packets into a super-packet, which costs the kernel one pass.
//!
//! The kernel divides it again for a socket or the next hop. So a packet joins only if that division
//! would give it back, byte for byte.

use arrayvec::ArrayVec;
use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpNumber, Ipv4Header, Ipv4HeaderSlice, Ipv6Header, Ipv6HeaderSlice, TcpHeader, TcpHeaderSlice,
    UdpHeader, UdpHeaderSlice,
};

use super::{
    Checksum, LONGEST_ETHERNET_HEADER, Mode, Offload, Offloads, Protocol, Segments, addresses,
    is_unicast,
};

/// The most datagrams that every kernel takes in one super-packet.
const MAX_RUN: u16 = 64;
/// The most bytes of a super-packet, with any Ethernet header.
const MAX_BYTES: usize = 65535;
/// Linux divides no TCP super-packet into less.
const LEAST_TCP_SEGMENT: usize = 8;

/// Where fields are, in their own headers.
const IPV4_LENGTH: usize = 2;
const IPV4_ID: usize = 4;
const IPV4_CHECKSUM: usize = 10;
const IPV6_LENGTH: usize = 4;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_LENGTH: usize = 4;
const UDP_CHECKSUM: usize = 6;
/// PSH and FIN, which only the last segment can have.
const LAST_FLAGS: u8 = 0x09;

type Headers = ArrayVec<u8, { LONGEST_ETHERNET_HEADER + Ipv6Header::LEN + TcpHeader::MAX_LEN }>;

/// What [`merge`] has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merged {
    /// How the super-packet divides.
    pub offload: Offload,
    /// How many packets have joined the first.
    pub followers: u16,
    /// How many bytes those had.
    pub follower_bytes: usize,
}

/// Joins the start of `following` to `first`, and adds the super-packet to `out`. `None` if not one
/// packet can join, or a device with these `offloads` would not take the result.
pub fn merge<'a>(
    mode: Mode,
    offloads: Offloads,
    first: (&[u8], Offload),
    following: impl Iterator<Item = (&'a [u8], Offload)>,
    out: &mut Vec<u8>,
) -> Option<Merged> {
    let first = Segment::parse(mode, first)?;
    let offload = first.offload_of_run()?;
    if !offload.suits(offloads) || !first.may_lead() {
        return None;
    }
    let shared = first.shared_headers()?;
    let mut merged = Merged { offload, followers: 0, follower_bytes: 0 };
    let (start, mut last, mut len) = (out.len(), first, first.bytes.len());
    for next in following.take((MAX_RUN - 1).into()).map_while(|it| Segment::parse(mode, it)) {
        len += next.payload.len();
        let joins = last.payload.len() == first.payload.len()
            && len <= MAX_BYTES
            && next.follows(&last)
            && next.shared_headers().as_ref() == Some(&shared)
            && next.is_sound();
        if !joins {
            break;
        }
        if merged.followers == 0 {
            first.is_sound().then(|| out.extend_from_slice(first.bytes))?;
        }
        out.extend_from_slice(next.payload);
        merged.followers += 1;
        merged.follower_bytes += next.bytes.len();
        last = next;
    }
    last.describe_run(out.get_mut(start..).filter(|run| !run.is_empty())?)?;
    Some(merged)
}

/// A whole TCP or UDP packet with a payload, and with no IP option or extension header.
#[derive(Clone, Copy)]
struct Segment<'a> {
    bytes: &'a [u8],
    /// Where the IP header starts, and the one after it.
    network: usize,
    transport: usize,
    payload: &'a [u8],
    /// Its checksum, if the sender has left that unfinished.
    unfinished: Option<Checksum>,
    /// That of IPv4.
    id: Option<u16>,
    tcp: Option<Tcp>,
}

#[derive(Clone, Copy)]
struct Tcp {
    sequence: u32,
    last_flags: u8,
}

impl<'a> Segment<'a> {
    fn parse(mode: Mode, (bytes, offload): (&'a [u8], Offload)) -> Option<Self> {
        let (link, packet) = mode.split(bytes).ok().filter(|_| offload.segments.is_none())?;
        let (header_len, protocol, id) = if let Ok(ip) = Ipv4HeaderSlice::from_slice(packet) {
            let is_plain = ip.options().is_empty() && !ip.is_fragmenting_payload();
            let is_whole = usize::from(ip.total_len()) == packet.len();
            let found = (Ipv4Header::MIN_LEN, ip.protocol(), Some(ip.identification()));
            (is_plain && is_whole).then_some(found)?
        } else {
            let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
            let is_whole = Ipv6Header::LEN + usize::from(ip.payload_length()) == packet.len();
            is_whole.then_some((Ipv6Header::LEN, ip.next_header(), None))?
        };
        let rest = packet.get(header_len..)?;
        let (payload, tcp) = match protocol {
            IpNumber::UDP => {
                let udp = UdpHeaderSlice::from_slice(rest).ok()?;
                let is_whole = usize::from(udp.length()) == rest.len();
                (rest.get(UdpHeader::LEN..).filter(|_| is_whole)?, None)
            }
            IpNumber::TCP => {
                let tcp = TcpHeaderSlice::from_slice(rest).ok()?;
                let is_data = !(tcp.syn() || tcp.rst() || tcp.urg() || tcp.cwr());
                let last_flags = rest.get(TCP_FLAGS)? & LAST_FLAGS;
                let payload = rest.get(tcp.slice().len()..).filter(|_| is_data)?;
                (payload, Some(Tcp { sequence: tcp.sequence_number(), last_flags }))
            }
            _ => return None,
        };
        let (network, transport) = (link.len(), link.len() + header_len);
        let unfinished = offload.checksum;
        (!payload.is_empty()).then_some(Self {
            bytes,
            network,
            transport,
            payload,
            unfinished,
            id,
            tcp,
        })
    }

    /// Whether the kernel would treat a run that begins with it as it does the packets.
    fn may_lead(&self) -> bool {
        let packet = self.bytes.get(self.network..).unwrap_or_default();
        // A multicast router compares all of a super-packet with the next MTU, and drops it.
        addresses(packet).is_ok_and(|(_, destination)| is_unicast(destination))
            && (self.tcp.is_none() || self.payload.len() >= LEAST_TCP_SEGMENT)
    }

    /// Whether the fields that change along a run have the values that come after `last`'s.
    fn follows(&self, last: &Self) -> bool {
        let is_next_in_stream = |(own, before): (Tcp, Tcp)| {
            let advance = own.sequence.wrapping_sub(before.sequence);
            before.last_flags == 0 && usize::try_from(advance) == Ok(last.payload.len())
        };
        self.payload.len() <= last.payload.len()
            && self.id == last.id.map(|id| id.wrapping_add(1))
            && self.tcp.zip(last.tcp).is_none_or(is_next_in_stream)
    }

    /// Its headers, with zeros for the fields that change along a run.
    fn shared_headers(&self) -> Option<Headers> {
        let headers = self.bytes.get(..self.bytes.len() - self.payload.len())?;
        let mut headers = Headers::try_from(headers).ok()?;
        let (before, transport) = headers.split_at_mut_checked(self.transport)?;
        let network = before.get_mut(self.network..)?;
        if self.id.is_some() {
            for field in [IPV4_LENGTH, IPV4_ID, IPV4_CHECKSUM] {
                put(network, field, [0; 2])?;
            }
        } else {
            put(network, IPV6_LENGTH, [0; 2])?;
        }
        if self.tcp.is_some() {
            put(transport, TCP_SEQUENCE, [0; 4])?;
            *transport.get_mut(TCP_FLAGS)? &= !LAST_FLAGS;
        } else {
            put(transport, UDP_LENGTH, [0; 2])?;
        }
        put(transport, self.checksum_offset(), [0; 2])?;
        Some(headers)
    }

    /// Whether its checksums are those that the kernel would give it anew. A bad one must stay bad.
    fn is_sound(&self) -> bool {
        let (headers, rest) = self.bytes.split_at_checked(self.transport).unwrap_or_default();
        let ip = headers.get(self.network..).unwrap_or_default();
        let (Some(field), Some(pseudo_header)) =
            (get(rest, self.checksum_offset()), self.pseudo_header(rest.len()))
        else {
            return false;
        };
        // A checksum of zero can be written in two ways, and to UDP one of them means none.
        let holds = |field, sum: Sum16BitWords| {
            sum.ones_complement() == 0 && field != [0; 2] && field != [0xff; 2]
        };
        let is_ip_sound = self.id.is_none()
            || get(ip, IPV4_CHECKSUM)
                .is_some_and(|it| holds(it, Sum16BitWords::new().add_slice(ip)));
        is_ip_sound
            && if self.unfinished.is_some() {
                self.unfinished == self.checksum() && field == unfinished(&pseudo_header)
            } else {
                holds(field, pseudo_header.add_slice(rest))
            }
    }

    /// Makes the first packet's headers those of the whole run, which ends with this one.
    fn describe_run(&self, run: &mut [u8]) -> Option<()> {
        let (headers, rest) = run.split_at_mut_checked(self.transport)?;
        let (ip, len) = (headers.get_mut(self.network..)?, rest.len());
        let field = |len: usize| u16::try_from(len).ok().map(u16::to_be_bytes);
        if self.id.is_some() {
            put(ip, IPV4_LENGTH, field(Ipv4Header::MIN_LEN + len)?)?;
            put(ip, IPV4_CHECKSUM, [0; 2])?;
            let checksum = Sum16BitWords::new().add_slice(ip).ones_complement();
            put(ip, IPV4_CHECKSUM, checksum.to_ne_bytes())?;
        } else {
            put(ip, IPV6_LENGTH, field(len)?)?;
        }
        match self.tcp {
            Some(tcp) => *rest.get_mut(TCP_FLAGS)? |= tcp.last_flags,
            None => put(rest, UDP_LENGTH, field(len)?)?,
        }
        put(rest, self.checksum_offset(), unfinished(&self.pseudo_header(len)?))
    }

    fn offload_of_run(&self) -> Option<Offload> {
        let protocol = match (self.tcp, self.id) {
            (None, _) => Protocol::Udp,
            (Some(_), Some(_)) => Protocol::Tcp4,
            (Some(_), None) => Protocol::Tcp6,
        };
        let size = u16::try_from(self.payload.len()).ok()?.try_into().ok()?;
        let segments = Segments { protocol, ecn: false, size };
        Some(Offload { checksum: Some(self.checksum()?), segments: Some(segments) })
    }

    fn checksum_offset(&self) -> usize {
        if self.tcp.is_some() { TCP_CHECKSUM } else { UDP_CHECKSUM }
    }

    fn checksum(&self) -> Option<Checksum> {
        let (start, offset) = (self.transport.try_into(), self.checksum_offset().try_into());
        Some(Checksum { start: start.ok()?, offset: offset.ok()? })
    }

    /// The sum of its pseudo-header, if it had `len` bytes after its IP header.
    fn pseudo_header(&self, len: usize) -> Option<Sum16BitWords> {
        // Both kinds of header end with their addresses.
        let addresses = if self.id.is_some() { 2 * 4 } else { 2 * 16 };
        let addresses = self.bytes.get(self.transport - addresses..self.transport)?;
        let protocol = if self.tcp.is_some() { IpNumber::TCP } else { IpNumber::UDP };
        let sum = Sum16BitWords::new().add_slice(addresses).add_2bytes([0, protocol.0]);
        Some(sum.add_2bytes(u16::try_from(len).ok()?.to_be_bytes()))
    }
}

/// What the field of an unfinished checksum holds.
fn unfinished(pseudo_header: &Sum16BitWords) -> [u8; 2] {
    (!pseudo_header.ones_complement()).to_ne_bytes()
}

fn get(header: &[u8], at: usize) -> Option<[u8; 2]> {
    header.get(at..)?.first_chunk().copied()
}

fn put<const N: usize>(header: &mut [u8], at: usize, value: [u8; N]) -> Option<()> {
    *header.get_mut(at..)?.first_chunk_mut()? = value;
    Some(())
}
