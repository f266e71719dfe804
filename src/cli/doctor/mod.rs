//! `doctor`: what is wrong, and the command that cures it.
//!
//! People run cures without reading them, so a cure must be harmless even if the diagnosis is wrong.
//! It deletes no link, drops no value from a list, weakens no encryption, and does not change who
//! may join a network. Where only such a step would help, the message describes the choice.

mod checks;
mod daemon;
mod derived;
mod files;
mod firewall;
mod host;
mod link;
mod memlock;
mod other_fabric;
mod peers;
mod policy;
mod rails;
mod reach;
mod refusals;
mod report;
mod sizes;
mod threads;

pub(super) use checks::run;
