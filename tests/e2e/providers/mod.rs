//! Tests that `tools/test all` runs on both Soft-RoCE and software iWARP.

mod doctor;
mod drain;
mod receiving;
