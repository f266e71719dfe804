//! How much of the locked-memory limit a link needs.
//!
//! The kernel counts the registered buffers. On hardware it also counts each QP's work queues, so the
//! need grows with the peers. The sizes here are those of mlx5.

/// The size of one entry in an mlx5 send queue. The number of entries is a power of two.
const SEND_ENTRY_BYTES: u64 = 256;
/// Completion queues and shared receive queues take less than this fraction of the buffers' size.
const QUEUE_FRACTION: u64 = 64;
/// For doorbells, and for rounding each region up to whole pages.
const SPARE_PAGES: u64 = 1024;
/// The advised limit leaves room for at least this many peers.
const ADVISED_PEERS: u64 = 256;

/// An estimate of how much of the locked-memory limit one link needs.
///
/// The kernel counts the registered buffers. On hardware it also counts each QP's work queues, so
/// the need grows with the number of peers. The estimate uses the sizes of mlx5.
#[derive(Clone, Copy, Debug)]
pub struct LockedMemory {
    fixed_bytes: u64,
    bytes_per_peer: u64,
}

impl LockedMemory {
    /// The estimate for a link whose registered buffers total `buffer_bytes`.
    pub fn new(buffer_bytes: u64, queues: u64, txring: u16, is_software: bool) -> Self {
        let page = rustix::param::page_size() as u64;
        let fixed_bytes = buffer_bytes + SPARE_PAGES * page;
        if is_software {
            return Self { fixed_bytes, bytes_per_peer: 0 };
        }
        // The sending QP needs another page for its receive queue, and the receiving QP fits in one.
        let send_queue = u64::from(txring).next_power_of_two() * SEND_ENTRY_BYTES;
        Self {
            fixed_bytes: fixed_bytes + buffer_bytes / QUEUE_FRACTION,
            bytes_per_peer: queues * (send_queue.next_multiple_of(page) + 2 * page),
        }
    }

    /// The limit that lets every worker have one connection to and one from each of `peers` peers.
    pub fn needed_kibibytes(self, peers: u64) -> u64 {
        self.fixed_bytes.saturating_add(self.bytes_per_peer.saturating_mul(peers)).div_ceil(1024)
    }

    /// The limit to advise. It leaves room for more peers, and for replacing every connection at once.
    pub fn advised_kibibytes(self, peers: u64) -> u64 {
        self.needed_kibibytes(peers.max(ADVISED_PEERS).saturating_mul(2))
    }
}
