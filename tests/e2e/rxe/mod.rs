//! Tests that need Soft-RoCE, or a kernel module that the guest has.

mod bond;
mod device;
pub mod faulty;
mod hardware;
mod own_queues;
mod rails;
pub mod standins;
mod vlan;
mod vrf;
