//! The control socket: requests, status and events as plain types, with the client and the server.

mod client;
mod events;
mod request;
mod server;
mod status;

pub use client::{Client, read_events};
pub use events::{Change, Event};
pub use request::{MAX_REQUEST, Request, request_too_large};
pub use server::{Answer, Server};
pub use status::{
    FdbEntry, Inbound, LastError, LinkStatus, MissingAddress, MissingState, Numbers, Outbound,
    PeerStatus, Pong, RailState, RailStatus, unix_seconds,
};
