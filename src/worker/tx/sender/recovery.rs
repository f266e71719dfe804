//! Handles a lane's acknowledgements, and retransmits the messages of a ring that is dead or abandoned.

use std::time::{Duration, Instant};

use super::Sender;
use super::lateness::Change;
use super::path_ring::{Answer, Numbering, PathRing};
use super::unacknowledged::{Content, Message};
use crate::pool::Buffer;
use crate::rail::{Fault, Queue};
use crate::wire::{Goodbye, MESSAGE_HEADER};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::orders::{Report, Shortage};
use crate::worker::tx::rings::{ReplyCompletion, kill_ring};
use crate::worker::tx::send_pool::SendPool;

/// A lane is silent once none of its rings has been timely for this long.
const LANE_SILENCE: Duration = Duration::from_millis(100);
/// After this long, any further path is worth trying.
const LONG_SILENCE: Duration = Duration::from_millis(600);
/// The shortest and the longest time between two of a late lane's requests for another ring.
const SHORTEST_ASKING_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_ASKING_INTERVAL: Duration = Duration::from_millis(500);
/// The least time that a late ring has left after another ring has answered. A receiver that wakes up
/// does not answer on all of its connections in the same instant.
const GRACE: Duration = Duration::from_millis(2);
/// A ring is not abandoned for a ring of a worse rank until it has had this much longer. With the time that
/// it takes to ask for that ring, this is more than TCP needs to repeat a lost packet.
const GRACE_OF_A_BETTER_RANK: Duration = Duration::from_millis(150);
/// If a ring dies with a message that another ring had died with more than this long ago, the lane
/// gives its messages up. That message may be what kills the rings, as on a path that drops large
/// packets.
const RETRANSMISSION_LIFE: Duration = Duration::from_secs(1);
/// A peer breaks the protocol if it has received every message, and this many replies in a row still
/// do not acknowledge them.
const MOST_IDLE_REPLIES: u8 = 8;

/// A time in which a lane has messages, and no timely ring.
#[derive(Clone, Copy)]
struct Outage {
    since: Instant,
    /// When the lane next asks for another ring.
    asks_at: Instant,
}

impl Outage {
    fn new(now: Instant) -> Self {
        Self { since: now, asks_at: now }
    }
}

#[derive(Default)]
pub struct Recovery {
    /// Whether some message may have no ring that can be trusted to deliver it.
    has_work: bool,
    is_silent: bool,
    /// This is `None` while any ring is timely.
    outage: Option<Outage>,
    /// The oldest message that a ring has died with, and when that first happened.
    orphan: Option<(u64, Instant)>,
    idle_replies: u8,
}

impl Recovery {
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    #[inline]
    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.outage.map(|outage| outage.asks_at)
    }

    pub fn note_new_ring(&mut self) {
        self.has_work = true;
        self.note_progress();
    }

    fn note_progress(&mut self) {
        (self.is_silent, self.outage, self.idle_replies) = (false, None, 0);
    }
}

impl Sender {
    /// Handles a reply on one of the lane's rings, or the end of that ring's connection.
    pub fn take_reply<Q: Queue>(
        &mut self,
        reply: ReplyCompletion,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) {
        let Some(index) = self.index_of(reply.ring) else { return };
        let Some(ring) = self.rings.get_mut(index) else { return };
        let (id, was_silent) = (ring.id, ring.lateness.is_silent());
        let (rank, last_chance) = (ring.rank, round.now + GRACE.max(ring.estimate.round_trip()));
        let outcome = ring.take_reply(reply, round);
        match outcome.and_then(|answer| self.take_answer(&answer, rank, last_chance, pool)) {
            Ok(()) if was_silent => round.reporter.send(Report::Silence(self.peer, id, false)),
            Ok(()) => {}
            Err(fault) => self.lose_ring(index, Some(fault), pool, round),
        }
    }

    fn take_answer(
        &mut self,
        answer: &Answer,
        rank: u8,
        last_chance: Instant,
        pool: &mut SendPool,
    ) -> Result<(), Fault> {
        let next = answer.acknowledgement.next;
        if next > self.unacknowledged.next() {
            return Err(Goodbye::Protocol.into());
        }
        self.scheduler.set_window(answer.acknowledgement.window);
        for ring in &mut self.rings {
            let grace = if ring.rank < rank { GRACE_OF_A_BETTER_RANK } else { Duration::ZERO };
            ring.lateness.note_witness(answer.asked, last_chance + grace);
            // The ring that has answered may be the first to which an abandoned one's messages can go.
            self.recovery.has_work |= ring.lateness.is_abandoned();
        }
        if next > self.unacknowledged.oldest() || self.unacknowledged.is_empty() {
            self.unacknowledged.acknowledge(next, pool);
            self.recovery.note_progress();
        } else if self.is_waiting_in_vain() {
            self.recovery.idle_replies += 1;
            if self.recovery.idle_replies >= MOST_IDLE_REPLIES {
                self.recovery.idle_replies = 0;
                return Err(Goodbye::Protocol.into());
            }
        }
        Ok(())
    }

    /// Whether messages are unacknowledged although all of them have arrived. The peer's replies then
    /// crossed on different paths, or it does not know where the stream begins.
    #[inline]
    fn is_waiting_in_vain(&self) -> bool {
        let is_done = |ring: &PathRing| ring.is_settled() || ring.lateness.is_abandoned();
        !self.unacknowledged.is_empty() && !self.recovery.has_work && self.rings.iter().all(is_done)
    }

    /// Asks for a reply on the timely rings if a late ring needs a witness, or if no reply would come.
    #[inline]
    pub(super) fn request_what_is_needed(&mut self, now: Instant) {
        if self.is_waiting_in_vain() || self.rings.iter().any(|it| it.lateness.needs_witness()) {
            for ring in &mut self.rings {
                ring.request_now(now);
            }
        }
    }

    /// Makes sure that a lane whose messages have only late rings is checked. A ring may have become late
    /// before there was any message.
    #[inline]
    pub(super) fn watch_late_rings(&mut self, now: Instant) {
        if !self.unacknowledged.is_empty() && !self.rings.iter().any(|it| it.lateness.is_timely()) {
            self.recovery.outage.get_or_insert(Outage::new(now));
        }
    }

    /// Acts on the rings that have become late, abandoned, silent or stalled.
    pub(super) fn check_rings<Q: Queue>(&mut self, pool: &mut SendPool, round: &mut Round<'_, Q>) {
        let mut index = 0;
        while let Some(ring) = self.rings.get_mut(index) {
            match ring.lateness.check(round.now) {
                None => index += 1,
                // Its next state may be due already, so it is checked again.
                Some(Change::Late) => {}
                Some(Change::Abandoned) => self.recovery.has_work = true,
                Some(Change::Silent) => {
                    round.reporter.send(Report::Silence(self.peer, ring.id, true));
                }
                Some(Change::Stalled) => self.lose_ring(index, Some(Fault::Stalled), pool, round),
            }
        }
        if self.unacknowledged.is_empty() || self.rings.iter().any(|it| it.lateness.is_timely()) {
            self.recovery.outage = None;
        } else {
            self.ask_for_timely_ring(round);
        }
    }

    /// Asks for another ring, because none is timely. The control thread forgets a request that it cannot
    /// grant, and the obstacle may soon be gone. So the lane asks again whenever the outage has grown by a
    /// quarter.
    fn ask_for_timely_ring<Q: Queue>(&mut self, round: &Round<'_, Q>) {
        let outage = self.recovery.outage.get_or_insert(Outage::new(round.now));
        if round.now < outage.asks_at {
            return;
        }
        let age = round.now - outage.since;
        outage.asks_at =
            round.now + (age / 4).clamp(SHORTEST_ASKING_INTERVAL, LONGEST_ASKING_INTERVAL);
        self.recovery.is_silent |= age >= LANE_SILENCE;
        let shortage = match age {
            _ if age < LANE_SILENCE => Shortage::Late,
            _ if age < LONG_SILENCE => Shortage::StillLate,
            _ => Shortage::Silent,
        };
        if self.has_several_paths && self.has_rings() {
            round.reporter.send(Report::MoreRingsWanted(self.peer, shortage));
        }
    }

    /// Removes the ring at `index`, and kills it unless it is dead already.
    #[cold]
    pub(super) fn lose_ring<Q: Queue>(
        &mut self,
        index: usize,
        fault: Option<Fault>,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) {
        let ring = self.rings.remove(index);
        kill_ring(ring.id, fault, round);
        self.scheduler.end_run();
        self.recovery.has_work = !self.unacknowledged.is_empty();
        self.recovery.is_silent |= self.rings.is_empty();
        if self.note_orphan(&ring, round.now)
            || !self.unacknowledged.forget_ring(ring.bit, &ring.session, pool)
        {
            self.discard_unacknowledged(pool, round.reporter);
        }
    }

    /// Records that a ring has died, and returns whether the oldest message has then outlived
    /// [`RETRANSMISSION_LIFE`].
    fn note_orphan(&mut self, dead: &PathRing, now: Instant) -> bool {
        let oldest = self.unacknowledged.oldest();
        if self.unacknowledged.get(0).is_none_or(|message| message.carriers & dead.bit == 0) {
            return false;
        }
        let earlier = self.recovery.orphan.filter(|&(number, _)| number == oldest);
        let (_, since) = *self.recovery.orphan.insert(earlier.unwrap_or((oldest, now)));
        now - since > RETRANSMISSION_LIFE && !self.rings.iter().any(|it| it.lateness.is_timely())
    }

    /// Gives up the numbered messages. The next message tells the receiver to skip them.
    pub(super) fn discard_unacknowledged<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        reporter: &Reporter<Q>,
    ) {
        let packets = self.unacknowledged.discard(pool);
        reporter.count_drops(Loss::Teardown, packets, Some(&self.traffic));
        self.recovery.has_work = false;
    }

    /// Retransmits the messages that no ring can be trusted to deliver, oldest first, for as long as
    /// there is room. Returns whether it sent any.
    #[inline]
    pub(super) fn retransmit<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> bool {
        self.recovery.has_work && self.retransmit_missing(pool, round)
    }

    #[cold]
    fn retransmit_missing<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> bool {
        let (oldest, mut has_sent) = (self.unacknowledged.oldest(), false);
        for (position, sequence) in (0..self.unacknowledged.len()).zip(oldest..) {
            let missing = self
                .unacknowledged
                .get(position)
                .filter(|it| is_missing(it, position == 0, &self.rings));
            let Some(len) = missing.map(|message| message.len) else { continue };
            let Some(index) = self.choose_ring(len, len, round) else { return has_sent };
            let Some(message) = self.unacknowledged.get(position) else { break };
            // The best ring may itself be abandoned, and have carried this message already.
            if self.rings.get(index).is_some_and(|ring| message.carriers & ring.bit != 0) {
                continue;
            }
            // Copies ignore the lane's quota. So when buffers are scarce, each ring carries one at a time.
            let is_in_use = self.rings.get(index).is_some_and(|ring| ring.in_flight() > 0);
            if is_in_use && pool.is_three_quarters_used() {
                return has_sent;
            }
            let Some(copy) = copy_of(message, &self.rings, pool) else { return has_sent };
            let Some(ring) = self.rings.get_mut(index) else { break };
            let numbering = Numbering {
                sequence,
                is_oldest: position == 0,
                is_retransmission: true,
                is_last: true,
            };
            let (sealed, outcome) = ring.send(copy, numbering, pool, round);
            pool.release(sealed);
            message.carriers |= ring.bit;
            message.last_sent = (ring.bit, ring.session.count());
            round.reporter.counters().replayed.add(1);
            has_sent = true;
            self.scheduler.end_run();
            if let Err(fault) = outcome {
                self.lose_ring(index, Some(fault), pool, round);
                return true;
            }
        }
        self.recovery.has_work = false;
        has_sent
    }
}

/// Whether a message has not arrived, and is on no ring that is likely to deliver it. The oldest message
/// would have been acknowledged if the receiver still had it.
fn is_missing(message: &Message, is_oldest: bool, rings: &[PathRing]) -> bool {
    let (last_ring, count) = message.last_sent;
    !rings.iter().filter(|ring| message.carriers & ring.bit != 0).any(|ring| {
        !ring.lateness.is_abandoned()
            || !is_oldest && ring.bit == last_ring && ring.has_delivered(count)
    })
}

/// Puts the frames of a message into a free buffer. A sealed message is decrypted on the way, since each
/// connection has its own key.
fn copy_of(message: &Message, rings: &[PathRing], pool: &mut SendPool) -> Option<Buffer> {
    let (sealed, first_ring) = match &message.content {
        Content::Frames(frames) => return pool.take_with(frames),
        Content::Sealed(sealed, bit) => (sealed, rings.iter().find(|ring| ring.bit == *bit)?),
    };
    let mut copy = pool.take_with(sealed.get(MESSAGE_HEADER..)?)?;
    if first_ring.session.unseal(copy.get_mut(MESSAGE_HEADER..).unwrap_or_default()).is_none() {
        pool.put(copy);
        return None;
    }
    copy.set_len(message.len);
    Some(copy)
}
