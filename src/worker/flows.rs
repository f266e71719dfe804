//! Where each flow's last packet is among the messages that a ring holds, and so how far ahead its
//! next one may go.
//!
//! A flow that has none there is *sparse*. Its packet goes into an *express* message, which is put in
//! ahead of the ordinary ones. A ring holds at most one, and that is never its newest.

use crate::packet::FlowHash;

/// Flows that share a bucket count as one, which at worst keeps a packet from passing.
const BUCKETS: usize = 1024;
const HOST_BUCKETS: usize = 64;

/// The generations of the messages that a ring has not posted yet.
pub(super) type Held = std::ops::Range<u64>;

/// Counts ordinary messages only, so it stays as it is when one is passed. An old one that has wrapped
/// round turns up at the newest message, where a packet may always go.
type Number = u16;

/// The earliest place for a packet that keeps its flow in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// A new express message at this generation.
    NewExpress(u64),
    /// The end of the express message.
    Express(u64),
    /// The end of the message that has its flow's last packet.
    Behind(u64),
    /// The end of the ring.
    Last,
}

pub(super) struct Flows {
    /// The last ordinary message to have had a packet of each bucket.
    newest: [Number; BUCKETS],
    /// The same by their hosts, for packets that may be of any flow between those.
    unknown: [Number; HOST_BUCKETS],
    /// How many express messages there have been, and the generation of the last.
    expresses: u64,
    express: Option<u64>,
}

#[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
impl Flows {
    /// For a ring whose first message gets this generation.
    pub(super) fn new(first: u64) -> Self {
        let before = first.wrapping_sub(1) as Number;
        Self {
            newest: [before; BUCKETS],
            unknown: [before; HOST_BUCKETS],
            expresses: 0,
            express: None,
        }
    }

    /// Notes that a packet with this hash has gone into the newest message.
    #[inline]
    pub(super) fn note_last(&mut self, hash: FlowHash, held: &Held) {
        let number = held.end.wrapping_sub(1 + self.expresses) as Number;
        let bucket = match hash.flow {
            Some(flow) => self.newest.get_mut(flow as usize % BUCKETS),
            None => self.unknown.get_mut(hash.hosts as usize % HOST_BUCKETS),
        };
        if let Some(bucket) = bucket {
            *bucket = number;
        }
    }

    pub(super) fn note_express(&mut self, generation: u64) {
        self.expresses += 1;
        self.express = Some(generation);
    }

    pub(super) fn place_for(&self, hash: FlowHash, held: &Held) -> Place {
        let unknown = self.unknown.get(hash.hosts as usize % HOST_BUCKETS);
        let is_barred = unknown.is_some_and(|&number| self.find(number, held).is_some());
        let bucket = hash.flow.and_then(|flow| self.newest.get(flow as usize % BUCKETS));
        let Some(&number) = bucket.filter(|_| !is_barred) else { return Place::Last };
        if let Some(generation) = self.find(number, held) {
            return Place::Behind(generation);
        }
        let next = match self.express {
            Some(express) if held.contains(&express) => return Place::Express(express),
            // No two follow each other, so that sparse flows cannot starve the rest.
            Some(express) if express + 1 == held.start => held.start + 1,
            _ => held.start,
        };
        if next < held.end { Place::NewExpress(next) } else { Place::Last }
    }

    /// The generation of an ordinary message, if that is held.
    fn find(&self, number: Number, held: &Held) -> Option<u64> {
        let express = self.express.filter(|it| held.contains(it));
        let posted_expresses = self.expresses - u64::from(express.is_some());
        let first = held.start.wrapping_sub(posted_expresses) as Number;
        let mut generation = held.start + u64::from(number.wrapping_sub(first));
        if express.is_some_and(|express| express <= generation) {
            generation += 1;
        }
        held.contains(&generation).then_some(generation)
    }
}
