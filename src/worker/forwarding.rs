//! All that a worker does differently in the two modes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::counters::{Counters, Loss};
use super::fdb::Fdb;
use super::icmp::Fit;
use super::loops::LoopCheck;
use super::next_hop::{Hop, NextHops};
use super::switch::Switch;
use crate::packet::{self, EthernetHeader, Mode, Offload};
use crate::rail::PeerId;

/// How a worker chooses the peer for what the device gives it.
pub enum Forwarding {
    /// By routes and neighbours.
    Ip(NextHops),
    /// By learnt MAC addresses.
    Ethernet(Switch),
}

impl Forwarding {
    /// That of Ethernet mode if the link has a table for it, and otherwise that of IP mode.
    pub fn new(fdb: Option<Arc<Fdb>>) -> Self {
        fdb.map_or_else(|| Self::Ip(NextHops::default()), |fdb| Self::Ethernet(Switch::new(fdb)))
    }

    pub(super) fn mode(&self) -> Mode {
        match self {
            Self::Ip(_) => Mode::Ip,
            Self::Ethernet(_) => Mode::Ethernet,
        }
    }

    /// Looks up a packet from the device.
    #[inline]
    pub(super) fn hop_of(&mut self, packet: &[u8], now: Instant) -> Result<Hop, Loss> {
        match self {
            Self::Ip(next_hops) => next_hops.of(packet),
            Self::Ethernet(switch) => switch.hop_of(packet, now),
        }
    }

    /// Looks at where a peer's packet comes from. A source that the control thread must learn, which
    /// is a link-local one in IP mode, is returned.
    #[inline]
    pub(super) fn note_source(
        &self,
        peer: PeerId,
        packet: &[u8],
        counters: &Counters,
        now: Instant,
    ) -> Result<Option<IpAddr>, Loss> {
        match self {
            Self::Ip(_) => Ok(packet::link_local_source(packet)),
            Self::Ethernet(switch) => switch.learn(peer, packet, counters, now).map(|()| None),
        }
    }

    /// Whether the device takes a peer's packet that has more bytes than its MTU. No error may answer
    /// a broadcast, so its sender could never learn to send less, and it is taken whole.
    pub(super) fn fit_of(&self, packet: &[u8], offload: Offload, mtu: u16) -> Fit {
        let complaint = match self {
            Self::Ip(next_hops) => {
                packet::too_big(packet, offload, mtu).filter(|_| !next_hops.is_broadcast(packet))
            }
            Self::Ethernet(_) => {
                let header = EthernetHeader::of(packet).ok();
                let Some(header) = header.filter(|it| it.destination.is_unicast()) else {
                    return Fit::Fits;
                };
                let payload = packet.get(header.len..).unwrap_or_default();
                if !header.is_ip && payload.len() > mtu.into() {
                    return Fit::TooBig(None);
                }
                packet::too_big(payload, offload.after(header.len), mtu)
            }
        };
        complaint.map_or(Fit::Fits, |complaint| Fit::TooBig(Some(complaint)))
    }

    /// The routes and neighbours, unless the kernel does without our copy of them.
    pub(super) fn next_hops(&mut self) -> Option<&mut NextHops> {
        if let Self::Ip(next_hops) = self { Some(next_hops) } else { None }
    }

    pub(super) fn loops(&mut self) -> &mut LoopCheck {
        match self {
            Self::Ip(next_hops) => next_hops.loops(),
            Self::Ethernet(switch) => switch.loops(),
        }
    }
}
