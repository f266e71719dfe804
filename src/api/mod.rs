//! The control socket: requests, status and events as plain types, with the client and the server.

mod client;
mod events;
mod request;
mod server;
mod status;

pub use client::Client;
pub use events::{Change, Event};
pub use request::Request;
pub use server::{Answer, Server};
pub use status::{
    FdbEntry, Inbound, LastError, LinkStatus, MissingAddress, MissingState, Numbers, Outbound,
    PeerStatus, Pong, RailState, RailStatus, unix_seconds,
};
