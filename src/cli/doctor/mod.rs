//! `doctor`: what is wrong, and the command that cures it.

mod checks;
mod firewall;
mod host;
mod link;
mod memlock;
mod other_fabric;
mod peers;
mod rails;
mod reach;
mod report;
mod sizes;
mod threads;

pub(super) use checks::run;
