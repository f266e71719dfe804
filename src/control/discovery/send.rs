//! Builds, signs and queues discovery requests and replies.

use std::net::{IpAddr, SocketAddr};

use crate::control::context::Context;
use crate::control::output::Outgoing;
use crate::wire::{Datagram, DatagramBody, Key, Nonce, RequestKind};

/// Whether the link currently takes part in discovery.
pub fn is_enabled(cx: &Context) -> bool {
    cx.up && cx.admission.membership().discover
}

/// The details of a received request that its replies need.
#[derive(Clone, Copy)]
pub struct DiscoveryRequest {
    pub from: SocketAddr,
    /// The local endpoint that the request arrived at.
    pub at: SocketAddr,
    pub purpose: RequestKind,
    pub nonce: Nonce,
    /// The key that signs the replies.
    pub key: Option<Key>,
}

pub struct DatagramSender {
    /// Incremented whenever the addresses that the link answers for change.
    edition: u32,
}

impl DatagramSender {
    pub fn new(edition: u32) -> Self {
        Self { edition }
    }

    pub fn edition(&self) -> u32 {
        self.edition
    }

    pub fn next_edition(&mut self) {
        self.edition = self.edition.wrapping_add(1);
    }

    /// Asks an endpoint for its addresses or, with `target`, whether it has that address.
    pub fn ask(
        &self,
        to: SocketAddr,
        purpose: RequestKind,
        target: Option<IpAddr>,
        cx: &mut Context,
    ) {
        if let Some((_, rail)) = cx.rails.toward(to, None) {
            self.send(rail.endpoint, Some(to), purpose, DatagramBody::Ask(target), cx);
        }
    }

    /// Sends a request to the multicast group, from each local endpoint that is up.
    pub fn ask_group(&self, target: Option<IpAddr>, cx: &mut Context) {
        for from in cx.rails.working_endpoints() {
            self.send(from, None, RequestKind::Group, DatagramBody::Ask(target), cx);
        }
    }

    /// Tells a member that this link is being deleted. `key` is the discovery key from the member's
    /// handshake, if it has given one.
    pub fn say_bye(&self, to: SocketAddr, key: Option<Key>, cx: &mut Context) {
        if let Some((_, rail)) = cx.rails.toward(to, None) {
            let bye = self.request(RequestKind::Direct, DatagramBody::Bye, cx);
            let key = key.or(cx.admission.own_discovery_key());
            let bytes = bye.emit(rail.endpoint, key.as_ref());
            cx.output.send(Outgoing { from: rail.endpoint, to: Some(to), bytes });
        }
    }

    fn request(&self, purpose: RequestKind, payload: DatagramBody, cx: &mut Context) -> Datagram {
        let nonce = cx.admission.nonces.issue(cx.now);
        Datagram {
            purpose,
            network_id: cx.config.network_id,
            edition: self.edition,
            nonce,
            payload,
        }
    }

    fn send(
        &self,
        from: SocketAddr,
        to: Option<SocketAddr>,
        purpose: RequestKind,
        payload: DatagramBody,
        cx: &mut Context,
    ) {
        let datagram = self.request(purpose, payload, cx);
        let bytes = datagram.emit(from, cx.admission.own_discovery_key().as_ref());
        cx.output.send(Outgoing { from, to, bytes });
    }

    pub fn reply(&self, request: &DiscoveryRequest, payload: DatagramBody, cx: &mut Context) {
        let reply = Datagram {
            purpose: request.purpose,
            network_id: cx.config.network_id,
            edition: self.edition,
            nonce: request.nonce,
            payload,
        };
        let bytes = reply.emit(request.at, request.key.as_ref());
        cx.output.send(Outgoing { from: request.at, to: Some(request.from), bytes });
    }
}
