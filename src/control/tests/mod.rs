//! Tests of the whole state machine, through the methods of its link.

mod connections;
mod fleet;
mod full_tables;
mod network;
mod pacing;
