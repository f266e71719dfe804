//! Writes a peer's packets to the device, after doing in software the offloads that cannot be left
//! to it: checksums and segmentation. A device that takes super-packets gets a run of packets as one.

use etherparse::UdpHeader;

use super::counters::Loss;
use super::device::{Device, DeviceError};
use crate::packet::{self, Merged, Mode, Offload, Offloads, Protocol, Segments, VIRTIO_HEADER};
use crate::wire::{self, BUFFER_SIZE, Frame};

/// The most segments that one message may divide into. Linux sends no TCP segment with less than 8
/// bytes of payload, at any MTU and with any options.
const MAX_SEGMENTS: usize = BUFFER_SIZE / 8;
/// The most bytes of IP headers that may be copied for them, as each gets its own.
const MAX_HEADER_BYTES: usize = MAX_SEGMENTS * 256;
/// The most datagrams that Linux puts in one UDP super-packet.
const MAX_DATAGRAMS: usize = 128;

/// What the super-packets of one message have cost so far. Their sender chooses the size of a
/// segment, and all of the work is done inside one guard.
#[derive(Default)]
pub(super) struct SegmentBudget {
    segments: usize,
    header_bytes: usize,
}

impl SegmentBudget {
    /// Pays for a super-packet of `len` bytes, if enough is left.
    fn spend(&mut self, len: usize, offload: Offload, each: Segments) -> Result<(), Loss> {
        let ip_header = offload.checksum.map_or(0, |checksum| usize::from(checksum.start));
        // No transport header is shorter than UDP's.
        let payload = len.saturating_sub(ip_header + UdpHeader::LEN);
        let count = payload.div_ceil(each.size.get().into());
        // A datagram may hold a single byte, so a message from a correct sender can exceed the
        // budget. The limit for each super-packet bounds that work instead, as it does in the kernel.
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

pub(super) struct PacketWriter {
    mode: Mode,
    offloads: Offloads,
    /// The runs that it may merge.
    merges: Offloads,
    /// Where a segment or a run is built.
    scratch: Vec<u8>,
}

impl PacketWriter {
    pub(super) fn new(mode: Mode) -> Self {
        let scratch = Vec::with_capacity(BUFFER_SIZE);
        Self { mode, offloads: Offloads::None, merges: Offloads::None, scratch }
    }

    pub(super) fn set_offloads(&mut self, offloads: Offloads, merges: Offloads) {
        (self.offloads, self.merges) = (offloads, merges);
    }

    /// Writes a frame together with those at the start of `following` that continue its run. `None`
    /// if there are none, and nothing is written.
    #[inline]
    pub(super) fn write_run(
        &mut self,
        frame: &mut Frame<'_>,
        following: &[u8],
        device: &mut impl Device,
    ) -> Option<(Merged, Result<(), Loss>)> {
        if self.merges == Offloads::None {
            return None;
        }
        let offload = frame.offload;
        let (first, following) = ((&*frame.packet(), offload), wire::packets(following));
        self.scratch.resize(VIRTIO_HEADER, 0);
        let merged = packet::merge(self.mode, self.merges, first, following, &mut self.scratch)?;
        *self.scratch.first_chunk_mut()? = merged.offload.emit();
        Some((merged, write_to(device, &self.scratch)))
    }

    /// Whether a packet may be written with its offload work still undone.
    ///
    /// The kernel never completes a checksum for a local reader, so raw sockets, containers and VMs
    /// would see an invalid one. Only TCP is left like that, because a plain TCP packet can have
    /// 64 KiB, and summing it here and again in the kernel would slow every stream.
    #[inline]
    fn can_leave_to_device(&self, offload: Offload, packet: &[u8]) -> bool {
        let is_tcp = || self.mode.split(packet).is_ok_and(|(_, ip)| packet::is_tcp(ip));
        offload.suits(self.offloads)
            && (offload.checksum.is_none() || offload.segments.is_some() || is_tcp())
    }

    /// Writes one frame of a message.
    #[inline]
    pub(super) fn write(
        &mut self,
        mut frame: Frame<'_>,
        budget: &mut SegmentBudget,
        device: &mut impl Device,
    ) -> Result<(), Loss> {
        let offload = frame.offload;
        // Even a super-packet that is written whole counts: a kernel that forwards it may segment it
        // within our write.
        if let Some(segments) = offload.segments {
            budget.spend(frame.packet().len(), offload, segments)?;
        }
        if self.can_leave_to_device(offload, frame.packet()) {
            return write_to(device, frame.into_virtio());
        }
        let Offload { checksum, segments } = std::mem::take(&mut frame.offload);
        let Some(segments) = segments else {
            let checksum = checksum.ok_or(Loss::BadOffload)?;
            packet::finish_checksum(frame.packet(), checksum).map_err(|_| Loss::BadOffload)?;
            return write_to(device, frame.into_virtio());
        };
        let (header, whole) = self.mode.split(frame.packet()).map_err(|_| Loss::BadOffload)?;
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
fn write_to(device: &mut impl Device, packet: &[u8]) -> Result<(), Loss> {
    device.write(packet).map_err(|error| match error {
        DeviceError::Down => Loss::LinkDown,
        DeviceError::Empty | DeviceError::Gone | DeviceError::Failed => Loss::TunWrite,
    })
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    /// The packets that were written, each with the work that was left to the device.
    #[derive(Default)]
    struct Written(Vec<(Offload, Vec<u8>)>);

    impl Device for Written {
        fn read(&mut self, _: &mut [u8]) -> Result<usize, DeviceError> {
            Err(DeviceError::Empty)
        }

        fn write(&mut self, bytes: &[u8]) -> Result<(), DeviceError> {
            let (header, packet) = bytes.split_first_chunk().unwrap();
            self.0.push((Offload::parse(*header).unwrap(), packet.to_vec()));
            Ok(())
        }
    }

    /// Writes one message with `copies` of a packet, as a link with the default settings does.
    fn write(mode: Mode, packet: &[u8], offload: Offload, copies: usize) -> Written {
        let (mut writer, mut device) = (PacketWriter::new(mode), Written::default());
        writer.set_offloads(Offloads::Tcp, Offloads::Tcp);
        let frame = [&wire::frame_header(packet.len(), offload), packet].concat();
        let (mut message, mut budget) = (frame.repeat(copies), SegmentBudget::default());
        let mut frames = &mut message[..];
        while let Ok(frame) = wire::take_frame(&mut frames) {
            let _ = writer.write(frame, &mut budget, &mut device);
        }
        device
    }

    #[test]
    fn tcp_keeps_its_checksum_offload() {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        let plain = PacketBuilder::ipv4([1; 4], [2; 4], 64);
        plain.tcp(1, 2, 0, 0).write(&mut v4, b"data").unwrap();
        let tagged = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(5.try_into().unwrap());
        tagged.ipv6([1; 16], [2; 16], 64).tcp(1, 2, 0, 0).write(&mut v6, b"data").unwrap();
        for (mode, packet, start) in [(Mode::Ip, v4, 20), (Mode::Ethernet, v6, 58)] {
            let offload = Offload::from_fields(1, 0, [0, start, 16]).unwrap();
            assert_eq!(write(mode, &packet, offload, 1).0, [(offload, packet)]);
        }
    }

    #[test]
    fn the_smallest_datagrams_that_linux_sends_all_arrive_and_more_are_refused() {
        let offload = Offload::from_fields(1, 5, [1, 20, 6]).unwrap();
        let writes = |datagrams, copies| {
            let mut packet = Vec::new();
            let headers = PacketBuilder::ipv4([1; 4], [2; 4], 64).udp(1, 2);
            headers.write(&mut packet, &vec![0; datagrams]).unwrap();
            write(Mode::Ip, &packet, offload, copies).0.len()
        };
        assert_eq!(writes(128, 390), 128 * 390);
        assert_eq!(writes(65_000, 1), 0);
    }
}
