//! Tests that run only on tcp. They do not depend on the fabric, or their hosts are namespaces, in
//! which Soft-RoCE does not work.

pub mod adopt;
mod certificates;
mod commands;
mod config;
mod continuity;
mod control_thread;
mod derived;
pub mod discovery;
pub mod doctor;
mod doctor_network;
pub mod encryption;
mod ensure;
pub mod ethernet;
mod failover;
mod fleet;
mod groups;
mod harmless_cures;
mod locked_memory;
mod membership;
mod metrics_server;
mod monitoring;
mod observing;
mod odd_words;
mod offloads;
mod overlap;
mod path_mtu;
pub mod policy;
mod ports;
pub mod recipes;
mod restart;
mod routing;
mod safe_defaults;
pub mod scale;
pub mod selftest;
mod tenants;
mod underlay;
