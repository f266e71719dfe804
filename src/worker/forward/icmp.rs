//! Makes ICMP errors, at a limited rate. Each kind of error has its own limit, so that an address
//! scan cannot hold up path MTU discovery.

use std::time::Instant;

use arrayvec::ArrayVec;

use crate::packet::{
    self, IPV6_MIN_MTU, IcmpReason, LONGEST_ETHERNET_HEADER, Mode, Offload, VIRTIO_HEADER,
};
use crate::rail::PeerId;
use crate::util::timers::Throttle;
use crate::wire::{self, FRAME_HEADER};
use crate::worker::device::Device;

/// An ICMP error, preceded by a frame header or a virtio-net header.
type WithHeader = ArrayVec<u8, { FRAME_HEADER + LONGEST_ETHERNET_HEADER + IPV6_MIN_MTU }>;

/// The rate limit of one connection, so that a flood on it leaves some of the total for other
/// connections.
pub type ConnectionLimit = Throttle<64, 10>;

/// The verdict on a peer's packet that is longer than this link's MTU.
pub enum MtuCheck {
    /// The packet is delivered, for example because it is a super-packet whose segments fit.
    Fits,
    /// The packet is dropped. If it is an IP packet, its sender gets this error.
    TooBig(Option<IcmpReason>),
}

/// A peer's packet that is longer than this link's MTU.
pub struct Oversize<'a> {
    pub peer: PeerId,
    pub packet: &'a [u8],
    pub offload: Offload,
    pub limit: &'a mut ConnectionLimit,
}

pub struct IcmpErrors {
    mode: Mode,
    /// The rate limit of "unreachable" errors, or `None` once they are muted.
    unreachable: Option<Throttle<256, 1>>,
    too_big: Throttle<256, 1>,
}

impl IcmpErrors {
    pub fn new(mode: Mode) -> Self {
        Self { mode, unreachable: Some(Throttle::default()), too_big: Throttle::default() }
    }

    pub fn mute_unreachable(&mut self) {
        self.unreachable = None;
    }

    /// Tells the local sender of the packet in `frame` that its destination is unreachable.
    pub fn unreachable(&mut self, frame: &[u8], device: &mut impl Device, now: Instant) {
        if self.unreachable.as_mut().is_some_and(|limit| limit.allows(now))
            && let Some(packet) = frame.get(FRAME_HEADER..)
            && let Some(error) = self.error(packet, IcmpReason::Unreachable)
        {
            let bytes: WithHeader = [0; VIRTIO_HEADER].into_iter().chain(error).collect();
            // The drop has been counted already, and nothing depends on the error's arrival.
            let _ = device.write(&bytes);
        }
    }

    /// Makes the frame that tells a peer that its packet was too big, if the rate limits allow it.
    pub fn too_big(
        &mut self,
        Oversize { packet, limit, .. }: Oversize<'_>,
        complaint: IcmpReason,
        now: Instant,
    ) -> Option<WithHeader> {
        if !limit.allows(now) || !self.too_big.allows(now) {
            return None;
        }
        let error = self.error(packet, complaint)?;
        let header = wire::frame_header(error.len(), Offload::default());
        Some(header.into_iter().chain(error).collect())
    }

    /// Builds the error as the link carries it. In Ethernet mode it gets the packet's own Ethernet
    /// header with the two addresses swapped, so it returns in the same VLAN.
    fn error(&self, packet: &[u8], complaint: IcmpReason) -> Option<WithHeader> {
        let (header, packet) = self.mode.split(packet).ok()?;
        let mut bytes = WithHeader::try_from(header).ok()?;
        if let Some(addresses) = bytes.first_chunk_mut::<12>() {
            addresses.rotate_left(6);
        }
        bytes.try_extend_from_slice(&packet::build_icmp_error(packet, complaint)?).ok()?;
        Some(bytes)
    }
}
