//! The bytes that the test sends. They can be checked at the speed of a comparison.

use std::sync::LazyLock;

/// A prime, so that no buffer's size divides it, and a piece in the wrong place does not match.
const PERIOD: u64 = 1_000_003;
/// The most that can be asked for at once.
pub(super) const LONGEST: usize = 128 << 10;

/// One period, and the beginning of the next.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; usize::try_from(PERIOD).unwrap_or(LONGEST)];
    fastrand::fill(&mut bytes);
    bytes.extend_from_within(..LONGEST);
    bytes
});

/// The `len` bytes at this position of an endless sequence.
pub(super) fn at(position: u64, len: usize) -> &'static [u8] {
    let start = usize::try_from(position % PERIOD).unwrap_or(0);
    BYTES.get(start..start + len.min(LONGEST)).unwrap_or_default()
}
