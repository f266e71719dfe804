//! Reads packets from the device, finds the next hop of each, and hands it to that peer's lane.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::back_pressure::PauseBudget;
use super::lane::SendOutcome;
use super::lanes::Lanes;
use super::send_pool::start_message;
use super::unresolved::Unresolved;
use crate::packet::routing::Routes;
use crate::packet::{Offload, VIRTIO_HEADER};
use crate::pool::{Buffer, Pool, Region};
use crate::rail::{PeerId, Queue};
use crate::wire::{self, BUFFER_SIZE, FIRST_PACKET, MAX_PACKET, MESSAGE_HEADER};
use crate::worker::context::Round;
use crate::worker::counters::Loss;
use crate::worker::device::{Device, DeviceError};
use crate::worker::forward::Forwarding;
use crate::worker::forward::next_hop::Hop;
use crate::worker::orders::Report;

/// The most packets that one round reads.
const ROUND_PACKETS: usize = 64;
/// A round stops reading once it has read this many bytes.
const ROUND_BYTES: usize = 512 << 10;

/// All send buffers of a worker that has not started yet.
pub struct SendBuffers {
    region: Arc<Region>,
    pool: Pool,
    read_buffer: Buffer,
}

impl SendBuffers {
    /// How many buffers a worker needs for rings of `txring` slots: one to read into, and a pool of
    /// which a full ring takes a little over half. With the default settings, a queue then uses
    /// less than 32 MiB.
    pub fn count(txring: u16) -> u16 {
        (txring.saturating_mul(2) - txring / 8).max(16).saturating_add(1)
    }

    /// Allocates the buffers.
    pub fn new(txring: u16) -> io::Result<Self> {
        let (region, mut buffers) = Region::carve(Self::count(txring).into(), BUFFER_SIZE)?;
        let read_buffer = buffers.pop().ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { region, pool: Pool::new(buffers), read_buffer })
    }

    /// The memory that a fabric must register.
    pub fn region(&self) -> Arc<Region> {
        Arc::clone(&self.region)
    }
}

#[derive(Clone, Copy)]
enum ReadState {
    Reading,
    /// Back-pressure: the ring or the backlog of this peer has no room for the packet in the read
    /// buffer.
    Paused {
        peer: PeerId,
        until: Instant,
    },
    DeviceGone,
}

pub struct Transmitter {
    state: ReadState,
    lanes: Lanes,
    forwarding: Forwarding,
    unresolved: Unresolved,
    /// The packet that was read last, laid out as a message of one frame. Only the tag is still
    /// missing.
    read_buffer: Buffer,
    pause_budget: PauseBudget,
    /// How many bytes the last round read.
    round_bytes: usize,
}

impl Transmitter {
    pub fn new(forwarding: Forwarding, buffers: SendBuffers) -> Self {
        let SendBuffers { pool, read_buffer, .. } = buffers;
        Self {
            state: ReadState::Reading,
            lanes: Lanes::new(forwarding.mode(), pool),
            forwarding,
            unresolved: Unresolved::new(),
            read_buffer,
            pause_budget: PauseBudget::default(),
            round_bytes: 0,
        }
    }

    /// Reads one round's packets, and posts them. Returns whether it did any work.
    pub fn run<Q: Queue>(&mut self, device: &mut impl Device, round: &mut Round<'_, Q>) -> bool {
        self.lanes.expire_timers(round.now);
        // Frames that have been waiting go first. That may make room for the packet that caused a
        // pause.
        let mut has_worked = self.lanes.post(round);
        if let ReadState::Paused { peer, until } = self.state
            && self.lanes.send(peer, &mut self.read_buffer, round.now < until, round)
                == SendOutcome::Consumed
        {
            self.state = ReadState::Reading;
            self.pause_budget.spend(round.now);
            has_worked = true;
        }
        let mut packets = 0;
        self.round_bytes = 0;
        while self.is_reading() && packets < ROUND_PACKETS && self.round_bytes < ROUND_BYTES {
            match self.read(device, round) {
                Ok(Some(hop)) => {
                    self.round_bytes += self.read_buffer.len();
                    self.forward(hop, round);
                }
                Ok(None) => break,
                Err(reason) => round.reporter.count_drops(reason, 1, None),
            }
            packets += 1;
        }
        has_worked |= self.lanes.post(round);

        let waiting_bytes = self.lanes.waiting_bytes() + self.unresolved.bytes();
        round.reporter.counters().waiting.set(waiting_bytes as u64);
        round.reporter.counters().tx_free.set(self.free_buffers() as u64);
        has_worked || packets > 0
    }

    /// Puts the next frame into the read buffer, and finds its hop. Returns `None` if there is no
    /// frame to read.
    #[inline]
    fn read<Q: Queue>(
        &mut self,
        device: &mut impl Device,
        round: &Round<'_, Q>,
    ) -> Result<Option<Hop>, Loss> {
        if !self.unresolved.take_released(|frame| start_message(&mut self.read_buffer, frame)) {
            // The packet is read straight to its position in a message, so that it need not be
            // moved.
            let room = self.read_buffer.whole().get_mut(MESSAGE_HEADER..);
            match device.read(room.ok_or(Loss::Oversize)?) {
                Ok(len) => make_frame(&mut self.read_buffer, len.saturating_sub(VIRTIO_HEADER))?,
                Err(DeviceError::Empty) => {
                    self.pause_budget.note_device_empty();
                    return Ok(None);
                }
                Err(DeviceError::Gone) => {
                    self.state = ReadState::DeviceGone;
                    round.reporter.send(Report::DeviceGone);
                    return Ok(None);
                }
                Err(DeviceError::Down | DeviceError::Failed) => return Err(Loss::TunRead),
            }
        }
        let packet = self.read_buffer.get(FIRST_PACKET..).unwrap_or_default();
        self.forwarding.hop_of(packet, round.now).map(Some)
    }

    /// Hands the frame in the read buffer to its hop, or pauses until its lane has room.
    #[inline]
    fn forward<Q: Queue>(&mut self, hop: Hop, round: &mut Round<'_, Q>) {
        let frame = self.read_buffer.get(MESSAGE_HEADER..).unwrap_or_default();
        let peer = match hop {
            Hop::Peer(peer) => peer,
            Hop::Detour { failed, via } => {
                self.lanes.reconnect(failed, round);
                via
            }
            Hop::ByMac(Some(peer)) if self.lanes.contains(peer) => {
                self.lanes.finish_floods(peer, round);
                peer
            }
            Hop::ByMac(_) => {
                let frame = self.read_buffer.get_mut(MESSAGE_HEADER..).unwrap_or_default();
                return self.lanes.flood(frame, round);
            }
            Hop::Everyone => return self.lanes.broadcast(frame, round),
            Hop::Unknown(address) => {
                let resolve = || round.reporter.send(Report::Unresolved(address));
                if !self.unresolved.hold(address, frame, resolve) {
                    round.reporter.count_drops(Loss::UnresolvedFull, 1, None);
                }
                return;
            }
        };
        self.pause_budget.note_destination(peer, round.now);
        if self.lanes.send(peer, &mut self.read_buffer, true, round) == SendOutcome::Pause {
            let until = round.now + self.pause_budget.allowance(round.now);
            self.state = ReadState::Paused { peer, until };
        }
    }

    /// How many send buffers are free. The read buffer is one of them.
    #[inline]
    pub fn free_buffers(&self) -> usize {
        self.lanes.free_buffers() + 1
    }

    #[inline]
    pub fn round_bytes(&self) -> usize {
        self.round_bytes
    }

    /// Whether the worker is reading the device, so that a packet there should wake it.
    #[inline]
    pub fn is_reading(&self) -> bool {
        matches!(self.state, ReadState::Reading)
    }

    /// When the current pause ends or a lane's timer expires, whichever is first.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let timer = self.lanes.next_timer();
        match self.state {
            ReadState::Paused { until, .. } => Some(timer.map_or(until, |at| at.min(until))),
            ReadState::Reading | ReadState::DeviceGone => timer,
        }
    }

    #[inline]
    pub fn lanes(&mut self) -> &mut Lanes {
        &mut self.lanes
    }

    #[inline]
    pub fn forwarding(&mut self) -> &mut Forwarding {
        &mut self.forwarding
    }

    /// Sets whether routes with several gateways avoid this peer.
    pub fn set_failed(&mut self, peer: PeerId, has_failed: bool) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_failed(peer, has_failed);
        }
    }

    /// Changes a neighbour. The frames that wait for its address are then looked up again.
    pub fn set_neighbour(&mut self, address: IpAddr, peer: Option<PeerId>) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_neighbour(address, peer);
            self.unresolved.release(address);
        }
    }

    /// Replaces the routes. All frames that wait for an address are then looked up again.
    pub fn set_routes(&mut self, routes: Arc<Routes>) {
        if let Some(next_hops) = self.forwarding.next_hops() {
            next_hops.set_routes(routes);
            self.unresolved.release_all();
        }
    }

    /// Drops the frames that wait for an address, and calls `dropped` with each.
    pub fn give_up_address(&mut self, address: IpAddr, dropped: impl FnMut(&[u8])) {
        self.unresolved.give_up(address, dropped);
    }
}

/// Replaces the virtio-net header before a packet of `len` bytes with a frame header.
#[inline]
fn make_frame(message: &mut Buffer, len: usize) -> Result<(), Loss> {
    if len > MAX_PACKET {
        return Err(Loss::Oversize);
    }
    let frame = message.whole().get_mut(MESSAGE_HEADER..);
    let header = frame.and_then(<[u8]>::first_chunk_mut).ok_or(Loss::Oversize)?;
    let offload = Offload::parse(*header).map_err(|_| Loss::Malformed)?;
    *header = wire::frame_header(len, offload);
    message.set_len(FIRST_PACKET + len);
    Ok(())
}
