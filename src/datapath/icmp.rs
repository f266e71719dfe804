//! ICMP errors, at a limited rate. Each kind has its own limit, so that a scan cannot hold up
//! path MTU discovery.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::device::Device;
use super::orders::PeerId;
use crate::packet::{self, Complaint, IPV6_MIN_MTU, Offload, VIRTIO_HEADER};
use crate::throttle::Throttle;
use crate::wire::{self, FRAME_HEADER};

/// An ICMP error behind a frame header or a virtio-net header.
type WithHeader = ArrayVec<u8, { FRAME_HEADER + IPV6_MIN_MTU }>;

/// One connection's rate limit, so that a flood on it leaves some errors for the others.
pub(super) type ConnectionLimit = Throttle<64, 10>;

/// A peer's packet that is above this link's MTU.
pub(super) struct TooBig<'a> {
    pub peer: PeerId,
    pub packet: &'a [u8],
    pub error: Complaint,
    pub limit: &'a mut ConnectionLimit,
}

#[derive(Default)]
pub(super) struct IcmpErrors {
    unreachable: Throttle<256, 1>,
    too_big: Throttle<256, 1>,
}

impl IcmpErrors {
    /// Tells this host that the packet in `frame` found nobody.
    pub(super) fn unreachable(&mut self, frame: &[u8], device: &mut impl Device, now: Instant) {
        if self.unreachable.allows(now)
            && let Some(packet) = frame.get(FRAME_HEADER..)
            && let Some(error) = packet::complain(packet, Complaint::Unreachable)
        {
            let bytes: WithHeader = [0; VIRTIO_HEADER].into_iter().chain(error).collect();
            // The packet's loss has been counted, and nothing depends on the error's arrival.
            let _ = device.write(&bytes);
        }
    }

    /// The frame that tells a peer that its packet was too big, if the limits allow one.
    pub(super) fn too_big(&mut self, refused: TooBig<'_>, now: Instant) -> Option<WithHeader> {
        let TooBig { packet, error, limit, .. } = refused;
        if !limit.allows(now) || !self.too_big.allows(now) {
            return None;
        }
        let error = packet::complain(packet, error)?;
        let header = wire::frame_header(error.len(), Offload::default());
        Some(header.into_iter().chain(error).collect())
    }
}
