//! Every counter of a link and of its peers, each declared once.
//!
//! The two tables in this file generate the fields that hold the counts. The status JSON, the text
//! of `-s`, the Prometheus metrics and the tables in `docs/counters.md` are derived from them too.
//! They are in this layer because it is the lowest one that counts.
//!
//! To add a counter, add a row and increment the field that it generates. Then update the manual
//! with `IBTUN_REGENERATE=1 cargo test --lib counters_page`. A row has this form:
//!
//! ```text
//! "name" = source(field) as Kind("metric_name"): "The help text.",
//! ```
//!
//! Leave out `as Kind("metric_name")` to report the counter in its group's metric, with its name as
//! the value of the group's label. The source says where the count is kept:
//!
//! | Source | Generates | To count |
//! |---|---|---|
//! | `worker(x)` | A field of [`Counters`], or for a peer of [`Traffic`] | `counters.x.add(1)` |
//! | `rail(x)` | A field of [`RailCounters`] | `counters.rail(rail).x.add(1)` |
//! | `loss(X)` | A variant of [`Loss`] | `counters.count_drops(Loss::X, 1)` |
//! | `refusal(x)` | A field of [`Refusals`] | `refusals.x += 1` |
//! | `daemon(x: T)` | A field of [`LinkSources`] or [`PeerSources`] | Fill it in `daemon/status.rs` |
//! | `ledger(x)` | Nothing | The `ring` library counts it in its [`Ledger`] |

mod declaration;

use std::sync::Arc;

pub use declaration::{CounterGroup, LinkCounter, Metric, MetricKind, PeerCounter, SharedMetric};
use declaration::{link_counters, optional, peer_counters};

use crate::rail::{MAX_RAILS, RailId};
use crate::ring::Ledger;
use crate::ring::counter::Counter;
use crate::wire::FRAME_HEADER;

link_counters! {
    group "tx_slots" as Counter("tx_slots_total") by "event":
        "Transmit slots, by what happened to them. Each message takes one slot, and so does each \
         message of a handshake."
    {
        "posted" = ledger(posted): "Slots that were given a message to send.",
        "completed" = ledger(completed): "Slots that were released after a successful send.",
        "failed" = ledger(failed): "Slots that were released by a completion with an error.",
        "reclaimed" = ledger(reclaimed): "Slots that were released by the teardown of their ring.",
        "in_flight" = ledger(in_flight) as Gauge("tx_slots_in_flight"):
            "Transmit slots that hold a message at this moment.",
    }

    group "stale_completions" as Counter("stale_completions_total") by "cause":
        "Send completions that were ignored, because they matched no slot in use."
    {
        "dead_ring" = ledger(dead_ring): "The teardown of the ring had already begun.",
        "old_generation" = ledger(old_generation):
            "The slot had already been released, and may have been reused.",
        "invalid" = ledger(invalid): "The completion named nothing that was ever posted.",
    }

    group "buffers" as Gauge("buffers") by "kind":
        "The buffers of all workers, by purpose and state."
    {
        "tx_total" = daemon(send_buffers: u64): "All send buffers.",
        "tx_free" = worker(tx_free):
            "Send buffers that are in the pool, or ready for the next read from the device.",
        "rx_total" = rail(rx_total): "All receive buffers.",
        "rx_posted" = rail(rx_posted): "Receive buffers that are posted to the fabric.",
        "rx_spare" = rail(rx_spare): "Receive buffers that no connection needs at this moment.",
        "rx_lost" = rail(rx_lost):
            "Posted receive buffers that the RDMA device seems to have lost when a connection died.",
        "rx_rebuilds" = worker(rx_rebuilds) as Counter("rx_rebuilds_total"):
            "How often a receive queue was replaced to recover lost buffers.",
        "replies_total" = rail(replies_total): "All buffers for sending and receiving replies.",
        "replies_free" = rail(replies_free): "Reply buffers that are not in use.",
        "early_bytes" = worker(early_bytes) as Gauge("early_bytes"):
            "Bytes of the received messages that wait for an earlier one on another path.",
        "waiting_bytes" = worker(waiting) as Gauge("waiting_bytes"):
            "Bytes that wait for a neighbour, a connection or a slow member, or to be retransmitted.",
    }

    group "connections" as Gauge("connections") by "kind":
        "The connections that exist at this moment."
    {
        "outbound" = daemon(outbound_connections: usize): "Connections to peers, in any state.",
        "inbound" = daemon(inbound_connections: usize): "Connections from peers, in any state.",
        "closing" = daemon(closing_connections: usize): "Connections that are being torn down.",
    }

    group "tables" as Gauge("table_entries") by "table":
        "The number of entries in each of the link's tables."
    {
        "neighbours" = daemon(neighbours: usize): "Entries in the neighbour table.",
        "peers" = daemon(peers: usize): "Entries in the peer table.",
        "routes" = daemon(routes: usize): "Routes that the daemon has mirrored from the kernel.",
        "fdb" = daemon(fdb_entries: usize): "MAC addresses that were learned, in Ethernet mode.",
    }

    group "refusals" as Counter("refusals_total") by "reason":
        "Handshakes, discovery datagrams and addresses that this link refused."
    {
        "unlisted" = refusal(unlisted): "The sender is not listed or allowed on this link.",
        "version" = refusal(version): "The sender uses another version of the protocol.",
        "network_id" = refusal(network_id): "The sender has another `network-id`.",
        "key" = refusal(key): "The sender's key does not match.",
        "certificate" = refusal(certificate):
            "The peer's certificate is missing, invalid, expired or revoked.",
        "mode" = refusal(mode): "The sender has another `mode`.",
        "encrypt" = refusal(encrypt): "This link encrypts, and the sender has no key or certificate.",
        "duplicate" = refusal(duplicate): "A member claimed an address that another member has.",
        "neighbours_full" = refusal(neighbours_full): "The neighbour table was full.",
        "peers_full" = refusal(peers_full): "The peer table was full.",
        "connections_full" = refusal(connections_full):
            "The worker had no room for another inbound connection.",
    }

    group "drops" as Counter("drops_total") by "reason":
        "Packets that were dropped, by reason. A super-packet counts as one packet."
    {
        "no_neighbour" = loss(NoNeighbour): "No peer has the address of the packet's next hop.",
        "unresolved_full" = loss(UnresolvedFull):
            "Too many packets were already waiting for their next hop to be resolved.",
        "no_gateway" = loss(NoGateway):
            "The packet's gateway depends on something that a TUN device hides, such as a mark.",
        "multicast" = loss(Multicast):
            "The packet was for all members, and either there are none or one had no room for its \
             copy.",
        "loop" = loss(Loop): "The link's own underlay traffic to a peer was routed into the link.",
        "malformed" = loss(Malformed):
            "What was read from the device was not an IP packet or, in Ethernet mode, a frame.",
        "oversize" = loss(Oversize):
            "What was read from the device was too long to be an IP packet or a frame.",
        "ring_full" = loss(RingFull):
            "The queue to the peer stayed full for longer than the worker may wait, or it was a \
             standing queue, or the packet waited in it for too long.",
        "wait_full" = loss(WaitFull): "Too many packets were already waiting for a connection.",
        "unreachable" = loss(Unreachable):
            "The packet waited `peer-timeout` seconds for a connection.",
        "link_down" = loss(LinkDown): "The link was down.",
        "teardown" = loss(Teardown):
            "The packet was sent, but the peer did not acknowledge it, and it could not be \
             retransmitted. It may have arrived.",
        "tun_read" = loss(TunRead): "Reading the packet from the device failed.",
        "receive_error" = loss(ReceiveError):
            "A message was cut off in transit. The whole message counts as one packet.",
        "bad_frame" = loss(BadFrame): "The packet was in a message that broke the wire format.",
        "forged" = loss(Forged):
            "The packet was in an encrypted message that failed authentication, or followed such a \
             message on its connection. Each message counts as at least one packet.",
        "unknown_connection" = loss(UnknownConnection):
            "The packet was in a message that named no open connection.",
        "superseded" = loss(Superseded):
            "A peer restarted, and the packet arrived on its old connection after its new \
             connection had delivered packets.",
        "doubtful" = loss(Doubtful):
            "The packet was retransmitted by a peer that this link had forgotten, so it may have \
             been delivered before.",
        "wrong_source" = loss(WrongSource):
            "The packet came from a peer with a certificate, and its source address is neither in \
             that certificate nor routed to that peer.",
        "too_big" = loss(TooBig): "The packet came from a peer, and exceeds this link's MTU.",
        "bad_offload" = loss(BadOffload):
            "The packet could not be checksummed or segmented as its offload header describes, or \
             would have made too many segments.",
        "tun_write" = loss(TunWrite):
            "The kernel refused the packet when it was written to the device.",
    }

    group "messages" as Counter("messages_total") by "event":
        "Messages that were retransmitted, discarded as duplicates, or lost."
    {
        "replayed" = worker(replayed): "Messages that were retransmitted, because their ring had died or was late.",
        "repeated" = worker(repeated):
            "Messages that were discarded because they arrived a second time, or after they had \
             been counted as missed.",
        "missed" = worker(missed):
            "Messages that did not arrive, as the sequence numbers of later messages show.",
    }

    group "frames" as Counter("frames_total") by "event":
        "Frames with a MAC address that is not in the forwarding database, in Ethernet mode."
    {
        "flooded" = worker(flooded):
            "Frames that were sent to every peer, because their destination was unknown.",
        "unlearnt" = worker(unlearnt):
            "Frames whose source address was not learned, because the table had no room for it.",
    }

    group "drains": "Waits for the last completions of a QP, before the QP is destroyed." {
        "timed_out" = daemon(drain_timeouts: u64) as Counter("drains_timed_out_total"):
            "QPs that were destroyed after a wait of one second, with completions still missing.",
    }

    group "control":
        "The work of the control thread. Listings, such as `neigh show`, are not included."
    {
        "steps" = daemon(control_steps: u64) as Counter("control_steps_total"):
            "Iterations of the control thread's loop.",
        "longest_step_seconds" = daemon(longest_step_seconds: f64)
            as Gauge("control_longest_step_seconds"):
            "The CPU time of the longest iteration of the control thread's loop.",
    }
}

peer_counters! {
    "rx_bytes" = worker(rx_bytes) as Counter("peer_rx_bytes_total"):
        "Bytes of the packets that were received from the peer.",
    "rx_packets" = worker(rx_packets) as Counter("peer_rx_packets_total"):
        "Packets that were received from the peer.",
    "tx_bytes" = worker(tx_bytes) as Counter("peer_tx_bytes_total"):
        "Bytes of the packets that were sent to the peer.",
    "tx_packets" = worker(tx_packets) as Counter("peer_tx_packets_total"):
        "Packets that were sent to the peer.",
    "drops" = worker(drops) as Counter("peer_drops_total"):
        "Packets to or from the peer that were dropped.",
    "reconnects" = daemon(reconnects) as Counter("peer_reconnects_total"):
        "Rings to the peer that were opened to replace earlier ones.",
}

/// What a worker has sent on one ring, and what it has measured of the ring's path.
#[derive(Debug, Default)]
pub struct RingCounters {
    /// The bytes of the packets that were first sent on this ring.
    pub tx_bytes: Counter,
    /// The messages that were retransmitted on this ring.
    pub retransmissions: Counter,
    /// The bytes of those messages.
    pub retransmitted_bytes: Counter,
    /// In bytes a second, or 0 if too little has been sent to tell.
    pub rate: Counter,
    /// The smoothed round-trip time, or 0 before the first reply.
    pub round_trip_ns: Counter,
}

impl Counters {
    /// This worker's counters for one rail.
    #[inline]
    pub fn rail(&self, rail: RailId) -> &RailCounters {
        // Every `RailId` is in range. The fallback only avoids an index that could panic.
        let [first, ..] = &self.rails;
        self.rails.get(rail.index()).unwrap_or(first)
    }

    /// How many packets were dropped for this reason.
    pub fn dropped(&self, reason: Loss) -> u64 {
        self.drops.get(reason as usize).map_or(0, Counter::get)
    }

    pub(super) fn count_drops(&self, reason: Loss, packets: u64) {
        if let Some(drops) = self.drops.get(reason as usize) {
            drops.add(packets);
        }
    }
}

impl Traffic {
    /// Counts one packet. `frame_len` includes the frame header, which is not counted.
    #[inline]
    pub(super) fn count_sent(&self, frame_len: usize) {
        self.tx_packets.add(1);
        self.tx_bytes.add(frame_len.saturating_sub(FRAME_HEADER) as u64);
    }

    #[inline]
    pub(super) fn count_received(&self, packets: u64, bytes: usize) {
        self.rx_packets.add(packets);
        self.rx_bytes.add(bytes as u64);
    }
}

impl LinkSources<'_> {
    fn sum_workers(&self, read: impl Fn(&Counters) -> u64) -> u64 {
        self.workers.iter().copied().map(read).sum()
    }

    fn sum_rails(&self, read: impl Fn(&RailCounters) -> u64) -> u64 {
        self.workers.iter().flat_map(|worker| &worker.rails).map(read).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_count_is_summed_over_workers_and_rails_and_reported_under_its_own_name_only() {
        let workers = [Counters::default(), Counters::default()];
        for worker in &workers {
            worker.waiting.add(1);
            worker.count_drops(Loss::RingFull, 2);
            for rail in RailId::all().take(2) {
                worker.rail(rail).rx_lost.add(3);
            }
        }
        let sources = LinkSources {
            workers: workers.iter().collect(),
            ledgers: vec![Ledger { reclaimed: 4, ..Ledger::default() }; 2],
            refusals: Refusals { key: 5, ..Refusals::default() },
            longest_step_seconds: 0.5,
            ..LinkSources::default()
        };

        let mut counted = Vec::new();
        for group in LINK_COUNTERS {
            for counter in group.counters {
                let value = (counter.read)(&sources);
                if value != 0 {
                    counted.push(format!("{}.{} {value}", group.name, counter.name));
                }
            }
        }
        let expected = [
            "tx_slots.reclaimed 8",
            "buffers.rx_lost 12",
            "buffers.waiting_bytes 2",
            "refusals.key 5",
            "drops.ring_full 4",
            "control.longest_step_seconds 0.5",
        ];
        assert_eq!(counted, expected);
    }
}
