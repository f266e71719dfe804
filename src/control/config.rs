//! The settings of the state machine, other than those of membership.

use std::net::SocketAddr;
use std::time::Duration;

use crate::packet::Mode;
use crate::rail::Terms;

/// The settings that the state machine goes by.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Where the first of its rails listens.
    pub local: SocketAddr,
    /// What its frames hold.
    pub mode: Mode,
    /// How many workers there are.
    pub queues: u16,
    /// The slots in each ring.
    pub txring: u16,
    /// The device's MTU.
    pub mtu: u32,
    /// The network that it belongs to.
    pub network_id: u32,
    /// The traffic class of new connections.
    pub tos: u8,
    /// How long a peer may be silent.
    pub peer_timeout: Duration,
    /// How long it may be silent on the one connection over tcp that follows a ring which failed by
    /// silence. TCP needs that time to find out that the path takes only smaller packets.
    pub timeout_after_stall: Duration,
}

impl Config {
    /// How long the peer may be silent on a connection.
    pub(super) fn silence_timeout(&self, follows_stall: bool) -> Duration {
        if follows_stall {
            self.peer_timeout.max(self.timeout_after_stall)
        } else {
            self.peer_timeout
        }
    }

    /// How to set up a connection of this worker.
    pub(super) fn terms(&self, queue: usize) -> Terms {
        Terms { queue, depth: self.txring, tos: self.tos, timeout: self.peer_timeout }
    }
}
