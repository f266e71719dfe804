//! All of a worker's peers, the buffers that they share, and which of them a round looks at.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::attachment::RailQueue;
use super::backlog::Budget;
use super::broadcast::BroadcastLog;
use super::counters::{Loss, Traffic};
use super::orders::{Copies, NewRing, Report};
use super::peer::{Ending, Need, Peer, WhenFull};
use super::queueing::Queueing;
use super::reporter::Reporter;
use crate::packet::Mode;
use crate::pool::{Buffer, Pool};
use crate::rail::PeerId;
use crate::rail::Unconfirmed;
use crate::rail::{Fault, Queue, RailId};
use crate::ring::{Guard, Handled, RingId, WrId};
use crate::wire::{self, MESSAGE_HEADER};

/// The bytes that may wait for connections on one queue.
const MAX_BACKLOG: usize = 8 << 20;
/// How often credits that lie idle are given back, and paths are checked.
const TICK: Duration = Duration::from_millis(100);

/// The peers that need ticks, and when the next is due.
#[derive(Default)]
struct Ticks {
    peers: FxHashSet<PeerId>,
    next: Option<Instant>,
}

impl Ticks {
    #[cold]
    fn add(&mut self, id: PeerId, now: Instant) {
        self.peers.insert(id);
        self.next.get_or_insert(now + TICK);
    }
}

/// Which peers a round looks at. One that waits for the control thread's answer is in neither part,
/// so thousands of dead peers cost a round nothing.
#[derive(Default)]
struct Schedule {
    /// Peers with slots to post, or with frames that wait for room in their ring.
    due: Vec<PeerId>,
    /// Takes turns with that, so that a peer can become due while the others are looked at.
    in_hand: Vec<PeerId>,
    /// Peers that a broadcast makes due.
    on_broadcast: BTreeSet<PeerId>,
}

impl Schedule {
    #[inline]
    fn add(&mut self, id: PeerId, peer: &mut Peer) {
        if !peer.set_scheduled(true) {
            self.due.push(id);
        }
    }
}

pub(super) struct Peers {
    mode: Mode,
    pool: Pool,
    ticks: Ticks,
    by_id: FxHashMap<PeerId, Box<Peer>>,
    /// The last peer to have had a ring at each index.
    by_ring_index: FxHashMap<u16, PeerId>,
    schedule: Schedule,
    /// How many rings were silent at the last post.
    silent_rings: usize,
    budget: Budget,
    /// For what is to be sent again: as much as all rings can hold at once.
    replay_budget: Budget,
    broadcasts: BroadcastLog,
    /// Whether there has been a broadcast since the last post.
    has_new_broadcasts: bool,
}

impl Peers {
    pub(super) fn new(mode: Mode, pool: Pool) -> Self {
        Self {
            mode,
            replay_budget: Budget::new(pool.free() * wire::BUFFER_SIZE),
            pool,
            ticks: Ticks::default(),
            by_id: FxHashMap::default(),
            by_ring_index: FxHashMap::default(),
            schedule: Schedule::default(),
            silent_rings: 0,
            budget: Budget::new(MAX_BACKLOG),
            broadcasts: BroadcastLog::default(),
            has_new_broadcasts: false,
        }
    }

    /// Sends, keeps or drops the one frame of `message`. False if there is no room and the worker
    /// is to pause, in which case the frame is left where it is.
    #[inline]
    pub(super) fn send<Q: Queue>(
        &mut self,
        id: PeerId,
        message: &mut Buffer,
        may_pause: bool,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let Some(peer) = self.by_id.get_mut(&id) else {
            reporter.count_drops(Loss::NoNeighbour, 1, None);
            return true;
        };
        let frame = message.get(MESSAGE_HEADER..).unwrap_or_default();
        let frame_len = frame.len();
        let Some(mut ring) = peer.writer(guard, self.silent_rings) else {
            return self.enqueue(id, frame, may_pause, reporter);
        };
        if peer.send(&mut ring, message, &mut self.pool) {
            peer.traffic().count_sent(frame_len);
            peer.set_when_full(WhenFull::Pause);
        } else if may_pause && peer.pauses_when_full() {
            return false;
        } else {
            reporter.count_drops(Loss::RingFull, 1, Some(peer.traffic()));
            peer.set_when_full(WhenFull::Drop);
        }
        // After a drop too, so that a ring which has fallen silent is found out.
        self.schedule.add(id, peer);
        true
    }

    /// Keeps a frame until the peer's ring can take it. False if the worker is to pause for it.
    pub(super) fn enqueue<Q: Queue>(
        &mut self,
        id: PeerId,
        frame: &[u8],
        may_pause: bool,
        reporter: &Reporter<Q>,
    ) -> bool {
        let Some(peer) = self.by_id.get_mut(&id) else {
            reporter.count_drops(Loss::NoNeighbour, 1, None);
            return true;
        };
        let is_kept = peer.enqueue(frame, &mut self.budget);
        let pauses = !is_kept && may_pause && peer.pauses_when_full();
        if !is_kept && !pauses {
            reporter.count_drops(Loss::WaitFull, 1, Some(peer.traffic()));
            peer.set_when_full(WhenFull::Drop);
        }
        if peer.ring().is_some() {
            self.schedule.add(id, peer);
        } else {
            // Even for a frame that was dropped, or a full budget would keep new peers out.
            ask_for_ring(id, peer, &mut self.schedule.on_broadcast, reporter);
        }
        !pauses
    }

    pub(super) fn contains(&self, id: PeerId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Asks for a ring to a peer that has failed, though no frame waits for it.
    #[cold]
    pub(super) fn try_again<Q: Queue>(&mut self, id: PeerId, reporter: &Reporter<Q>) {
        if let Some(peer) = self.by_id.get_mut(&id) {
            ask_for_ring(id, peer, &mut self.schedule.on_broadcast, reporter);
        }
    }

    /// Keeps a frame until every peer has had it.
    pub(super) fn broadcast<Q: Queue>(&mut self, frame: &[u8], reporter: &Reporter<Q>) {
        if !self.broadcasts.push(frame) {
            return reporter.count_drops(Loss::Multicast, 1, None);
        }
        if std::mem::replace(&mut self.has_new_broadcasts, true) {
            return;
        }
        for id in &self.schedule.on_broadcast {
            if let Some(peer) = self.by_id.get_mut(id)
                && !peer.set_scheduled(true)
            {
                self.schedule.due.push(*id);
            }
        }
    }

    /// The same for a frame that is for one station, whose peer is not known.
    pub(super) fn flood<Q: Queue>(&mut self, frame: &mut [u8], reporter: &Reporter<Q>) {
        reporter.counters().flooded.add(1);
        crate::wire::mark_flooded(frame);
        self.broadcast(frame, reporter);
        self.broadcasts.mark_flood();
    }

    /// Puts the flooded frames that a peer has not had ahead of the next one that is sent to it. They
    /// may be of the same flow, from before its station was learnt.
    #[inline]
    pub(super) fn finish_floods<Q: Queue>(
        &mut self,
        id: PeerId,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        reporter: &Reporter<Q>,
    ) {
        let Self { pool, budget, broadcasts, .. } = self;
        let peer = self.by_id.get_mut(&id).filter(|peer| peer.has_unread_flood(broadcasts));
        let Some(peer) = peer else { return };
        if let Some(mut ring) = peer.writer(guard, self.silent_rings) {
            peer.send_broadcasts(&mut ring, pool, broadcasts, reporter);
        }
        peer.enqueue_broadcasts(broadcasts, budget, reporter);
    }

    /// Moves waiting frames into the rings of the peers that are due, and posts those rings. True
    /// if any frame moved.
    #[inline]
    pub(super) fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        self.has_new_broadcasts = false;
        if self.schedule.due.is_empty() {
            self.silent_rings = 0;
            return false;
        }
        self.post_due(guard, queues, reporter, now)
    }

    fn post_due<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let Self { pool, by_id, schedule, ticks, budget, replay_budget, broadcasts, .. } = self;
        let mut has_moved = false;
        let mut silent_rings = 0;
        std::mem::swap(&mut schedule.due, &mut schedule.in_hand);
        for &id in &schedule.in_hand {
            let Some(peer) = by_id.get_mut(&id) else { continue };
            if peer.has_waiting_frames(broadcasts) {
                has_moved |= peer.send_replay(guard, pool, replay_budget);
                if let Some(mut ring) = peer.writer(guard, self.silent_rings) {
                    has_moved |= peer.send_backlog(&mut ring, pool, budget);
                    has_moved |= peer.send_broadcasts(&mut ring, pool, broadcasts, reporter);
                }
            }
            peer.post(guard, queues, reporter, now);
            silent_rings += usize::from(peer.is_silent());
            if peer.wakes_watch() {
                ticks.add(id, now);
            }
            match peer.need(broadcasts) {
                Need::Nothing => _ = peer.set_scheduled(false),
                Need::NextRound => schedule.due.push(id),
                Need::LastProbe => {
                    has_moved |= peer.send_last_probe(guard, pool, queues, reporter, now);
                    schedule.due.push(id);
                }
                Need::Ring => {
                    ask_for_ring(id, peer, &mut schedule.on_broadcast, reporter);
                    peer.set_scheduled(false);
                }
            }
        }
        schedule.in_hand.clear();
        self.silent_rings = silent_rings;
        has_moved
    }

    /// Handles a send completion.
    #[inline]
    pub(super) fn complete<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        wr_id: WrId,
        outcome: Result<(), &'static str>,
        reporter: &Reporter<Q>,
    ) {
        let handled = guard.handle_tx_wc(wr_id, outcome.is_ok(), |buffer| self.pool.put(buffer));
        let Handled::Failed(message, killed) = handled else { return };
        self.take_failed(wr_id.index(), &message, reporter);
        self.pool.put(message);
        if let Some(killed) = killed {
            reporter.send(Report::Killed(killed, outcome.err().map(Fault::Send)));
        }
    }

    /// The connection of the ring at this index has room again.
    pub(super) fn resume<Q: Queue>(
        &mut self,
        index: u16,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(&id) = self.by_ring_index.get(&index) else { return };
        let Some(peer) = self.by_id.get_mut(&id) else { return };
        peer.resume(guard, queues, reporter, now);
        self.schedule.add(id, peer);
    }

    /// Takes the buffer in which a ring on this rail waited for a reply, and whether it holds one.
    pub(super) fn take_reply<Q: Queue>(
        &mut self,
        (ring, rail): (RingId, RailId),
        reply: (Buffer, bool),
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let id = self.by_ring_index.get(&ring.index()).copied();
        let peer = id.and_then(|id| self.by_id.get_mut(&id)).filter(|it| it.ring() == Some(ring));
        let Some((id, peer)) = id.zip(peer) else {
            if let Some(queue) = queues.get_mut(rail.index()) {
                queue.reply_buffers().push(reply.0);
            }
            return;
        };
        if let Some(greeted) = peer.take_reply(reply, guard, queues, reporter, now) {
            reporter.send(Report::Greeted(id, ring, Box::new(greeted)));
        }
        self.schedule.add(id, peer);
        if peer.has_spare_credits() || peer.awaits_dead_ring() {
            self.ticks.add(id, now);
        }
    }

    /// Tells the rings that await a completion how long the worker has been too busy to look.
    #[inline]
    pub(super) fn note_round(&mut self, began: Instant, now: Instant) {
        for id in &self.schedule.due {
            if let Some(peer) = self.by_id.get_mut(id) {
                peer.note_round(now - began);
            }
        }
    }

    #[inline]
    pub(super) fn tick_if_due<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        if self.ticks.next.is_none_or(|at| now < at) {
            return;
        }
        self.ticks.peers.retain(|&id| {
            let Some(peer) = self.by_id.get_mut(&id) else { return false };
            self.schedule.add(id, peer);
            let is_watched = peer.check_path(id, guard, &mut self.pool, queues, reporter, now);
            let has_spare_credits = peer.has_spare_credits();
            if has_spare_credits {
                peer.return_credits(guard, &mut self.pool);
            }
            let is_held_up = peer.waits_for_dead_ring(&mut self.replay_budget, reporter);
            peer.waits_for_last_echo() || is_held_up || is_watched || has_spare_credits
        });
        self.ticks.next = (!self.ticks.peers.is_empty()).then(|| now + TICK);
    }

    #[inline]
    pub(super) fn next_tick(&self) -> Option<Instant> {
        self.ticks.next
    }

    /// Keeps or counts the message of a send that has failed on the ring at this index.
    #[cold]
    fn take_failed<Q: Queue>(&mut self, index: u16, message: &Buffer, reporter: &Reporter<Q>) {
        let mut peer = self.by_ring_index.get(&index).and_then(|id| self.by_id.get_mut(id));
        if !peer.as_mut().is_some_and(|peer| peer.keep_failed(index, message)) {
            let packets = wire::count_packets(message.get(MESSAGE_HEADER..).unwrap_or_default());
            reporter.count_drops(Loss::Teardown, packets, peer.map(|peer| peer.traffic()));
        }
    }

    /// Keeps or counts what was in a ring when that was halted.
    pub(super) fn take_unconfirmed<Q: Queue>(
        &mut self,
        id: PeerId,
        ring: RingId,
        messages: Vec<Unconfirmed>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(peer) = self.by_id.get_mut(&id) else {
            let packets = messages.iter().map(Unconfirmed::packets).sum();
            return reporter.count_drops(Loss::Teardown, packets, None);
        };
        let lost = peer.take_unconfirmed(ring, messages, &mut self.replay_budget, now);
        reporter.count_drops(Loss::Teardown, lost, Some(peer.traffic()));
        self.schedule.add(id, peer);
    }

    /// Puts the buffers of a destroyed ring back into the pool.
    pub(super) fn restock(&mut self, buffers: Vec<Buffer>) {
        for buffer in buffers {
            self.pool.put(buffer);
        }
    }

    pub(super) fn add(&mut self, id: PeerId, traffic: Arc<Traffic>) {
        self.by_id.insert(id, Box::new(Peer::new(traffic)));
        self.schedule.on_broadcast.insert(id);
    }

    pub(super) fn set_copies(&mut self, id: PeerId, copies: Copies) {
        if let Some(peer) = self.by_id.get_mut(&id) {
            peer.set_copies(copies, &mut self.broadcasts);
        }
    }

    pub(super) fn remove<Q: Queue>(&mut self, id: PeerId, reporter: &Reporter<Q>) {
        self.give_up(id, Loss::NoNeighbour, reporter, |_| ());
        self.set_copies(id, Copies::None);
        if self.by_id.remove(&id).is_some() {
            self.schedule.on_broadcast.remove(&id);
        }
    }

    pub(super) fn connected<Q: Queue>(
        &mut self,
        id: PeerId,
        NewRing { ring, rail, tag, introduction }: NewRing,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queues: &mut [RailQueue<Q>],
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let Some(peer) = self.by_id.get_mut(&id) else { return };
        let queueing = guard.ring(ring).map(|it| Box::new(Queueing::new(self.mode, it.progress())));
        peer.open(ring, rail, tag, queueing);
        peer.greet(introduction, &mut self.pool, guard, queues, reporter, now);
        self.by_ring_index.insert(ring.index(), id);
        self.schedule.on_broadcast.insert(id);
        self.schedule.add(id, peer);
    }

    pub(super) fn retire(&mut self, id: PeerId, ring: RingId, ending: Ending, now: Instant) {
        let Some(peer) = self.by_id.get_mut(&id) else { return };
        peer.retire(ring, ending);
        self.schedule.add(id, peer);
        self.ticks.add(id, now);
    }

    pub(super) fn set_watched(&mut self, id: PeerId, is_watched: bool) {
        let Some(peer) = self.by_id.get_mut(&id) else { return };
        peer.set_watched(is_watched);
        self.schedule.add(id, peer);
    }

    /// Drops what waits for a peer, and shows each frame that was for it alone to `dropped`.
    pub(super) fn give_up<Q: Queue>(
        &mut self,
        id: PeerId,
        reason: Loss,
        reporter: &Reporter<Q>,
        dropped: impl FnMut(&[u8]),
    ) {
        let Some(peer) = self.by_id.get_mut(&id) else { return };
        peer.give_up(reason, &mut self.budget, &mut self.broadcasts, reporter, dropped);
        peer.discard_replay(&mut self.replay_budget, reporter);
        self.schedule.on_broadcast.insert(id);
    }

    #[inline]
    pub(super) fn free_buffers(&self) -> usize {
        self.pool.free()
    }

    #[inline]
    pub(super) fn waiting_bytes(&self) -> usize {
        self.budget.used() + self.replay_budget.used() + self.broadcasts.bytes()
    }
}

/// Asks the control thread for a ring, once. The peer then rests until the answer comes.
fn ask_for_ring<Q: Queue>(
    id: PeerId,
    peer: &mut Peer,
    on_broadcast: &mut BTreeSet<PeerId>,
    reporter: &Reporter<Q>,
) {
    if peer.start_connecting() {
        on_broadcast.remove(&id);
        reporter.send(Report::Wanted(id));
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::packet::Offload;
    use crate::rail::tcp::TcpQueue;

    #[test]
    fn a_broadcast_looks_at_no_peer_that_waits_for_an_answer() {
        let (post, reports) = crate::util::mailbox::mailbox(Waker::noop().clone());
        let reporter = Reporter::<TcpQueue>::new(0, post);
        let (_keeper, mut driver) = crate::ring::table(1);
        let frame = [&wire::frame_header(1, Offload::default())[..], &[0]].concat();
        // Says how many peers the round looked at, and how many of them asked for a ring.
        let mut round = |peers: &mut Peers| {
            peers.broadcast(&frame, &reporter);
            let looked_at = peers.schedule.due.len();
            peers.post(&mut driver.enter(), &mut [], &reporter, Instant::now());
            (looked_at, reports.try_iter().count())
        };
        let mut peers = Peers::new(Mode::Ip, Pool::new(Vec::new()));
        for n in 0..8000 {
            peers.add(PeerId(n), Arc::default());
            peers.set_copies(PeerId(n), Copies::Sent);
        }
        assert_eq!(round(&mut peers), (8000, 8000));
        assert_eq!(round(&mut peers), (0, 0));
        peers.give_up(PeerId(7), Loss::Unreachable, &reporter, |_| ());
        assert_eq!(reporter.counters().dropped(Loss::Multicast), 2);
        assert_eq!(round(&mut peers), (1, 1));
    }
}
