//! `selftest`: two links on this host, over its real adapter, and a verdict.
//!
//! The daemons run where the caller does, as the adapter is there. Their devices are in namespaces
//! with no name, and their files in a file system that is mounted nowhere. Only this process holds
//! those, and a daemon ends with its namespace, so nothing is left however this process ends.

mod address;
mod books;
mod checks;
mod datagrams;
mod directory;
mod interrupt;
mod link;
mod pair;
mod pattern;
mod process;
mod report;
mod stream;

pub(super) use checks::run;
