//! ICMP errors, at a limited rate. Each kind has its own, so that a scan cannot hide a path's MTU.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::{Device, PeerId};
use crate::packet::{self, Complaint, IPV6_MIN_MTU, Offload, VIRTIO_HEADER};
use crate::throttle::Throttle;
use crate::wire::{self, FRAME_HEADER};

/// An error, with either kind of header before it.
type Headed = ArrayVec<u8, { FRAME_HEADER + IPV6_MIN_MTU }>;

/// One connection's part of the errors, so that a flood on it leaves some for the others.
pub(super) type Share = Throttle<64, 10>;

/// A peer's packet that is above this link's MTU.
pub(super) struct Oversize<'a> {
    pub(super) peer: PeerId,
    pub(super) packet: &'a [u8],
    pub(super) why: Complaint,
    pub(super) share: &'a mut Share,
}

#[derive(Default)]
pub(super) struct Complaints {
    unreachable: Throttle<256, 1>,
    too_big: Throttle<256, 1>,
}

impl Complaints {
    /// Tells this host that the packet in `frame` found nobody.
    pub(super) fn unreachable(&mut self, frame: &[u8], device: &mut impl Device, now: Instant) {
        let packet = frame.get(FRAME_HEADER..).filter(|_| self.unreachable.allows(now));
        if let Some(error) = packet.and_then(|it| packet::complain(it, Complaint::Unreachable)) {
            // The packet has been counted, and an error is a courtesy.
            let _ = device.write(&[0; VIRTIO_HEADER].into_iter().chain(error).collect::<Headed>());
        }
    }

    /// The frame that tells a peer that its packet was too big.
    pub(super) fn too_big(
        &mut self,
        Oversize { packet, why, share, .. }: Oversize<'_>,
        now: Instant,
    ) -> Option<Headed> {
        let is_due = share.allows(now) && self.too_big.allows(now);
        let error = is_due.then(|| packet::complain(packet, why))??;
        Some(wire::frame_header(error.len(), Offload::default()).into_iter().chain(error).collect())
    }
}
