//! Tests that run only on tcp. They do not depend on the fabric, or their hosts are namespaces, in
//! which Soft-RoCE does not work.

pub mod adopt;
mod commands;
mod config;
mod control_thread;
pub mod discovery;
pub mod doctor;
mod doctor_network;
pub mod encryption;
pub mod ethernet;
mod fleet;
mod groups;
mod locked_memory;
mod membership;
mod observing;
mod overlap;
mod path_mtu;
mod ports;
pub mod recipes;
mod restart;
mod routing;
pub mod scale;
pub mod selftest;
mod underlay;
