//! The forwarding database of Ethernet mode: which peer each MAC address was last heard from.
//!
//! All workers share it, so that the answer to a frame finds the address that the frame has taught,
//! whichever queue it takes. An entry is one atomic word, and nothing else is published with it. So
//! every access is `Relaxed`, and a worker that loses a race leaves the change to the next frame.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use portable_atomic::AtomicU128;

use crate::packet::MacAddress;
use crate::rail::PeerId;

/// An address can be in any slot of one bucket, which its hash chooses.
const BUCKET_BITS: u32 = 12;
const SLOTS_PER_BUCKET: usize = 16;
/// An address is forgotten after so many seconds of silence, as on a Linux bridge.
const AGEING: u32 = 300;

/// An address within a VLAN. The same address may be behind another peer in another VLAN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Station {
    /// Zero for untagged frames.
    pub vlan: u16,
    /// It is unicast, and so not zero.
    pub mac: MacAddress,
}

impl Station {
    /// 60 bits.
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

/// From the lowest bits up: the key (60), the peer (36), the second in which it was last heard (31),
/// and whether a frame has been sent to it (1). An empty slot is zero.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry(u128);

#[expect(clippy::cast_possible_truncation, reason = "each takes its own bits")]
impl Entry {
    const EMPTY: Self = Self(0);
    const IN_USE: u128 = 1 << 127;

    fn new(key: u64, peer: PeerId, heard: u32) -> Self {
        Self(u128::from(key) | u128::from(peer.0) << 60 | u128::from(heard) << 96)
    }

    fn key(self) -> u64 {
        self.0 as u64 & ((1 << 60) - 1)
    }

    fn peer(self) -> PeerId {
        PeerId((self.0 >> 60) as u64 & ((1 << 36) - 1))
    }

    /// Another worker's clock may be ahead of this one's.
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
struct Slot(AtomicU128);

impl Slot {
    #[inline]
    fn get(&self) -> Entry {
        Entry(self.0.load(Relaxed))
    }

    /// Changes it, unless another thread has since `old` was read.
    #[inline]
    fn change(&self, old: Entry, new: Entry) {
        if new != old {
            let _ = self.0.compare_exchange(old.0, new.0, Relaxed, Relaxed);
        }
    }
}

/// The table. It never grows, and takes no lock.
pub struct Fdb {
    buckets: Box<[[Slot; SLOTS_PER_BUCKET]]>,
    /// Odd and secret, so that nobody can choose addresses that share a bucket.
    multiplier: u64,
    epoch: Instant,
}

impl Fdb {
    /// An empty one. The seed must be random.
    pub fn new(seed: u64, now: Instant) -> Self {
        let buckets = (0..1 << BUCKET_BITS).map(|_| Default::default()).collect();
        // An address from the previous daemon was heard before now.
        let epoch = now.checked_sub(Duration::from_secs(AGEING.into())).unwrap_or(now);
        Self { buckets, multiplier: seed | 1, epoch }
    }

    #[inline]
    fn seconds(&self, now: Instant) -> u32 {
        u32::try_from(now.duration_since(self.epoch).as_secs()).unwrap_or(u32::MAX)
    }

    #[inline]
    fn bucket(&self, key: u64) -> impl Iterator<Item = (&Slot, Entry)> {
        // Without the second round, addresses that count up would crowd together under some seeds.
        let mixed = key.wrapping_mul(self.multiplier);
        let index = (mixed ^ mixed >> 32).wrapping_mul(self.multiplier) >> (64 - BUCKET_BITS);
        let slots = usize::try_from(index).ok().and_then(|index| self.buckets.get(index));
        slots.into_iter().flatten().map(|slot| (slot, slot.get()))
    }

    #[inline]
    fn find(&self, key: u64) -> Option<(&Slot, Entry)> {
        self.bucket(key).find(|(_, entry)| entry.key() == key)
    }

    /// The peer that a frame for this station goes to. The entry is then in use, until it ages out.
    #[inline]
    pub(super) fn look_up(&self, station: Station, now: Instant) -> Option<PeerId> {
        let (slot, entry) = self.find(station.key())?;
        entry.is_live(self.seconds(now)).then(|| {
            slot.change(entry, Entry(entry.0 | Entry::IN_USE));
            entry.peer()
        })
    }

    /// Notes that a station was heard from a peer. False if it is new, and all entries of its bucket
    /// are in use.
    #[inline]
    pub fn learn(&self, station: Station, peer: PeerId, now: Instant) -> bool {
        let (key, now) = (station.key(), self.seconds(now));
        let new = Entry::new(key, peer, now);
        if let Some((slot, old)) = self.find(key) {
            let in_use = if old.is_live(now) { old.0 & Entry::IN_USE } else { 0 };
            slot.change(old, Entry(new.0 | in_use));
            return true;
        }
        let spare = self.bucket(key).filter(|(_, old)| !old.is_live(now) || !old.is_in_use());
        let idlest = spare.min_by_key(|(_, old)| (old.is_live(now), u32::MAX - old.age(now)));
        idlest.inspect(|&(slot, old)| slot.change(old, new)).is_some()
    }

    /// Forgets one station.
    pub(super) fn forget(&self, station: Station) {
        if let Some((slot, old)) = self.find(station.key()) {
            slot.change(old, Entry::EMPTY);
        }
    }

    /// Forgets all of them.
    pub fn flush(&self) {
        for slot in self.buckets.iter().flatten().filter(|slot| slot.get() != Entry::EMPTY) {
            slot.0.store(Entry::EMPTY.0, Relaxed);
        }
    }

    /// Each station, in no order, with its peer and the seconds since it was heard.
    pub fn entries(&self, now: Instant) -> impl Iterator<Item = (Station, PeerId, u32)> {
        let now = self.seconds(now);
        let live = self.buckets.iter().flatten().map(Slot::get).filter(move |it| it.is_live(now));
        live.map(move |entry| (Station::from_key(entry.key()), entry.peer(), entry.age(now)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEED: u64 = 0x9e37_79b9_7f4a_7c15;

    fn station(n: u32) -> Station {
        let [first, second, third, last] = n.to_be_bytes();
        Station { vlan: 0, mac: MacAddress([2, 0, first, second, third, last]) }
    }

    #[test]
    fn an_address_follows_its_station_within_one_vlan_and_ages_only_in_silence() {
        let start = Instant::now();
        let (fdb, at) = (Fdb::new(SEED, start), |seconds| start + Duration::from_secs(seconds));
        let (plain, tagged) = (station(1), Station { vlan: 4094, ..station(1) });
        fdb.learn(plain, PeerId(1), at(0));
        fdb.learn(tagged, PeerId(2), at(0));
        fdb.learn(plain, PeerId(3), at(100));
        let both = |seconds| [plain, tagged].map(|it| fdb.look_up(it, at(seconds)));
        assert_eq!(both(299), [Some(PeerId(3)), Some(PeerId(2))]);
        assert_eq!(both(300), [Some(PeerId(3)), None]);
        assert_eq!(fdb.entries(at(300)).collect::<Vec<_>>(), [(plain, PeerId(3), 200)]);
        fdb.flush();
        assert_eq!(both(300), [None, None]);
    }

    #[test]
    fn a_flood_of_addresses_pushes_out_none_that_is_in_use_and_keeps_no_new_one_out() {
        let now = Instant::now();
        let fdb = Fdb::new(SEED, now);
        let converse = |n| {
            fdb.learn(station(n), PeerId(1), now);
            fdb.look_up(station(n), now) == Some(PeerId(1))
        };
        assert!((0..16_000).all(converse));
        for n in 1_000_000..1_300_000 {
            fdb.learn(station(n), PeerId(2), now);
        }
        assert_eq!(fdb.entries(now).count(), 65_536);
        assert!((0..16_000).all(|n| fdb.look_up(station(n), now) == Some(PeerId(1))));
        assert!((16_000..16_384).all(converse));

        // Once every entry is in use, a new address must wait for one to age.
        assert!((2_000_000..2_300_000).filter(|&n| converse(n)).count() == 65_536 - 16_384);
        assert!(!fdb.learn(station(3_000_000), PeerId(1), now));
        assert!(fdb.learn(station(3_000_000), PeerId(1), now + Duration::from_mins(5)));
    }
}
