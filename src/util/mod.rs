//! Small tools that several layers use, and that know nothing about links.

pub(crate) mod deadlines;
pub mod failure;
pub(crate) mod heap;
pub mod mailbox;
pub(crate) mod open_files;
pub(crate) mod printable;
pub(crate) mod shell_quote;
pub(crate) mod slow_file;
pub(crate) mod throttle;
