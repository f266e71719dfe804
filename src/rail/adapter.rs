//! What an RDMA device is, and how a rail uses it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The form of a rail's receive queues: shared, or one for each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Receive {
    /// All connections of a worker take their buffers from one shared receive queue.
    Shared,
    /// Each connection has its own receive queue. The sender gets one credit for each buffer in it.
    Own,
}

impl fmt::Display for Receive {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Shared => "shared",
            Self::Own => "own",
        })
    }
}

/// The `receive` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReceiveChoice {
    /// Use a shared receive queue, unless the provider has none or has a known defect in it.
    #[default]
    Auto,
    /// Always use [`ReceiveMode::Shared`].
    Shared,
    /// Always use [`ReceiveMode::Own`].
    Own,
}

/// The RDMA device of a running rail. The field names are JSON keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// The device's name, as `rdma link` shows it.
    pub device: String,
    /// The part of rdma-core that drives the device.
    pub provider: String,
    /// InfiniBand, RoCE or iWARP.
    pub transport: String,
    /// The firmware version.
    pub firmware: String,
    /// The form of the receive queues.
    pub receive: Receive,
    /// Why that form was chosen.
    pub reason: String,
    /// Whether the buffers were registered with relaxed ordering. A device may ignore that.
    pub relaxed_ordering: bool,
    /// How much of the locked-memory limit the rail's buffers take.
    pub locked_bytes: u64,
    /// Whether the device is Soft-RoCE or software iWARP, whose QPs lock no memory.
    #[serde(default)]
    pub software: bool,
}
