//! Connections that we send on: connect, back off, watch, close.

use std::time::{Duration, Instant};

use super::PeerError;
use super::peer::{Path, Stage};
use super::{Action, Link, PathId, RingView};
use crate::datapath::{Loss, Order, PeerId};
use crate::fabric::{Circuit, ConnId, Fault};
use crate::ring::{Progress, RingId};
use crate::wire::{Nonce, Refusal};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// A request to a peer that is away is not sent again for seconds, so it is a fresh one that
/// notices its return. After its silence, attempts therefore follow this many times as quickly.
const HASTE: u32 = 3;
/// How long a ring may be unused.
pub(super) const IDLE: Duration = Duration::from_mins(2);

impl Link {
    fn path(&mut self, id: PathId) -> Option<&mut Path> {
        self.peers.get_mut(&id.peer)?.paths.get_mut(id.queue)
    }

    /// A worker has packets for a peer, and no living ring.
    pub fn wanted(&mut self, id: PathId, now: Instant) {
        let Some(path) = self.path(id) else { return };
        path.wanted.get_or_insert(now);
        self.dial(id, now);
    }

    /// Connects, if the path is wanted, closed and not backing off.
    pub(super) fn dial(&mut self, id: PathId, now: Instant) {
        self.dial_with(id, None, now);
    }

    /// The same, in answer to a challenge.
    fn dial_with(&mut self, id: PathId, nonce: Option<Nonce>, now: Instant) {
        let Some(peer) = self.peers.get_mut(&id.peer) else { return };
        let Some(path) = peer.paths.get_mut(id.queue) else { return };
        if path.wanted.is_none() || path.stage.is_some() {
            return;
        }
        if !self.up {
            path.wanted = None;
            return self.order(id.queue, Order::GiveUp(id.peer, Loss::LinkDown));
        }
        if let Some(at) = path.not_before.filter(|&at| at > now) {
            self.retries.insert((at, id));
            return;
        }
        let deadline = now + self.config.peer_timeout / if path.hasty { HASTE } else { 1 };
        let endpoint = peer.endpoint;
        let hello = self.hello(endpoint, u16::try_from(id.queue).unwrap_or(0), nonce, now);
        self.serial += 1;
        let connection = ConnId::outbound(self.serial);
        let Some(path) = self.path(id) else { return };
        path.stage = Some(Box::new(Stage::Connecting { id: connection, deadline, hello }));
        let terms = self.config.terms(id.queue);
        self.actions.push_back(Action::Connect(connection, endpoint, hello.emit(), terms));
        self.outbound.insert(connection, id);
        self.start_ticking(now);
    }

    /// The peer has accepted.
    pub(super) fn answered(
        &mut self,
        id: PathId,
        reply: &[u8],
        circuit: Option<Circuit>,
        now: Instant,
    ) {
        let stage = self.path(id).and_then(|path| path.stage());
        let Some(Stage::Connecting { id: connection, hello, .. }) = stage else { return };
        let welcome = match self.judge_welcome(&hello, reply) {
            Ok(welcome) => welcome,
            Err(fault) => return self.fail_path(id, fault, now),
        };
        let Some(peer) = self.peers.get_mut(&id.peer) else { return };
        let Some(path) = peer.paths.get_mut(id.queue) else { return };
        path.stage = Some(Box::new(Stage::Opening { id: connection, tag: welcome.tag, circuit }));
        peer.terms = Some((welcome.version, welcome.mtu));
        self.actions.push_back(Action::Open(connection, id, self.config.txring));
    }

    /// The answer to [`Action::Open`], which must come before any other news.
    pub fn opened(&mut self, id: PathId, ring: Option<RingId>, now: Instant) {
        let Some(ring) = ring else { return self.fail_path(id, Fault::Limit.into(), now) };
        let Some(peer) = self.peers.get_mut(&id.peer) else { return };
        let Some(path) = peer.paths.get_mut(id.queue) else { return };
        let Some(Stage::Opening { id: connection, tag, circuit }) = path.stage() else { return };
        peer.reconnects += u64::from(path.was_open);
        let view = RingView { queue: id.queue, ring, circuit, opened: now };
        let stage = Stage::Open { id: connection, view, seen: Progress::default(), since: now };
        *path = Path { stage: Some(Box::new(stage)), was_open: true, ..Path::default() };
        self.tell(id, false, true);
        self.order(id.queue, Order::Connected(id.peer, ring, tag));
        self.hasten(id.peer, now);
    }

    /// A worker has killed a ring, for a fault or because it was retired.
    pub fn ring_died(&mut self, id: PathId, ring: RingId, fault: Option<Fault>, now: Instant) {
        let stage = self.path(id).and_then(|path| path.stage());
        if matches!(stage, Some(Stage::Open { view, .. }) if view.ring == ring) {
            match fault {
                Some(fault) => self.fail_path(id, fault.into(), now),
                None => self.close_path(id),
            }
        }
    }

    /// Has every ring finish and close, and starts every attempt again.
    pub(super) fn retire_rings(&mut self, now: Instant) {
        for id in self.outbound.values().copied().collect::<Vec<_>>() {
            if let Some(Stage::Open { view, .. }) = self.path(id).and_then(|path| path.stage()) {
                self.order(id.queue, Order::Retire(id.peer, view.ring));
            } else {
                self.close_path(id);
                self.dial(id, now);
            }
        }
    }

    pub(super) fn fail_path(&mut self, id: PathId, fault: PeerError, now: Instant) {
        let Some(peer) = self.peers.get_mut(&id.peer) else { return };
        let Some(path) = peer.paths.get_mut(id.queue) else { return };
        if let (
            PeerError::Refused(Refusal::Challenge(nonce)),
            Some(Stage::Connecting { hello, .. }),
        ) = (&fault, path.stage())
            && hello.awaits_challenge()
        {
            self.close_path(id);
            return self.dial_with(id, Some(*nonce), now);
        }
        let endpoint = peer.endpoint;
        // Waiting for the timeout was back-off enough.
        let timed_out = matches!(fault, PeerError::Fabric(Fault::Timeout));
        let longest = if timed_out { FIRST_BACKOFF } else { LONGEST_BACKOFF };
        let silent = timed_out
            || matches!(
                fault,
                PeerError::Stalled | PeerError::Fabric(Fault::Send(_) | Fault::Unreachable)
            );
        let (jitter, patience) = (0.5 + self.random.f64() / 2.0, self.config.peer_timeout);
        self.blame(endpoint, fault, now);
        self.close_path(id);
        let Some(path) = self.path(id) else { return };
        let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(path.failures));
        path.not_before = Some(now + backoff.min(longest).mul_f64(jitter));
        (path.failures, path.hasty) = (path.failures.saturating_add(1), silent);
        if path.wanted.take_if(|since| now - *since >= patience).is_some() {
            self.order(id.queue, Order::GiveUp(id.peer, Loss::Unreachable));
        }
        self.dial(id, now);
    }

    fn close_path(&mut self, id: PathId) {
        let Some(stage) = self.path(id).and_then(|path| path.stage.take()) else { return };
        let connection = stage.connection();
        self.outbound.remove(&connection);
        if let Stage::Open { view, .. } = *stage {
            self.actions.push_back(Action::Kill(id.queue, view.ring));
            self.tell(id, false, false);
        } else {
            self.actions.push_back(Action::Destroy(connection));
        }
    }

    /// Closes every path to a peer, and starts afresh on those that are wanted.
    pub(super) fn reset_paths(&mut self, peer: PeerId, now: Instant) {
        for queue in 0..self.config.queues.into() {
            self.close_path(PathId { peer, queue });
        }
        self.hasten(peer, now);
    }

    /// Gives up on an attempt. A hasty one stays open, to show if the peer is merely slow.
    fn time_out(&mut self, id: PathId, now: Instant) {
        let hasty = self.path(id).filter(|path| path.hasty);
        if let Some(connection) =
            hasty.and_then(|path| path.stage.take()).map(|stage| stage.connection())
        {
            self.outbound.remove(&connection);
            self.overdue.insert(connection, (id, now + self.config.peer_timeout));
        }
        self.fail_path(id, Fault::Timeout.into(), now);
    }

    /// There is news of an attempt that was given up: the next must have more time.
    pub(super) fn answered_late(&mut self, connection: ConnId, now: Instant) {
        let Some((id, _)) = self.overdue.remove(&connection) else { return };
        self.actions.push_back(Action::Destroy(connection));
        let later = now + self.config.peer_timeout;
        let Some(path) = self.path(id) else { return };
        path.hasty = false;
        if let Some(Stage::Connecting { deadline, .. }) = path.stage.as_deref_mut() {
            *deadline = later;
        }
    }

    fn close_overdue(&mut self, is_due: impl Fn(PathId, Instant) -> bool) {
        let due = self.overdue.extract_if(.., |_, &mut (path, deadline)| is_due(path, deadline));
        self.actions.extend(due.map(|(connection, _)| Action::Destroy(connection)));
    }

    /// Ends the back-off on every path to a peer.
    pub(super) fn hasten(&mut self, peer: PeerId, now: Instant) {
        self.close_overdue(|path, _| path.peer == peer);
        for queue in 0..self.config.queues.into() {
            let id = PathId { peer, queue };
            let Some(path) = self.path(id) else { return };
            (path.failures, path.hasty) = (0, false);
            if let Some(at) = path.not_before.take() {
                self.retries.remove(&(at, id));
            }
            self.dial(id, now);
        }
    }

    /// Whether every outbound connection has a ring that was empty when last seen.
    pub(super) fn outbound_is_quiet(&self) -> bool {
        let stage = |id: &PathId| self.peers.get(&id.peer)?.paths.get(id.queue)?.stage();
        let is_quiet = |id| matches!(stage(id), Some(Stage::Open { seen, .. }) if seen.fill() == 0);
        self.overdue.is_empty() && self.outbound.values().all(is_quiet)
    }

    /// The connect deadline, the transmit watchdog and the idle timeout.
    pub(super) fn watch_outbound(
        &mut self,
        now: Instant,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
    ) {
        let timeout = self.config.peer_timeout;
        self.close_overdue(|_, deadline| deadline <= now);
        for id in self.outbound.values().copied().collect::<Vec<_>>() {
            match self.path(id).and_then(|path| path.stage.as_deref_mut()) {
                Some(Stage::Connecting { deadline, .. }) if *deadline <= now => {
                    self.time_out(id, now);
                }
                Some(Stage::Open { view, seen, since, .. }) => {
                    // If it is dead, its worker's report is on the way.
                    let Some(current) = progress(id.queue, view.ring) else { continue };
                    if current.tail != seen.tail || (seen.fill() == 0 && current.fill() > 0) {
                        (*seen, *since) = (current, now);
                    } else if current.fill() > 0 && now - *since >= timeout {
                        self.fail_path(id, PeerError::Stalled, now);
                    } else if current.fill() == 0 && now - *since >= IDLE {
                        // Only the worker can know that no packet has come since.
                        let order = Order::Retire(id.peer, view.ring);
                        self.order(id.queue, order);
                    }
                }
                _ => {}
            }
        }
    }
}
