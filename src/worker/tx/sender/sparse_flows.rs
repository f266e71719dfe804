//! Tracks which held message has each flow's last packet. That decides how far ahead the flow's
//! next packet may go without being reordered.
//!
//! A flow with no packet among the held messages is *sparse*. Its packet goes into an *express*
//! message, which is inserted ahead of the ordinary messages. A queue holds at most one express
//! message, and that is never its newest message.

use crate::packet::FlowHash;

/// Flows that share a bucket count as one flow. At worst, that keeps a packet from overtaking.
const BUCKETS: usize = 1024;
const HOST_BUCKETS: usize = 64;

/// The positions of the messages in a queue, counted from the first message that it ever had.
pub type Held = std::ops::Range<u64>;

/// The number of an ordinary message. Express messages are not counted, so the number does not
/// change when one is inserted ahead of it. A stale number that wraps around first matches the
/// newest message, where any packet may safely go.
type Number = u16;

/// The earliest position in the queue at which a packet keeps its flow in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// A new express message at this position.
    NewExpress(u64),
    /// The end of the express message.
    Express(u64),
    /// The end of the message that has its flow's last packet.
    Behind(u64),
    /// The end of the queue.
    Last,
}

pub struct FlowPositions {
    /// For each bucket of flows, the last ordinary message that received one of its packets.
    newest: [Number; BUCKETS],
    /// The same for each bucket of host pairs. It records packets whose flow is unknown, such as
    /// fragments, which may belong to any flow between their hosts.
    unknown: [Number; HOST_BUCKETS],
    /// How many express messages there have been.
    expresses: u64,
    /// The position of the last express message.
    express: Option<u64>,
}

#[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
impl FlowPositions {
    pub fn new() -> Self {
        Self {
            newest: [Number::MAX; BUCKETS],
            unknown: [Number::MAX; HOST_BUCKETS],
            expresses: 0,
            express: None,
        }
    }

    /// Records that a packet with this hash has gone into the newest message.
    #[inline]
    pub fn note_last(&mut self, hash: FlowHash, held: &Held) {
        let number = held.end.wrapping_sub(1 + self.expresses) as Number;
        let bucket = match hash.flow {
            Some(flow) => self.newest.get_mut(flow as usize % BUCKETS),
            None => self.unknown.get_mut(hash.hosts as usize % HOST_BUCKETS),
        };
        if let Some(bucket) = bucket {
            *bucket = number;
        }
    }

    pub fn note_express(&mut self, position: u64) {
        self.expresses += 1;
        self.express = Some(position);
    }

    pub fn position_for(&self, hash: FlowHash, held: &Held) -> Position {
        let unknown = self.unknown.get(hash.hosts as usize % HOST_BUCKETS);
        let is_barred = unknown.is_some_and(|&number| self.find(number, held).is_some());
        let bucket = hash.flow.and_then(|flow| self.newest.get(flow as usize % BUCKETS));
        let Some(&number) = bucket.filter(|_| !is_barred) else { return Position::Last };
        if let Some(position) = self.find(number, held) {
            return Position::Behind(position);
        }
        let next = match self.express {
            Some(express) if held.contains(&express) => return Position::Express(express),
            // Two express messages never follow each other, so that sparse flows cannot starve the
            // others.
            Some(express) if express + 1 == held.start => held.start + 1,
            _ => held.start,
        };
        if next < held.end { Position::NewExpress(next) } else { Position::Last }
    }

    /// The position of the ordinary message with this number, if the queue still holds that
    /// message.
    fn find(&self, number: Number, held: &Held) -> Option<u64> {
        let express = self.express.filter(|it| held.contains(it));
        let posted_expresses = self.expresses - u64::from(express.is_some());
        let first = held.start.wrapping_sub(posted_expresses) as Number;
        let mut position = held.start + u64::from(number.wrapping_sub(first));
        if express.is_some_and(|express| express <= position) {
            position += 1;
        }
        held.contains(&position).then_some(position)
    }
}
