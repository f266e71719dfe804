//! Who a peer is, and what it has proved.

use std::net::IpAddr;
use std::sync::Arc;

use super::Peer;
use crate::packet::is_link_local;
use crate::rail::PeerId;
use crate::wire::{Certificate, Greeted, Key, Proof};

/// What tells one link from another, at whichever of its endpoints it is met.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Identity {
    /// The name in the link's certificate.
    Name(Arc<str>),
    /// The node id of a link without a certificate. Such links can only be taken at their word.
    Node(u128),
}

impl Identity {
    pub fn of(greeted: &Greeted) -> Self {
        match &greeted.proof {
            Proof::Certificate(certificate) => Self::Name(Arc::clone(&certificate.name)),
            Proof::None | Proof::Key(_) => Self::Node(greeted.greeting.node),
        }
    }

    pub fn name(&self) -> Option<&Arc<str>> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

/// A peer's certificate from its last handshake, for as long as that is valid.
pub struct Certified {
    pub certificate: Arc<Certificate>,
    /// The key with which this link signs its discovery datagrams to the peer.
    pub discovery_key: Option<Key>,
}

impl Peer {
    /// The peer's certificate, if it presented one that is still valid.
    pub fn certificate(&self) -> Option<&Certificate> {
        Some(&self.certified.as_ref()?.certificate)
    }

    pub(crate) fn discovery_key(&self) -> Option<Key> {
        self.certified.as_ref()?.discovery_key
    }

    /// The name in the last certificate that the peer presented.
    pub(crate) fn name(&self) -> Option<&Arc<str>> {
        self.identity.as_ref()?.name()
    }

    /// Whether the peer may own an address. Link-local addresses are not certified.
    pub(crate) fn may_own(&self, address: IpAddr) -> bool {
        let is_certified = |all: &Arc<[IpAddr]>| all.binary_search(&address).is_ok();
        is_link_local(address) || self.allowed_addresses.as_ref().is_none_or(is_certified)
    }

    /// The peer whose lanes carry the packets for one of this peer's neighbours, or `None` if no
    /// packet may be sent to that address.
    pub(crate) fn carrier_of(&self, address: IpAddr) -> Option<PeerId> {
        self.may_own(address).then(|| self.same_as.unwrap_or(self.id()))
    }
}
