//! The receiving end of a connection, which checks every byte.

use std::sync::Arc;

use ibtun::pool::Buffer;
use ibtun::ring::ReceiveSlots;

use crate::verbs::{CompletionQueue, Device, Qp};
use crate::{DEPTH, Result};

pub const LONGEST_MESSAGE: usize = 4096;

/// The contents of message `number`: that number, repeated to fill one of three lengths.
fn message(number: u64) -> Vec<u8> {
    let length = match number % 3 {
        0 => 8,
        1 => 1000,
        _ => LONGEST_MESSAGE,
    };
    number.to_be_bytes().repeat(length / 8)
}

pub fn write_message(buffer: &mut Buffer, number: u64) {
    let bytes = message(number);
    buffer.set_len(bytes.len());
    buffer.copy_from_slice(&bytes);
}

pub struct Peer {
    qp: Qp,
    completions: Arc<CompletionQueue>,
    /// Owns each buffer for as long as the device may write to it.
    slots: ReceiveSlots<Buffer>,
    free: Vec<Buffer>,
    received: u64,
    /// How many more buffers the peer will post. After that, its sender stalls.
    posts_left: u64,
}

impl Peer {
    /// A peer that receives `messages` messages and then stops.
    pub fn new(device: &Arc<Device>, buffers: Vec<Buffer>, messages: u64) -> Result<Self> {
        let completions = CompletionQueue::new(device, buffers.len())?;
        Ok(Self {
            qp: Qp::new(&completions, DEPTH)?,
            completions,
            slots: ReceiveSlots::new(DEPTH),
            free: buffers,
            received: 0,
            posts_left: messages,
        })
    }

    pub fn connect(&mut self, sender: &Qp) -> Result<()> {
        self.qp.connect(sender)?;
        sender.connect(&self.qp)?;
        self.post_buffers()
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Checks the messages that have arrived, and posts their buffers again.
    pub fn receive(&mut self) -> Result<()> {
        while let Some(completion) = self.completions.poll()? {
            let mut buffer =
                self.slots.complete(completion.wr_id).map_err(|_| "a stale receive")?;
            buffer.set_len(completion.length);
            if !completion.succeeded || *buffer != message(self.received) {
                return Err(format!("message {} is missing or changed", self.received).into());
            }
            self.received += 1;
            self.free.push(buffer);
        }
        std::thread::yield_now();
        self.post_buffers()
    }

    #[allow(unsafe_code)]
    fn post_buffers(&mut self) -> Result<()> {
        while self.posts_left > 0
            && let Some(buffer) = self.free.pop()
        {
            let (address, capacity) = (buffer.address(), buffer.capacity());
            let wr_id = self.slots.map(buffer).map_err(|_| "no receive slot is vacant")?;
            // SAFETY: the slots release the buffer only for the completion with this `wr_id`.
            unsafe { self.qp.post_receive(wr_id, address, capacity) }?;
            self.posts_left -= 1;
        }
        Ok(())
    }
}
