//! The control socket, through which commands talk to the daemon of a link.
//!
//! `request`, `status` and `events` define what is sent. `client` is the command's end of the
//! socket, and `server` is the daemon's end.

mod client;
mod events;
mod request;
mod server;
mod status;

pub use client::{Client, read_events};
pub use events::{EventKind, MonitorEvent};
pub use request::{MAX_REQUEST, Request, request_too_large};
pub use server::{Answer, Server};
pub use status::{
    CertificateStatus, CounterValues, FdbEntry, InboundStatus, LastError, LinkStatus,
    MissingAddress, MissingState, OutboundStatus, PeerStatus, PingResult, RailAvailability,
    RailStatus, unix_seconds,
};
