//! The source check, which keeps a peer with a certificate from sending in another member's name.
//!
//! Most packets have a source that is in the certificate, and cost only one comparison. The others
//! need a route lookup, as in the kernel's reverse path filter.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::next_hop::NextHops;
use crate::packet::routing::Flow;
use crate::packet::{self, AddressPair, Offload};
use crate::rail::PeerId;

const IPV4_HEADER: u16 = 20;
const IPV6_HEADER: u16 = 40;

/// The addresses in a peer's certificate, as sorted numbers.
pub struct CertifiedAddresses {
    v4: Box<[u32]>,
    v6: Box<[u128]>,
}

impl CertifiedAddresses {
    pub fn new(addresses: &[IpAddr]) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for address in addresses {
            match address {
                IpAddr::V4(address) => v4.push(address.to_bits()),
                IpAddr::V6(address) => v6.push(address.to_bits()),
            }
        }
        v4.sort_unstable();
        v6.sort_unstable();
        Self { v4: v4.into(), v6: v6.into() }
    }

    /// Whether the source of a packet is one of these addresses. Like the kernel, this tells the
    /// family by the version field alone.
    #[inline]
    pub fn has_source_of(&self, packet: &[u8], offload: Offload) -> bool {
        match *packet {
            [0x40..=0x4f, _, _, _, _, _, _, _, _, _, _, _, a, b, c, d, ..] => {
                self.has_v4(Ipv4Addr::new(a, b, c, d)) && spares_header(offload, IPV4_HEADER)
            }
            [0x60..=0x6f, _, _, _, _, _, _, _, ref rest @ ..] => {
                rest.first_chunk::<16>().is_some_and(|&source| self.has_v6(source.into()))
                    && spares_header(offload, IPV6_HEADER)
            }
            _ => false,
        }
    }

    fn has(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.has_v4(address),
            IpAddr::V6(address) => self.has_v6(address),
        }
    }

    #[inline]
    fn has_v4(&self, address: Ipv4Addr) -> bool {
        self.v4.binary_search(&address.to_bits()).is_ok()
    }

    #[inline]
    fn has_v6(&self, address: Ipv6Addr) -> bool {
        self.v6.binary_search(&address.to_bits()).is_ok()
    }
}

/// Whether completing the checksum leaves an IP header of this length unchanged. The sender chooses
/// where the checksum is written, and could otherwise change the source after it has been checked.
#[inline]
fn spares_header(offload: Offload, header: u16) -> bool {
    offload.checksum.is_none_or(|checksum| checksum.start >= header)
}

/// The peer that has sent a packet.
#[derive(Clone, Copy)]
pub struct CertifiedPeer<'a> {
    pub id: PeerId,
    pub addresses: &'a CertifiedAddresses,
}

impl CertifiedPeer<'_> {
    /// Whether the peer may send a packet whose source is not in its certificate.
    #[inline(never)]
    pub fn may_forward(self, packet: &[u8], offload: Offload, next_hops: &mut NextHops) -> bool {
        let Ok(pair) = AddressPair::of(packet) else { return false };
        let (source, destination) = pair.addresses();
        if !spares_header(offload, if source.is_ipv4() { IPV4_HEADER } else { IPV6_HEADER }) {
            return false;
        }
        let is_own_source = if packet::is_link_local(source) {
            !next_hops.routes().own.contains(&source)
                && next_hops.neighbour(source).is_none_or(|owner| owner == self.id)
        } else {
            source.is_unspecified()
                || self.is_next_hop(source, next_hops, |next_hops| {
                    next_hops.read_received(pair, packet).map(Flow::reversed)
                })
        };
        // Any router behind the peer may report an error, from an address that we have no route to.
        is_own_source
            || offload == Offload::default()
                && packet::quoted_by_icmp_error(packet)
                    .is_some_and(|quoted| self.has_carried(quoted, destination, next_hops))
    }

    /// Whether the packet that an ICMP error to `recipient` quotes was routed to this peer.
    fn has_carried(self, quoted: &[u8], recipient: IpAddr, next_hops: &mut NextHops) -> bool {
        let Ok(pair) = AddressPair::of(quoted) else { return false };
        let (source, destination) = pair.addresses();
        source == recipient
            && (self.addresses.has(destination)
                || self.is_next_hop(destination, next_hops, |it| it.read_received(pair, quoted)))
    }

    /// Whether this peer is any of the next hops towards an address. `flow` is called only if the
    /// route depends on more than the address.
    fn is_next_hop(
        self,
        address: IpAddr,
        next_hops: &mut NextHops,
        flow: impl FnOnce(&mut NextHops) -> Option<Flow>,
    ) -> bool {
        if !packet::is_unicast(address) || next_hops.routes().own.contains(&address) {
            return false;
        }
        // A gateway is resolved only when we first send through it, and it may send to us earlier.
        let is_this_peer = |next_hops: &NextHops, hop| {
            next_hops.neighbour(hop).map_or_else(|| self.addresses.has(hop), |it| it == self.id)
        };
        if let Some(way) = next_hops.routes().by_destination(address) {
            return way.any_next_hop(address, |hop| is_this_peer(next_hops, hop));
        }
        let way = flow(next_hops).and_then(|flow| next_hops.routes().by_rules(&flow).ok());
        way.is_some_and(|way| way.any_next_hop(address, |hop| is_this_peer(next_hops, hop)))
    }
}
