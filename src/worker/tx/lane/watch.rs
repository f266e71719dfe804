//! Noticing within a few ticks that a ring's path has gone silent, for a peer that has other paths.
//!
//! On InfiniBand and RoCE a completion shows that a message has arrived. On tcp and iWARP it shows
//! that only if the send had to wait for room. So a ring that is empty sends probes.

use crate::ring::Progress;

/// After so many ticks without a sign of life the path is suspect, and again every so many.
const FIRST_SUSPICION: u32 = 2;
const SUSPECT_EVERY: u32 = 10;
/// For so many ticks after its last packet a ring is still watched. Its packets may be answers to
/// those of the peer, which have stopped coming for the same cause.
const LINGER: u32 = 10;

/// How a ring stands at a tick.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub progress: Progress,
    /// The number of the peer's next message.
    pub sequence: u64,
    /// Whether the handshake has ended or an echo has come since the last tick, and whether any reply is due.
    pub has_heard: bool,
    pub awaits_answer: bool,
}

/// What a tick has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PathVerdict {
    /// Nothing so far. A probe would show more.
    Fine,
    Suspect,
    /// The ring is unused, and needs no more ticks.
    Resting,
}

#[derive(Default)]
pub(super) struct Watch {
    is_awake: bool,
    seen: Progress,
    /// `None` for a ring that is new.
    sequence: Option<u64>,
    quiet_ticks: u32,
    unused_ticks: u32,
}

impl Watch {
    /// Says whether ticks are to begin, as the ring is new or has been used.
    #[inline]
    pub(super) fn wakes(&mut self, sequence: u64) -> bool {
        let wakes = !self.is_awake && self.sequence != Some(sequence);
        self.is_awake |= wakes;
        wakes
    }

    /// It counts ticks and not time, so a worker that was kept from running blames no path.
    pub(super) fn tick(&mut self, now: Observation) -> PathVerdict {
        let was_waiting = self.seen.fill() > 0;
        let is_alive = now.has_heard || (was_waiting && now.progress.tail != self.seen.tail);
        let is_quiet = !is_alive && (was_waiting || now.awaits_answer);
        self.quiet_ticks = if is_quiet { self.quiet_ticks.saturating_add(1) } else { 0 };
        self.seen = now.progress;

        let is_used = self.sequence.replace(now.sequence) != Some(now.sequence);
        self.unused_ticks = if is_used { 0 } else { self.unused_ticks.saturating_add(1) };
        self.is_awake = self.unused_ticks < LINGER || now.progress.fill() > 0 || now.awaits_answer;
        match self.quiet_ticks % SUSPECT_EVERY {
            _ if !self.is_awake => PathVerdict::Resting,
            FIRST_SUSPICION => PathVerdict::Suspect,
            _ => PathVerdict::Fine,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PathVerdict::{Fine, Resting, Suspect};
    use super::*;

    fn ticks(observe: impl Fn(u64) -> Observation) -> Vec<PathVerdict> {
        let mut watch = Watch::default();
        assert!(watch.wakes(0) && !watch.wakes(1));
        (0..14).map(|tick| watch.tick(observe(tick))).collect()
    }

    fn ring(head: u64, tail: u64, awaits_answer: bool) -> Observation {
        Observation {
            progress: Progress { head, tail },
            sequence: head,
            has_heard: false,
            awaits_answer,
        }
    }

    fn suspicions(findings: &[PathVerdict]) -> Vec<usize> {
        (0..findings.len()).filter(|&tick| findings[tick] == Suspect).collect()
    }

    #[test]
    fn sends_that_complete_at_once_do_not_make_up_for_a_missing_echo() {
        assert_eq!(suspicions(&ticks(|tick| ring(tick, tick, tick > 0))), [2, 12]);
    }

    #[test]
    fn a_ring_that_is_stuck_is_suspect_and_one_that_is_only_full_is_not() {
        assert_eq!(suspicions(&ticks(|_| ring(9, 1, false))), [2, 12]);
        assert_eq!(ticks(|tick| ring(tick + 9, tick, tick > 0)), [Fine; 14]);
    }

    #[test]
    fn a_ring_whose_last_probe_is_unanswered_does_not_rest() {
        let findings = ticks(|tick| Observation { has_heard: tick < 10, ..ring(3, 3, tick >= 10) });
        assert_eq!(suspicions(&findings), [11]);
    }

    #[test]
    fn a_ring_that_has_only_probes_comes_to_rest() {
        let findings = ticks(|_| Observation { has_heard: true, ..ring(3, 3, false) });
        assert_eq!(findings.iter().position(|&it| it == Resting), Some(10));
    }
}
