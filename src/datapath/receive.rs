//! From the shared receive queue to the device.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::attachment::RailQueue;
use super::complaints::{Oversize, Share};
use super::worker::Shared;
use super::{Counters, Device, Loss, PeerId, Report, Traffic};
use crate::fabric::Queue;
use crate::packet::{self, Offload, Offloads, VIRTIO_HEADER};
use crate::pool::Buffer;
use crate::wire::{self, BUFFER_SIZE, Frame, Tag};

/// How many link-local sources are reported for one connection.
pub const MAX_LINK_LOCAL: usize = 4;

struct Inbound {
    peer: PeerId,
    link_local: ArrayVec<IpAddr, MAX_LINK_LOCAL>,
    share: Share,
    traffic: Arc<Traffic>,
    /// Emptied by the first message.
    replaces: Vec<Tag>,
    superseded: bool,
}

pub(super) struct Receiver {
    connections: FxHashMap<Tag, Inbound>,
    /// Buffers to post again.
    free: Vec<Buffer>,
    depth: usize,
    pub(super) offloads: Offloads,
    pub(super) mtu: u16,
    /// Where a segment is built.
    scratch: Vec<u8>,
    /// Connections that have closed since the last message. Each may have taken a buffer with it,
    /// which only a later message can show.
    unaudited: usize,
    leak_reported: bool,
}

impl Receiver {
    pub(super) fn new() -> Self {
        Self {
            connections: FxHashMap::default(),
            depth: 0,
            free: Vec::new(),
            offloads: Offloads::None,
            mtu: u16::MAX,
            scratch: Vec::with_capacity(BUFFER_SIZE),
            unaudited: 0,
            leak_reported: false,
        }
    }

    /// Starts afresh, with the buffers of a new queue or with none.
    pub(super) fn reset(&mut self, buffers: Vec<Buffer>, counters: &Counters) {
        counters.rx_total.set(buffers.len() as u64);
        counters.rx_posted.set(0);
        counters.rx_lost.set(0);
        self.depth = buffers.len();
        self.free = buffers;
        self.unaudited = 0;
        self.leak_reported = false;
    }

    /// Delivers the packets of one message. `bounce` says whether to refuse one that is too big.
    #[inline]
    pub(super) fn receive<Q: Queue>(
        &mut self,
        mut message: Buffer,
        queue: &RailQueue<Q>,
        device: &mut impl Device,
        shared: &Shared<Q>,
        bounce: impl FnMut(Oversize<'_>) -> bool,
    ) {
        self.deliver(&mut message, device, shared, bounce);
        self.free.push(message);
        if std::mem::take(&mut self.unaudited) > 0 {
            self.audit(queue, shared);
        }
    }

    #[inline]
    fn deliver<Q: Queue>(
        &mut self,
        message: &mut [u8],
        device: &mut impl Device,
        shared: &Shared<Q>,
        mut bounce: impl FnMut(Oversize<'_>) -> bool,
    ) {
        let counters = &*shared.counters;
        let Ok((tag, mut frames)) = Tag::parse(message) else {
            return counters.lose(Loss::BadFrame, 1, None);
        };
        let Some(inbound) = self.connections.get_mut(&tag) else {
            return counters.lose(Loss::UnknownConnection, wire::count_frames(frames).max(1), None);
        };
        let traffic = &*inbound.traffic;
        if inbound.superseded {
            return counters.lose(Loss::Superseded, wire::count_frames(frames), Some(traffic));
        }
        while !frames.is_empty() {
            let Ok(mut frame) = wire::take_frame(&mut frames) else {
                counters.lose(Loss::BadFrame, 1, Some(traffic));
                break;
            };
            let (offload, packet) = (frame.offload, &*frame.packet());
            let len = packet.len();
            if let Some(why) = packet::too_big(packet, offload, self.mtu)
                && bounce(Oversize { peer: inbound.peer, packet, why, share: &mut inbound.share })
            {
                counters.lose(Loss::TooBig, 1, Some(traffic));
                continue;
            }
            if let Ok((source @ IpAddr::V6(v6), _)) = packet::addresses(packet)
                && v6.is_unicast_link_local()
                && !inbound.link_local.contains(&source)
                && inbound.link_local.try_push(source).is_ok()
            {
                shared.report(Report::Heard(inbound.peer, source));
            }
            match write(frame, self.offloads, &mut self.scratch, device) {
                Ok(()) => {
                    traffic.rx_packets.add(1);
                    traffic.rx_bytes.add(len as u64);
                }
                Err(reason) => counters.lose(reason, 1, Some(traffic)),
            }
        }
        for old in std::mem::take(&mut inbound.replaces) {
            self.connections.entry(old).and_modify(|old| old.superseded = true);
        }
    }

    /// Takes back a buffer that holds no message.
    pub(super) fn discard(&mut self, buffer: Buffer, counters: &Counters) {
        counters.lose(Loss::ReceiveError, 1, None);
        self.free.push(buffer);
    }

    /// Posts the free buffers. False if some are left for another try.
    #[inline]
    pub(super) fn repost(&mut self, queue: &mut impl Queue, counters: &Counters) -> bool {
        if self.free.is_empty() {
            return true;
        }
        let posted = queue.post_receive(&mut self.free).is_ok();
        counters.rx_posted.set(queue.posted() as u64);
        posted
    }

    pub(super) fn admit(
        &mut self,
        tag: Tag,
        peer: PeerId,
        traffic: Arc<Traffic>,
        replaces: Vec<Tag>,
    ) {
        let (link_local, share, superseded) = Default::default();
        self.connections
            .insert(tag, Inbound { peer, link_local, share, traffic, replaces, superseded });
    }

    /// Has an address reported again when it is next heard from a peer other than its `holder`.
    pub(super) fn listen_for(&mut self, address: IpAddr, holder: Option<PeerId>) {
        if matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()) {
            let others = self.connections.values_mut().filter(|it| Some(it.peer) != holder);
            others.for_each(|it| it.link_local.retain(|known| *known != address));
        }
    }

    /// Forgets a connection that is halted and drained.
    pub(super) fn forget<Q: Queue>(&mut self, tag: Tag, queue: &RailQueue<Q>, shared: &Shared<Q>) {
        self.connections.remove(&tag);
        self.connections.shrink_to(4 * self.connections.len());
        self.unaudited += 1;
        self.audit(queue, shared);
    }

    /// Looks for buffers that a device kept when a connection died in the middle of a message.
    ///
    /// A rebuild interrupts every connection on the queue, so it is asked for only when there is
    /// none, when half of the buffers are gone, or when no message might ever show that they are.
    fn audit<Q: Queue>(&mut self, queue: &RailQueue<Q>, shared: &Shared<Q>) {
        let Some(overtaken) = queue.overtaken() else { return };
        let lost = overtaken.saturating_sub(self.connections.len());
        shared.counters.rx_lost.set(lost as u64);
        let costs_nothing = lost > 0 && self.connections.is_empty();
        let must = 2 * lost >= self.depth || overtaken + self.unaudited >= self.depth;
        if (costs_nothing || must) && !std::mem::replace(&mut self.leak_reported, true) {
            shared.report(Report::Leaking);
        }
    }

    pub(super) fn rebuild(
        &mut self,
        queue: &mut impl Queue,
        counters: &Counters,
    ) -> io::Result<()> {
        queue.rebuild(&mut self.free)?;
        (self.unaudited, self.leak_reported) = (0, false);
        counters.rx_lost.set(0);
        counters.rx_rebuilds.add(1);
        Ok(())
    }
}

/// Writes a packet, after doing in software what the device does not take.
#[inline]
fn write(
    mut frame: Frame<'_>,
    offloads: Offloads,
    scratch: &mut Vec<u8>,
    device: &mut impl Device,
) -> Result<(), Loss> {
    let mut write = |packet: &[u8]| {
        device.write(packet).map_err(|error| match error.raw_os_error() {
            Some(libc::EIO) => Loss::LinkDown,
            _ => Loss::TunWrite,
        })
    };
    if frame.offload.suits(offloads) {
        return write(frame.into_virtio());
    }
    let Offload { checksum, segments } = std::mem::take(&mut frame.offload);
    let checksum = checksum.ok_or(Loss::BadOffload)?;
    let Some(segments) = segments else {
        packet::finish_checksum(frame.packet(), checksum).map_err(|_| Loss::BadOffload)?;
        return write(frame.into_virtio());
    };
    scratch.clear();
    scratch.resize(VIRTIO_HEADER, 0);
    let mut outcome = Ok(());
    let each = |segment: &[u8]| outcome = outcome.and_then(|()| write(segment));
    packet::segment(frame.packet(), checksum, segments, scratch, each)
        .map_err(|_| Loss::BadOffload)?;
    outcome
}
