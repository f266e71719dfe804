//! Merges consecutive packets of one flow, a *run*, into a super-packet. The kernel's stack then
//! handles the whole run in one pass.
//!
//! The kernel segments the super-packet again for a socket or for the next hop. So a packet is
//! merged only if that segmentation would reproduce it byte for byte.

use arrayvec::ArrayVec;
use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpNumber, Ipv4Header, Ipv4HeaderSlice, Ipv6Header, Ipv6HeaderSlice, TcpHeader, TcpHeaderSlice,
    UdpHeader, UdpHeaderSlice,
};

use super::offload::{TCP_CHECKSUM, UDP_CHECKSUM};
use super::{
    Checksum, LONGEST_ETHERNET_HEADER, Mode, Offload, Offloads, Protocol, Segments, addresses,
    is_unicast,
};

/// The most datagrams that all kernels accept in one super-packet.
const MAX_RUN: u16 = 64;
/// The largest size of a super-packet, including any Ethernet header.
const MAX_BYTES: usize = 65535;
/// The smallest TCP segment size that Linux accepts for a super-packet.
const MIN_TCP_SEGMENT: usize = 8;

/// The offset of each field within its own header.
const IPV4_LENGTH: usize = 2;
const IPV4_ID: usize = 4;
const IPV4_CHECKSUM: usize = 10;
const IPV6_LENGTH: usize = 4;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const UDP_LENGTH: usize = 4;
/// PSH and FIN, which only the last segment can have.
const LAST_FLAGS: u8 = 0x09;

type Headers = ArrayVec<u8, { LONGEST_ETHERNET_HEADER + Ipv6Header::LEN + TcpHeader::MAX_LEN }>;

/// The result of [`merge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merged {
    /// How the kernel is to segment the super-packet.
    pub offload: Offload,
    /// How many packets were merged with the first.
    pub followers: u16,
    /// The total size of those packets before they were merged.
    pub follower_bytes: usize,
}

/// Merges `first` with as many packets from the start of `following` as possible, and appends the
/// super-packet to `out`. Returns `None` if no packet can be merged, or if a device with these
/// `offloads` would not accept the result.
pub fn merge<'a>(
    mode: Mode,
    offloads: Offloads,
    first: (&[u8], Offload),
    following: impl Iterator<Item = (&'a [u8], Offload)>,
    out: &mut Vec<u8>,
) -> Option<Merged> {
    let first = Segment::parse(mode, first)?;
    let offload = first.offload_of_run()?;
    if !offload.suits(offloads) || !first.may_start_run() {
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
            && next.has_valid_checksums();
        if !joins {
            break;
        }
        if merged.followers == 0 {
            first.has_valid_checksums().then(|| out.extend_from_slice(first.bytes))?;
        }
        out.extend_from_slice(next.payload);
        merged.followers += 1;
        merged.follower_bytes += next.bytes.len();
        last = next;
    }
    last.finish_run(out.get_mut(start..).filter(|run| !run.is_empty())?)?;
    Some(merged)
}

/// A whole TCP or UDP packet with a payload, and with no IP option or extension header.
#[derive(Clone, Copy)]
struct Segment<'a> {
    bytes: &'a [u8],
    /// The offsets of the IP header and of the transport header.
    network: usize,
    transport: usize,
    payload: &'a [u8],
    /// The position of the checksum, if the sender has left it partial.
    unfinished: Option<Checksum>,
    /// The IPv4 identification field, or `None` for IPv6.
    id: Option<u16>,
    tcp: Option<TcpRun>,
}

#[derive(Clone, Copy)]
struct TcpRun {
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
                (payload, Some(TcpRun { sequence: tcp.sequence_number(), last_flags }))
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

    /// Whether the kernel would treat a run that starts with this packet just as it treats the
    /// separate packets.
    fn may_start_run(&self) -> bool {
        let packet = self.bytes.get(self.network..).unwrap_or_default();
        // A multicast router compares the whole super-packet with the next MTU, and drops it if it
        // is larger.
        addresses(packet).is_ok_and(|(_, destination)| is_unicast(destination))
            && (self.tcp.is_none() || self.payload.len() >= MIN_TCP_SEGMENT)
    }

    /// Whether this packet's length, IPv4 id and TCP sequence number fit directly after `last`.
    fn follows(&self, last: &Self) -> bool {
        let is_next_in_stream = |(own, before): (TcpRun, TcpRun)| {
            let advance = own.sequence.wrapping_sub(before.sequence);
            before.last_flags == 0 && usize::try_from(advance) == Ok(last.payload.len())
        };
        self.payload.len() <= last.payload.len()
            && self.id == last.id.map(|id| id.wrapping_add(1))
            && self.tcp.zip(last.tcp).is_none_or(is_next_in_stream)
    }

    /// The packet's headers, with zeros in the fields that differ between the packets of a run.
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

    /// Whether the checksums equal those that the kernel would compute when it segments the run.
    /// Merging a packet with a bad checksum would make that checksum good.
    fn has_valid_checksums(&self) -> bool {
        let (headers, rest) = self.bytes.split_at_checked(self.transport).unwrap_or_default();
        let ip = headers.get(self.network..).unwrap_or_default();
        let (Some(field), Some(pseudo_header)) =
            (get(rest, self.checksum_offset()), self.pseudo_header(rest.len()))
        else {
            return false;
        };
        // Zero can be written as 0x0000 or as 0xffff, so the kernel might not reproduce it. In UDP,
        // 0x0000 also means that there is no checksum.
        let is_valid = |field, sum: Sum16BitWords| {
            sum.ones_complement() == 0 && field != [0; 2] && field != [0xff; 2]
        };
        let is_ip_valid = self.id.is_none()
            || get(ip, IPV4_CHECKSUM)
                .is_some_and(|it| is_valid(it, Sum16BitWords::new().add_slice(ip)));
        is_ip_valid
            && if self.unfinished.is_some() {
                self.unfinished == self.checksum() && field == unfinished(&pseudo_header)
            } else {
                is_valid(field, pseudo_header.add_slice(rest))
            }
    }

    /// Rewrites the headers at the start of `run` to describe the whole run. `self` is the run's
    /// last packet.
    fn finish_run(&self, run: &mut [u8]) -> Option<()> {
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
        let segments = Segments { protocol, ecn: false, size, tunnel: None };
        Some(Offload { checksum: Some(self.checksum()?), segments: Some(segments) })
    }

    fn checksum_offset(&self) -> usize {
        if self.tcp.is_some() { TCP_CHECKSUM } else { UDP_CHECKSUM }
    }

    fn checksum(&self) -> Option<Checksum> {
        let (start, offset) = (self.transport.try_into(), self.checksum_offset().try_into());
        Some(Checksum { start: start.ok()?, offset: offset.ok()? })
    }

    /// The sum of the pseudo-header, for a transport length of `len` bytes.
    fn pseudo_header(&self, len: usize) -> Option<Sum16BitWords> {
        // The IPv4 and IPv6 headers both end with the two addresses.
        let addresses = if self.id.is_some() { 2 * 4 } else { 2 * 16 };
        let addresses = self.bytes.get(self.transport - addresses..self.transport)?;
        let protocol = if self.tcp.is_some() { IpNumber::TCP } else { IpNumber::UDP };
        let sum = Sum16BitWords::new().add_slice(addresses).add_2bytes([0, protocol.0]);
        Some(sum.add_2bytes(u16::try_from(len).ok()?.to_be_bytes()))
    }
}

/// The value that the checksum field holds while the checksum is partial.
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
