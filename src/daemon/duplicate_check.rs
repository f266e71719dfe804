//! Finds out whether another host has an address that the link has derived and is about to take.
//!
//! IP mode asks the members by discovery. Ethernet mode probes with ARP or neighbour discovery, which
//! also finds containers and VMs, and needs no `discover`.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::interface::Interface;
use super::messages::{ControlThread, Sighting, Update};
use crate::config::Settings;
use crate::netdev::{AddressProbe, ProbeReply};
use crate::packet::Mode;

/// The time between two rounds of a check.
pub(super) const ROUND: Duration = Duration::from_millis(200);
/// An address is free after this many rounds of silence. That covers discovery's second question.
const SILENT_ROUNDS: u32 = 6;
/// How soon an address that another host has is checked again.
const RECHECK: Duration = Duration::from_secs(5);
/// How long a station on Ethernet may be silent, as it is while its daemon restarts, and still keep
/// its address. In IP mode the neighbour table remembers a silent member.
const STATION_GRACE: Duration = Duration::from_secs(30);

/// How a check stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The link is down or has no carrier, so it cannot ask.
    Offline,
    Pending,
    Free,
    /// This host has the address, by its endpoint or its MAC address.
    HeldBy(String),
}

pub(super) struct DuplicateCheck {
    address: IpAddr,
    verdict: Verdict,
    silent_rounds: u32,
    next_round: Instant,
    /// Until then, silence does not show that the last holder has gone.
    held_until: Instant,
    probe: Option<AddressProbe>,
}

impl DuplicateCheck {
    /// Whether a link with these settings can ask. In IP mode without discovery, traffic follows the
    /// permanent neighbours only, so no host can take another's.
    pub(super) fn is_possible(settings: &Settings) -> bool {
        settings.discover || settings.mode == Mode::Ethernet
    }

    pub(super) fn new(address: IpAddr, now: Instant) -> Self {
        Self {
            address,
            verdict: Verdict::Pending,
            silent_rounds: 0,
            next_round: now,
            held_until: now,
            probe: None,
        }
    }

    pub(super) fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.verdict != Verdict::Free).then_some(self.next_round)
    }

    pub(super) fn set_holder(&mut self, holder: &impl ToString, mode: Mode, now: Instant) {
        self.verdict = Verdict::HeldBy(holder.to_string());
        self.held_until = if mode == Mode::Ethernet { now + STATION_GRACE } else { now };
        self.pause(now + RECHECK);
    }

    fn pause(&mut self, until: Instant) {
        (self.silent_rounds, self.next_round, self.probe) = (0, until, None);
    }

    /// Collects the answers to the last round and begins the next, if that is due.
    pub(super) fn advance(
        &mut self,
        interface: &Interface,
        control: &ControlThread,
        mode: Mode,
        now: Instant,
    ) {
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if !is_due && self.verdict != Verdict::Offline {
            return;
        }
        self.next_round = now + ROUND;
        let is_last = self.silent_rounds >= SILENT_ROUNDS;
        let (reply, replied) = mpsc::channel();
        let asks = mode == Mode::Ip && !is_last;
        control.call(Update::FindHolder { address: self.address, asks, reply });
        let was_held = matches!(self.verdict, Verdict::HeldBy(_));
        match replied.try_recv().unwrap_or(Sighting::Offline) {
            Sighting::Member(member) => return self.set_holder(&member, mode, now),
            Sighting::Offline => {
                if !was_held {
                    self.verdict = Verdict::Offline;
                }
                return self.pause(now + ROUND);
            }
            Sighting::Nobody if was_held => {}
            Sighting::Nobody => self.verdict = Verdict::Pending,
        }
        for reply in self.probe.iter().flat_map(AddressProbe::replies).collect::<Vec<_>>() {
            match reply {
                ProbeReply::Holder(station) => return self.set_holder(&station, mode, now),
                // Of two hosts that probe at once, the one with the lower MAC address goes first.
                ProbeReply::Rival(station) if Some(station) < interface.info().mac => {
                    return self.pause(now + ROUND * SILENT_ROUNDS);
                }
                ProbeReply::Rival(_) => {}
            }
        }
        if !is_last {
            self.silent_rounds += 1;
            if mode == Mode::Ethernet
                && let Err(error) = self.send_probe(interface)
                && self.silent_rounds == 1
            {
                tracing::warn!("cannot ask whether another host has {}: {error}", self.address);
            }
        } else if now < self.held_until {
            self.pause(now + RECHECK);
        } else {
            self.verdict = Verdict::Free;
        }
    }

    fn send_probe(&mut self, interface: &Interface) -> std::io::Result<()> {
        let (device, address) = (interface.info(), self.address);
        let open = || interface.namespace().within(|| AddressProbe::open(device.index, address));
        let probe = self.probe.take().map_or_else(open, Ok)?;
        let probe = self.probe.insert(probe);
        device.mac.map_or(Ok(()), |mac| probe.send(mac))
    }
}
