//! From the device to the peers: read a packet, find its next hop, and hand it to that peer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::attachment::RailQueue;
use super::back_pressure::PauseBudget;
use super::batching::start_message;
use super::counters::Loss;
use super::device::{Device, DeviceError};
use super::forwarding::Forwarding;
use super::next_hop::Hop;
use super::orders::Report;
use super::peers::Peers;
use super::reporter::Reporter;
use super::unresolved::Unresolved;
use crate::packet::routing::Routes;
use crate::packet::{Offload, VIRTIO_HEADER};
use crate::pool::{Buffer, Pool};
use crate::rail::PeerId;
use crate::rail::Queue;
use crate::ring::Guard;
use crate::wire::{self, FIRST_PACKET, MAX_PACKET, MESSAGE_HEADER};

/// One round reads at most this many packets, and stops at this many bytes.
const ROUND_PACKETS: usize = 64;
const ROUND_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
enum State {
    Reading,
    /// Back-pressure: the peer's ring or backlog has no room for the packet that was read last.
    Paused {
        peer: PeerId,
        until: Instant,
    },
    DeviceGone,
}

pub(super) struct Transmitter {
    state: State,
    peers: Peers,
    forwarding: Forwarding,
    unresolved: Unresolved,
    /// The packet that was read last, as a message of one frame that lacks only its tag.
    read_buffer: Buffer,
    pause_budget: PauseBudget,
    /// How many bytes the last round has read.
    round_bytes: usize,
}

impl Transmitter {
    pub(super) fn new(forwarding: Forwarding, pool: Pool, read_buffer: Buffer) -> Self {
        Self {
            state: State::Reading,
            peers: Peers::new(forwarding.mode(), pool),
            forwarding,
            unresolved: Unresolved::new(),
            read_buffer,
            pause_budget: PauseBudget::default(),
            round_bytes: 0,
        }
    }

    /// Reads a round of packets and posts them. True if it did any work.
    pub(super) fn run<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        device: &mut impl Device,
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        self.peers.tick_if_due(guard, queues, reporter, now);
        // Frames that have waited go first, and may let a paused one follow.
        let mut has_worked = self.peers.post(guard, queues, reporter, now);
        if let State::Paused { peer, until } = self.state
            && self.peers.send(peer, &mut self.read_buffer, now < until, guard, reporter)
        {
            self.state = State::Reading;
            self.pause_budget.spend(now);
            has_worked = true;
        }
        let mut packets = 0;
        self.round_bytes = 0;
        while self.is_reading() && packets < ROUND_PACKETS && self.round_bytes < ROUND_BYTES {
            match self.read(device, reporter, now) {
                Ok(Some(hop)) => {
                    self.round_bytes += self.read_buffer.len();
                    self.forward(hop, guard, reporter, now);
                }
                Ok(None) => break,
                Err(reason) => reporter.count_drops(reason, 1, None),
            }
            packets += 1;
        }
        has_worked |= self.peers.post(guard, queues, reporter, now);

        let waiting_bytes = self.peers.waiting_bytes() + self.unresolved.bytes();
        reporter.counters().waiting.set(waiting_bytes as u64);
        reporter.counters().tx_free.set(self.peers.free_buffers() as u64 + 1);
        has_worked || packets > 0
    }

    /// Puts the next frame into the read buffer, and finds its hop. `None` if there is none.
    #[inline]
    fn read<Q: Queue>(
        &mut self,
        device: &mut impl Device,
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> Result<Option<Hop>, Loss> {
        if !self.unresolved.take_released(|frame| start_message(&mut self.read_buffer, frame)) {
            // The packet goes where a message has it, so that it need not be moved.
            let room = self.read_buffer.whole().get_mut(FIRST_PACKET - VIRTIO_HEADER..);
            match device.read(room.ok_or(Loss::Oversize)?) {
                Ok(len) => make_frame(&mut self.read_buffer, len.saturating_sub(VIRTIO_HEADER))?,
                Err(DeviceError::Empty) => {
                    self.pause_budget.caught_up();
                    return Ok(None);
                }
                Err(DeviceError::Gone) => {
                    self.state = State::DeviceGone;
                    reporter.send(Report::DeviceGone);
                    return Ok(None);
                }
                Err(DeviceError::Down | DeviceError::Failed) => return Err(Loss::TunRead),
            }
        }
        let packet = self.read_buffer.get(FIRST_PACKET..).unwrap_or_default();
        self.forwarding.hop_of(packet, now).map(Some)
    }

    /// Passes on the frame in the read buffer, or pauses for it.
    #[inline]
    fn forward<Q: Queue>(
        &mut self,
        hop: Hop,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let frame = self.read_buffer.get(MESSAGE_HEADER..).unwrap_or_default();
        let peer = match hop {
            Hop::Peer(peer) => peer,
            Hop::Detour(failed, peer) => {
                self.peers.try_again(failed, reporter);
                peer
            }
            Hop::Station(Some(peer)) if self.peers.contains(peer) => {
                self.peers.finish_floods(peer, guard, reporter);
                peer
            }
            Hop::Station(_) => {
                let frame = self.read_buffer.get_mut(MESSAGE_HEADER..).unwrap_or_default();
                return self.peers.flood(frame, reporter);
            }
            Hop::Everyone => return self.peers.broadcast(frame, reporter),
            Hop::Unknown(address) => {
                let ask = || reporter.send(Report::Unresolved(address));
                if !self.unresolved.hold(address, frame, ask) {
                    reporter.count_drops(Loss::UnresolvedFull, 1, None);
                }
                return;
            }
        };
        self.pause_budget.saw(peer, now);
        if !self.peers.send(peer, &mut self.read_buffer, true, guard, reporter) {
            let until = now + self.pause_budget.allowance(now);
            self.state = State::Paused { peer, until };
        }
    }

    #[inline]
    pub(super) fn round_bytes(&self) -> usize {
        self.round_bytes
    }

    /// Whether a packet on the device is a reason to wake.
    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading)
    }

    /// When the current pause ends, or the peers need a tick.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        let tick = self.peers.next_tick();
        match self.state {
            State::Paused { until, .. } => Some(tick.map_or(until, |at| at.min(until))),
            State::Reading | State::DeviceGone => tick,
        }
    }

    #[inline]
    pub(super) fn peers(&mut self) -> &mut Peers {
        &mut self.peers
    }

    #[inline]
    pub(super) fn forwarding(&mut self) -> &mut Forwarding {
        &mut self.forwarding
    }

    /// Has routes with several gateways avoid a peer, or use it again.
    pub(super) fn set_failed(&mut self, peer: PeerId, has_failed: bool) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_failed(peer, has_failed);
        }
    }

    /// Changes a neighbour, and has the frames that wait for its address looked up again.
    pub(super) fn set_neighbour(&mut self, address: IpAddr, peer: Option<PeerId>) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_neighbour(address, peer);
            self.unresolved.release(address);
        }
    }

    /// Changes the routes, and has all frames that wait for an address looked up again.
    pub(super) fn set_routes(&mut self, routes: Arc<Routes>) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_routes(routes);
            self.unresolved.release_all();
        }
    }

    /// Drops the frames that wait for an address, and shows each to `dropped`.
    pub(super) fn give_up_address(&mut self, address: IpAddr, dropped: impl FnMut(&[u8])) {
        self.unresolved.give_up(address, dropped);
    }
}

/// Replaces the virtio-net header before a packet of `len` bytes with a frame header.
#[inline]
fn make_frame(message: &mut Buffer, len: usize) -> Result<(), Loss> {
    if len > MAX_PACKET {
        return Err(Loss::Oversize);
    }
    let header = message.whole().get_mut(MESSAGE_HEADER..FIRST_PACKET).ok_or(Loss::Oversize)?;
    let virtio = *header.last_chunk().ok_or(Loss::Oversize)?;
    let offload = Offload::parse(virtio).map_err(|_| Loss::Malformed)?;
    header.copy_from_slice(&wire::frame_header(len, offload));
    message.set_len(FIRST_PACKET + len);
    Ok(())
}
