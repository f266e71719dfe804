//! The forwarding database.

use std::time::{Duration, Instant};

use crate::packet::MacAddress;
use crate::rail::PeerId;
use crate::worker::{Fdb, FdbKey};

const SEED: u64 = 0x9e37_79b9_7f4a_7c15;

fn address(n: u32) -> FdbKey {
    let [first, second, third, last] = n.to_be_bytes();
    FdbKey { vlan: 0, mac: MacAddress([2, 0, first, second, third, last]) }
}

#[test]
fn an_address_moves_between_peers_within_one_vlan_and_expires_only_when_silent() {
    let start = Instant::now();
    let (fdb, at) = (Fdb::new(SEED, start), |seconds| start + Duration::from_secs(seconds));
    let (plain, tagged) = (address(1), FdbKey { vlan: 4094, ..address(1) });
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
fn a_flood_of_addresses_evicts_no_entry_in_use_and_blocks_no_new_address() {
    let now = Instant::now();
    let fdb = Fdb::new(SEED, now);
    let learn_and_use = |n| {
        fdb.learn(address(n), PeerId(1), now);
        fdb.look_up(address(n), now) == Some(PeerId(1))
    };
    assert!((0..16_000).all(learn_and_use));
    for n in 1_000_000..1_300_000 {
        fdb.learn(address(n), PeerId(2), now);
    }
    assert_eq!(fdb.entries(now).count(), 65_536);
    assert!((0..16_000).all(|n| fdb.look_up(address(n), now) == Some(PeerId(1))));
    assert!((16_000..16_384).all(learn_and_use));

    // Once every entry is in use, a new address must wait for one to expire.
    assert!((2_000_000..2_300_000).filter(|&n| learn_and_use(n)).count() == 65_536 - 16_384);
    assert!(!fdb.learn(address(3_000_000), PeerId(1), now));
    assert!(fdb.learn(address(3_000_000), PeerId(1), now + Duration::from_mins(5)));
}
