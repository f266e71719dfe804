//! All of a worker's peers, and the buffers that they share.

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::attachment::RailQueue;
use super::group::Group;
use super::outlet::{Outlet, Path, count_sent};
use super::waiting::Budget;
use super::worker::Shared;
use super::{Loss, PeerId, Report, Traffic};
use crate::fabric::{Fault, Queue};
use crate::pool::{Buffer, Pool};
use crate::ring::{Guard, Handled, Killed, RingId, WrId};
use crate::wire::{self, MESSAGE_HEADER, Tag};

/// A frame up to this size is copied into the message before it, which is cheaper than a send.
const SMALL_FRAME: usize = 2048;
/// The bytes that may wait for connections on one queue.
const MAX_WAITING: usize = 8 << 20;

pub(super) struct Outlets {
    pub(super) pool: Pool,
    peers: FxHashMap<PeerId, Box<Outlet>>,
    /// Peers with slots to post, or with frames that wait.
    listed: Vec<PeerId>,
    /// How many of them had stalled at the last post.
    stalled: usize,
    waiting: Budget<MAX_WAITING>,
    group: Group,
    /// Whether the group has frames that the peers have not been listed for.
    group_is_news: bool,
}

impl Outlets {
    pub(super) fn new(pool: Pool) -> Self {
        let (peers, listed, stalled, waiting, group) = Default::default();
        Self { pool, peers, listed, stalled, waiting, group, group_is_news: false }
    }

    /// Maps, copies or drops the frame in `landing`. False if it is left there for later.
    #[inline]
    pub(super) fn place<Q: Queue>(
        &mut self,
        (id, landing): (PeerId, &mut Buffer),
        may_pause: bool,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        shared: &Shared<Q>,
    ) -> bool {
        let frame = landing.get(MESSAGE_HEADER..).unwrap_or_default();
        let len = frame.len();
        let peer = self.peers.get_mut(&id);
        let open = peer.and_then(|peer| Some((peer.filling(guard, self.stalled)?, peer)));
        let Some((mut ring, peer)) = open else {
            self.keep(id, frame, shared);
            return true;
        };
        let placed = peer.waiting.is_empty()
            && (len <= SMALL_FRAME && ring.append(frame)
                || ring.map(&mut self.pool, |free| std::mem::replace(landing, free)));
        if placed {
            count_sent(&peer.traffic, len);
        } else if may_pause && !peer.stuck {
            return false;
        } else {
            shared.counters.lose(Loss::RingFull, 1, Some(&peer.traffic));
        }
        // After a drop too, so that a ring which has stalled is found out.
        peer.list(id, &mut self.listed);
        peer.stuck = !placed;
        true
    }

    /// Keeps a frame until the peer's ring can take it.
    pub(super) fn keep<Q: Queue>(&mut self, id: PeerId, frame: &[u8], shared: &Shared<Q>) {
        let Some(peer) = self.peers.get_mut(&id) else {
            return shared.counters.lose(Loss::NoNeighbour, 1, None);
        };
        if !peer.waiting.push(frame, &mut self.waiting) {
            shared.counters.lose(Loss::WaitFull, 1, Some(&peer.traffic));
            peer.overflowed = true;
        }
        peer.list(id, &mut self.listed);
    }

    /// Keeps a frame until every peer has had it.
    pub(super) fn broadcast<Q: Queue>(&mut self, frame: &[u8], shared: &Shared<Q>) {
        if self.peers.is_empty() {
            return shared.counters.lose(Loss::Multicast, 1, None);
        }
        self.group.push(frame);
        self.group_is_news = true;
        if let Some(cut) = self.group.overflow() {
            for peer in self.peers.values_mut() {
                let missed = self.group.skip(&mut peer.cursor, cut);
                shared.counters.lose(Loss::Multicast, missed, Some(&peer.traffic));
            }
            self.group.forget(cut);
        }
    }

    /// Moves waiting frames into the listed peers' rings, and posts those. True if any moved.
    #[inline]
    pub(super) fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        shared: &Shared<Q>,
        now: Instant,
    ) -> bool {
        let Self { pool, peers, listed, waiting, group, .. } = self;
        if std::mem::take(&mut self.group_is_news) {
            peers.iter_mut().for_each(|(&id, peer)| peer.list(id, listed));
        }
        let (mut moved, mut all_have_read, mut stalled) = (false, true, 0);
        listed.retain(|&id| {
            let Some(peer) = peers.get_mut(&id) else { return false };
            let is_behind = |peer: &Outlet| !peer.waiting.is_empty() || peer.cursor < group.end();
            if is_behind(peer)
                && let Some(mut ring) = peer.filling(guard, self.stalled)
            {
                let before = (waiting.0, peer.cursor);
                peer.waiting.drain(waiting, |frame| ring.copy(frame, pool, &peer.traffic));
                // One frame for a thousand peers must leave buffers for the packets behind it.
                let copy = |frame: &[u8]| !pool.is_low() && ring.copy(frame, pool, &peer.traffic);
                group.read(&mut peer.cursor, copy);
                moved |= before != (waiting.0, peer.cursor);
            }
            let unfinished = peer.post(guard, queue, shared, now);
            stalled += usize::from(unfinished.is_some() && peer.has_stalled());
            if (std::mem::take(&mut peer.overflowed) || is_behind(peer)) && unfinished.is_none() {
                peer.ask(id, shared);
            }
            let has_read = peer.cursor == group.end();
            all_have_read &= has_read;
            peer.listed = !has_read || unfinished.is_some_and(|it| it || is_behind(peer));
            peer.listed
        });
        self.stalled = stalled;
        if all_have_read {
            group.forget(group.end());
        }
        moved
    }

    /// Handles a send completion.
    #[inline]
    pub(super) fn complete<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        wr_id: WrId,
        outcome: Result<(), &'static str>,
        shared: &Shared<Q>,
    ) {
        let handled = guard.handle_tx_wc(wr_id, outcome.is_ok(), |buffer| self.pool.put(buffer));
        let Handled::Failed(buffer, killed) = handled else { return };
        let owner = |dead| self.peers.iter().find(|(_, peer)| peer.ring() == Some(dead));
        let peer = killed.as_ref().map(Killed::id).and_then(owner).map(|(&id, _)| id);
        self.count_unconfirmed(peer, &buffer, shared);
        self.pool.put(buffer);
        if let Some(killed) = killed {
            shared.report(Report::Killed(killed, outcome.err().map(Fault::Send)));
        }
    }

    pub(super) fn count_unconfirmed<Q: Queue>(
        &self,
        peer: Option<PeerId>,
        message: &Buffer,
        shared: &Shared<Q>,
    ) {
        let packets = wire::count_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
        let traffic = peer.and_then(|id| self.peers.get(&id)).map(|peer| &*peer.traffic);
        shared.counters.lose(Loss::Teardown, packets, traffic);
    }

    pub(super) fn add(&mut self, id: PeerId, traffic: Arc<Traffic>) {
        self.peers.insert(id, Box::new(Outlet::new(traffic, self.group.end())));
    }

    pub(super) fn remove<Q: Queue>(&mut self, id: PeerId, shared: &Shared<Q>) {
        self.give_up(id, Loss::NoNeighbour, shared, |_| ());
        self.peers.remove(&id);
    }

    pub(super) fn connected(&mut self, id: PeerId, ring: RingId, tag: Tag) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        (peer.path, peer.stuck, peer.posted) = (Path::Open(ring, tag), false, None);
        peer.list(id, &mut self.listed);
    }

    pub(super) fn retire(&mut self, id: PeerId, ring: RingId) {
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.ring() == Some(ring)) {
            peer.path = Path::Retiring(ring);
            peer.list(id, &mut self.listed);
        }
    }

    /// Drops what waits for a peer, and shows each of its own frames to `lost`.
    pub(super) fn give_up<Q: Queue>(
        &mut self,
        id: PeerId,
        reason: Loss,
        shared: &Shared<Q>,
        mut lost: impl FnMut(&[u8]),
    ) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        peer.path = Path::Unasked;
        peer.waiting.drain(&mut self.waiting, |frame| {
            shared.counters.lose(reason, 1, Some(&peer.traffic));
            lost(frame);
            true
        });
        let missed = self.group.skip(&mut peer.cursor, self.group.end());
        shared.counters.lose(Loss::Multicast, missed, Some(&peer.traffic));
    }

    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting.0 + self.group.bytes()
    }
}
