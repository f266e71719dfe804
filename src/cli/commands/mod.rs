//! What each command does, with one file for each object of the command line.

pub(super) mod cert;
pub(super) mod link;
pub(super) mod metrics;
pub(super) mod monitor;
pub(super) mod neighbour;
pub(super) mod peer;
pub(super) mod peer_selection;
