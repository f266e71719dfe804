//! The forwarding database (FDB) of Ethernet mode: the peer from which each MAC address last sent.
//!
//! All workers share one table, so that the answer to a frame finds the address that was learned
//! from that frame, whichever queue the answer takes. An entry is one atomic word, and no other
//! memory is published with it. So every access is `Relaxed` and pairs with nothing. A worker that
//! loses a race leaves the update to the next frame.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use portable_atomic::AtomicU128;

use crate::packet::MacAddress;
use crate::rail::PeerId;

/// The hash of an address chooses one bucket, and the address can be in any slot of that bucket.
const BUCKET_BITS: u32 = 12;
const SLOTS_PER_BUCKET: usize = 16;
/// An address expires after this many seconds without a frame from it, as on a Linux bridge.
const AGEING: u32 = 300;

/// A MAC address within a VLAN. In another VLAN, the same address may be behind another peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FdbKey {
    /// The VLAN id, which is zero for untagged frames.
    pub vlan: u16,
    /// A unicast address. It is never zero, so an entry cannot be mistaken for an empty slot.
    pub mac: MacAddress,
}

impl FdbKey {
    /// Packs the VLAN id and the address into 60 bits.
    #[inline]
    fn key(self) -> u64 {
        let ([high, low], mac) = (self.vlan.to_be_bytes(), self.mac.0);
        u64::from_be_bytes([high & 0x0f, low, mac[0], mac[1], mac[2], mac[3], mac[4], mac[5]])
    }

    fn from_key(key: u64) -> Self {
        let [high, low, mac @ ..] = key.to_be_bytes();
        Self { vlan: u16::from_be_bytes([high, low]), mac: MacAddress(mac) }
    }
}

/// An FDB entry. From the lowest bits up, it holds the key (60 bits), the peer (36), the second of
/// the last frame from the address (31), and whether a frame has been sent to the address (1). An
/// empty slot is zero.
#[derive(Clone, Copy, PartialEq, Eq)]
struct PackedEntry(u128);

#[expect(clippy::cast_possible_truncation, reason = "each cast extracts one bit field")]
impl PackedEntry {
    const EMPTY: Self = Self(0);
    const IN_USE: u128 = 1 << 127;

    fn new(key: u64, peer: PeerId, last_seen: u32) -> Self {
        Self(u128::from(key) | u128::from(peer.0) << 60 | u128::from(last_seen) << 96)
    }

    fn key(self) -> u64 {
        self.0 as u64 & ((1 << 60) - 1)
    }

    fn peer(self) -> PeerId {
        PeerId((self.0 >> 60) as u64 & ((1 << 36) - 1))
    }

    /// The seconds since the last frame. It saturates, because another worker's `now` may be later
    /// than this worker's.
    fn age(self, now: u32) -> u32 {
        now.saturating_sub(((self.0 & !Self::IN_USE) >> 96) as u32)
    }

    fn is_live(self, now: u32) -> bool {
        self != Self::EMPTY && self.age(now) < AGEING
    }

    fn is_in_use(self) -> bool {
        self.0 & Self::IN_USE != 0
    }
}

#[derive(Default)]
struct AtomicEntry(AtomicU128);

impl AtomicEntry {
    #[inline]
    fn get(&self) -> PackedEntry {
        PackedEntry(self.0.load(Relaxed))
    }

    /// Replaces the entry, unless another thread has changed it since `old` was read.
    #[inline]
    fn change(&self, old: PackedEntry, new: PackedEntry) {
        if new != old {
            let _ = self.0.compare_exchange(old.0, new.0, Relaxed, Relaxed);
        }
    }
}

/// A slot, with the entry that was loaded from it.
#[derive(Clone, Copy)]
struct LoadedSlot<'a> {
    slot: &'a AtomicEntry,
    entry: PackedEntry,
}

/// The forwarding database. It has a fixed size, and takes no lock.
pub struct Fdb {
    buckets: Box<[[AtomicEntry; SLOTS_PER_BUCKET]]>,
    /// The hash's multiplier. It is odd, and secret so that nobody can choose addresses that share
    /// a bucket.
    multiplier: u64,
    epoch: Instant,
}

impl Fdb {
    /// Makes an empty table. The seed must be random.
    pub fn new(seed: u64, now: Instant) -> Self {
        let buckets = (0..1 << BUCKET_BITS).map(|_| Default::default()).collect();
        // The epoch lies in the past, because entries restored from the previous daemon are older
        // than `now`.
        let epoch = now.checked_sub(Duration::from_secs(AGEING.into())).unwrap_or(now);
        Self { buckets, multiplier: seed | 1, epoch }
    }

    #[inline]
    fn seconds(&self, now: Instant) -> u32 {
        u32::try_from(now.duration_since(self.epoch).as_secs()).unwrap_or(u32::MAX)
    }

    #[inline]
    fn bucket(&self, key: u64) -> impl Iterator<Item = LoadedSlot<'_>> {
        // With only one multiplication, consecutive addresses would crowd into few buckets under
        // some seeds.
        let mixed = key.wrapping_mul(self.multiplier);
        let index = (mixed ^ mixed >> 32).wrapping_mul(self.multiplier) >> (64 - BUCKET_BITS);
        let slots = usize::try_from(index).ok().and_then(|index| self.buckets.get(index));
        slots.into_iter().flatten().map(|slot| LoadedSlot { slot, entry: slot.get() })
    }

    #[inline]
    fn find(&self, key: u64) -> Option<LoadedSlot<'_>> {
        self.bucket(key).find(|loaded| loaded.entry.key() == key)
    }

    /// The peer to which a frame for this address goes. The lookup marks the entry as in use, which
    /// protects it from eviction until it expires.
    #[inline]
    pub(crate) fn look_up(&self, address: FdbKey, now: Instant) -> Option<PeerId> {
        let LoadedSlot { slot, entry } = self.find(address.key())?;
        entry.is_live(self.seconds(now)).then(|| {
            slot.change(entry, PackedEntry(entry.0 | PackedEntry::IN_USE));
            entry.peer()
        })
    }

    /// Records that a frame from this address came from `peer`. Returns false if the address is new
    /// and every entry of its bucket is in use.
    #[inline]
    pub fn learn(&self, address: FdbKey, peer: PeerId, now: Instant) -> bool {
        let (key, now) = (address.key(), self.seconds(now));
        let new = PackedEntry::new(key, peer, now);
        if let Some(LoadedSlot { slot, entry: old }) = self.find(key) {
            let in_use = if old.is_live(now) { old.0 & PackedEntry::IN_USE } else { 0 };
            slot.change(old, PackedEntry(new.0 | in_use));
            return true;
        }
        // Take an empty or expired slot, or else evict the oldest entry that is not in use.
        let victim = self
            .bucket(key)
            .filter(|loaded| !loaded.entry.is_live(now) || !loaded.entry.is_in_use())
            .min_by_key(|loaded| (loaded.entry.is_live(now), u32::MAX - loaded.entry.age(now)));
        let Some(LoadedSlot { slot, entry: old }) = victim else { return false };
        slot.change(old, new);
        true
    }

    /// Deletes the entry of one address.
    pub(crate) fn forget(&self, address: FdbKey) {
        if let Some(LoadedSlot { slot, entry }) = self.find(address.key()) {
            slot.change(entry, PackedEntry::EMPTY);
        }
    }

    /// Deletes every entry.
    pub fn flush(&self) {
        for slot in self.buckets.iter().flatten().filter(|slot| slot.get() != PackedEntry::EMPTY) {
            slot.0.store(PackedEntry::EMPTY.0, Relaxed);
        }
    }

    /// Lists each address with its peer and its age in seconds, in no particular order.
    pub fn entries(&self, now: Instant) -> impl Iterator<Item = (FdbKey, PeerId, u32)> {
        let now = self.seconds(now);
        let live =
            self.buckets.iter().flatten().map(AtomicEntry::get).filter(move |it| it.is_live(now));
        live.map(move |entry| (FdbKey::from_key(entry.key()), entry.peer(), entry.age(now)))
    }
}
