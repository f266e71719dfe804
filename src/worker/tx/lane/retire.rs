//! Retires a lane's ring: the ring takes no new frames, and is killed once its messages have left.

use super::{Lane, RingState};
use crate::pool::Pool;
use crate::rail::Queue;
use crate::ring::RingId;
use crate::worker::context::Round;

/// What a retiring ring waits for before it is killed.
#[derive(Clone, Copy)]
pub enum Retirement {
    /// It waits only until it is empty.
    Empty,
    /// It also waits, for at most `ticks` more ticks, for the echo of a probe that follows all of
    /// its messages. On tcp and iWARP the last messages may still be in transit when the ring is
    /// empty, and the next ring's messages could overtake them.
    Echo { is_probed: bool, ticks: u8 },
}

impl Retirement {
    pub const ECHO: Self = Self::Echo { is_probed: false, ticks: 20 };
}

impl Lane {
    pub fn retire(&mut self, id: RingId, ending: Retirement) {
        if matches!(self.state, RingState::Open(ring) if ring == id) {
            self.state = RingState::Retiring(id, ending);
        }
    }

    /// Sends the probe whose echo ends the retirement. Returns false if it cannot be sent yet.
    #[cold]
    pub fn send_last_probe<Q: Queue>(&mut self, pool: &mut Pool, round: &mut Round<'_, Q>) -> bool {
        let is_sent = self.probe(pool, round);
        if let RingState::Retiring(_, Retirement::Echo { is_probed, .. }) = &mut self.state {
            *is_probed = is_sent;
        }
        is_sent
    }

    /// Counts one tick of the wait for that echo, and returns whether the wait continues.
    pub fn waits_for_last_echo(&mut self) -> bool {
        let RingState::Retiring(_, ending) = &mut self.state else { return false };
        match ending {
            Retirement::Echo { ticks: ticks @ 1.., .. } => *ticks -= 1,
            _ => *ending = Retirement::Empty,
        }
        matches!(ending, Retirement::Echo { .. })
    }

    /// Whether the ring is to be killed as soon as it is empty.
    #[inline]
    pub(super) fn has_retired(&self) -> bool {
        match self.state {
            RingState::Retiring(_, Retirement::Empty) => true,
            RingState::Retiring(_, Retirement::Echo { is_probed: true, .. }) => {
                self.session.as_ref().is_none_or(|session| !session.awaits_answer())
            }
            _ => false,
        }
    }
}
