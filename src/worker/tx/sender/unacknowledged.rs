//! The numbered messages of a lane that the peer has not acknowledged yet.

use std::collections::VecDeque;

use super::queue::SMALL_FRAME;
use crate::rail::SharedBuffer;
use crate::wire::{self, MESSAGE_HEADER, SenderProtocol};
use crate::worker::tx::send_pool::SendPool;

/// One bit, which stands for one of a lane's rings while that ring lives.
pub type RingBit = u16;

pub enum Content {
    /// The message as it was first sent, on the ring with this bit. That ring has its key.
    Sealed(SharedBuffer, RingBit),
    /// A copy of its frames.
    Frames(Box<[u8]>),
}

impl Content {
    /// Copies the frames of a small message if buffers are becoming scarce. Otherwise a packet for
    /// each of many peers would use up the pool until those peers answer.
    #[inline]
    pub fn copy_if_scarce(message: &[u8], pool: &mut SendPool) -> Option<Self> {
        let frames = message.get(MESSAGE_HEADER..)?;
        (pool.is_half_used() && frames.len() <= SMALL_FRAME && pool.copies.reserve(frames.len()))
            .then(|| Self::Frames(frames.into()))
    }

    fn free(self, pool: &mut SendPool) {
        match self {
            Self::Sealed(buffer, _) => pool.release(buffer),
            Self::Frames(frames) => pool.copies.release(frames.len()),
        }
    }

    fn packets(&self) -> u64 {
        match self {
            Self::Sealed(message, _) => {
                wire::count_packets(message.get(MESSAGE_HEADER..).unwrap_or_default())
            }
            Self::Frames(frames) => wire::count_frames(frames),
        }
    }
}

pub struct Message {
    pub content: Content,
    /// Its length before it was sealed.
    pub len: usize,
    /// The living rings on which it has been sent. It is never sent on one of them again.
    pub carriers: RingBit,
    /// The ring that it was last sent on, and its place in that ring's count of messages.
    pub last_sent: (RingBit, u64),
}

pub struct Unacknowledged {
    /// The number of the first message, or of the next one if there is none.
    oldest: u64,
    messages: VecDeque<Message>,
    bytes: usize,
    /// How many of the messages hold a buffer.
    buffers: usize,
}

impl Unacknowledged {
    pub fn new(next: u64) -> Self {
        Self { oldest: next, messages: VecDeque::new(), bytes: 0, buffers: 0 }
    }

    #[inline]
    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    /// The number of the next new message.
    #[inline]
    pub fn next(&self) -> u64 {
        self.oldest + self.messages.len() as u64
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn buffers(&self) -> usize {
        self.buffers
    }

    pub fn get(&mut self, index: usize) -> Option<&mut Message> {
        self.messages.get_mut(index)
    }

    #[inline]
    pub fn push(&mut self, message: Message) {
        self.bytes += message.len;
        self.buffers += usize::from(matches!(message.content, Content::Sealed(..)));
        self.messages.push_back(message);
    }

    /// Frees the messages before the number `next`.
    pub fn acknowledge(&mut self, next: u64, pool: &mut SendPool) {
        while self.oldest < next
            && let Some(message) = self.messages.pop_front()
        {
            self.oldest += 1;
            self.bytes -= message.len;
            self.buffers -= usize::from(matches!(message.content, Content::Sealed(..)));
            message.content.free(pool);
        }
    }

    /// Gives up all messages, and returns the number of packets in them.
    pub fn discard(&mut self, pool: &mut SendPool) -> u64 {
        let packets = self.messages.iter().map(|message| message.content.packets()).sum();
        self.acknowledge(self.next(), pool);
        packets
    }

    /// Forgets a ring that has died. The messages that it sealed are copied out of their buffers,
    /// while its `session` still has their key. Returns false if there is no room for the copies.
    pub fn forget_ring(
        &mut self,
        ring: RingBit,
        session: &SenderProtocol,
        pool: &mut SendPool,
    ) -> bool {
        for message in &mut self.messages {
            message.carriers &= !ring;
            message.last_sent.0 &= !ring;
            if let Content::Sealed(sealed, sealer) = &message.content
                && *sealer == ring
            {
                let mut body = sealed.get(MESSAGE_HEADER..).unwrap_or_default().to_vec();
                let frames = session.unseal(&mut body).filter(|it| pool.copies.reserve(it.len()));
                let Some(frames) = frames else { return false };
                std::mem::replace(&mut message.content, Content::Frames(frames.into())).free(pool);
                self.buffers -= 1;
            }
        }
        true
    }
}
