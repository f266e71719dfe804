//! Which peer takes an Ethernet frame. Nothing goes from one peer to another, so there is no loop.

use std::sync::Arc;
use std::time::Instant;

use super::counters::{Counters, Loss};
use super::fdb::{Fdb, Station};
use super::loops::LoopCheck;
use super::next_hop::Hop;
use crate::packet::{self, EthernetHeader};
use crate::rail::PeerId;

/// One worker's use of the table of learnt addresses.
pub struct Switch {
    fdb: Arc<Fdb>,
    loops: LoopCheck,
}

impl Switch {
    /// For a link with this table.
    pub fn new(fdb: Arc<Fdb>) -> Self {
        Self { fdb, loops: LoopCheck::default() }
    }

    /// Looks up a frame from the device.
    pub(super) fn hop_of(&self, frame: &[u8], now: Instant) -> Result<Hop, Loss> {
        let EthernetHeader { destination, source, vlan, len, is_ip } =
            EthernetHeader::of(frame).map_err(|_| Loss::Malformed)?;
        let addresses = || packet::addresses(frame.get(len..).unwrap_or_default());
        if is_ip && vlan == 0 && addresses().is_ok_and(|pair| self.loops.is_loop(pair)) {
            return Err(Loss::Loop);
        }
        if !destination.is_unicast() {
            // A station that has moved to this host says so by a broadcast.
            self.fdb.forget(Station { vlan, mac: source });
            return Ok(Hop::Everyone);
        }
        Ok(Hop::Station(self.fdb.look_up(Station { vlan, mac: destination }, now)))
    }

    /// Learns the source of a peer's frame.
    pub(super) fn learn(
        &self,
        peer: PeerId,
        frame: &[u8],
        counters: &Counters,
        now: Instant,
    ) -> Result<(), Loss> {
        let header = EthernetHeader::of(frame).map_err(|_| Loss::BadFrame)?;
        let station = Station { vlan: header.vlan, mac: header.source };
        if station.mac.is_unicast() && !self.fdb.learn(station, peer, now) {
            counters.unlearnt.add(1);
        }
        Ok(())
    }

    pub(super) fn loops(&mut self) -> &mut LoopCheck {
        &mut self.loops
    }
}
