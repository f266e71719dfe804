//! Finds out whether another host has an address that the link has derived and is about to take.
//!
//! IP mode asks the members by discovery. Ethernet mode probes with ARP or neighbour discovery, which
//! also finds containers and VMs, and needs no `discover`.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::daemon::reconcile::interface::Interface;
use crate::daemon::thread_messages::{AddressHolder, LinkUpdate, UpdateSender};
use crate::netdev::{AddressProbe, ProbeReply};
use crate::packet::Mode;

/// The time between two rounds of a check.
pub(super) const ROUND: Duration = Duration::from_millis(200);
/// An address counts as free after this many rounds without an answer. That is long enough for
/// discovery to repeat its request once.
const SILENT_ROUNDS: u32 = 6;
/// How soon an address that another host has is checked again.
const RECHECK: Duration = Duration::from_secs(5);
/// In Ethernet mode, how long a host may be silent and still keep its address, as it is while its
/// daemon restarts. IP mode needs no such time, because the neighbour table remembers a silent
/// member.
const ETHERNET_GRACE: Duration = Duration::from_secs(30);

/// The progress or result of a check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum CheckState {
    /// The link is down or has no carrier, so it cannot ask.
    Offline,
    Pending,
    Free,
    /// Another host has the address. The text is that host's endpoint or MAC address.
    HeldBy(String),
}

pub(super) struct DuplicateCheck {
    address: IpAddr,
    state: CheckState,
    silent_rounds: u32,
    next_round: Instant,
    /// Until this time, silence does not prove that the last holder of the address has gone.
    held_until: Instant,
    probe: Option<AddressProbe>,
}

impl DuplicateCheck {
    /// Whether a link with these settings can run a check. In IP mode without discovery it cannot,
    /// and need not: traffic follows only the permanent neighbours, so no host can take another's
    /// traffic.
    pub(super) fn is_possible(settings: &Settings) -> bool {
        settings.discover || settings.mode == Mode::Ethernet
    }

    pub(super) fn new(address: IpAddr, now: Instant) -> Self {
        Self {
            address,
            state: CheckState::Pending,
            silent_rounds: 0,
            next_round: now,
            held_until: now,
            probe: None,
        }
    }

    pub(super) fn state(&self) -> &CheckState {
        &self.state
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.state != CheckState::Free).then_some(self.next_round)
    }

    pub(super) fn set_holder(&mut self, holder: &impl ToString, mode: Mode, now: Instant) {
        self.state = CheckState::HeldBy(holder.to_string());
        self.held_until = if mode == Mode::Ethernet { now + ETHERNET_GRACE } else { now };
        self.restart_at(now + RECHECK);
    }

    /// Forgets the rounds so far, and schedules the first round again.
    fn restart_at(&mut self, until: Instant) {
        (self.silent_rounds, self.next_round, self.probe) = (0, until, None);
    }

    /// Collects the answers to the last round and begins the next, if that is due.
    pub(super) fn advance(
        &mut self,
        interface: &Interface,
        control: &UpdateSender,
        mode: Mode,
        now: Instant,
    ) {
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if !is_due && self.state != CheckState::Offline {
            return;
        }
        self.next_round = now + ROUND;
        let is_last = self.silent_rounds >= SILENT_ROUNDS;
        let (reply, replied) = mpsc::channel();
        let asks = mode == Mode::Ip && !is_last;
        control.update_link(LinkUpdate::FindHolder { address: self.address, asks, reply });
        let was_held = matches!(self.state, CheckState::HeldBy(_));
        match replied.try_recv().unwrap_or(AddressHolder::Offline) {
            AddressHolder::Member(member) => return self.set_holder(&member, mode, now),
            AddressHolder::Offline => {
                if !was_held {
                    self.state = CheckState::Offline;
                }
                return self.restart_at(now + ROUND);
            }
            AddressHolder::Nobody if was_held => {}
            AddressHolder::Nobody => self.state = CheckState::Pending,
        }
        for reply in self.probe.iter().flat_map(AddressProbe::replies).collect::<Vec<_>>() {
            match reply {
                ProbeReply::Holder(mac) => return self.set_holder(&mac, mode, now),
                // Of two hosts that probe at once, the one with the lower MAC address goes first.
                ProbeReply::Rival(mac) if Some(mac) < interface.info().mac => {
                    return self.restart_at(now + ROUND * SILENT_ROUNDS);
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
            self.restart_at(now + RECHECK);
        } else {
            self.state = CheckState::Free;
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
