//! Reads the kernel's routes and routing rules, and keeps a copy of them up to date.
//!
//! The workers look up next hops in that copy. The lookup itself is in [`crate::packet::routing`].

mod dump;
mod mirror;
mod next_hop_objects;
mod reader;
mod rules;

pub(super) use dump::{KernelRoute, dump_routes, through_device};
pub use mirror::RouteMirror;
pub use reader::RouteReader;
