//! Chooses the peer for each packet. This file has all that differs between IP mode and Ethernet
//! mode.

pub mod fdb;
mod flow_dissector;
pub mod icmp;
mod mac_learning;
pub mod next_hop;
mod routing_loop;
pub mod source_check;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use self::fdb::Fdb;
use self::icmp::MtuCheck;
use self::mac_learning::MacLearning;
use self::next_hop::{Hop, NextHops};
use self::routing_loop::RoutingLoopCheck;
use super::context::Round;
use super::counters::Loss;
use crate::packet::{self, EthernetHeader, Mode, Offload};
use crate::rail::{PeerId, Queue};

/// How a worker chooses the peer for a packet from the device.
pub enum Forwarding {
    /// By routes and neighbours.
    Ip(NextHops),
    /// By learned MAC addresses.
    Ethernet(MacLearning),
}

impl Forwarding {
    /// Forwarding for Ethernet mode if the link has a forwarding database, and otherwise for IP
    /// mode.
    pub fn new(fdb: Option<Arc<Fdb>>) -> Self {
        fdb.map_or_else(
            || Self::Ip(NextHops::default()),
            |fdb| Self::Ethernet(MacLearning::new(fdb)),
        )
    }

    pub(crate) fn mode(&self) -> Mode {
        match self {
            Self::Ip(_) => Mode::Ip,
            Self::Ethernet(_) => Mode::Ethernet,
        }
    }

    /// Finds where a packet from the device goes.
    #[inline]
    pub(crate) fn hop_of(&mut self, packet: &[u8], now: Instant) -> Result<Hop, Loss> {
        match self {
            Self::Ip(next_hops) => next_hops.of(packet),
            Self::Ethernet(macs) => macs.hop_of(packet, now),
        }
    }

    /// Learns from the source address of a peer's packet. In Ethernet mode it updates the
    /// forwarding database. In IP mode it returns a link-local source, which the control thread
    /// must learn.
    #[inline]
    pub(in crate::worker) fn note_source<Q: Queue>(
        &self,
        peer: PeerId,
        packet: &[u8],
        round: &Round<'_, Q>,
    ) -> Result<Option<IpAddr>, Loss> {
        match self {
            Self::Ip(_) => Ok(packet::link_local_source(packet)),
            Self::Ethernet(macs) => macs.learn(peer, packet, round).map(|()| None),
        }
    }

    /// Decides whether to deliver a peer's packet that is longer than the MTU.
    ///
    /// A broadcast is always delivered. No ICMP error may answer it, so its sender could never
    /// learn to send smaller ones.
    pub(crate) fn check_mtu(&self, packet: &[u8], offload: Offload, mtu: u16) -> MtuCheck {
        let complaint = match self {
            Self::Ip(next_hops) => {
                packet::too_big(packet, offload, mtu).filter(|_| !next_hops.is_broadcast(packet))
            }
            Self::Ethernet(_) => {
                let header = EthernetHeader::of(packet).ok();
                let Some(header) = header.filter(|it| it.destination.is_unicast()) else {
                    return MtuCheck::Fits;
                };
                let payload = packet.get(header.len..).unwrap_or_default();
                if !header.is_ip && payload.len() > mtu.into() {
                    return MtuCheck::TooBig(None);
                }
                packet::too_big(payload, offload.after(header.len), mtu)
            }
        };
        complaint.map_or(MtuCheck::Fits, |complaint| MtuCheck::TooBig(Some(complaint)))
    }

    /// The routes and neighbours, or `None` in Ethernet mode, where the kernel resolves next hops
    /// itself.
    pub(crate) fn next_hops(&mut self) -> Option<&mut NextHops> {
        if let Self::Ip(next_hops) = self { Some(next_hops) } else { None }
    }

    pub(crate) fn loop_check(&mut self) -> &mut RoutingLoopCheck {
        match self {
            Self::Ip(next_hops) => next_hops.loop_check(),
            Self::Ethernet(macs) => macs.loop_check(),
        }
    }
}
