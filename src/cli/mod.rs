//! The command line, in the manner of `ip`.

mod doctor;
mod ensure;
mod fdb;
mod grammar;
mod help;
mod limits;
mod link;
mod link_output;
mod metrics;
mod monitor;
mod namespaces;
mod neighbour;
mod options;
mod output;
mod peer;
mod probe;
mod rail_output;
mod rdma_ports;
mod run;
mod selftest;
mod showconf;
mod target;
mod timestamp;
mod warnings;
mod words;

pub use run::main;
