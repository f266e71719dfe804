//! Tests of the whole state machine, through the methods of its link.

mod abuse;
mod connections;
mod credentials;
mod datagrams;
mod fleet;
mod full_tables;
mod lan;
mod network;
mod other_end;
mod pacing;
mod paths;
mod quotas;
