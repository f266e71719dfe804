//! From the device to the peers: read a packet, find its next hop, and place it.

use std::io;
use std::time::Instant;

use super::attachment::RailQueue;
use super::outlet::fill;
use super::outlets::Outlets;
use super::pause::PauseBudget;
use super::unresolved::Unresolved;
use super::worker::Shared;
use super::{Device, Hop, Loss, NextHops, PeerId, Report};
use crate::fabric::Queue;
use crate::packet::{Offload, VIRTIO_HEADER};
use crate::pool::{Buffer, Pool};
use crate::ring::Guard;
use crate::wire::{self, FIRST_PACKET, MAX_PACKET, MESSAGE_HEADER};

/// One round reads at most this many packets, and stops at this many bytes.
const ROUND_PACKETS: usize = 64;
const ROUND_BYTES: usize = 512 << 10;

pub(super) struct Transmitter {
    pub(super) outlets: Outlets,
    pub(super) hops: NextHops,
    pub(super) unresolved: Unresolved,
    /// Where the next read lands: a message of one frame, lacking only its tag.
    landing: Buffer,
    /// The peer whose ring has no room for what has landed, and how long it may take to make some.
    paused: Option<(PeerId, Instant)>,
    budget: PauseBudget,
    device_gone: bool,
}

impl Transmitter {
    pub(super) fn new(pool: Pool, landing: Buffer) -> Self {
        let (outlets, (hops, unresolved, budget)) = (Outlets::new(pool), Default::default());
        Self { outlets, hops, unresolved, landing, paused: None, budget, device_gone: false }
    }

    /// Reads a round of packets and posts them. True if it did any work.
    pub(super) fn run<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        device: &mut impl Device,
        shared: &Shared<Q>,
        now: Instant,
    ) -> bool {
        // Frames that have waited go first, and may let a paused one follow.
        let mut worked = self.outlets.post(guard, queue, shared, now);
        if let Some((peer, deadline)) = self.paused
            && self.outlets.place((peer, &mut self.landing), now < deadline, guard, shared)
        {
            self.paused = None;
            self.budget.spend(now);
            worked = true;
        }
        let (mut packets, mut bytes) = (0, 0);
        while self.is_reading() && packets < ROUND_PACKETS && bytes < ROUND_BYTES {
            match self.read(device) {
                Ok(Some(hop)) => {
                    bytes += self.landing.len();
                    self.send(hop, guard, shared, now);
                }
                Ok(None) if self.device_gone => shared.report(Report::DeviceGone),
                Ok(None) => {
                    self.budget.caught_up();
                    break;
                }
                Err(reason) => shared.counters.lose(reason, 1, None),
            }
            packets += 1;
        }
        worked |= self.outlets.post(guard, queue, shared, now);
        shared.counters.tx_free.set(self.outlets.pool.free() as u64 + 1);
        shared
            .counters
            .waiting
            .set((self.outlets.waiting_bytes() + self.unresolved.bytes()) as u64);
        worked || packets > 0
    }

    /// Lands the next frame, and finds its hop. `None` if there is none.
    #[inline]
    fn read(&mut self, device: &mut impl Device) -> Result<Option<Hop>, Loss> {
        if !self.unresolved.next(|frame| fill(&mut self.landing, frame)) {
            let space = self.landing.whole();
            let read = space.get_mut(FIRST_PACKET - VIRTIO_HEADER..).ok_or(Loss::Oversize)?;
            let len = match device.read(read) {
                Ok(len) => len.saturating_sub(VIRTIO_HEADER),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.raw_os_error() == Some(libc::EBADFD) => {
                    self.device_gone = true;
                    return Ok(None);
                }
                Err(_) => return Err(Loss::TunRead),
            };
            let header = read.first_chunk().filter(|_| len <= MAX_PACKET).ok_or(Loss::Oversize)?;
            let offload = Offload::parse(*header).map_err(|_| Loss::Malformed)?;
            let header = space.get_mut(MESSAGE_HEADER..FIRST_PACKET).ok_or(Loss::Oversize)?;
            header.copy_from_slice(&wire::frame_header(len, offload));
            self.landing.set_len(FIRST_PACKET + len);
        }
        self.hops.of(self.landing.get(FIRST_PACKET..).unwrap_or_default()).map(Some)
    }

    /// Places the frame that has landed, or pauses for it.
    #[inline]
    fn send<Q: Queue>(
        &mut self,
        hop: Hop,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        shared: &Shared<Q>,
        now: Instant,
    ) {
        let frame = self.landing.get(MESSAGE_HEADER..).unwrap_or_default();
        match hop {
            Hop::Peer(peer) => {
                self.budget.saw(peer, now);
                if !self.outlets.place((peer, &mut self.landing), true, guard, shared) {
                    self.paused = Some((peer, now + self.budget.allowance(now)));
                }
            }
            Hop::Everyone => self.outlets.broadcast(frame, shared),
            Hop::Unknown(address) => {
                let ask = || shared.report(Report::Unresolved(address));
                if !self.unresolved.hold(address, frame, ask) {
                    shared.counters.lose(Loss::UnresolvedFull, 1, None);
                }
            }
        }
    }

    /// Whether a packet on the device is a reason to wake.
    pub(super) fn is_reading(&self) -> bool {
        self.paused.is_none() && !self.device_gone
    }

    /// When the current pause ends.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused.map(|(_, deadline)| deadline)
    }
}
