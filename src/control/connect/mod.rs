//! Connections: when they are made, accepted, checked and closed. A connection carries packets one
//! way, so outbound and inbound connections are managed separately.

mod connection;
mod idle;
mod inbound;
mod lane;
mod lingering;
mod outbound;
mod pacing;
mod ping;
mod quota;
mod reconnect;
mod spare;

pub use connection::{Connection, Established, OpenRing, RingView};
pub use idle::IdleCheck;
pub use inbound::{ConnectionOrigin, InboundTable, InboundView, ReceiveQueue};
pub use lane::LaneControl;
pub use lingering::Lingering;
pub use outbound::OutboundTable;
pub use ping::{ClientPing, Ping, PingOutcome, PingRequester, Pings};
pub use quota::{ConnectionRequest, Source};
#[cfg(test)]
pub use {
    inbound::{MAX_PER_PEER, MAX_UNIDENTIFIED},
    pacing::{RESERVED, WINDOW},
};
