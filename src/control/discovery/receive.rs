//! Checks and handles received discovery datagrams.
//!
//! Only a reply to a recent request of this link adds to a table, so replaying a recorded datagram
//! achieves nothing. A goodbye is valid only for the daemon that sent it.

use std::net::{IpAddr, SocketAddr};

use super::Discovery;
use super::member_table::{Member, ReplySignature};
use super::send::{DiscoveryRequest, is_enabled};
use crate::control::admission::Signer;
use crate::control::context::Context;
use crate::control::neighbour::NeighbourTable;
use crate::control::peer::{Peer, PeerError, PeerTable};
use crate::wire::{Datagram, DatagramBody, MAX_LISTED, Refusal, RequestKind};

/// How often a member's addresses may have changed between its last reply and its goodbye. The
/// editions of its next daemon start at random, so they are almost certainly outside this range.
const UNHEARD_EDITIONS: u32 = 256;

/// A datagram as it has arrived. Nothing in it has been checked.
pub struct ReceivedDatagram<'a> {
    pub from: SocketAddr,
    /// The local endpoint that it arrived at.
    pub at: SocketAddr,
    pub bytes: &'a [u8],
}

/// What a datagram means for the table of peers.
pub enum PeerUpdate {
    /// The caller makes the sender a peer, and then calls [`Discovery::apply_reply`].
    Reply(Announcement),
    /// The member with this primary endpoint has been deleted.
    Goodbye(SocketAddr),
}

/// A member's reply that lists its addresses, and has passed every check.
pub struct Announcement {
    purpose: RequestKind,
    edition: u32,
    stamp: u64,
    addresses: Vec<IpAddr>,
}

impl Announcement {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().copied()
    }
}

/// Whether a multicast request, or a reply to one, comes from a separate network on this underlay.
///
/// Links on all port numbers share one multicast group. Links on different port numbers belong
/// together only if they were given the same network id, and 0 means that none was given.
fn is_from_another_tenant(
    datagram: &Datagram,
    received: &ReceivedDatagram,
    network_id: u32,
) -> bool {
    let shares_id = network_id != 0 && datagram.network_id == network_id;
    datagram.purpose == RequestKind::Group
        && received.from.port() != received.at.port()
        && !shares_id
}

impl Discovery {
    /// The member that has sent a reply, from whichever of its endpoints.
    pub fn author_of(&self, reply: &Announcement) -> Option<SocketAddr> {
        let lowest = *reply.addresses.iter().min()?;
        self.members.author(ReplySignature { edition: reply.edition, lowest: Some(lowest) })
    }

    /// Checks a datagram and responds to it. Returns what it means for the table of peers, if anything.
    pub fn receive(
        &mut self,
        received: &ReceivedDatagram,
        peers: &mut PeerTable,
        neighbours: &NeighbourTable,
        cx: &mut Context,
    ) -> Option<PeerUpdate> {
        let &ReceivedDatagram { from, at, bytes } = received;
        let datagram = Datagram::parse(bytes).ok()?;
        let Datagram { purpose, edition, nonce, .. } = datagram;
        let is_awaited = matches!(datagram.payload, DatagramBody::Ask(_) | DatagramBody::Bye)
            || cx.admission.nonces.is_fresh(nonce, cx.now);
        if !is_awaited || !is_enabled(cx) || cx.rails.has_endpoint(from) || !cx.rails.advertises(at)
        {
            return None;
        }
        if is_from_another_tenant(&datagram, received, cx.config.network_id) {
            return None;
        }
        let caller = peers.caller(from, neighbours);
        let peer = peers.id_at(from).and_then(|id| peers.get(id));
        let verdict = cx.admission.check_datagram(&cx.config, caller, peer, &datagram, bytes);
        match (&datagram.payload, verdict) {
            (&DatagramBody::No(refusal), _) => cx.record_error(peers.subject(from), refusal.into()),
            (DatagramBody::Bye, _) => {
                let is_authentic = matches!(verdict, Ok(Signer::Member(_)));
                let member = self.members.member(caller.known_as).filter(|_| is_authentic)?;
                let is_current = edition.wrapping_sub(member.signature.edition) < UNHEARD_EDITIONS;
                return is_current.then_some(PeerUpdate::Goodbye(caller.known_as));
            }
            (_, Err(refusal)) => self.refuse(received, &datagram, refusal, peers, cx),
            (&DatagramBody::Ask(target), Ok(signer)) => {
                let (Signer::Member(key) | Signer::Unverified(key)) = signer;
                let request = DiscoveryRequest { from, at, purpose, nonce, key };
                if !matches!(signer, Signer::Unverified(None)) {
                    self.answer_request(request, target, cx);
                } else if target.is_none_or(|target| self.answers_for(target)) {
                    // A stranger learns only that a link is here.
                    self.sender.reply(&request, DatagramBody::Have(Vec::new()), cx);
                }
                // The requester is asked in return if it is new, or if its addresses have changed.
                let member = self.members.member(caller.known_as);
                let has_changed = member.is_none_or(|it| it.signature.edition != edition);
                if has_changed && purpose != RequestKind::Return {
                    self.sender.ask(from, RequestKind::Return, None, cx);
                }
            }
            (DatagramBody::Have(_), Ok(Signer::Unverified(key))) => {
                // A reply that comes soon after an exchange of keys was probably sent before it.
                let kept_until = peer.and_then(|peer| peer.kept_until).filter(|_| key.is_some());
                if kept_until.is_none_or(|until| until <= cx.now) {
                    self.plan_introduction(from, cx.now);
                }
            }
            (_, Ok(Signer::Unverified(_))) => {}
            // This is the link's own reply, from a rail that has been removed since.
            (DatagramBody::Have(addresses), Ok(_))
                if edition == self.sender.edition()
                    && addresses.iter().all(|&it| self.answers_for(it)) => {}
            (DatagramBody::Have(addresses), Ok(_)) => {
                let addresses = addresses.clone();
                let reply = Announcement { purpose, edition, stamp: nonce.stamp, addresses };
                return Some(PeerUpdate::Reply(reply));
            }
            (DatagramBody::Derived(addresses), Ok(_)) => {
                let mut addresses = addresses.clone();
                addresses.retain(|&(address, _)| peer.is_none_or(|peer| peer.may_own(address)));
                self.derived.compare(from, &addresses);
            }
            (DatagramBody::Members(members), Ok(_)) => {
                for &member in members {
                    if !self.is_member(peers.caller(member, neighbours).known_as)
                        && !cx.rails.has_endpoint(member)
                        && cx.admission.may_join(member, neighbours.is_listed(member))
                        && self.asked_from_lists.allows(member, cx.now)
                    {
                        self.sender.ask(member, RequestKind::Direct, None, cx);
                    }
                }
            }
        }
        None
    }

    /// Records a refusal, and tells the sender the reason if its datagram was a unicast request.
    fn refuse(
        &self,
        received: &ReceivedDatagram,
        datagram: &Datagram,
        refusal: Refusal,
        peers: &mut PeerTable,
        cx: &mut Context,
    ) {
        let &ReceivedDatagram { from, at, .. } = received;
        let &Datagram { purpose, network_id, nonce, .. } = datagram;
        let is_to_group = purpose == RequestKind::Group;
        // Multicast from another network on the same underlay is normal, and is not an error.
        if refusal == Refusal::Unlisted && is_to_group && network_id != cx.config.network_id {
            return;
        }
        cx.record_refusal(peers.subject(from), refusal, network_id);
        if matches!(datagram.payload, DatagramBody::Ask(_)) && !is_to_group {
            let request = DiscoveryRequest { from, at, purpose, nonce, key: None };
            self.sender.reply(&request, DatagramBody::No(refusal), cx);
        }
    }

    /// Replies with the link's addresses, unless the request is for a `target` that the link does
    /// not answer for. A request to a seed also gets the list of members.
    fn answer_request(
        &mut self,
        request: DiscoveryRequest,
        target: Option<IpAddr>,
        cx: &mut Context,
    ) {
        if target.is_none_or(|target| self.answers_for(target)) {
            // The target goes first, because the list may not have room for every address.
            let all = self.routes.own.iter().chain(&*self.proxies).copied();
            let others = all.filter(|&address| Some(address) != target);
            let addresses = target.into_iter().chain(others).take(MAX_LISTED).collect();
            self.sender.reply(&request, DatagramBody::Have(addresses), cx);
            if let Some(statement) = self.derived.statement() {
                self.sender.reply(&request, statement, cx);
            }
        }
        if request.purpose == RequestKind::Seed {
            self.member_lists.begin(request, &self.members, &self.sender, cx);
        }
    }

    /// Makes a peer a member, and learns the addresses in its reply. Returns false if the reply is a
    /// replay, or if a reply to a later request has already arrived.
    pub fn apply_reply(
        &mut self,
        peer: &mut Peer,
        reply: &Announcement,
        neighbours: &mut NeighbourTable,
        cx: &mut Context,
    ) -> bool {
        let &Announcement { purpose, edition, stamp, ref addresses } = reply;
        let old = self.members.member(peer.endpoint);
        let heard_by_group = match purpose {
            RequestKind::Group => Some(cx.now),
            _ => old.and_then(|old| old.heard_by_group),
        };
        if let Some(old) = old.filter(|old| old.stamp >= stamp) {
            self.members.set_member(peer.endpoint, Member { heard_by_group, ..old });
            return false;
        }
        let signature = ReplySignature { edition, lowest: addresses.iter().min().copied() };
        let member = Member { signature, stamp, heard: cx.now, heard_by_group };
        self.members.set_member(peer.endpoint, member);

        let is_new = old.is_none_or(|old| old.signature.edition != edition);
        let is_complete = addresses.len() < MAX_LISTED;
        if is_new && is_complete {
            neighbours.purge(peer, addresses, cx);
        }
        for &address in addresses {
            self.apply_claim(peer, address, is_new, neighbours, cx);
        }
        true
    }

    /// Handles a member's claim to an address. A new claim takes the address from its current
    /// holder, which is asked whether it still has the address. A repeated claim to another
    /// member's address, or any claim to one of the link's own, is reported as a duplicate.
    fn apply_claim(
        &mut self,
        peer: &mut Peer,
        address: IpAddr,
        is_new: bool,
        neighbours: &mut NeighbourTable,
        cx: &mut Context,
    ) {
        if !peer.may_own(address) {
            return cx.record_error(peer.subject(), PeerError::Uncertified(address));
        }
        let holder = neighbours.learned_from(address).filter(|&holder| holder != peer.endpoint);
        let ourselves = self.routes.own.contains(&address).then_some(cx.config.local);
        if let Some(other) = ourselves.or(holder.filter(|_| !is_new)) {
            let error = PeerError::Duplicate(address, other);
            return cx.record_error(peer.subject(), error);
        }
        if let Some(holder) = holder {
            self.sender.ask(holder, RequestKind::Direct, Some(address), cx);
        }
        self.learn(address, peer, neighbours, cx);
    }
}
