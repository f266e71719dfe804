//! Neighbours: their link-layer addresses, their states, and the checks on a new entry.

mod table;

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::packet::is_unicast;
use crate::wire::MAX_ENDS;

pub use table::{FRESH, LearnedKey, MAX_NEIGHBOURS, NeighbourTable};

/// Why a neighbour or a peer cannot be added or deleted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum NeighbourError {
    #[error("{0} is not the address of one host; give the peer's address inside the link")]
    NotUnicast(IpAddr),
    #[error("{0} is not the endpoint of one host; give the peer's `local` address and port")]
    BadEndpoint(SocketAddr),
    #[error("{0} is this link's own endpoint; give the peer's `local` address and port")]
    Own(SocketAddr),
    #[error(
        "{0} cannot be reached from `local`; give both links `local` addresses of one IP version"
    )]
    Family(SocketAddr),
    #[error("the link has {0} {1}, which is the limit; delete some first")]
    Full(usize, &'static str),
    #[error("a neighbour may have {MAX_ENDS} endpoints at most; list fewer")]
    TooManyEndpoints,
    #[error("{0} is not a peer; see `ibtun peer show`")]
    NoPeer(SocketAddr),
    #[error("{0} is the endpoint of a permanent neighbour; use `ibtun neigh del`")]
    Listed(SocketAddr),
    #[error("{0} belongs to the peer that is listed as {1}; give that endpoint instead")]
    ListedAs(SocketAddr, SocketAddr),
}

/// The state of a neighbour, with the names that `ip neigh` uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum NeighbourState {
    /// The entry was configured.
    Permanent,
    /// The entry was learned, and its peer has recently confirmed it.
    Reachable,
    /// The entry was learned and has not been confirmed recently, but is still used.
    Stale,
    /// The address is being resolved.
    Incomplete,
}

/// One row of the neighbour table. The field names are JSON keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NeighbourView {
    /// The neighbour's address inside the link.
    pub dst: IpAddr,
    /// The primary endpoint of its peer, or `None` while the address is being resolved.
    pub lladdr: Option<SocketAddr>,
    /// The additional endpoints that the neighbour is listed with.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub others: Box<[SocketAddr]>,
    /// The state of the entry.
    pub state: NeighbourState,
}

/// Checks that a neighbour is valid for the link that listens on `local`. It does not check for
/// room in the table.
pub fn check_neighbour(
    local: SocketAddr,
    address: IpAddr,
    lladdr: &Lladdr,
) -> Result<(), NeighbourError> {
    if lladdr.others.len() >= MAX_ENDS {
        return Err(NeighbourError::TooManyEndpoints);
    }
    for &endpoint in lladdr.iter() {
        check_endpoint(local, endpoint)?;
    }
    if is_unicast(address) { Ok(()) } else { Err(NeighbourError::NotUnicast(address)) }
}

/// Checks that an endpoint is valid for a peer of the link that listens on `local`.
pub fn check_endpoint(local: SocketAddr, endpoint: SocketAddr) -> Result<(), NeighbourError> {
    if !is_unicast(endpoint.ip()) || endpoint.port() == 0 {
        Err(NeighbourError::BadEndpoint(endpoint))
    } else if endpoint == local {
        Err(NeighbourError::Own(endpoint))
    } else if endpoint.is_ipv4() != local.is_ipv4() {
        Err(NeighbourError::Family(endpoint))
    } else {
        Ok(())
    }
}

/// A neighbour's link-layer address: one or more endpoints of one link. JSON and TOML hold a single
/// endpoint as a plain value, and several as a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lladdr<T = SocketAddr> {
    /// The primary endpoint, by which the peer is known.
    pub first: T,
    /// The endpoints to try if the first does not answer, until the peer has named its own.
    pub others: Box<[T]>,
}

impl<T: Clone> Lladdr<T> {
    /// Returns `None` if there are no endpoints.
    pub fn new(all: &[T]) -> Option<Self> {
        all.split_first()
            .map(|(first, others)| Self { first: first.clone(), others: others.into() })
    }

    /// All the endpoints, in order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.first).chain(&self.others)
    }

    /// Converts each endpoint to another type.
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Lladdr<U> {
        Lladdr { first: convert(&self.first), others: self.others.iter().map(convert).collect() }
    }
}

impl<T> From<T> for Lladdr<T> {
    fn from(first: T) -> Self {
        Self { first, others: Box::default() }
    }
}

impl<T: Clone + Serialize> Serialize for Lladdr<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if self.others.is_empty() { self.first.serialize(to) } else { to.collect_seq(self.iter()) }
    }
}

impl<'de, T: Clone + Deserialize<'de>> Deserialize<'de> for Lladdr<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected an endpoint, or a list of them")]
        enum Form<T> {
            One(T),
            List(Vec<T>),
        }
        match Form::<T>::deserialize(from)? {
            Form::One(first) => Ok(first.into()),
            Form::List(all) => {
                Self::new(&all).ok_or_else(|| de::Error::invalid_length(0, &"an endpoint"))
            }
        }
    }
}
