//! The member table: which peers reply to discovery requests, and which of them multicast reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use crate::control::neighbour::FRESH;
use crate::control::scan::KeyRange;

/// Identifies the member that has sent a reply, from whichever of its endpoints. Editions start at
/// random, so two members are very unlikely to share both fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplySignature {
    pub edition: u32,
    /// The lowest address in the reply.
    pub lowest: Option<IpAddr>,
}

/// What is known from a member's replies.
#[derive(Clone, Copy)]
pub struct Member {
    pub signature: ReplySignature,
    /// The stamp of the last request that the member replied to. A reply to an older request is a
    /// replay.
    pub stamp: u64,
    /// When the member last replied.
    pub heard: Instant,
    /// When the member last replied to a multicast request.
    pub heard_by_group: Option<Instant>,
}

/// A key that sorts the peers which multicast is not known to reach before the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reach {
    heard_by_group: Option<Instant>,
    endpoint: SocketAddr,
}

impl Reach {
    pub fn endpoint(self) -> SocketAddr {
        self.endpoint
    }

    fn needs_unicast(self, now: Instant) -> bool {
        self.heard_by_group.is_none_or(|at| now - at >= FRESH)
    }
}

struct MemberEntry {
    member: Member,
    /// The member's index in `endpoints`.
    position: usize,
}

#[derive(Default)]
pub struct MemberTable {
    members: BTreeMap<SocketAddr, MemberEntry>,
    /// The members' endpoints, in no order.
    endpoints: Vec<SocketAddr>,
    by_signature: BTreeMap<ReplySignature, SocketAddr>,
    /// Every peer, whether or not it is a member.
    by_reach: BTreeSet<Reach>,
}

impl MemberTable {
    pub fn add_peer(&mut self, endpoint: SocketAddr) {
        self.by_reach.insert(self.reach(endpoint));
    }

    pub fn remove_peer(&mut self, endpoint: SocketAddr) {
        self.forget_member(endpoint);
        self.by_reach.remove(&self.reach(endpoint));
    }

    pub fn member(&self, endpoint: SocketAddr) -> Option<Member> {
        Some(self.members.get(&endpoint)?.member)
    }

    /// The member whose last reply had this signature.
    pub fn author(&self, signature: ReplySignature) -> Option<SocketAddr> {
        self.by_signature.get(&signature).copied()
    }

    fn forget_signature(&mut self, endpoint: SocketAddr) {
        if let Some(member) = self.member(endpoint) {
            self.by_signature.remove(&member.signature);
        }
    }

    pub fn member_endpoints(&self) -> &[SocketAddr] {
        &self.endpoints
    }

    /// Makes a peer a member, or updates what is known about it.
    pub fn set_member(&mut self, endpoint: SocketAddr, member: Member) {
        self.by_reach.remove(&self.reach(endpoint));
        self.forget_signature(endpoint);
        self.by_signature.insert(member.signature, endpoint);
        if let Some(entry) = self.members.get_mut(&endpoint) {
            entry.member = member;
        } else {
            self.members.insert(endpoint, MemberEntry { member, position: self.endpoints.len() });
            self.endpoints.push(endpoint);
        }
        self.by_reach.insert(self.reach(endpoint));
    }

    /// Ends a peer's membership. It remains a peer.
    pub fn forget_member(&mut self, endpoint: SocketAddr) {
        let reach = self.reach(endpoint);
        self.forget_signature(endpoint);
        let Some(MemberEntry { position, .. }) = self.members.remove(&endpoint) else { return };
        self.by_reach.remove(&reach);
        self.by_reach.insert(self.reach(endpoint));
        self.endpoints.swap_remove(position);
        if let Some(moved) = self.endpoints.get(position).and_then(|it| self.members.get_mut(it)) {
            moved.position = position;
        }
    }

    fn reach(&self, endpoint: SocketAddr) -> Reach {
        let heard_by_group = self.member(endpoint).and_then(|member| member.heard_by_group);
        Reach { heard_by_group, endpoint }
    }

    /// Whether a peer must be asked by unicast, because multicast is not known to reach it.
    pub fn needs_unicast(&self, endpoint: SocketAddr, now: Instant) -> bool {
        self.reach(endpoint).needs_unicast(now)
    }

    /// The first peer in a range that must be asked by unicast.
    pub fn first_needing_unicast(&self, range: KeyRange<Reach>, now: Instant) -> Option<Reach> {
        self.by_reach.range(range).next().copied().filter(|reach| reach.needs_unicast(now))
    }
}
