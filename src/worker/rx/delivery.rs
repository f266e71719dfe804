//! Checks each frame of a peer's message, and delivers its packet to the device.

use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::offload::{PacketWriter, SegmentBudget, WrittenRun};
use super::streams::Streams;
use crate::packet::Offload;
use crate::rail::{PeerId, Queue};
use crate::wire::{self, FRAME_HEADER};
use crate::worker::context::Round;
use crate::worker::counters::{Loss, Traffic};
use crate::worker::device::Device;
use crate::worker::forward::icmp::{ConnectionLimit, IcmpErrors, MtuCheck, Oversize};
use crate::worker::forward::source_check::{CertifiedAddresses, CertifiedPeer};
use crate::worker::orders::Report;
use crate::worker::tx::transmitter::Transmitter;

/// The most link-local source addresses that are reported for one connection.
pub const MAX_LINK_LOCAL: usize = 4;

/// Where received packets go: the device, and the parts of the worker that all connections share.
pub struct Destination<'a, D> {
    pub device: &'a mut D,
    pub mtu: u16,
    /// Whether the sources of certified peers are checked.
    pub checks_sources: bool,
    pub writer: &'a mut PacketWriter,
    pub icmp: &'a mut IcmpErrors,
    pub streams: &'a mut Streams,
    /// It has the forwarding tables that learn from a packet, and the lanes that carry ICMP errors
    /// back.
    pub transmitter: &'a mut Transmitter,
    /// The total length of the messages received in this round.
    pub received_bytes: usize,
}

impl<D> Destination<'_, D> {
    /// Whether a peer with a certificate may use the source address of this packet.
    #[inline]
    fn accepts_source(&mut self, peer: CertifiedPeer<'_>, packet: &[u8], offload: Offload) -> bool {
        peer.addresses.has_source_of(packet, offload)
            || (self.transmitter.forwarding().next_hops())
                .is_some_and(|next_hops| peer.may_forward(packet, offload, next_hops))
    }

    /// Returns whether to drop a packet that is longer than the MTU. If so it sends an ICMP error
    /// back, from which the sender learns the path MTU.
    fn rejects<Q: Queue>(&mut self, oversize: Oversize<'_>, round: &Round<'_, Q>) -> bool {
        let Oversize { peer, packet, offload, .. } = oversize;
        let MtuCheck::TooBig(complaint) =
            self.transmitter.forwarding().check_mtu(packet, offload, self.mtu)
        else {
            return false;
        };
        if let Some(frame) = complaint.and_then(|it| self.icmp.too_big(oversize, it, round.now)) {
            self.transmitter.lanes().enqueue(peer, &frame, false, round);
        }
        true
    }
}

/// The state that one inbound connection needs to deliver its packets.
pub struct Delivery {
    peer: PeerId,
    traffic: Arc<Traffic>,
    /// It is `None` if the peer presented no certificate.
    certified: Option<CertifiedAddresses>,
    /// The link-local sources that have been reported.
    link_local: ArrayVec<IpAddr, MAX_LINK_LOCAL>,
    icmp_limit: ConnectionLimit,
}

impl Delivery {
    pub fn new(peer: PeerId, traffic: Arc<Traffic>, certified: Option<&[IpAddr]>) -> Self {
        Self {
            peer,
            traffic,
            certified: certified.map(CertifiedAddresses::new),
            link_local: ArrayVec::new(),
            icmp_limit: ConnectionLimit::default(),
        }
    }

    /// Delivers the packets of one message, and returns what follows its last complete frame.
    #[inline]
    pub fn deliver<'a, Q: Queue>(
        &mut self,
        mut frames: &'a mut [u8],
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) -> &'a mut [u8] {
        let reporter = round.reporter;
        let Self { peer, link_local, icmp_limit, .. } = self;
        let traffic = &*self.traffic;
        let certified = self.certified.as_ref().filter(|_| destination.checks_sources);
        let mut budget = SegmentBudget::default();
        while wire::first_frame(frames).is_some() {
            let Ok(mut frame) = wire::take_frame(&mut frames) else {
                reporter.count_drops(Loss::BadFrame, 1, Some(traffic));
                continue;
            };
            let offload = frame.offload;
            let len = frame.packet().len();
            // A flooded frame may be meant for another host, and we must not send an error in that
            // host's name.
            let is_oversize = len > destination.mtu.into() && !frame.is_flooded();
            let packet = &*frame.packet();
            // This comes first, so that a forged source gets no ICMP error and is not learned.
            if let Some(addresses) = certified
                && !destination.accepts_source(
                    CertifiedPeer { id: *peer, addresses },
                    packet,
                    offload,
                )
            {
                reporter.count_drops(Loss::WrongSource, 1, Some(traffic));
                continue;
            }
            if is_oversize
                && destination
                    .rejects(Oversize { peer: *peer, packet, offload, limit: icmp_limit }, round)
            {
                reporter.count_drops(Loss::TooBig, 1, Some(traffic));
                continue;
            }
            let source = destination.transmitter.forwarding().note_source(*peer, packet, round);
            if let Ok(Some(source)) = source
                && !link_local.contains(&source)
                && link_local.try_push(source).is_ok()
            {
                reporter.send(Report::LinkLocalSource(*peer, source));
            }
            // The later packets of a run have the same source as the first and are not longer, so
            // they would pass the checks above too.
            if source.is_ok()
                && !frames.is_empty()
                && !frame.is_flooded()
                && let Some(WrittenRun { run, outcome }) =
                    destination.writer.write_run(&mut frame, frames, destination.device)
            {
                let packets = 1 + u64::from(run.followers);
                match outcome {
                    Ok(()) => traffic.count_received(packets, len + run.follower_bytes),
                    Err(reason) => reporter.count_drops(reason, packets, Some(traffic)),
                }
                let taken = usize::from(run.followers) * FRAME_HEADER + run.follower_bytes;
                frames = frames.get_mut(taken..).unwrap_or_default();
                continue;
            }
            match source
                .and_then(|_| destination.writer.write(frame, &mut budget, destination.device))
            {
                Ok(()) => traffic.count_received(1, len),
                Err(reason) => reporter.count_drops(reason, 1, Some(traffic)),
            }
        }
        frames
    }

    pub fn count_drops<Q: Queue>(&self, reason: Loss, packets: u64, round: &Round<'_, Q>) {
        round.reporter.count_drops(reason, packets, Some(&self.traffic));
    }

    /// Forgets that a link-local source has been reported, unless this connection's peer is its
    /// `owner`.
    pub fn report_again(&mut self, address: IpAddr, owner: Option<PeerId>) {
        if Some(self.peer) != owner {
            self.link_local.retain(|known| *known != address);
        }
    }
}
