//! Puts each sender's messages in order, whichever connections they arrive on.
//!
//! A *stream* is the numbered messages from one queue of a peer. A message that arrives before its
//! turn is *early*, and is copied out of its receive buffer. So it ties up no buffer and no credit,
//! and the message that it waits for can always be received.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::rail::PeerId;
use crate::wire::{self, Acknowledgement, Trailer};
use crate::worker::counters::{Counters, Loss};
use crate::worker::orders::StreamId;

/// The most streams without a connection that are remembered for one peer. A link has at most this
/// many queues, and each queue has one stream to a peer.
pub const MAX_PER_PEER: usize = 64;
/// The most bytes of early messages that one worker holds. Each stream's window is a quarter of
/// what is left.
const MAX_EARLY_BYTES: usize = 64 << 20;
/// The most that one stream may hold. No window is this large, so only a faulty peer reaches it.
pub const MAX_STREAM_BYTES: usize = MAX_EARLY_BYTES / 3;
/// What an early message is charged on top of its length, for its place in the map.
const OVERHEAD: usize = 64;

/// Names a stream within one worker. A later stream has a higher key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamKey(u64);

/// What is to be done with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Its turn has come. If it `has_followers`, so may the turn of early messages.
    Next { has_followers: bool },
    /// A copy of it is held.
    Early,
    /// It has arrived before, or its sender has given it up.
    Repeated,
    /// Its packets are dropped for this reason.
    Dropped(Loss),
    /// It is early, and there is no room for it.
    NoRoom,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// A connection has joined, and its first message will supersede the older streams of the queue.
    /// The handshake does not, because their last messages may still wait in a completion queue.
    Claiming,
    Current,
    /// The peer has restarted, so this stream's packets would arrive after newer ones.
    Superseded,
}

struct Stream {
    peer: PeerId,
    id: StreamId,
    standing: Standing,
    connections: usize,
    /// Messages with lower numbers were first sent before this link knew the stream. An earlier
    /// daemon may have delivered them.
    known_from: u64,
    /// The number that is expected next. It is `None` until the sender has named its oldest message.
    next: Option<u64>,
    /// The sender has given up the messages with lower numbers.
    oldest: u64,
    /// The frames of the early messages. A message that was dropped has none.
    early: BTreeMap<u64, Box<[u8]>>,
    early_bytes: usize,
}

/// All streams that reach one worker.
///
/// It is always safe to forget a stream that has no connection. Whatever its sender then
/// retransmits is dropped as doubtful.
#[derive(Default)]
pub struct Streams {
    by_key: FxHashMap<StreamKey, Stream>,
    /// Each peer's streams, in the order in which connections last joined them.
    by_peer: FxHashMap<PeerId, Vec<StreamKey>>,
    last_key: u64,
    early_bytes: usize,
}

impl Streams {
    /// Adds a connection to a stream, which is created if it is new. `next_new` is the number that
    /// the sender's next new message will have.
    pub fn join(&mut self, peer: PeerId, id: StreamId, next_new: u64) -> StreamKey {
        let keys = self.by_peer.entry(peer).or_default();
        let known = keys.extract_if(.., |key| self.by_key.get(key).is_some_and(|it| it.id == id));
        let key = known.last().unwrap_or_else(|| {
            self.last_key += 1;
            StreamKey(self.last_key)
        });
        keys.reserve_exact(1);
        keys.push(key);
        let stream = self.by_key.entry(key).or_insert_with(|| Stream {
            peer,
            id,
            standing: Standing::Claiming,
            connections: 0,
            known_from: next_new,
            next: None,
            oldest: 0,
            early: BTreeMap::new(),
            early_bytes: 0,
        });
        stream.standing = Standing::Claiming;
        stream.connections += 1;
        self.prune(peer);
        key
    }

    /// Removes a connection from its stream. The early messages go with the last connection, since
    /// the sender then retransmits all that is unacknowledged.
    pub fn leave(&mut self, key: StreamKey) {
        let Some(stream) = self.by_key.get_mut(&key) else { return };
        stream.connections -= 1;
        if stream.connections > 0 {
            return;
        }
        stream.early.clear();
        self.early_bytes -= std::mem::take(&mut stream.early_bytes);
        let peer = stream.peer;
        if self.by_peer.get(&peer).is_some_and(|keys| keys.contains(&key)) {
            self.prune(peer);
        } else {
            self.by_key.remove(&key);
        }
    }

    /// Forgets a peer's streams, each as soon as it has no connection.
    pub fn forget_peer(&mut self, peer: PeerId) {
        for key in self.by_peer.remove(&peer).unwrap_or_default() {
            if self.by_key.get(&key).is_some_and(|stream| stream.connections == 0) {
                self.by_key.remove(&key);
            }
        }
    }

    /// Forgets the streams without a connection whose queue has a newer stream, and the oldest ones
    /// beyond [`MAX_PER_PEER`].
    fn prune(&mut self, peer: PeerId) {
        let Some(keys) = self.by_peer.get_mut(&peer) else { return };
        let mut newer_queues = Vec::new();
        keys.reverse();
        keys.retain(|key| {
            let Some(stream) = self.by_key.get(key) else { return false };
            let is_kept = stream.connections > 0
                || newer_queues.len() < MAX_PER_PEER && !newer_queues.contains(&stream.id.queue);
            if is_kept {
                newer_queues.push(stream.id.queue);
            } else {
                self.by_key.remove(key);
            }
            is_kept
        });
        keys.reverse();
    }

    /// Stops waiting for the messages before `oldest`, which the sender no longer has.
    #[inline]
    pub fn skip_to(&mut self, key: StreamKey, oldest: u64) {
        if let Some(stream) = self.by_key.get_mut(&key) {
            let first_early = || stream.early.keys().next().map_or(oldest, |&it| it.min(oldest));
            stream.next = Some(stream.next.unwrap_or_else(first_early));
            stream.oldest = stream.oldest.max(oldest);
        }
    }

    /// Decides what is to be done with a message that has these frames.
    #[inline]
    pub fn arrive(&mut self, key: StreamKey, trailer: Trailer, frames: &[u8]) -> Arrival {
        let Some(stream) = self.by_key.get_mut(&key) else {
            return Arrival::Dropped(Loss::UnknownConnection);
        };
        let number = trailer.sequence;
        if stream.next == Some(number)
            && stream.standing == Standing::Current
            && number >= stream.known_from
        {
            stream.next = Some(number + 1);
            return Arrival::Next { has_followers: !stream.early.is_empty() };
        }
        self.arrive_otherwise(key, trailer, frames)
    }

    fn arrive_otherwise(&mut self, key: StreamKey, trailer: Trailer, frames: &[u8]) -> Arrival {
        self.supersede_older(key);
        let Some(stream) = self.by_key.get_mut(&key) else { return Arrival::Repeated };
        let number = trailer.sequence;
        if stream.next.is_some_and(|next| number < next) || stream.early.contains_key(&number) {
            return Arrival::Repeated;
        }
        // The handshake's number is not authenticated. A false one must not outlast the first message.
        if !trailer.is_retransmission {
            stream.known_from = stream.known_from.min(number);
        }
        let loss = if stream.standing == Standing::Superseded {
            Some(Loss::Superseded)
        } else {
            (number < stream.known_from).then_some(Loss::Doubtful)
        };
        if stream.next == Some(number) {
            stream.next = Some(number + 1);
            return loss.map_or(Arrival::Next { has_followers: true }, Arrival::Dropped);
        }
        let frames = if loss.is_some() { &[] } else { frames };
        let bytes = frames.len() + OVERHEAD;
        if self.early_bytes + bytes > MAX_EARLY_BYTES
            || stream.early_bytes + bytes > MAX_STREAM_BYTES
        {
            return Arrival::NoRoom;
        }
        self.early_bytes += bytes;
        stream.early_bytes += bytes;
        stream.early.insert(number, frames.into());
        loss.map_or(Arrival::Early, Arrival::Dropped)
    }

    fn supersede_older(&mut self, key: StreamKey) {
        let claiming = self.by_key.get_mut(&key).filter(|it| it.standing == Standing::Claiming);
        let Some(stream) = claiming else { return };
        stream.standing = Standing::Current;
        let queue = stream.id.queue;
        let keys = self.by_peer.get(&stream.peer).filter(|keys| keys.contains(&key));
        for older in keys.into_iter().flatten().take_while(|&&other| other != key) {
            if let Some(older) = self.by_key.get_mut(older).filter(|it| it.id.queue == queue) {
                older.standing = Standing::Superseded;
            }
        }
    }

    /// Takes the frames of the next early message, if its turn has come. It counts the messages that
    /// the stream skips on the way.
    #[inline]
    pub fn pop_due(&mut self, key: StreamKey, counters: &Counters) -> Option<Box<[u8]>> {
        let stream = self.by_key.get_mut(&key)?;
        let next = stream.next.as_mut()?;
        let first = stream.early.first_entry().filter(|it| *it.key() <= stream.oldest.max(*next));
        let resumes_at = first.as_ref().map_or(stream.oldest.max(*next), |first| *first.key());
        counters.missed.add(resumes_at - *next);
        *next = resumes_at + u64::from(first.is_some());
        let frames = first?.remove();
        stream.early_bytes -= frames.len() + OVERHEAD;
        self.early_bytes -= frames.len() + OVERHEAD;
        if stream.standing == Standing::Superseded {
            counters.count_drops(Loss::Superseded, wire::count_frames(&frames));
            return Some(Box::default());
        }
        Some(frames)
    }

    /// The stream's part of an acknowledgement.
    pub fn acknowledgement(&self, key: StreamKey) -> Acknowledgement {
        let next = self.by_key.get(&key).and_then(|stream| stream.next).unwrap_or(0);
        let window = u32::try_from((MAX_EARLY_BYTES - self.early_bytes) / 4).unwrap_or(u32::MAX);
        Acknowledgement { next, count: 0, window }
    }

    /// How many bytes the early messages take up.
    #[inline]
    pub fn early_bytes(&self) -> usize {
        self.early_bytes
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.by_key.len()
    }
}
