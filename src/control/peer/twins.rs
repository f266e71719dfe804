//! Twins: a link that was met at two endpoints is two peers, until its greeting shows that.

use std::cmp::Reverse;

use super::Peer;
use super::table::PeerTable;
use crate::control::neighbour::NeighbourTable;
use crate::rail::PeerId;

/// Two peers that are one link.
pub struct Merge {
    pub kept: PeerId,
    /// The caller must remove it.
    pub gone: PeerId,
}

/// Finds a twin of a peer that has just greeted. One that is listed is kept, or else one that may have
/// carried packets, or else the older. Two that are listed both stay.
pub fn next_merge(peers: &mut PeerTable, neighbours: &NeighbourTable, id: PeerId) -> Option<Merge> {
    let peer = peers.get(id)?;
    let (node, ends) = (peer.node()?, peer.paths().ends().to_vec());
    let is_listed = neighbours.is_listed(peer.endpoint);
    let claim = (is_listed, peers.is_confirmed(id), Reverse(id));
    for end in &ends {
        let Some(other) = peers.id_at(end.endpoint).filter(|&other| other != id) else { continue };
        let is_confirmed = peers.is_confirmed(other);
        let twin = peers.get_mut(other)?;
        let other_is_listed = neighbours.is_listed(twin.endpoint);
        // A peer with another node has restarted if it is known by this endpoint. Otherwise it is
        // another link, which has once named it.
        let has_moved = twin.endpoint != end.endpoint && twin.node().is_some_and(|its| its != node);
        // Nobody's word can give it the addresses of a permanent neighbour.
        let is_unproved = other_is_listed && !is_listed && twin.node() != Some(node);
        if has_moved || is_unproved {
            continue;
        }
        if is_listed && other_is_listed {
            if other > id {
                twin.set_twin(end.place);
            }
        } else if claim > (other_is_listed, is_confirmed, Reverse(other)) {
            return Some(Merge { kept: id, gone: other });
        } else {
            twin.paths_mut().set_greeting(node, ends);
            return Some(Merge { kept: other, gone: id });
        }
    }
    None
}

/// The listed peers that an unlisted one says it is, and that no ring has shown to be other links. Only
/// a greeting at their own endpoints can settle it.
pub fn unproved(peers: &PeerTable, neighbours: &NeighbourTable, id: PeerId) -> Vec<PeerId> {
    let is_listed = |peer: &&Peer| neighbours.is_listed(peer.endpoint);
    let Some(peer) = peers.get(id).filter(|peer| !is_listed(peer)) else { return Vec::new() };
    let ends = peer.paths().ends().iter().filter(|end| end.is_up);
    let twins = ends.filter_map(|end| peers.get(peers.known_as(end.endpoint)?));
    twins.filter(is_listed).filter(|twin| !twin.has_working_path()).map(Peer::id).collect()
}
