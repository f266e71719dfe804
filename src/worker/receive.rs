//! From a peer's message to the device: check each frame, and deliver it.

use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::counters::{Loss, Traffic};
use super::icmp::{ConnectionLimit, Oversize};
use super::offload::SegmentBudget;
use super::orders::Report;
use super::reporter::Reporter;
use super::streams::{Arrival, Stream, StreamId};
use crate::packet::Merged;
use crate::rail::PeerId;
use crate::rail::Queue;
use crate::wire::{self, FRAME_HEADER, Frame, Tag};

/// How many link-local sources are reported for one connection.
pub const MAX_LINK_LOCAL: usize = 4;

/// Where a peer's packets go.
pub(super) trait Destination {
    fn mtu(&self) -> u16;

    /// The stream that a peer has greeted with. If it is new, it begins with the number `next`.
    fn stream(&mut self, peer: PeerId, id: StreamId, next: u64) -> Arc<Stream>;

    /// Whether to drop a packet that has more bytes than the MTU.
    fn refuses(&mut self, oversize: Oversize<'_>) -> bool;

    /// Learns from a packet's source, or returns it if that is for the control thread to do.
    fn note_source(&mut self, peer: PeerId, packet: &[u8]) -> Result<Option<IpAddr>, Loss>;

    fn write(&mut self, frame: Frame<'_>, budget: &mut SegmentBudget) -> Result<(), Loss>;

    /// Writes a frame and some of those that follow it as one, if they are a run.
    fn write_run(
        &mut self,
        frame: &mut Frame<'_>,
        following: &[u8],
    ) -> Option<(Merged, Result<(), Loss>)>;
}

/// What the delivery of one connection's packets goes by.
pub(super) struct Delivery {
    peer: PeerId,
    traffic: Arc<Traffic>,
    /// The link-local sources that have been reported.
    link_local: ArrayVec<IpAddr, MAX_LINK_LOCAL>,
    icmp_limit: ConnectionLimit,
    /// The older connections that its first message supersedes.
    replaces: Vec<Tag>,
    /// Whether its successor has delivered, so that its own packets would be out of order.
    is_superseded: bool,
}

impl Delivery {
    pub(super) fn new(peer: PeerId, traffic: Arc<Traffic>, replaces: Vec<Tag>) -> Self {
        Self {
            peer,
            traffic,
            link_local: ArrayVec::new(),
            icmp_limit: ConnectionLimit::default(),
            replaces,
            is_superseded: false,
        }
    }

    /// Delivers the packets of one message, and returns what follows the last good frame.
    #[inline]
    pub(super) fn deliver<'a, Q: Queue>(
        &mut self,
        mut frames: &'a mut [u8],
        destination: &mut impl Destination,
        reporter: &Reporter<Q>,
    ) -> &'a mut [u8] {
        let Self { peer, link_local, icmp_limit, .. } = self;
        let traffic = &*self.traffic;
        if self.is_superseded {
            reporter.count_drops(Loss::Superseded, wire::count_frames(frames), Some(traffic));
            return &mut [];
        }
        let mut budget = SegmentBudget::default();
        while wire::first_frame(frames).is_some() {
            let Ok(mut frame) = wire::take_frame(&mut frames) else {
                reporter.count_drops(Loss::BadFrame, 1, Some(traffic));
                continue;
            };
            let offload = frame.offload;
            let len = frame.packet().len();
            // A flooded frame may be for another host, in whose name no error may be sent.
            let is_oversize = len > destination.mtu().into() && !frame.is_flooded();
            let packet = &*frame.packet();
            if is_oversize
                && destination.refuses(Oversize { peer: *peer, packet, offload, limit: icmp_limit })
            {
                reporter.count_drops(Loss::TooBig, 1, Some(traffic));
                continue;
            }
            let source = destination.note_source(*peer, packet);
            if let Ok(Some(source)) = source
                && !link_local.contains(&source)
                && link_local.try_push(source).is_ok()
            {
                reporter.send(Report::Heard(*peer, source));
            }
            // The rest of a run has the same source and is no longer, so it would pass these checks too.
            if source.is_ok()
                && !frames.is_empty()
                && !frame.is_flooded()
                && let Some((run, outcome)) = destination.write_run(&mut frame, frames)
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
            match source.and_then(|_| destination.write(frame, &mut budget)) {
                Ok(()) => traffic.count_received(1, len),
                Err(reason) => reporter.count_drops(reason, 1, Some(traffic)),
            }
        }
        frames
    }

    /// Counts a message that is not simply the next of its stream, and returns what to deliver of it.
    #[cold]
    pub(super) fn sort_out<'a, Q: Queue>(
        &self,
        arrival: Arrival,
        body: &'a mut [u8],
        reporter: &Reporter<Q>,
    ) -> &'a mut [u8] {
        match arrival {
            Arrival::New { missed } => {
                reporter.counters().missed.add(missed);
                return body;
            }
            Arrival::Repeated => reporter.counters().repeated.add(1),
            Arrival::Doubtful => {
                self.count_drops(Loss::Doubtful, wire::count_frames(body), reporter);
            }
        }
        &mut []
    }

    pub(super) fn peer(&self) -> PeerId {
        self.peer
    }

    pub(super) fn count_drops<Q: Queue>(&self, reason: Loss, packets: u64, reporter: &Reporter<Q>) {
        reporter.count_drops(reason, packets, Some(&self.traffic));
    }

    #[inline]
    pub(super) fn take_replaced(&mut self) -> Vec<Tag> {
        std::mem::take(&mut self.replaces)
    }

    pub(super) fn supersede(&mut self) {
        self.is_superseded = true;
    }

    /// Has a link-local source reported again, unless this connection is its `holder`'s.
    pub(super) fn listen_for(&mut self, address: IpAddr, holder: Option<PeerId>) {
        if Some(self.peer) != holder {
            self.link_local.retain(|known| *known != address);
        }
    }
}
