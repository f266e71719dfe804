//! The buffers that a device has for anything but a ring's sends, from post to completion.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::memory::Sizes;
use super::queue::{Completion, Purpose};
use crate::pool::Buffer;
use crate::ring::{Kind, ReceiveSlots, WrId};

/// This bit, set in the `wr_id` of a receive, marks a work request whose buffer is lent to one QP.
const LENT: u64 = 1 << 62;

/// Counts the outstanding work requests whose buffers are lent to one QP. The QP and each of those
/// requests hold a reference to it.
#[derive(Debug, Default)]
pub struct Loans {
    outstanding: AtomicU32,
    is_destroyed: AtomicBool,
}

impl Loans {
    /// Whether the completions of all of those requests have been polled.
    pub fn are_returned(&self) -> bool {
        // Pairs with the decrement in `WorkRequestTable::complete`, so the poll has ended before
        // the QP is destroyed.
        self.outstanding.load(Acquire) == 0
    }

    /// Records that the QP has been destroyed, so the device no longer uses the remaining buffers.
    pub fn note_destroyed(&self) {
        // Pairs with the load in `WorkRequestTable::reclaim_lent`.
        self.is_destroyed.store(true, Release);
    }
}

struct Loan {
    purpose: Purpose,
    buffer: Buffer,
    loans: Arc<Loans>,
}

/// The work requests of one completion queue, apart from the sends of rings.
///
/// The table owns each buffer while the device has it. It releases a buffer only for the buffer's
/// first completion, or after the queue that it was posted to has been destroyed.
pub struct Requests {
    shared: ReceiveSlots<Buffer>,
    lent: ReceiveSlots<Loan>,
}

impl Requests {
    /// Creates a table with room for all of a worker's buffers on one rail.
    pub fn new(sizes: Sizes) -> Self {
        let shared = if sizes.own.is_some() { 0 } else { sizes.messages };
        let lent = sizes.messages - shared + sizes.replies();
        Self { shared: ReceiveSlots::new(shared), lent: ReceiveSlots::new(lent) }
    }

    /// The buffers on the shared receive queue.
    #[inline]
    pub fn shared(&self) -> &ReceiveSlots<Buffer> {
        &self.shared
    }

    /// The buffers on the shared receive queue, for posting more.
    #[inline]
    pub fn shared_mut(&mut self) -> &mut ReceiveSlots<Buffer> {
        &mut self.shared
    }

    /// Takes ownership of a buffer that is about to be posted to the QP that `outstanding` belongs
    /// to. Returns the `wr_id` to post it under, or `None` if the table is full.
    #[inline]
    pub fn lend(&mut self, purpose: Purpose, buffer: Buffer, loans: &Arc<Loans>) -> Option<WrId> {
        let wr_id = self.lent.map(Loan { purpose, buffer, loans: Arc::clone(loans) }).ok()?;
        loans.outstanding.fetch_add(1, Relaxed);
        Some(WrId(wr_id.0 | LENT))
    }

    /// Translates a work completion, whose outcome is a length or a description of the error.
    ///
    /// The `wr_id` distinguishes a receive from a send, because a failed completion has no valid
    /// opcode.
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
                // Pairs with the load in `OutstandingWrs::all_completed`.
                loans.outstanding.fetch_sub(1, Release);
                buffer.set_len(outcome.unwrap_or(0));
                Completion::Returned { purpose, buffer, is_ok: outcome.is_ok() }
            }
            Err(cause) => Completion::Stale(cause),
        }
    }

    /// Takes back the buffers that were lent to QPs that have since been destroyed.
    pub fn reclaim_lent(&mut self) -> Vec<(Purpose, Buffer)> {
        let mut reclaimed = Vec::new();
        // Pairs with the store in `OutstandingWrs::note_destroyed`.
        let is_free = |loan: &Loan| loan.loans.is_destroyed.load(Acquire);
        self.lent.reclaim_if(is_free, |loan| reclaimed.push((loan.purpose, loan.buffer)));
        reclaimed
    }
}
