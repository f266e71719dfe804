//! Route lookups in a copy of the kernel's routes and rules.
//!
//! A TUN device does not say which next hop the kernel chose for a packet, so the worker repeats
//! the lookup here. [`Routes`] is the entry point.

mod ambiguity;
mod metadata;
mod policy;
pub(super) mod prefixes;
mod route;
mod rule;
mod snapshot;
#[cfg(test)]
mod tests;

pub use ambiguity::Ambiguity;
pub use metadata::MetadataCondition;
pub use policy::Conflict;
pub use route::{Flow, MAIN_TABLE, Route, RouteTarget, Scope};
pub use rule::{Action, Lookup, Ports, Rule, Selector};
pub use snapshot::{Routes, depends_on_rules};
