//! ICMP errors, at a limited rate. Each kind has its own limit, so that a scan cannot hold up
//! path MTU discovery.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::device::Device;
use crate::packet::{
    self, Complaint, IPV6_MIN_MTU, LONGEST_ETHERNET_HEADER, Mode, Offload, VIRTIO_HEADER,
};
use crate::rail::PeerId;
use crate::util::throttle::Throttle;
use crate::wire::{self, FRAME_HEADER};

/// An ICMP error behind a frame header or a virtio-net header.
type WithHeader = ArrayVec<u8, { FRAME_HEADER + LONGEST_ETHERNET_HEADER + IPV6_MIN_MTU }>;

/// One connection's rate limit, so that a flood on it leaves some errors for the others.
pub(super) type ConnectionLimit = Throttle<64, 10>;

/// What becomes of a peer's packet that has more bytes than this link's MTU.
pub(super) enum Fit {
    Fits,
    /// It is dropped. If it is IP, its sender gets this error.
    TooBig(Option<Complaint>),
}

/// Such a packet.
pub(super) struct Oversize<'a> {
    pub peer: PeerId,
    pub packet: &'a [u8],
    pub offload: Offload,
    pub limit: &'a mut ConnectionLimit,
}

pub(super) struct IcmpErrors {
    mode: Mode,
    /// `None` once it is muted.
    unreachable: Option<Throttle<256, 1>>,
    too_big: Throttle<256, 1>,
}

impl IcmpErrors {
    pub(super) fn new(mode: Mode) -> Self {
        Self { mode, unreachable: Some(Throttle::default()), too_big: Throttle::default() }
    }

    pub(super) fn mute_unreachable(&mut self) {
        self.unreachable = None;
    }

    /// Tells this host that the packet in `frame` found nobody.
    pub(super) fn unreachable(&mut self, frame: &[u8], device: &mut impl Device, now: Instant) {
        if self.unreachable.as_mut().is_some_and(|limit| limit.allows(now))
            && let Some(packet) = frame.get(FRAME_HEADER..)
            && let Some(error) = self.error(packet, Complaint::Unreachable)
        {
            let bytes: WithHeader = [0; VIRTIO_HEADER].into_iter().chain(error).collect();
            // The packet's loss has been counted, and nothing depends on the error's arrival.
            let _ = device.write(&bytes);
        }
    }

    /// The frame that tells a peer that its packet was too big, if the limits allow one.
    pub(super) fn too_big(
        &mut self,
        Oversize { packet, limit, .. }: Oversize<'_>,
        complaint: Complaint,
        now: Instant,
    ) -> Option<WithHeader> {
        if !limit.allows(now) || !self.too_big.allows(now) {
            return None;
        }
        let error = self.error(packet, complaint)?;
        let header = wire::frame_header(error.len(), Offload::default());
        Some(header.into_iter().chain(error).collect())
    }

    /// The error as the link carries it. In Ethernet mode it goes back in the packet's own VLAN.
    fn error(&self, packet: &[u8], complaint: Complaint) -> Option<WithHeader> {
        let (header, packet) = self.mode.split(packet).ok()?;
        let mut bytes = WithHeader::try_from(header).ok()?;
        if let Some(addresses) = bytes.first_chunk_mut::<12>() {
            addresses.rotate_left(6);
        }
        bytes.try_extend_from_slice(&packet::complain(packet, complaint)?).ok()?;
        Some(bytes)
    }
}
