//! The paths to a peer: which there are, how each has fared, which one a lane connects on next, and
//! the tests of those that have failed.

mod choice;
mod failover;
mod health;
mod local_rails;
mod table;

pub use choice::{Candidate, Path, Rank, guesses, width};
pub use failover::{Failover, Review};
pub use health::{Health, Standing};
pub use local_rails::LocalRails;
pub use table::{PathState, PathTraffic, PathView, Paths};
