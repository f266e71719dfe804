//! Forwarding in Ethernet mode: learns source MAC addresses, and looks up destinations.
//!
//! A frame is never forwarded from one peer to another, so the peers cannot form a bridging loop.

use std::sync::Arc;
use std::time::Instant;

use super::fdb::{Fdb, FdbKey};
use super::next_hop::Hop;
use super::routing_loop::RoutingLoopCheck;
use crate::packet::{self, EthernetHeader};
use crate::rail::{PeerId, Queue};
use crate::worker::context::Round;
use crate::worker::counters::Loss;

/// One worker's access to the link's forwarding database.
pub struct MacLearning {
    fdb: Arc<Fdb>,
    loop_check: RoutingLoopCheck,
}

impl MacLearning {
    pub(super) fn new(fdb: Arc<Fdb>) -> Self {
        Self { fdb, loop_check: RoutingLoopCheck::default() }
    }

    /// Finds where a frame from the device goes.
    pub(super) fn hop_of(&self, frame: &[u8], now: Instant) -> Result<Hop, Loss> {
        let EthernetHeader { destination, source, vlan, len, is_ip } =
            EthernetHeader::of(frame).map_err(|_| Loss::Malformed)?;
        let addresses = || packet::addresses(frame.get(len..).unwrap_or_default());
        if is_ip
            && vlan == 0
            && addresses().is_ok_and(|(from, to)| self.loop_check.is_loop(from, to))
        {
            return Err(Loss::Loop);
        }
        if !destination.is_unicast() {
            // A VM or container that has moved to this host announces itself by a broadcast, so any
            // entry that points to its old host is stale.
            self.fdb.forget(FdbKey { vlan, mac: source });
            return Ok(Hop::Everyone);
        }
        Ok(Hop::ByMac(self.fdb.look_up(FdbKey { vlan, mac: destination }, now)))
    }

    /// Learns the source address of a peer's frame.
    pub(super) fn learn<Q: Queue>(
        &self,
        peer: PeerId,
        frame: &[u8],
        round: &Round<'_, Q>,
    ) -> Result<(), Loss> {
        let header = EthernetHeader::of(frame).map_err(|_| Loss::BadFrame)?;
        let source = FdbKey { vlan: header.vlan, mac: header.source };
        if source.mac.is_unicast() && !self.fdb.learn(source, peer, round.now) {
            round.reporter.counters().unlearnt.add(1);
        }
        Ok(())
    }

    pub(super) fn loop_check(&mut self) -> &mut RoutingLoopCheck {
        &mut self.loop_check
    }
}
