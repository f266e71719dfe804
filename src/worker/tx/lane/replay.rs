//! What a dead ring had not had confirmed, until the peer's next ring has sent it again.
//!
//! A message keeps its number, by which the receiver knows one that it has had. Nothing newer enters
//! a ring until all of them have been posted, so each flow stays in order.

use std::collections::VecDeque;

use crate::pool::Pool;
use crate::rail::Unconfirmed;
use crate::ring::RingId;
use crate::wire::{self, Ciphers, MESSAGE_HEADER, Trailer};
use crate::worker::tx::batching::RingWriter;

/// For so many ticks a new ring waits for what a dead one has to give back. That takes a moment,
/// unless the dead one's adapter hangs, and it must not hold up another.
const PATIENCE: u8 = 50;

struct Message {
    frames: Vec<u8>,
    /// `None` if it has never been posted.
    number: Option<u64>,
}

#[derive(Default)]
pub(super) struct Replay {
    /// The dead rings whose messages have yet to come, each with what has encrypted those. At most one
    /// of them has any with frames.
    awaited: Vec<(RingId, Option<Box<Ciphers>>)>,
    /// How many ticks a new ring has waited for them.
    ticks: u8,
    /// Oldest first.
    messages: VecDeque<Message>,
    /// The numbers of those that are in the ring, and not posted yet.
    numbers: VecDeque<Option<u64>>,
    /// The oldest message of an awaited ring, which came back with its failed completion.
    failed: Option<(RingId, Unconfirmed)>,
}

impl Replay {
    pub(super) fn await_ring(&mut self, ring: RingId, ciphers: Option<Box<Ciphers>>) {
        self.awaited.push((ring, ciphers));
    }

    pub(super) fn awaits(&self, ring: RingId) -> bool {
        self.awaited.iter().any(|(awaited, _)| *awaited == ring)
    }

    pub(super) fn awaits_any(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Counts a tick of that wait, and says whether it has been too long.
    pub(super) fn has_waited_in_vain(&mut self) -> bool {
        self.ticks = self.ticks.saturating_add(1);
        self.ticks >= PATIENCE
    }

    pub(super) fn keep_failed(&mut self, ring: RingId, message: Unconfirmed) {
        if message.packets() > 0 {
            self.failed = Some((ring, message));
        }
    }

    /// Takes the messages of an awaited ring. They are older than any that it has. Says how many packets
    /// were in those that cannot be decrypted.
    pub(super) fn take(&mut self, ring: RingId, unconfirmed: Vec<Unconfirmed>) -> u64 {
        let awaited = self.awaited.extract_if(.., |(awaited, _)| *awaited == ring);
        let (ciphers, mut lost) = (awaited.last().and_then(|(_, ciphers)| ciphers), 0);
        self.ticks = 0;
        let mut returned = VecDeque::new();
        let failed = self.failed.take_if(|(its, _)| *its == ring).map(|(_, message)| message);
        for mut message in failed.into_iter().chain(unconfirmed) {
            let packets = message.packets();
            if packets == 0 {
                continue;
            }
            let mut body = message.bytes.get_mut(MESSAGE_HEADER..).unwrap_or_default();
            let number = if message.was_posted {
                // The next connection has a key of its own.
                if let Some(ciphers) = &ciphers {
                    let Some(text) = ciphers.sealer.decrypt_own(body) else {
                        lost += packets;
                        continue;
                    };
                    body = text;
                }
                Trailer::take(&mut body).ok().map(|trailer| trailer.sequence)
            } else {
                self.numbers.pop_front().flatten()
            };
            returned.push_back(Message { frames: body.into(), number });
        }
        returned.append(&mut self.messages);
        self.messages = returned;
        lost
    }

    /// The number of its oldest message, unless it has none or that was never posted.
    pub(super) fn oldest(&self) -> Option<u64> {
        self.messages.front()?.number
    }

    pub(super) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.messages.iter().map(|message| message.frames.len()).sum()
    }

    /// Copies as many messages into the new ring as fit, and says how many bytes that is.
    pub(super) fn send<C>(&mut self, ring: &mut RingWriter<'_, C>, pool: &mut Pool) -> usize {
        let mut bytes = 0;
        while self.awaited.is_empty()
            && let Some(message) = self.messages.front()
            && ring.start(&message.frames, pool)
        {
            bytes += message.frames.len();
            self.numbers.push_back(message.number);
            self.messages.pop_front();
        }
        bytes
    }

    /// The number that the next message with frames is to be posted under, if it has one already.
    pub(super) fn next_number(&self) -> Option<u64> {
        self.numbers.front().copied().flatten()
    }

    pub(super) fn note_posted(&mut self) {
        self.numbers.pop_front();
    }

    /// Drops the messages that it has, and says how many packets they held.
    pub(super) fn discard(&mut self) -> u64 {
        let failed = self.failed.take().map_or(0, |(_, message)| message.packets());
        failed + self.messages.drain(..).map(|it| wire::count_frames(&it.frames)).sum::<u64>()
    }

    /// Whether new frames may enter the ring again.
    pub(super) fn is_over(&self) -> bool {
        self.awaited.is_empty() && self.messages.is_empty() && self.numbers.is_empty()
    }
}
