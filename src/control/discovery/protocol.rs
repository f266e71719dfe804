//! What to make of a discovery datagram. Only an answer to a recent question of ours adds to a
//! table, so one that was recorded is of no use. A goodbye holds only for the daemon that said it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::link_local::LinkLocalSources;
use super::member_lists::MemberLists;
use super::once_a_second::OnceASecond;
use super::resolver::Resolver;
use super::roll_call::RollCall;
use super::roster::{Member, Roster};
use super::sender::{Question, Sender, is_enabled};
use super::tenure::{Tenure, Tenures};
use crate::control::context::Context;
use crate::control::neighbours::Neighbours;
use crate::control::peer::Peer;
use crate::control::peer_error::PeerError;
use crate::control::peers::Peers;
use crate::packet::routing::Routes;
use crate::rail::PeerId;
use crate::util::deadlines::earliest;
use crate::wire::{Datagram, MAX_LISTED, Purpose, Refusal, Say};

/// How often a member's addresses may have changed between its last answer and its goodbye. The
/// editions of its next daemon are far from those, since they begin at random.
const UNHEARD_EDITIONS: u32 = 256;

/// What a datagram means for the table of peers.
pub enum News {
    /// For [`Discovery::take_answer`], once its sender has been made a peer.
    Answer(Answer),
    /// The member that is known by this endpoint has left.
    Goodbye(SocketAddr),
}

/// A member's answer that has passed every check.
pub struct Answer {
    purpose: Purpose,
    edition: u32,
    stamp: u64,
    addresses: Vec<IpAddr>,
}

impl Answer {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().copied()
    }
}

/// Whether a multicast request, or an answer to one, comes from a separate network on this underlay.
///
/// Links on all ports share one multicast group. Those on different ports belong together only if
/// they were given the same network id, and 0 means that none was given.
fn is_from_another_tenant(
    datagram: &Datagram,
    from: SocketAddr,
    at: SocketAddr,
    network_id: u32,
) -> bool {
    let shares_id = network_id != 0 && datagram.network_id == network_id;
    datagram.purpose == Purpose::Group && from.port() != at.port() && !shares_id
}

pub struct Discovery {
    /// They hold the link's own addresses.
    routes: Arc<Routes>,
    /// The others that it answers for.
    proxies: Arc<BTreeSet<IpAddr>>,
    sender: Sender,
    roster: Roster,
    roll_call: RollCall,
    resolver: Resolver,
    member_lists: MemberLists,
    link_local: LinkLocalSources,
    tenure: Tenure,
    /// Who has been asked because it connected, which it does once for each of its queues.
    asked_on_connecting: OnceASecond,
    /// Who has been asked because a list named it, as that of every seed does.
    asked_from_lists: OnceASecond,
    /// The members that it had when it was last up. A device that is being deleted goes down first.
    last_members: Vec<SocketAddr>,
}

impl Discovery {
    pub fn new(edition: u32) -> Self {
        Self {
            routes: Arc::default(),
            proxies: Arc::default(),
            sender: Sender::new(edition),
            roster: Roster::default(),
            roll_call: RollCall::default(),
            resolver: Resolver::default(),
            member_lists: MemberLists::default(),
            link_local: LinkLocalSources::default(),
            tenure: Tenure::default(),
            asked_on_connecting: OnceASecond::default(),
            asked_from_lists: OnceASecond::default(),
            last_members: Vec::new(),
        }
    }

    pub fn routes(&self) -> &Arc<Routes> {
        &self.routes
    }

    /// Takes the kernel's routes, and has the link's own addresses announced if they have changed.
    pub fn set_routes(&mut self, routes: Arc<Routes>, cx: &Context, now: Instant) {
        let old = std::mem::replace(&mut self.routes, routes);
        if old.own != self.routes.own {
            self.sender.next_edition();
            self.restart(cx, now);
        }
    }

    /// The same for the addresses that it answers for besides.
    pub fn set_proxies(&mut self, proxies: Arc<BTreeSet<IpAddr>>, cx: &Context, now: Instant) {
        self.proxies = proxies;
        self.sender.next_edition();
        self.restart(cx, now);
    }

    /// Takes the addresses that the link has derived, and has them announced if they have changed.
    pub fn set_tenures(&mut self, tenures: &Tenures, cx: &Context, now: Instant) {
        if self.tenure.set(tenures) {
            self.sender.next_edition();
            self.restart(cx, now);
        }
    }

    pub fn next_lost_address(&mut self) -> Option<(IpAddr, SocketAddr)> {
        self.tenure.next_lost()
    }

    fn answers_for(&self, address: IpAddr) -> bool {
        self.routes.own.contains(&address) || self.proxies.contains(&address)
    }

    /// Starts the roll calls afresh after a change to the link, or stops them.
    pub fn restart(&mut self, cx: &Context, now: Instant) {
        self.member_lists.cancel();
        self.asked_on_connecting = OnceASecond::default();
        self.asked_from_lists = OnceASecond::default();
        if is_enabled(cx) {
            self.roll_call.restart(now);
        } else {
            self.roll_call.stop();
        }
    }

    /// The link goes down, and is about to forget its members.
    pub fn remember_members(&mut self) {
        self.last_members = self.roster.member_endpoints().into();
    }

    /// Tells those members that the link is being deleted.
    pub fn say_goodbye(&self, cx: &mut Context, now: Instant) {
        for &member in &self.last_members {
            self.sender.say_bye(member, cx, now);
        }
    }

    pub fn add_peer(&mut self, endpoint: SocketAddr) {
        self.roster.add_peer(endpoint);
    }

    pub fn remove_peer(&mut self, peer: &Peer) {
        self.roster.remove_peer(peer.endpoint);
        self.link_local.remove_peer(peer.id());
    }

    pub fn is_member(&self, endpoint: SocketAddr) -> bool {
        self.roster.member(endpoint).is_some()
    }

    /// The edition and the lowest address of a member's last answer.
    pub fn last_answer(&self, endpoint: SocketAddr) -> Option<(u32, Option<IpAddr>)> {
        self.roster.member(endpoint).map(|member| (member.edition, member.lowest))
    }

    /// Makes a peer a member, on the strength of its last answer to the previous daemon.
    pub fn restore_member(
        &mut self,
        endpoint: SocketAddr,
        (edition, lowest): (u32, Option<IpAddr>),
        heard: Instant,
    ) {
        let member = Member { edition, lowest, stamp: 0, heard, heard_by_group: None };
        self.roster.set_member(endpoint, member);
    }

    pub fn forget_member(&mut self, endpoint: SocketAddr) {
        self.roster.forget_member(endpoint);
    }

    /// A peer has connected to us. If it is no member, we have probably been restarted, and it can
    /// name the others.
    pub fn peer_connected(&mut self, endpoint: SocketAddr, cx: &mut Context, now: Instant) {
        if is_enabled(cx)
            && !self.is_member(endpoint)
            && self.asked_on_connecting.allows(endpoint, now)
        {
            self.sender.ask(endpoint, Purpose::Seed, None, cx, now);
        }
    }

    /// The member that has given an answer, whichever of its endpoints that has come from.
    pub fn author_of(&self, answer: &Answer) -> Option<SocketAddr> {
        self.roster.author(answer.edition, *answer.addresses.iter().min()?)
    }

    /// Takes any bytes from anyone, to our endpoint `at`.
    pub fn receive(
        &mut self,
        [from, at]: [SocketAddr; 2],
        bytes: &[u8],
        peers: &mut Peers,
        neighbours: &Neighbours,
        cx: &mut Context,
        now: Instant,
    ) -> Option<News> {
        let datagram = Datagram::parse(bytes).ok()?;
        let Datagram { purpose, edition, nonce, .. } = datagram;
        let is_awaited =
            matches!(datagram.say, Say::Ask(_) | Say::Bye) || cx.admission.is_fresh(nonce, now);
        if !is_awaited || !is_enabled(cx) || cx.rails.has_endpoint(from) || !cx.rails.names(at) {
            return None;
        }
        if is_from_another_tenant(&datagram, from, at, cx.config.network_id) {
            return None;
        }
        let caller = peers.caller(from, neighbours);
        let verdict = cx.admission.check_datagram(&cx.config, caller, &datagram, bytes);
        match (&datagram.say, verdict) {
            (&Say::No(refusal), _) => {
                cx.errors.record(peers.subject(from), refusal.into(), &mut cx.outbox, now);
            }
            (Say::Bye, _) => {
                let member = self.roster.member(caller.known_as).filter(|_| verdict.is_ok())?;
                let is_current = edition.wrapping_sub(member.edition) < UNHEARD_EDITIONS;
                return is_current.then_some(News::Goodbye(caller.known_as));
            }
            (_, Err(refusal)) => self.refuse([from, at], &datagram, refusal, peers, cx, now),
            (&Say::Ask(target), Ok(key)) => {
                let question = Question { from, at, purpose, nonce, key };
                self.answer(question, (caller.known_as, edition), target, cx, now);
            }
            // It is our own, from a rail that has been removed since.
            (Say::Have(addresses), Ok(_))
                if edition == self.sender.edition()
                    && addresses.iter().all(|&it| self.answers_for(it)) => {}
            (Say::Have(addresses), Ok(_)) => {
                let addresses = addresses.clone();
                return Some(News::Answer(Answer {
                    purpose,
                    edition,
                    stamp: nonce.stamp,
                    addresses,
                }));
            }
            (Say::Derived(addresses), Ok(_)) => self.tenure.compare(from, addresses),
            (Say::Members(members), Ok(_)) => {
                for &member in members {
                    if !self.is_member(peers.caller(member, neighbours).known_as)
                        && !cx.rails.has_endpoint(member)
                        && cx.admission.may_join(member, neighbours.is_listed(member))
                        && self.asked_from_lists.allows(member, now)
                    {
                        self.sender.ask(member, Purpose::Direct, None, cx, now);
                    }
                }
            }
        }
        None
    }

    fn refuse(
        &self,
        [from, at]: [SocketAddr; 2],
        datagram: &Datagram,
        refusal: Refusal,
        peers: &mut Peers,
        cx: &mut Context,
        now: Instant,
    ) {
        let &Datagram { purpose, network_id, nonce, .. } = datagram;
        let is_to_group = purpose == Purpose::Group;
        // Another network on the same underlay is none of our business.
        if refusal == Refusal::Unlisted && is_to_group && network_id != cx.config.network_id {
            return;
        }
        cx.errors.record_refusal(peers.subject(from), refusal, network_id, &mut cx.outbox, now);
        if matches!(datagram.say, Say::Ask(_)) && !is_to_group {
            self.sender.reply(
                &Question { from, at, purpose, nonce, key: None },
                Say::No(refusal),
                cx,
            );
        }
    }

    fn answer(
        &mut self,
        question: Question,
        (asker, askers_edition): (SocketAddr, u32),
        target: Option<IpAddr>,
        cx: &mut Context,
        now: Instant,
    ) {
        if target.is_none_or(|target| self.answers_for(target)) {
            let others = self
                .routes
                .own
                .iter()
                .chain(&*self.proxies)
                .copied()
                .filter(|&address| Some(address) != target);
            let addresses = target.into_iter().chain(others).take(MAX_LISTED).collect();
            self.sender.reply(&question, Say::Have(addresses), cx);
            if let Some(statement) = self.tenure.statement() {
                self.sender.reply(&question, statement, cx);
            }
        }
        if question.purpose == Purpose::Seed {
            self.member_lists.begin(question, &self.roster, &self.sender, cx, now);
        }
        let known = self.roster.member(asker);
        let is_news = known.is_none_or(|member| member.edition != askers_edition);
        if is_news && question.purpose != Purpose::Return {
            self.sender.ask(question.from, Purpose::Return, None, cx, now);
        }
    }

    /// Makes a peer a member, and learns the addresses that it says it has. False if the answer is
    /// a replay, or has been overtaken.
    pub fn take_answer(
        &mut self,
        peer: &mut Peer,
        answer: &Answer,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) -> bool {
        let &Answer { purpose, edition, stamp, ref addresses } = answer;
        let old = self.roster.member(peer.endpoint);
        let heard_by_group = match purpose {
            Purpose::Group => Some(now),
            _ => old.and_then(|old| old.heard_by_group),
        };
        if let Some(old) = old.filter(|old| old.stamp >= stamp) {
            self.roster.set_member(peer.endpoint, Member { heard_by_group, ..old });
            return false;
        }
        self.roster.set_member(
            peer.endpoint,
            Member {
                edition,
                lowest: addresses.iter().min().copied(),
                stamp,
                heard: now,
                heard_by_group,
            },
        );

        let is_news = old.is_none_or(|old| old.edition != edition);
        let is_complete = addresses.len() < MAX_LISTED;
        if is_news && is_complete {
            neighbours.purge(peer, addresses, &mut cx.outbox, now);
        }
        for &address in addresses {
            self.take_claim(peer, address, is_news, neighbours, cx, now);
        }
        true
    }

    /// A new claim takes an address from its holder, who is asked whether it has let go. An old
    /// one shows a duplicate.
    fn take_claim(
        &mut self,
        peer: &mut Peer,
        address: IpAddr,
        is_new: bool,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) {
        let holder = neighbours.learnt_from(address).filter(|&holder| holder != peer.endpoint);
        let ourselves = self.routes.own.contains(&address).then_some(cx.config.local);
        if let Some(other) = ourselves.or(holder.filter(|_| !is_new)) {
            let error = PeerError::Duplicate(address, other);
            return cx.errors.record(peer.subject(), error, &mut cx.outbox, now);
        }
        if let Some(holder) = holder {
            self.sender.ask(holder, Purpose::Direct, Some(address), cx, now);
        }
        self.learn(address, peer, neighbours, cx, now);
    }

    fn learn(
        &mut self,
        address: IpAddr,
        peer: &Peer,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) {
        if neighbours.learn(address, peer, cx, now) {
            self.resolver.stop(address);
        }
    }

    /// A packet from a peer had this link-local source. A member's answers count instead.
    pub fn heard_link_local(
        &mut self,
        peer: &Peer,
        address: IpAddr,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) {
        if self.is_member(peer.endpoint) {
            return;
        }
        if let Some(oldest) = self.link_local.record(peer.id(), address)
            && neighbours.learnt_from(oldest) == Some(peer.endpoint)
        {
            neighbours.delete(oldest, &mut cx.outbox, now);
        }
        self.learn(address, peer, neighbours, cx, now);
    }

    /// Finds out who has an address that packets wait for.
    pub fn resolve(
        &mut self,
        address: IpAddr,
        peers: &Peers,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) {
        if neighbours.contains(address) || !self.resolver.start(address, cx, now) {
            return;
        }
        let users = self.link_local.users(address);
        let owner =
            users.filter_map(|id| peers.get(id)).find(|peer| !self.is_member(peer.endpoint));
        if let Some(owner) = owner {
            self.learn(address, owner, neighbours, cx, now);
        }
    }

    /// An address has been given a permanent entry.
    pub fn stop_resolving(&mut self, address: IpAddr) {
        self.resolver.stop(address);
    }

    pub fn unresolved(&self) -> impl Iterator<Item = IpAddr> {
        self.resolver.addresses()
    }

    /// Does a slice of the questions for addresses.
    pub fn advance_resolver(&mut self, cx: &mut Context, now: Instant) {
        self.resolver.advance(&mut self.roll_call, &self.roster, &self.sender, cx, now);
    }

    /// Does a slice of the lists of members, and of each part of the roll call but that of the peers.
    pub fn advance_roll_call(
        &mut self,
        neighbours: &mut Neighbours,
        cx: &mut Context,
        now: Instant,
    ) {
        self.member_lists.advance(&self.roster, &self.sender, cx, now);
        self.roll_call.begin_if_due(&self.sender, cx, now);
        self.roll_call.ask_seeds(&self.sender, cx, now);
        self.roll_call.check_addresses(neighbours, &self.roster, &self.sender, cx, now);
    }

    /// The next peer of the roll call. The caller removes it, or else has it called.
    pub fn next_in_roll_call(&mut self, peers: &Peers, now: Instant) -> Option<PeerId> {
        self.roll_call.next_peer(peers, &mut self.roster, now)
    }

    /// Puts the roll call's question to one peer, unless it has had it by multicast.
    pub fn call_peer(&self, peer: &Peer, cx: &mut Context, now: Instant) {
        if self.roster.needs_unicast(peer.endpoint, now) {
            for endpoint in
                [peer.endpoint].into_iter().chain(peer.paths().other_endpoints(peer.endpoint))
            {
                self.sender.ask(endpoint, Purpose::Direct, None, cx, now);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([
            self.roll_call.deadline(),
            self.resolver.deadline(),
            self.member_lists.deadline(),
        ])
    }
}
