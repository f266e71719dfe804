//! Small tools that several layers use, and that know nothing about links.

pub mod error;
pub(crate) mod heap;
pub mod mailbox;
pub(crate) mod open_files;
pub(crate) mod printable;
pub(crate) mod read_timeout;
pub(crate) mod shell_quote;
pub(crate) mod timers;
