//! Writes a peer's packets to the device, after doing in software the offloads that it does not
//! take: checksums and segmentation.

use super::counters::Loss;
use super::device::{Device, DeviceError};
use crate::packet::{self, Offload, Offloads, VIRTIO_HEADER};
use crate::wire::{BUFFER_SIZE, Frame};

pub(super) struct PacketWriter {
    offloads: Offloads,
    /// Where a segment is built.
    scratch: Vec<u8>,
}

impl PacketWriter {
    pub(super) fn new() -> Self {
        Self { offloads: Offloads::None, scratch: Vec::with_capacity(BUFFER_SIZE) }
    }

    pub(super) fn set_offloads(&mut self, offloads: Offloads) {
        self.offloads = offloads;
    }

    /// Writes one frame of a message.
    #[inline]
    pub(super) fn write(
        &mut self,
        mut frame: Frame<'_>,
        device: &mut impl Device,
    ) -> Result<(), Loss> {
        if frame.offload.suits(self.offloads) {
            return write_to(device, frame.into_virtio());
        }
        let Offload { checksum, segments } = std::mem::take(&mut frame.offload);
        let checksum = checksum.ok_or(Loss::BadOffload)?;
        let Some(segments) = segments else {
            packet::finish_checksum(frame.packet(), checksum).map_err(|_| Loss::BadOffload)?;
            return write_to(device, frame.into_virtio());
        };
        self.scratch.clear();
        self.scratch.resize(VIRTIO_HEADER, 0);
        let mut outcome = Ok(());
        let write_segment = |segment: &[u8]| {
            if outcome.is_ok() {
                outcome = write_to(device, segment);
            }
        };
        packet::segment(frame.packet(), checksum, segments, &mut self.scratch, write_segment)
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
