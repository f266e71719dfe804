//! Destroying rings and connections, in the order that makes it safe.

pub(super) mod reaper;
pub(super) mod steps;
pub(super) mod unconfirmed;
