//! The library's released interface, written out. If this file no longer compiles, then neither
//! does some program that was written for the release. Add to it, and change nothing in it.
//!
//! `tools/test` compiles it with and without the `verbs` feature.
#![allow(dead_code, clippy::type_complexity, reason = "most of it need only compile")]

use std::fmt::Debug;
use std::hash::Hash;
use std::io;
use std::ops::DerefMut;
use std::sync::Arc;

use ibtun::pool::{Buffer, Pool, Region};
use ibtun::rcu;
use ibtun::ring::{
    self, Destroyed, Driver, Guard, Halted, Handled, Keeper, Killed, Kind, Ledger, Live, Progress,
    QueuePair, ReceiveSlots, Request, RingId, Stale, WrId,
};

fn is_send<T: Send>() {}
fn is_shared<T: Send + Sync>() {}
fn is_debug<T: Debug>() {}
fn is_plain_data<T: Copy + Debug + Eq + Send + Sync>() {}
fn has_default<T: Default>() {}
fn is_key<T: Ord + Hash>() {}
fn is_bytes<T: DerefMut<Target = [u8]>>() {}

/// A program's own queue pair needs these methods and no others.
struct OwnQueue;

impl QueuePair for OwnQueue {
    fn halt(&mut self) {}

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        Ok(())
    }
}

// The functions below are generic, so that a new bound on a type parameter is noticed too.

fn keeper<Q, B>() {
    let _: fn(u16) -> (Keeper<Q, B>, Driver<Q, B>) = ring::table::<Q, B>;
    let _: fn(&Keeper<Q, B>, Q, u16) -> Result<RingId, Q> = Keeper::open;
    let _: fn(&Keeper<Q, B>, RingId) -> Option<Killed<Q, B>> = Keeper::kill;
    let _: fn(&Keeper<Q, B>, RingId) -> Option<Progress> = Keeper::progress;
    let _: fn(&Keeper<Q, B>) -> Ledger = Keeper::ledger;
    let _: fn(&Keeper<Q, B>) -> usize = Keeper::busy;
}

fn guard<'a, Q: 'a, B: 'a>() {
    let _: fn(&'a mut Driver<Q, B>) -> Guard<'a, Q, B> = Driver::enter;
    let _: fn(&mut Guard<'a, Q, B>, WrId, bool, &'a mut dyn FnMut(B)) -> Handled<Q, B> =
        Guard::handle_tx_wc;
    let _: fn(&mut Guard<'a, Q, B>, Stale) -> Stale = Guard::count;
    let _: fn(&Guard<'a, Q, B>) -> usize = Guard::busy_rings;
    let _: for<'g> fn(&'g mut Guard<'a, Q, B>, RingId) -> Option<Live<'g, Q, B>> = Guard::ring;
    let _: for<'g> fn(&'g mut Guard<'a, Q, B>, u16) -> Result<Live<'g, Q, B>, Stale> =
        Guard::living;
}

fn live<'a, Q: 'a, B: 'a, E: 'a>() {
    type Post<'a, Q, B, E> = &'a mut dyn FnMut(&mut Q, &[Request<'_, B>]) -> Result<usize, E>;

    let _: fn(&mut Live<'a, Q, B>, B) -> Result<WrId, B> = Live::map;
    let _: for<'r> fn(&'r mut Live<'a, Q, B>) -> Option<&'r mut B> = Live::newest_unposted;
    let _: fn(Live<'a, Q, B>, Post<'a, Q, B, E>) -> Result<(), (E, Option<Killed<Q, B>>)> =
        Live::post::<E>;
    let _: fn(Live<'a, Q, B>) -> Option<Killed<Q, B>> = Live::kill;
    let _: fn(&Live<'a, Q, B>) -> usize = Live::fill;
    let _: fn(&Live<'a, Q, B>) -> Progress = Live::progress;
    let _: fn(&Live<'a, Q, B>) -> bool = Live::is_full;
    let _: fn(&Live<'a, Q, B>) -> usize = Live::busy_rings;
}

fn teardown<Q: QueuePair, AnyQ, B>() {
    let _: fn(&Killed<AnyQ, B>) -> RingId = Killed::id;
    let _: fn(Killed<Q, B>) -> Result<Halted<Q, B>, Killed<Q, B>> = Killed::halt;
    let _: fn(Halted<Q, B>) -> Result<Destroyed<Q, B>, (Halted<Q, B>, io::Error)> = Halted::destroy;
    let _: fn(Destroyed<AnyQ, B>) -> Vec<B> = Destroyed::unmap;
}

fn threads<Q: Send, B: Send>() {
    is_shared::<(Keeper<Q, B>, Driver<Q, B>, Guard<'_, Q, B>, Killed<Q, B>)>();
    is_send::<(Live<'_, Q, B>, Halted<Q, B>, Destroyed<Q, B>, Handled<Q, B>, ReceiveSlots<B>)>();
    is_shared::<(Halted<(), ()>, Destroyed<(), ()>, ReceiveSlots<()>, Request<'_, ()>)>();
    is_shared::<(Live<'_, (), ()>, Handled<(), ()>)>();
}

fn receive_slots<'a, B: 'a>() {
    let _: fn(u16) -> ReceiveSlots<B> = ReceiveSlots::new;
    let _: fn(&mut ReceiveSlots<B>, B) -> Result<WrId, B> = ReceiveSlots::map;
    let _: fn(&mut ReceiveSlots<B>, WrId) -> Result<B, Stale> = ReceiveSlots::complete;
    let _: fn(&mut ReceiveSlots<B>, WrId) -> Option<B> = ReceiveSlots::cancel;
    let _: fn(&ReceiveSlots<B>) -> usize = ReceiveSlots::mapped;
    let _: fn(&ReceiveSlots<B>) -> usize = ReceiveSlots::overtaken;
    let _: fn(&mut ReceiveSlots<B>, &'a mut dyn FnMut(B)) = ReceiveSlots::reclaim;
}

/// A program may match each enum with no wildcard.
fn enums<Q, B>() {
    let _ = |handled: Handled<Q, B>| match handled {
        Handled::Completed(id) => _ = RingId::index(id),
        Handled::Failed(buffer, killed) => drop::<(B, Option<Killed<Q, B>>)>((buffer, killed)),
        Handled::Stale(Stale::DeadRing | Stale::OldGeneration | Stale::Invalid) => {}
    };
    let _ = |(Kind::Send | Kind::Receive): Kind| ();
}

fn plain_data() {
    is_plain_data::<(RingId, Progress, Ledger, WrId, Kind, Stale)>();
    has_default::<(Progress, Ledger)>();
    is_key::<RingId>();
    is_debug::<Request<'_, ()>>();
    let _: fn(RingId) -> u16 = RingId::index;
}

fn grace_periods() {
    is_shared::<(rcu::Reader, rcu::Guard<'_>, rcu::Watcher, rcu::GracePeriod)>();
    let _: fn() -> (rcu::Reader, rcu::Watcher) = rcu::pair;
    let _: fn(&mut rcu::Reader) -> rcu::Guard<'_> = rcu::Reader::enter;
    let _: fn(&rcu::Watcher) -> rcu::GracePeriod = rcu::Watcher::begin;
    let _: fn(&rcu::GracePeriod) -> bool = rcu::GracePeriod::has_elapsed;
}

fn buffers() {
    is_shared::<(Region, Buffer, Pool)>();
    is_debug::<(Region, Buffer, Pool)>();
    is_bytes::<Buffer>();
    let _: fn(usize, usize) -> io::Result<(Arc<Region>, Vec<Buffer>)> = Region::carve;
    let _: fn(&Region) -> *mut u8 = Region::as_ptr;
    let _: fn(&Region) -> usize = Region::size;
    let _: fn(&mut Buffer) -> &mut [u8] = Buffer::whole;
    let _: fn(&mut Buffer, usize) = Buffer::set_len;
    let _: fn(&Buffer) -> usize = Buffer::capacity;
    let _: fn(&Buffer) -> u64 = Buffer::address;
    let _: fn(Vec<Buffer>) -> Pool = Pool::new;
    let _: fn(&mut Pool) -> Option<Buffer> = Pool::take;
    let _: fn(&mut Pool, Buffer) = Pool::put;
    let _: fn(&Pool) -> usize = Pool::free;
    let _: fn(&Pool) -> bool = Pool::is_low;
    let _: fn(&Pool, usize, usize) -> bool = Pool::can_spare;
}

#[test]
fn a_wr_id_keeps_its_layout_and_a_chain_its_length() {
    let wr_id = WrId::new(Kind::Receive, 0x1234_u16, 5_u64);
    assert_eq!(wr_id, WrId(2_u64 << 62 | 0x1234 << 46 | 5));
    let fields: (Option<Kind>, u16, u64) = (wr_id.kind(), wr_id.index(), wr_id.generation());
    assert_eq!(fields, (Some(Kind::Receive), 0x1234, 5));
    assert_eq!([Kind::Send as u8, Kind::Receive as u8], [1, 2]);
    assert_eq!(ring::MAX_CHAIN, 32_usize);
}

#[test]
fn structs_with_public_fields_can_be_built_from_them() {
    let _: Request<'_, u8> = Request { wr_id: WrId(0), buffer: &0, signalled: true };
    assert_eq!(Progress { head: 7_u64, tail: 4_u64 }.fill(), 3_u64);
    let ledger = Ledger {
        posted: 10_u64,
        completed: 1_u64,
        failed: 2_u64,
        reclaimed: 3_u64,
        in_flight: 4_u64,
        dead_ring: 5_u64,
        old_generation: 6_u64,
        invalid: 7_u64,
    };
    assert!(ledger.balances());
}
