//! The paths to a peer: which there are, how each has fared, which one a lane takes, and failover
//! between them.

mod choice;
mod failover;
mod health;
mod inquiry;
mod local_rails;
mod table;

pub use choice::{Candidate, Path, Seat, guesses};
pub use failover::{Failover, Review};
pub use health::{Health, Standing};
pub use local_rails::LocalRails;
pub use table::{PathState, PathView, Paths};
