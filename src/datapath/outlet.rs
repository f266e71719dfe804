//! One worker's way to one peer: its ring, if it has one, and the frames that wait for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::group::Cursor;
use super::waiting::Waiting;
use super::worker::Shared;
use super::{PeerId, Report, Traffic};
use crate::fabric::{Fault, Queue};
use crate::pool::{Buffer, Pool};
use crate::ring::{Guard, Live, Progress, RingId};
use crate::wire::{FRAME_HEADER, MESSAGE_HEADER, Tag};

/// Batches stop at a whole number of RDMA packets.
const BATCH_BYTES: usize = 64 << 10;
/// After this long without a completion, nothing more is posted until there is one. A device sends
/// all that is posted again and again to a peer that has no buffer for it.
const HESITATION: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Path {
    Unasked,
    Asked,
    Open(RingId, Tag),
    /// The ring takes nothing new, and is killed once it is empty.
    Retiring(RingId),
}

pub(super) struct Outlet {
    pub(super) path: Path,
    pub(super) waiting: Waiting,
    /// How much of what is for everyone it has had.
    pub(super) cursor: Cursor,
    pub(super) traffic: Arc<Traffic>,
    /// Whether it is on the list of those with something to post.
    pub(super) listed: bool,
    /// Whether a pause for it was in vain, so that its packets are dropped until it has room.
    pub(super) stuck: bool,
    /// Whether a frame has found no room to wait. It is a reason to connect all the same.
    pub(super) overflowed: bool,
    pub(super) posted: Option<Posted>,
}

/// How a ring stood at its last post.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    progress: Progress,
    /// Since when its tail has been waited for.
    since: Instant,
    /// Whether that has taken so long that nothing more is posted.
    stalled: bool,
}

impl Outlet {
    pub(super) fn new(traffic: Arc<Traffic>, cursor: Cursor) -> Self {
        let (path, waiting) = (Path::Unasked, Waiting::default());
        let (listed, stuck, overflowed, posted) = Default::default();
        Self { path, waiting, cursor, traffic, listed, stuck, overflowed, posted }
    }

    #[inline]
    pub(super) fn has_stalled(&self) -> bool {
        self.posted.is_some_and(|it| it.stalled)
    }

    /// Its ring, if that is alive and takes frames. So many of the worker's rings are `stalled`.
    #[inline]
    pub(super) fn filling<'g, C>(
        &self,
        guard: &'g mut Guard<'_, C, Buffer>,
        stalled: usize,
    ) -> Option<Filling<'g, C>> {
        let Path::Open(ring, tag) = self.path else { return None };
        // They could not use a share of the pool each, so to the others they count as one.
        let excused = if self.has_stalled() { 0 } else { stalled.saturating_sub(1) };
        Some(Filling { ring: guard.ring(ring)?, tag, excused })
    }

    pub(super) fn ring(&self) -> Option<RingId> {
        match self.path {
            Path::Open(ring, _) | Path::Retiring(ring) => Some(ring),
            Path::Unasked | Path::Asked => None,
        }
    }

    #[inline]
    pub(super) fn list(&mut self, id: PeerId, listed: &mut Vec<PeerId>) {
        if !std::mem::replace(&mut self.listed, true) {
            listed.push(id);
        }
    }

    pub(super) fn ask<Q: Queue>(&mut self, id: PeerId, shared: &Shared<Q>) {
        if !matches!(std::mem::replace(&mut self.path, Path::Asked), Path::Asked) {
            shared.report(Report::Wanted(id));
        }
    }

    /// Posts its new slots. `None` if it has no ring any more, or else whether work is left that
    /// must wait for a completion.
    #[inline]
    pub(super) fn post<Q: Queue>(
        &mut self,
        guard: &mut Guard<'_, Q::Connection, Buffer>,
        queue: &mut RailQueue<Q>,
        shared: &Shared<Q>,
        now: Instant,
    ) -> Option<bool> {
        let ring = guard.ring(self.ring()?)?;
        let (progress, retiring) = (ring.progress(), matches!(self.path, Path::Retiring(_)));
        if retiring && progress.fill() == 0 {
            shared.report(Report::Killed(ring.kill()?, None));
            return None;
        }
        let is_unmoved = |it: &Posted| it.progress.tail == progress.tail && it.progress.fill() > 0;
        let since = self.posted.filter(is_unmoved).map_or(now, |it| it.since);
        let stalled = now - since > HESITATION;
        self.posted = Some(Posted { progress, since, stalled });
        if stalled {
            return Some(true);
        }
        post(ring, queue, shared).then_some(retiring)
    }
}

/// Posts a ring's new slots. False if that killed it.
#[inline]
pub(super) fn post<Q: Queue>(
    ring: Live<'_, Q::Connection, Buffer>,
    queue: &mut RailQueue<Q>,
    shared: &Shared<Q>,
) -> bool {
    let Err((error, killed)) = ring.post(|connection, chain| queue.post_send(connection, chain))
    else {
        return true;
    };
    if let Some(killed) = killed {
        shared.report(Report::Killed(killed, Some(Fault::during("post a send")(error))));
    }
    false
}

/// A living ring, and the tag that its messages begin with.
pub(super) struct Filling<'g, C> {
    ring: Live<'g, C, Buffer>,
    tag: Tag,
    /// How many busy rings it need not leave a share of the pool for.
    excused: usize,
}

impl<C> Filling<'_, C> {
    /// Adds a frame to the newest message, if that is unposted and has room.
    #[inline]
    pub(super) fn append(&mut self, frame: &[u8]) -> bool {
        let newest = self.ring.newest_unposted();
        let message = newest.filter(|message| message.len() + frame.len() <= BATCH_BYTES);
        message.map(|message| extend(message, frame)).is_some()
    }

    /// Maps the message that `make` gives in return for a free buffer, if the ring may have one.
    #[inline]
    pub(super) fn map(&mut self, pool: &mut Pool, make: impl FnOnce(Buffer) -> Buffer) -> bool {
        let Self { ring, tag, excused } = self;
        let busy = ring.busy_rings().saturating_sub(*excused);
        if ring.is_full() || !pool.can_spare(ring.fill(), busy) {
            return false;
        }
        let Some(mut message) = pool.take().map(make) else { return false };
        if let Some(header) = message.first_chunk_mut() {
            *header = tag.emit();
        }
        ring.map(message).map_err(|message| pool.put(message)).is_ok()
    }

    /// Copies a frame that has waited into the ring, if it has room.
    pub(super) fn copy(&mut self, frame: &[u8], pool: &mut Pool, traffic: &Traffic) -> bool {
        let placed = self.append(frame)
            || self.map(pool, |mut free| {
                fill(&mut free, frame);
                free
            });
        if placed {
            count_sent(traffic, frame.len());
        }
        placed
    }
}

/// Makes a buffer a message of this one frame, lacking only its tag.
pub(super) fn fill(message: &mut Buffer, frame: &[u8]) {
    message.set_len(MESSAGE_HEADER);
    extend(message, frame);
}

#[inline]
fn extend(message: &mut Buffer, frame: &[u8]) {
    let start = message.len();
    message.set_len(start + frame.len());
    if let Some(room) = message.get_mut(start..start + frame.len()) {
        room.copy_from_slice(frame);
    }
}

#[inline]
pub(super) fn count_sent(traffic: &Traffic, frame_len: usize) {
    traffic.tx_packets.add(1);
    traffic.tx_bytes.add(frame_len.saturating_sub(FRAME_HEADER) as u64);
}
