//! The kernel's routes and rules for a link. A TUN device does not tell a packet's next hop, so a
//! worker looks it up again here.

mod hidden;
mod policy;
mod prefixes;
mod route;
mod rule;
mod snapshot;
mod survey;
#[cfg(test)]
mod tests;

pub use hidden::Hidden;
pub use policy::Conflict;
pub use route::{Flow, MAIN_TABLE, Route, Scope, Way};
pub use rule::{Action, Lookup, Ports, Rule, Selector};
pub use snapshot::{Routes, depends_on_rules};
pub use survey::Ambiguity;
