//! The traffic that the test sends through the links. Its bytes come from a fixed random pattern,
//! so that the receiver can check them with a plain comparison.

pub(super) mod datagrams;
pub(super) mod stream;

use std::sync::LazyLock;

/// The pattern repeats after this many bytes. It is a prime, so no buffer size divides it, and a
/// buffer that is delivered at the wrong position does not match.
const PERIOD: u64 = 1_000_003;
/// The most bytes that [`pattern_at`] returns.
const MAX_CHUNK: usize = 128 << 10;

/// One period of the pattern, followed by the first [`MAX_CHUNK`] bytes of the next.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; usize::try_from(PERIOD).unwrap_or(MAX_CHUNK)];
    fastrand::fill(&mut bytes);
    bytes.extend_from_within(..MAX_CHUNK);
    bytes
});

/// The `len` bytes at this position of the endlessly repeated pattern.
fn pattern_at(position: u64, len: usize) -> &'static [u8] {
    let start = usize::try_from(position % PERIOD).unwrap_or(0);
    PATTERN.get(start..start + len.min(MAX_CHUNK)).unwrap_or_default()
}
