//! From the device to the rings, and their buffers back to the pool.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::pause::PauseBudget;
use super::waiting::Waiting;
use super::worker::Shared;
use super::{Device, Loss, PeerId, Report, Traffic};
use crate::fabric::{Fault, Queue};
use crate::packet::{self, Offload, VIRTIO_HEADER};
use crate::pool::{Buffer, Pool};
use crate::ring::{Guard, Handled, Killed, Live, RingId, WrId};
use crate::wire::{self, FIRST_PACKET, FRAME_HEADER, MAX_PACKET, MESSAGE_HEADER, Tag};

/// One round reads at most this many packets, and stops at this many bytes.
const ROUND_PACKETS: usize = 64;
const ROUND_BYTES: usize = 512 << 10;
/// A frame up to this size is copied into the message before it, which is cheaper than a send.
const SMALL_FRAME: usize = 2048;
/// Batches stop at a whole number of RDMA packets.
const BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Path {
    Unasked,
    Asked,
    Open(RingId, Tag),
}

struct Peer {
    path: Path,
    waiting: Waiting,
    traffic: Arc<Traffic>,
    /// Whether it is on the list of those with something to post.
    listed: bool,
    /// Whether a pause for it was in vain, so that its packets are dropped until it has room.
    stuck: bool,
}

impl Peer {
    /// The peer's ring, if it is alive.
    #[inline]
    fn ring<'g, C>(
        &self,
        guard: &'g mut Guard<'_, C, Buffer>,
    ) -> Option<(Live<'g, C, Buffer>, Tag)> {
        let Path::Open(ring, tag) = self.path else { return None };
        Some((guard.ring(ring)?, tag))
    }

    fn ask<C>(&mut self, id: PeerId, shared: &Shared<C>) {
        if !matches!(std::mem::replace(&mut self.path, Path::Asked), Path::Asked) {
            shared.report(Report::Wanted(id));
        }
    }
}

pub(super) struct Transmitter {
    pool: Pool,
    /// Where the next read lands: a message of one frame, lacking only its tag.
    landing: Buffer,
    /// The peer whose ring has no room for what has landed, and how long it may take to make some.
    paused: Option<(PeerId, Instant)>,
    budget: PauseBudget,
    neighbours: FxHashMap<IpAddr, PeerId>,
    peers: FxHashMap<PeerId, Peer>,
    /// Peers with slots to post, or with waiting frames and a ring.
    listed: Vec<PeerId>,
    waiting_bytes: usize,
    device_gone: bool,
}

impl Transmitter {
    pub(super) fn new(pool: Pool, landing: Buffer) -> Self {
        Self {
            pool,
            landing,
            paused: None,
            budget: PauseBudget::default(),
            neighbours: FxHashMap::default(),
            peers: FxHashMap::default(),
            listed: Vec::with_capacity(ROUND_PACKETS),
            waiting_bytes: 0,
            device_gone: false,
        }
    }

    /// Reads a round of packets and posts them. True if it did any work.
    pub(super) fn run<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut Q,
        device: &mut impl Device,
        shared: &Shared<Q::Connection>,
        now: Instant,
    ) -> bool {
        // Frames that have waited go first, and may let a paused one follow.
        let mut worked = self.post(guard, queue, shared);
        if let Some((peer, deadline)) = self.paused
            && self.place(peer, now < deadline, guard, shared)
        {
            self.paused = None;
            self.budget.spend(now);
            worked = true;
        }
        let (mut packets, mut bytes) = (0, 0);
        while self.is_reading() && packets < ROUND_PACKETS && bytes < ROUND_BYTES {
            match self.read(device) {
                Ok(Some(peer)) => {
                    bytes += self.landing.len();
                    self.send(peer, guard, shared, now);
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
        self.post(guard, queue, shared);
        shared.counters.tx_free.set(self.pool.free() as u64 + 1);
        shared.counters.waiting.set(self.waiting_bytes as u64);
        worked || packets > 0
    }

    /// Reads one packet and frames it where it lands. `None` if there is none.
    #[inline]
    fn read(&mut self, device: &mut impl Device) -> Result<Option<PeerId>, Loss> {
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
        let (header, packet) = read.split_first_chunk().ok_or(Loss::Oversize)?;
        let packet = packet.get(..len).filter(|_| len <= MAX_PACKET).ok_or(Loss::Oversize)?;
        let offload = Offload::parse(*header).map_err(|_| Loss::Malformed)?;
        let destination = packet::destination(packet).map_err(|_| Loss::Malformed)?;
        let peer = *self.neighbours.get(&destination).ok_or_else(|| {
            let group = destination.is_multicast() || destination == Ipv4Addr::BROADCAST;
            if group { Loss::Multicast } else { Loss::NoNeighbour }
        })?;
        let header = space.get_mut(MESSAGE_HEADER..FIRST_PACKET).ok_or(Loss::Oversize)?;
        header.copy_from_slice(&wire::frame_header(len, offload));
        self.landing.set_len(FIRST_PACKET + len);
        Ok(Some(peer))
    }

    /// Places the frame that has landed, or pauses for it.
    #[inline]
    fn send<C>(
        &mut self,
        peer: PeerId,
        guard: &mut Guard<'_, C, Buffer>,
        shared: &Shared<C>,
        now: Instant,
    ) {
        self.budget.saw(peer, now);
        if !self.place(peer, true, guard, shared) {
            self.paused = Some((peer, now + self.budget.allowance(now)));
        }
    }

    /// Maps, copies or drops the frame that has landed. False if it is left there for later.
    #[inline]
    fn place<C>(
        &mut self,
        id: PeerId,
        may_pause: bool,
        guard: &mut Guard<'_, C, Buffer>,
        shared: &Shared<C>,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(&id) else {
            shared.counters.lose(Loss::NoNeighbour, 1, None);
            return true;
        };
        let frame = self.landing.get(MESSAGE_HEADER..).unwrap_or_default();
        let len = frame.len();
        let Some((mut ring, tag)) = peer.ring(guard) else {
            if !peer.waiting.push(frame, &mut self.waiting_bytes) {
                shared.counters.lose(Loss::WaitFull, 1, Some(&peer.traffic));
            }
            peer.ask(id, shared);
            return true;
        };
        let placed = peer.waiting.is_empty()
            && (len <= SMALL_FRAME && append(&mut ring, frame)
                || map(&mut ring, tag, &mut self.pool, |free| {
                    std::mem::replace(&mut self.landing, free)
                }));
        if placed {
            count_sent(&peer.traffic, len);
            if !std::mem::replace(&mut peer.listed, true) {
                self.listed.push(id);
            }
        } else if may_pause && !peer.stuck {
            return false;
        } else {
            shared.counters.lose(Loss::RingFull, 1, Some(&peer.traffic));
        }
        peer.stuck = !placed;
        true
    }

    /// Moves waiting frames into the listed peers' rings, and posts those. True if any moved.
    #[inline]
    fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut Q,
        shared: &Shared<Q::Connection>,
    ) -> bool {
        let waited = self.waiting_bytes;
        self.listed.retain(|&id| {
            let Some(peer) = self.peers.get_mut(&id) else { return false };
            let mut open = false;
            if let Some((mut ring, tag)) = peer.ring(guard) {
                peer.waiting.drain(&mut self.waiting_bytes, |frame| {
                    let placed = append(&mut ring, frame)
                        || map(&mut ring, tag, &mut self.pool, |mut free| {
                            free.set_len(MESSAGE_HEADER);
                            extend(&mut free, frame);
                            free
                        });
                    if placed {
                        count_sent(&peer.traffic, frame.len());
                    }
                    placed
                });
                open = post(ring, queue, shared);
            }
            if !open && !peer.waiting.is_empty() {
                peer.ask(id, shared);
            }
            peer.listed = open && !peer.waiting.is_empty();
            peer.listed
        });
        self.waiting_bytes != waited
    }

    /// Handles a send completion.
    #[inline]
    pub(super) fn complete<C>(
        &mut self,
        guard: &mut Guard<'_, C, Buffer>,
        wr_id: WrId,
        outcome: Result<(), &'static str>,
        shared: &Shared<C>,
    ) {
        let handled = guard.handle_tx_wc(wr_id, outcome.is_ok(), |buffer| self.pool.put(buffer));
        let Handled::Failed(buffer, killed) = handled else { return };
        let dead = killed.as_ref().map(Killed::id);
        let owns = |peer: &Peer| matches!(peer.path, Path::Open(ring, _) if Some(ring) == dead);
        let peer = self.peers.iter().find_map(|(&id, peer)| owns(peer).then_some(id));
        self.count_unconfirmed(peer, &buffer, shared);
        self.pool.put(buffer);
        if let (Some(killed), Err(words)) = (killed, outcome) {
            shared.report(Report::Killed(killed, Fault::Send(words)));
        }
    }

    pub(super) fn count_unconfirmed<C>(
        &self,
        peer: Option<PeerId>,
        message: &Buffer,
        shared: &Shared<C>,
    ) {
        let packets = wire::count_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
        let traffic = peer.and_then(|id| self.peers.get(&id)).map(|peer| &*peer.traffic);
        shared.counters.lose(Loss::Teardown, packets, traffic);
    }

    /// Takes back buffers that no device or completion queue knows of any more.
    pub(super) fn restock(&mut self, buffers: Vec<Buffer>) {
        buffers.into_iter().for_each(|buffer| self.pool.put(buffer));
    }

    pub(super) fn add_peer(&mut self, id: PeerId, traffic: Arc<Traffic>) {
        let (path, waiting) = (Path::Unasked, Waiting::default());
        self.peers.insert(id, Peer { path, waiting, traffic, listed: false, stuck: false });
    }

    pub(super) fn remove_peer<C>(&mut self, id: PeerId, shared: &Shared<C>) {
        self.give_up(id, Loss::NoNeighbour, shared);
        self.peers.remove(&id);
    }

    pub(super) fn set_neighbour(&mut self, address: IpAddr, peer: Option<PeerId>) {
        match peer {
            Some(peer) => self.neighbours.insert(address, peer),
            None => self.neighbours.remove(&address),
        };
    }

    pub(super) fn connected(&mut self, id: PeerId, ring: RingId, tag: Tag) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        (peer.path, peer.stuck) = (Path::Open(ring, tag), false);
        if !std::mem::replace(&mut peer.listed, true) {
            self.listed.push(id);
        }
    }

    pub(super) fn give_up<C>(&mut self, id: PeerId, reason: Loss, shared: &Shared<C>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        peer.path = Path::Unasked;
        let packets = peer.waiting.clear(&mut self.waiting_bytes);
        shared.counters.lose(reason, packets, Some(&peer.traffic));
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

/// Posts a ring's new slots. False if that killed it.
#[inline]
pub(super) fn post<Q: Queue>(
    ring: Live<'_, Q::Connection, Buffer>,
    queue: &mut Q,
    shared: &Shared<Q::Connection>,
) -> bool {
    let Err((error, killed)) = ring.post(|connection, chain| queue.post_send(connection, chain))
    else {
        return true;
    };
    if let Some(killed) = killed {
        shared.report(Report::Killed(killed, Fault::during("post a send")(error)));
    }
    false
}

/// Adds a frame to the ring's newest message, if that is unposted and has room.
#[inline]
fn append<C>(ring: &mut Live<'_, C, Buffer>, frame: &[u8]) -> bool {
    let message =
        ring.newest_unposted().filter(|message| message.len() + frame.len() <= BATCH_BYTES);
    message.map(|message| extend(message, frame)).is_some()
}

#[inline]
fn extend(message: &mut Buffer, frame: &[u8]) {
    let start = message.len();
    message.set_len(start + frame.len());
    if let Some(room) = message.get_mut(start..start + frame.len()) {
        room.copy_from_slice(frame);
    }
}

/// Maps the message that `make` gives in return for a free buffer, if the ring may have one.
#[inline]
fn map<C>(
    ring: &mut Live<'_, C, Buffer>,
    tag: Tag,
    pool: &mut Pool,
    make: impl FnOnce(Buffer) -> Buffer,
) -> bool {
    if ring.is_full() || !pool.can_spare(ring.fill(), ring.busy_rings()) {
        return false;
    }
    let Some(mut message) = pool.take().map(make) else { return false };
    if let Some(header) = message.first_chunk_mut() {
        *header = tag.emit();
    }
    ring.map(message).map_err(|message| pool.put(message)).is_ok()
}

#[inline]
fn count_sent(traffic: &Traffic, frame_len: usize) {
    traffic.tx_packets.add(1);
    traffic.tx_bytes.add(frame_len.saturating_sub(FRAME_HEADER) as u64);
}
