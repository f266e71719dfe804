//! Connections: when they are made, accepted, checked and closed. A connection carries packets one
//! way, so outbound and inbound connections are managed separately.

mod inbound;
mod lane;
mod outbound;
mod pacing;
mod ping;
mod reconnect;
mod watchdog;

pub use inbound::{ConnectionOrigin, InboundTable, InboundView, ReceiveQueue};
pub use lane::{Attempt, LaneControl, LaneState, RingView};
pub use outbound::OutboundTable;
pub use ping::{ClientPing, Ping, PingOutcome, PingRequester, Pings};
pub use watchdog::WatchdogTimer;
#[cfg(test)]
pub use {
    inbound::{MAX_PER_PEER, MAX_UNIDENTIFIED},
    pacing::{RESERVED, WINDOW},
};
