//! From a peer's message to the device: find its connection, check each frame, and deliver it.

use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::counters::{Loss, Traffic};
use super::device::Device;
use super::icmp::{ConnectionLimit, TooBig};
use super::offload::{PacketWriter, SegmentBudget};
use super::orders::{PeerId, Report};
use super::reporter::Reporter;
use crate::fabric::Queue;
use crate::packet::{self, Offloads};
use crate::wire::{self, Tag};

/// How many link-local sources are reported for one connection.
pub const MAX_LINK_LOCAL: usize = 4;

struct Connection {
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

pub(super) struct Receiver {
    connections: FxHashMap<Tag, Connection>,
    mtu: u16,
    writer: PacketWriter,
}

impl Receiver {
    pub(super) fn new() -> Self {
        Self { connections: FxHashMap::default(), mtu: u16::MAX, writer: PacketWriter::new() }
    }

    pub(super) fn configure(&mut self, offloads: Offloads, mtu: u16) {
        self.writer.set_offloads(offloads);
        self.mtu = mtu;
    }

    /// Delivers the packets of one message. `refuse` says whether to drop one that is too big.
    #[inline]
    pub(super) fn deliver<Q: Queue>(
        &mut self,
        message: &mut [u8],
        device: &mut impl Device,
        reporter: &Reporter<Q>,
        mut refuse: impl FnMut(TooBig<'_>) -> bool,
    ) {
        let Ok((tag, mut frames)) = Tag::parse(message) else {
            return reporter.count_drops(Loss::BadFrame, 1, None);
        };
        let Some(connection) = self.connections.get_mut(&tag) else {
            let packets = wire::count_frames(frames).max(1);
            return reporter.count_drops(Loss::UnknownConnection, packets, None);
        };
        let Connection { peer, traffic, link_local, icmp_limit, .. } = connection;
        let traffic = &**traffic;
        if connection.is_superseded {
            let packets = wire::count_frames(frames);
            return reporter.count_drops(Loss::Superseded, packets, Some(traffic));
        }
        let mut budget = SegmentBudget::default();
        while !frames.is_empty() {
            let Ok(mut frame) = wire::take_frame(&mut frames) else {
                reporter.count_drops(Loss::BadFrame, 1, Some(traffic));
                break;
            };
            let offload = frame.offload;
            let packet = &*frame.packet();
            let len = packet.len();
            if let Some(error) = packet::too_big(packet, offload, self.mtu)
                && refuse(TooBig { peer: *peer, packet, error, limit: icmp_limit })
            {
                reporter.count_drops(Loss::TooBig, 1, Some(traffic));
                continue;
            }
            if let Ok((source @ IpAddr::V6(v6), _)) = packet::addresses(packet)
                && v6.is_unicast_link_local()
                && !link_local.contains(&source)
                && link_local.try_push(source).is_ok()
            {
                reporter.send(Report::Heard(*peer, source));
            }
            match self.writer.write(frame, &mut budget, device) {
                Ok(()) => traffic.count_received(len),
                Err(reason) => reporter.count_drops(reason, 1, Some(traffic)),
            }
        }
        for tag in std::mem::take(&mut connection.replaces) {
            if let Some(older) = self.connections.get_mut(&tag) {
                older.is_superseded = true;
            }
        }
    }

    pub(super) fn admit(
        &mut self,
        tag: Tag,
        peer: PeerId,
        traffic: Arc<Traffic>,
        replaces: Vec<Tag>,
    ) {
        let connection = Connection {
            peer,
            traffic,
            link_local: ArrayVec::new(),
            icmp_limit: ConnectionLimit::default(),
            replaces,
            is_superseded: false,
        };
        self.connections.insert(tag, connection);
    }

    /// Forgets a connection that is halted and drained.
    pub(super) fn forget(&mut self, tag: Tag) {
        self.connections.remove(&tag);
        self.connections.shrink_to(4 * self.connections.len());
    }

    #[inline]
    pub(super) fn connections(&self) -> usize {
        self.connections.len()
    }

    /// Has an address reported again when it is next heard from a peer other than its `holder`.
    pub(super) fn listen_for(&mut self, address: IpAddr, holder: Option<PeerId>) {
        if !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()) {
            return;
        }
        for connection in self.connections.values_mut() {
            if Some(connection.peer) != holder {
                connection.link_local.retain(|known| *known != address);
            }
        }
    }
}
