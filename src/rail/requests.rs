//! The buffers that a device has for anything but a ring's sends, from post to completion.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::memory::Sizes;
use super::queue::{Completion, Purpose};
use crate::pool::Buffer;
use crate::ring::{Kind, ReceiveSlots, WrId};

/// Set in the `wr_id` of a receive, this gives a third kind: a request that is lent to one QP.
const LENT: u64 = 1 << 62;

/// What a QP shares with the requests that are lent to it.
#[derive(Debug, Default)]
pub struct Loans {
    outstanding: AtomicU32,
    is_destroyed: AtomicBool,
}

impl Loans {
    /// Whether the completion of each has been polled.
    pub fn are_returned(&self) -> bool {
        // Pairs with `Requests::complete`: the poll is over before the QP is destroyed.
        self.outstanding.load(Acquire) == 0
    }

    /// The QP has been destroyed, so the device has let go of those that are left.
    pub fn note_destroyed(&self) {
        // Pairs with `Requests::reclaim_lent`.
        self.is_destroyed.store(true, Release);
    }
}

struct Loan {
    purpose: Purpose,
    buffer: Buffer,
    loans: Arc<Loans>,
}

/// One completion queue's requests. A buffer comes out only for its first completion, or once the
/// queue that it was posted to is destroyed.
pub struct Requests {
    shared: ReceiveSlots<Buffer>,
    lent: ReceiveSlots<Loan>,
}

impl Requests {
    /// Room for all buffers of these sizes.
    pub fn new(sizes: Sizes) -> Self {
        let shared = if sizes.own.is_some() { 0 } else { sizes.messages };
        let lent = sizes.messages - shared + sizes.replies();
        Self { shared: ReceiveSlots::new(shared), lent: ReceiveSlots::new(lent) }
    }

    /// Those on the shared receive queue.
    #[inline]
    pub fn shared(&self) -> &ReceiveSlots<Buffer> {
        &self.shared
    }

    /// The same, to add to.
    #[inline]
    pub fn shared_mut(&mut self) -> &mut ReceiveSlots<Buffer> {
        &mut self.shared
    }

    /// Takes a buffer that is about to be posted to the QP of these `loans`, and names its request.
    #[inline]
    pub fn lend(&mut self, purpose: Purpose, buffer: Buffer, loans: &Arc<Loans>) -> Option<WrId> {
        let wr_id = self.lent.map(Loan { purpose, buffer, loans: Arc::clone(loans) }).ok()?;
        loans.outstanding.fetch_add(1, Relaxed);
        Some(WrId(wr_id.0 | LENT))
    }

    /// Reads a device's entry: a length, or the words for an error. The `wr_id` tells a receive
    /// from a send, as an error has no opcode.
    #[inline]
    pub fn complete(&mut self, wr_id: WrId, outcome: Result<usize, &'static str>) -> Completion {
        let receive = WrId(wr_id.0 & !LENT);
        if receive.kind() != Some(Kind::Receive) {
            return Completion::Sent(wr_id, outcome.map(drop));
        }
        if receive == wr_id {
            return match (self.shared.complete(wr_id), outcome) {
                (Ok(mut buffer), Ok(len)) => {
                    buffer.set_len(len);
                    Completion::Received(buffer)
                }
                (Ok(buffer), Err(_)) => Completion::Flushed(buffer),
                (Err(cause), _) => Completion::Stale(cause),
            };
        }
        match self.lent.complete(receive) {
            Ok(Loan { purpose, mut buffer, loans }) => {
                // Pairs with `Loans::are_returned`.
                loans.outstanding.fetch_sub(1, Release);
                buffer.set_len(outcome.unwrap_or(0));
                Completion::Returned { purpose, buffer, is_ok: outcome.is_ok() }
            }
            Err(cause) => Completion::Stale(cause),
        }
    }

    /// Takes back what was lent to QPs that have been destroyed.
    pub fn reclaim_lent(&mut self) -> Vec<(Purpose, Buffer)> {
        let mut reclaimed = Vec::new();
        // Pairs with `Loans::note_destroyed`.
        let is_free = |loan: &Loan| loan.loans.is_destroyed.load(Acquire);
        self.lent.reclaim_if(is_free, |loan| reclaimed.push((loan.purpose, loan.buffer)));
        reclaimed
    }
}
