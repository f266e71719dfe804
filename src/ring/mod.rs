//! Transmit rings that can be torn down safely while their completions are still arriving.
//!
//! A *ring* holds the buffers of the sends on one RDMA queue pair, in order. To *map* a buffer is
//! to give it to the ring's next slot. The slot is *unmapped*, and the buffer returned, when the
//! send completes or the ring is destroyed. Every completion is checked first, so a late, repeated
//! or invalid completion is counted and touches nothing.
//!
//! [`table()`] creates a table of rings, and returns two handles:
//!
//! - The [`Driver`] belongs to the thread that posts sends and polls the completion queue. It
//!   reaches a ring only inside a [`Guard`], and takes no lock.
//!
//! - The [`Keeper`] belongs to the thread that opens rings.
//!
//! Either thread may kill a ring, and exactly one kill succeeds. Its caller gets a [`Killed`], and
//! takes that through [`Halted`] and [`Destroyed`] to get the buffers back. Those steps can run on
//! any thread.
//!
//! This module does not depend on verbs or IP. You supply the [`QueuePair`] and the buffer type.
//! `docs/example/` in the repository is a complete program that uses libibverbs.
//!
//! # Example
//!
//! A completion arrives after its ring was destroyed and the ring's index was reused:
//!
//! ```
//! use ibtun::ring::{self, Handled, QueuePair, Stale};
//!
//! #[derive(Debug)]
//! struct Qp;
//!
//! impl QueuePair for Qp {
//!     fn halt(&mut self) { /* ibv_modify_qp to the error state */ }
//!     fn destroy(self) -> Result<(), (Self, std::io::Error)> { Ok(()) /* ibv_destroy_qp */ }
//! }
//!
//! let (keeper, mut driver) = ring::table::<Qp, &str>(16);
//! let mut send = |id, buffer| {
//!     let mut guard = driver.enter();
//!     let mut ring = guard.ring(id).unwrap();
//!     let wr_id = ring.map(buffer).unwrap();
//!     // ibv_post_send goes here, with each request's `wr_id` and `signalled`.
//!     assert!(ring.post(|_qp, chain| Ok::<_, ()>(chain.len())).is_ok());
//!     wr_id
//! };
//!
//! let old = keeper.open(Qp, 128).unwrap();
//! let late = send(old, "first");
//!
//! let killed = keeper.kill(old).unwrap();
//! let halted = killed.halt().ok().expect("no guard is held");
//! let destroyed = std::thread::spawn(|| halted.destroy().ok()).join().unwrap().unwrap();
//! assert_eq!(destroyed.unmap(), ["first"]);
//!
//! let new = keeper.open(Qp, 128).unwrap();
//! assert_eq!(new.index(), old.index());
//! let timely = send(new, "second");
//!
//! let mut unmapped = Vec::new();
//! let mut guard = driver.enter();
//! let handled = guard.handle_tx_wc(late, true, |buffer| unmapped.push(buffer));
//! assert!(matches!(handled, Handled::Stale(Stale::OldGeneration)));
//! let handled = guard.handle_tx_wc(timely, true, |buffer| unmapped.push(buffer));
//! assert!(matches!(handled, Handled::Completed(_)));
//!
//! assert_eq!(unmapped, ["second"]);
//! assert!(keeper.ledger().balances());
//! ```

mod accounting;
mod control;
pub(crate) mod counter;
mod destroy;
mod driver;
mod entry;
mod receive;
mod slots;
mod table;
#[cfg(test)]
mod tests;
mod token;
mod wr_id;

pub use accounting::Ledger;
pub use control::{Keeper, table};
pub use destroy::{Destroyed, Halted, Killed, QueuePair};
pub use driver::{Driver, Guard, Handled, Live};
pub use receive::ReceiveSlots;
pub use slots::{Chain, MAX_CHAIN, Progress, Request};
pub use table::RingId;
pub use wr_id::{Kind, Stale, WrId};
