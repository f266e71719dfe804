//! The steps that a lane's ring and a handshake's ring have in common.

use crate::pool::Buffer;
use crate::rail::{Fault, Queue, RailId};
use crate::ring::{Live, RingId};
use crate::worker::context::Round;
use crate::worker::orders::Report;

/// The completion of a buffer in which a ring waited for a reply.
pub struct ReplyCompletion {
    pub ring: RingId,
    /// The rail to which the buffer belongs.
    pub rail: RailId,
    pub buffer: Buffer,
    /// It is false if the connection has ended, in which case the buffer holds no reply.
    pub is_ok: bool,
}

/// Offers a ring's unposted slots to its connection. On tcp a socket may take only some of them. A
/// failure kills the ring.
#[inline]
pub fn post_ring<Q: Queue>(
    id: RingId,
    rail: RailId,
    round: &mut Round<'_, Q>,
) -> Result<(), Fault> {
    let ring = round.guard.ring(id).ok_or(Fault::Closed)?;
    let queue = round.queues.get_mut(rail.index()).ok_or(Fault::Closed)?;
    let posted = ring.post_chains(|connection, chain| queue.post_send(connection, &chain));
    posted.map_err(|(error, killed)| {
        if let Some(killed) = killed {
            round.reporter.send(Report::Killed(killed, Some(Fault::during("post a send")(error))));
        }
        Fault::Closed
    })
}

/// Kills a ring and hands it to the control thread for teardown, unless it is dead already. `fault`
/// is `None` for a ring that has retired.
#[cold]
pub fn kill_ring<Q: Queue>(id: RingId, fault: Option<Fault>, round: &mut Round<'_, Q>) {
    if let Some(killed) = round.guard.ring(id).and_then(Live::kill) {
        round.reporter.send(Report::Killed(killed, fault));
    }
}

/// Why a ring's connection has ended.
pub fn cause_of_end<Q: Queue>(id: RingId, round: &mut Round<'_, Q>) -> Fault {
    round.guard.ring(id).map_or(Fault::Closed, |mut ring| Q::cause_of_end(ring.queue()))
}
