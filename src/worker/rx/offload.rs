//! Writes a peer's packets to the device.
//!
//! Checksums and segmentation are done in software if the device does not accept those offloads. If
//! the device accepts super-packets, a *run* of consecutive packets of one flow is merged and
//! written as one.

use etherparse::UdpHeader;

use super::tunnel_writer::TunnelWriter;
use crate::packet::{
    self, Checksum, Merged, Mode, Offload, Offloads, Protocol, Segments, VIRTIO_HEADER,
};
use crate::wire::{self, BUFFER_SIZE, Frame};
use crate::worker::counters::Loss;
use crate::worker::device::{Device, DeviceError};

/// The most segments into which one message may be divided. Linux sends no TCP segment with less
/// than 8 bytes of payload, at any MTU and with any options.
const MAX_SEGMENTS: usize = BUFFER_SIZE / 8;
/// The most bytes of IP headers that may be copied for one message. Each segment gets a copy of its
/// headers.
const MAX_HEADER_BYTES: usize = MAX_SEGMENTS * 256;
/// The most datagrams that Linux puts in one UDP super-packet.
const MAX_DATAGRAMS: usize = 128;
/// The checksum of a packet up to this size costs little compared with its write.
const SMALL_PACKET: usize = 2048;

/// The segmentation work that one message has caused so far. It must be limited, because the sender
/// chooses the segment size and all of the work is done inside one guard.
#[derive(Default)]
pub struct SegmentBudget {
    segments: usize,
    header_bytes: usize,
}

impl SegmentBudget {
    /// Charges the budget for a super-packet of `len` bytes, or fails if that would exceed it.
    fn spend(&mut self, len: usize, offload: Offload, each: Segments) -> Result<(), Loss> {
        let ip_header = offload.checksum.map_or(0, |checksum| usize::from(checksum.start));
        // No transport header is shorter than UDP's.
        let payload = len.saturating_sub(ip_header + UdpHeader::LEN);
        let count = payload.div_ceil(each.size.get().into());
        // A datagram may hold a single byte, so a correct sender's message could exceed the budget.
        // UDP is therefore limited for each super-packet instead, as it is in the kernel.
        if each.protocol == Protocol::Udp && count <= MAX_DATAGRAMS {
            return Ok(());
        }
        let segments = self.segments + count;
        let header_bytes = self.header_bytes.saturating_add(count.saturating_mul(ip_header));
        if segments > MAX_SEGMENTS || header_bytes > MAX_HEADER_BYTES {
            return Err(Loss::BadOffload);
        }
        *self = Self { segments, header_bytes };
        Ok(())
    }
}

/// A run of packets that was merged into one write.
pub struct WrittenRun {
    pub run: Merged,
    /// The result of the write, which applies to every packet of the run.
    pub outcome: Result<(), Loss>,
}

pub struct PacketWriter {
    mode: Mode,
    offloads: Offloads,
    /// The kinds of super-packet into which runs may be merged.
    merges: Offloads,
    tunnels: TunnelWriter,
    /// Where a segment or a run is built.
    scratch: Vec<u8>,
}

impl PacketWriter {
    pub fn new(mode: Mode) -> Self {
        let scratch = Vec::with_capacity(BUFFER_SIZE);
        Self {
            mode,
            offloads: Offloads::NONE,
            merges: Offloads::NONE,
            tunnels: TunnelWriter::new(mode),
            scratch,
        }
    }

    pub fn set_offloads(&mut self, offloads: Offloads, merges: Offloads) {
        self.offloads = offloads;
        self.merges = merges;
        self.tunnels.forget_refusals();
    }

    /// Merges a frame with the frames at the start of `following` that continue its run, and writes
    /// them. If none does, it writes nothing and returns `None`.
    #[inline]
    pub fn write_run(
        &mut self,
        frame: &mut Frame<'_>,
        following: &[u8],
        device: &mut impl Device,
    ) -> Option<WrittenRun> {
        if self.merges == Offloads::NONE {
            return None;
        }
        let offload = frame.offload;
        let (first, following) = ((&*frame.packet(), offload), wire::packets(following));
        self.scratch.resize(VIRTIO_HEADER, 0);
        let merged = packet::merge(self.mode, self.merges, first, following, &mut self.scratch)?;
        *self.scratch.first_chunk_mut()? = merged.offload.emit();
        Some(WrittenRun { run: merged, outcome: write_to(device, &self.scratch) })
    }

    /// Whether a packet may be written with its offload work still undone.
    ///
    /// The kernel never completes a checksum for a local reader, so raw sockets, containers and VMs
    /// would see an invalid checksum. Only TCP's is left incomplete, because a plain TCP packet can
    /// have 64 KiB, and summing it both here and in the kernel would slow every stream. A large TCP packet in a
    /// tunnel is left incomplete too, but only where the tunnel's reader gets super-packets anyway.
    #[inline]
    fn can_leave_to_device(&self, offload: Offload, packet: &[u8]) -> bool {
        let is_tcp = |checksum: Checksum| {
            self.mode.split(packet).is_ok_and(|(_, ip)| packet::is_tcp(ip))
                || self.offloads.tunnels
                    && usize::from(checksum.offset) == packet::TCP_CHECKSUM
                    && packet.len() > SMALL_PACKET
        };
        offload.suits(self.offloads)
            && (offload.segments.is_some() || offload.checksum.is_none_or(is_tcp))
    }

    /// Writes one frame of a message.
    #[inline]
    pub fn write(
        &mut self,
        mut frame: Frame<'_>,
        budget: &mut SegmentBudget,
        device: &mut impl Device,
    ) -> Result<(), Loss> {
        let offload = frame.offload;
        // A super-packet is charged even if it is written whole, because a kernel that forwards it
        // may segment it during our write.
        if let Some(segments) = offload.segments {
            budget.spend(frame.packet().len(), offload, segments)?;
        }
        let is_left_to_device = self.can_leave_to_device(offload, frame.packet());
        let Some(segments) = offload.segments else {
            if let Some(checksum) = frame.offload.checksum.take_if(|_| !is_left_to_device) {
                packet::finish_checksum(frame.packet(), checksum).map_err(|_| Loss::BadOffload)?;
            }
            return write_to(device, frame.into_virtio());
        };
        let bytes = frame.into_virtio();
        if is_left_to_device && segments.tunnel.is_none() {
            return write_to(device, bytes);
        }
        if is_left_to_device && self.tunnels.write(bytes, offload, device)? {
            return Ok(());
        }
        self.write_segments(
            bytes.get(VIRTIO_HEADER..).unwrap_or_default(),
            offload,
            segments,
            device,
        )
    }

    /// Divides a super-packet, and writes each segment.
    fn write_segments(
        &mut self,
        packet: &[u8],
        offload: Offload,
        segments: Segments,
        device: &mut impl Device,
    ) -> Result<(), Loss> {
        let (header, whole) = self.mode.split(packet).map_err(|_| Loss::BadOffload)?;
        let checksum = offload.after(header.len()).checksum.ok_or(Loss::BadOffload)?;
        self.scratch.clear();
        self.scratch.resize(VIRTIO_HEADER, 0);
        self.scratch.extend_from_slice(header);
        let mut outcome = Ok(());
        let write_segment = |segment: &[u8]| {
            if outcome.is_ok() {
                outcome = write_to(device, segment);
            }
        };
        packet::segment(whole, checksum, segments, &mut self.scratch, write_segment)
            .map_err(|_| Loss::BadOffload)?;
        outcome
    }
}

#[inline]
pub(super) fn write_to(device: &mut impl Device, packet: &[u8]) -> Result<(), Loss> {
    device.write(packet).map_err(|error| match error {
        DeviceError::Down => Loss::LinkDown,
        DeviceError::Empty | DeviceError::Gone | DeviceError::Failed => Loss::TunWrite,
    })
}
