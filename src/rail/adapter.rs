//! What an RDMA device is, and how a rail uses it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The form of a rail's receive queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Receive {
    /// All connections of a worker take their buffers from one shared receive queue.
    Shared,
    /// Each connection has a receive queue of its own, and its sender a credit for each buffer.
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
    /// Shared, unless the provider lacks that or has a defect in it.
    #[default]
    Auto,
    /// [`Receive::Shared`].
    Shared,
    /// [`Receive::Own`].
    Own,
}

/// The RDMA device of a rail that runs. The names are JSON keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// Its name, as `rdma link` has it.
    pub device: String,
    /// The part of rdma-core that drives it.
    pub provider: String,
    /// InfiniBand, RoCE or iWARP.
    pub transport: String,
    /// Its firmware's version.
    pub firmware: String,
    /// The form of the receive queues.
    pub receive: Receive,
    /// Why they have that form.
    pub reason: String,
    /// Whether the buffers were registered with relaxed ordering. A device may ignore that.
    pub relaxed_ordering: bool,
    /// How much of the locked-memory limit the rail's buffers take.
    pub locked_bytes: u64,
    /// Whether it is Soft-RoCE or software iWARP, whose QPs lock no memory.
    #[serde(default)]
    pub software: bool,
}
