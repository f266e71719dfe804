//! Finds the peer that a user means by an endpoint, an address inside the link, or the name in a
//! certificate.

use std::net::SocketAddr;

use crate::api::{PeerStatus, Request};
use crate::cli::target::Target;
use crate::config::{Endpoint, store};
use crate::netdev::Namespace;
use crate::util::error::Failure;

/// The peer that `word` selects without a name lookup. `port` is the link's own port number.
///
/// An endpoint goes first, and an address in use goes before one that a certificate only permits,
/// because two certificates may name one floating address.
fn find<'a>(peers: &'a [PeerStatus], word: &str, port: u16) -> Option<&'a PeerStatus> {
    let endpoint = word.parse::<Endpoint>().ok().and_then(|it| it.socket(port));
    let address = word.parse().ok();
    let has_endpoint = |peer: &&PeerStatus| endpoint.is_some_and(|it| peer.has_endpoint(it));
    let uses_address = |peer: &&PeerStatus| address.is_some_and(|it| peer.addresses.contains(&it));
    let is_certified = |peer: &&PeerStatus| {
        peer.certificate.as_ref().is_some_and(|certificate| {
            certificate.name.eq_ignore_ascii_case(word)
                || address.is_some_and(|it| certificate.addresses.contains(&it))
        })
    };
    let first = |test: &dyn Fn(&&PeerStatus) -> bool| peers.iter().find(|peer| test(peer));
    first(&has_endpoint).or_else(|| first(&uses_address)).or_else(|| first(&is_certified))
}

/// The peer that `word` selects. If it selects none as it stands, it is looked up in `namespace` as
/// a host name.
pub(super) fn select<'a>(
    target: &Target,
    peers: &'a [PeerStatus],
    word: &str,
    namespace: &Namespace,
) -> Result<Option<&'a PeerStatus>, Failure> {
    let own = store::load(target.files())?.settings.endpoint();
    Ok(find(peers, word, own.port()).or_else(|| {
        let candidates = look_up(&word.parse().ok()?, own, namespace).ok()?;
        peers.iter().find(|peer| candidates.iter().any(|&it| peer.has_endpoint(it)))
    }))
}

/// The endpoint to ping or reset. An endpoint that was given stays as it is, so that each of a peer's
/// endpoints can be tested. If a host name has several addresses, that of a known peer is preferred.
pub(in crate::cli) fn resolve(
    target: &Target,
    given: Endpoint,
    namespace: &Namespace,
) -> Result<Endpoint, Failure> {
    let own = store::load(target.files())?.settings.endpoint();
    let peers: Vec<PeerStatus> = target.ask_or_fail(&Request::ShowPeers)?;
    if let Some(peer) = find(&peers, &given.to_string(), own.port())
        && !given.socket(own.port()).is_some_and(|it| peer.has_endpoint(it))
    {
        return Ok(peer.working_endpoint().unwrap_or(peer.endpoint).into());
    }
    let is_unknown = |candidate: &SocketAddr| !peers.iter().any(|it| it.has_endpoint(*candidate));
    let candidates = look_up(&given, own, namespace)?;
    Ok(candidates.into_iter().min_by_key(is_unknown).map_or(given, Endpoint::from))
}

/// The endpoint to delete: the value of the `peer` setting that leads to the selected peer, or else
/// that peer's own endpoint.
pub(in crate::cli) fn to_delete(target: &Target, given: Endpoint) -> Result<Endpoint, Failure> {
    let saved = store::load(target.files())?;
    let (listed, port) = (&saved.settings.peer, saved.settings.port);
    if listed.iter().any(|it| it.clone().or_port(port) == given.clone().or_port(port)) {
        return Ok(given);
    }
    let peers: Vec<PeerStatus> = target.ask_or_fail(&Request::ShowPeers)?;
    let Some(peer) = find(&peers, &given.to_string(), port) else { return Ok(given) };
    let leads_to_peer = |entry: &&Endpoint| {
        let found = entry.name().and_then(|name| saved.found.get(&name.to_string()));
        let mut addresses = entry.address().into_iter().chain(found.into_iter().flatten().copied());
        addresses.any(|address| peer.has_endpoint(SocketAddr::new(address, entry.port_or(port))))
    };
    Ok(listed.iter().find(leads_to_peer).cloned().unwrap_or(peer.endpoint.into()))
}

/// The endpoints that a host name resolves to in `namespace`, for a link at `own`. There are none if
/// `endpoint` has an address instead of a name.
fn look_up(
    endpoint: &Endpoint,
    own: SocketAddr,
    namespace: &Namespace,
) -> Result<Vec<SocketAddr>, Failure> {
    let Some(name) = endpoint.name() else { return Ok(Vec::new()) };
    let addresses = namespace
        .within(|| Ok(name.look_up(own.ip())))
        .map_err(Failure::namespace("."))?
        .map_err(|why| Failure::mistake(format!("cannot look up {name}: {why}")))?;
    let port = endpoint.port_or(own.port());
    Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A peer as an older daemon reports it, with the keys of `more` added.
    fn peer(endpoint: &str, more: &Value) -> PeerStatus {
        let mut status = json!({
            "endpoint": endpoint, "listed": false, "paths": [], "state": "CONNECTED", "fill": [0, 0],
            "counters": {}, "outbound": [], "inbound": [],
        });
        status.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn a_word_selects_by_endpoint_then_by_address_in_use_then_by_certificate() {
        let certificate =
            json!({"name": "web one", "addresses": ["10.9.0.1", "10.9.0.100"], "expires": 0});
        let peers = [
            peer("192.0.2.1:4755", &json!({"certificate": certificate})),
            peer("192.0.2.2:4755", &json!({"addresses": ["10.9.0.100", "192.0.2.3"]})),
            peer("192.0.2.3:4755", &json!({})),
        ];
        for (word, expected) in [
            ("Web One", Some(0)),
            ("10.9.0.1", Some(0)),
            ("10.9.0.100", Some(1)),
            ("192.0.2.2:4755", Some(1)),
            ("192.0.2.3", Some(2)),
            ("192.0.2.2:4756", None),
            ("web", None),
        ] {
            let found = find(&peers, word, 4755).map(|it| it.endpoint);
            assert_eq!(found, expected.map(|index: usize| peers[index].endpoint), "{word}");
        }
    }
}
