//! Extracts the fields of a packet on which routing rules can match.

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6FragmentHeaderSlice, Ipv6HeaderSlice};

use crate::packet::AddressPair;
use crate::packet::routing::Flow;

/// How many fragmented datagrams are remembered. The fragments of one usually follow each other.
const DATAGRAMS: usize = 64;
const ECN_BITS: u8 = 0b11;

/// Only the first fragment of a datagram has its ports, so the dissector remembers them for the
/// later fragments.
pub(super) struct FlowDissector {
    datagrams: Box<[Option<FirstFragment>; DATAGRAMS]>,
}

#[derive(Clone, Copy)]
struct FirstFragment {
    /// The identification field of the datagram.
    id: u32,
    flow: Flow,
}

/// The fields of a packet's IP headers.
struct FlowHeaders<'a> {
    tos: u8,
    protocol: IpNumber,
    payload: &'a [u8],
    /// The identification field, if the packet is a fragment.
    datagram: Option<u32>,
    is_first: bool,
}

impl Default for FlowDissector {
    fn default() -> Self {
        Self { datagrams: Box::new([None; DATAGRAMS]) }
    }
}

impl FlowDissector {
    /// The flow of a packet with these addresses, or `None` if its headers are truncated.
    pub(super) fn read(&mut self, pair: AddressPair, packet: &[u8]) -> Option<Flow> {
        let (source, destination) = pair.addresses();
        let headers = if source.is_ipv4() { ipv4(packet) } else { ipv6(packet) }?;
        let flow = Flow {
            source,
            destination,
            tos: headers.tos & !ECN_BITS,
            protocol: (!is_skipped(headers.protocol) || source.is_ipv4())
                .then_some(headers.protocol.0),
            ports: ports(&headers),
        };
        let Some(id) = headers.datagram else { return Some(flow) };
        let slot = self.datagrams.get_mut(id as usize % DATAGRAMS)?;
        if headers.is_first {
            *slot = Some(FirstFragment { id, flow });
        }
        let is_same_datagram = |first: &FirstFragment| {
            first.id == id
                && first.flow.source == source
                && first.flow.destination == destination
                && (flow.protocol.is_none() || flow.protocol == first.flow.protocol)
        };
        Some(slot.filter(is_same_datagram).map_or(flow, |first| first.flow))
    }
}

fn ipv4(packet: &[u8]) -> Option<FlowHeaders<'_>> {
    let header = Ipv4HeaderSlice::from_slice(packet).ok()?;
    Some(FlowHeaders {
        tos: header.dcp().value() << 2,
        protocol: header.protocol(),
        payload: packet.get(header.slice().len()..)?,
        datagram: header.is_fragmenting_payload().then(|| header.identification().into()),
        is_first: header.fragments_offset().value() == 0,
    })
}

fn ipv6(packet: &[u8]) -> Option<FlowHeaders<'_>> {
    let header = Ipv6HeaderSlice::from_slice(packet).ok()?;
    let mut headers = FlowHeaders {
        tos: header.traffic_class(),
        protocol: header.next_header(),
        payload: packet.get(header.slice().len()..)?,
        datagram: None,
        is_first: true,
    };
    while headers.is_first && is_skipped(headers.protocol) {
        let &[next, units] = headers.payload.first_chunk()?;
        let mut len = (usize::from(units) + 1) * 8;
        if headers.protocol == IpNumber::IPV6_FRAGMENTATION_HEADER {
            let fragment = Ipv6FragmentHeaderSlice::from_slice(headers.payload).ok()?;
            headers.datagram = Some(fragment.identification());
            headers.is_first = fragment.fragment_offset().value() == 0;
            len = fragment.slice().len();
        }
        headers.protocol = IpNumber(next);
        headers.payload = headers.payload.get(len..)?;
    }
    Some(headers)
}

/// Whether this is an IPv6 extension header that the kernel skips to find the protocol.
fn is_skipped(protocol: IpNumber) -> bool {
    matches!(
        protocol,
        IpNumber::IPV6_HEADER_HOP_BY_HOP
            | IpNumber::IPV6_ROUTE_HEADER
            | IpNumber::IPV6_FRAGMENTATION_HEADER
            | IpNumber::IPV6_DESTINATION_OPTIONS
    )
}

/// The source and destination ports. They are zero for a protocol without ports, and `None` if this
/// packet does not show them.
fn ports(headers: &FlowHeaders<'_>) -> Option<(u16, u16)> {
    match headers.protocol {
        IpNumber::TCP | IpNumber::UDP | IpNumber::UDP_LITE | IpNumber::SCTP | IpNumber::DCCP => {
            let (source, rest) =
                headers.payload.split_first_chunk().filter(|_| headers.is_first)?;
            Some((u16::from_be_bytes(*source), u16::from_be_bytes(*rest.first_chunk()?)))
        }
        protocol if is_skipped(protocol) => None,
        _ => Some((0, 0)),
    }
}
