//! What to make of a discovery datagram. Only an answer to a recent question of ours changes a
//! table, so one that was recorded is of no use.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::PeerError;
use super::discovery::{Discovery, Member};
use super::{Link, MAX_PEERS};
use crate::datapath::PeerId;
use crate::wire::{Datagram, Key, MAX_LISTED, Purpose, Refusal, Say};

impl Link {
    /// The next datagram to send, and its endpoint, or `None` for the group.
    pub fn outgoing(&mut self) -> Option<(Option<SocketAddr>, Vec<u8>)> {
        super::link::next(&mut self.outbox)
    }

    /// Takes any bytes from anyone.
    pub fn datagram(&mut self, from: SocketAddr, bytes: &[u8], now: Instant) {
        let Ok(datagram) = Datagram::parse(bytes) else { return };
        let is_question = matches!(datagram.say, Say::Ask(_));
        let is_awaited = is_question || self.nonces.is_fresh(datagram.nonce, now);
        if !is_awaited || !self.discovers() || from == self.config.local {
            return;
        }
        match (&datagram.say, self.judge_datagram(from, bytes, &datagram)) {
            (&Say::No(why), _) => self.blame(from, why.into(), now),
            (&Say::Ask(target), Ok(key)) => self.answer(from, &datagram, target, key, now),
            (Say::Have(addresses), Ok(_)) => self.believe(from, &datagram, addresses, now),
            (Say::Members(members), Ok(_)) => {
                for &member in members {
                    if self.member_at(member).is_none() && self.may_join(member) {
                        self.ask(Some(member), Purpose::Direct, None, now);
                    }
                }
            }
            // Another network on the same underlay is none of our business.
            (_, Err(Refusal::Unlisted))
                if datagram.network_id != self.config.network_id
                    && datagram.purpose == Purpose::Group => {}
            (_, Err(why)) => {
                self.note_refusal(from, why, datagram.network_id, now);
                if is_question && datagram.purpose != Purpose::Group {
                    self.reply(from, &datagram, Say::No(why), None);
                }
            }
        }
    }

    fn judge_datagram(
        &self,
        from: SocketAddr,
        bytes: &[u8],
        datagram: &Datagram,
    ) -> Result<Option<Key>, Refusal> {
        if !self.may_join(from) {
            return Err(Refusal::Unlisted);
        }
        if datagram.network_id != self.config.network_id {
            return Err(Refusal::NetworkId(self.config.network_id));
        }
        let keys = &self.membership.keys;
        let mut candidates = keys.iter().copied().map(Some).chain(keys.is_empty().then_some(None));
        candidates.find(|key| Datagram::is_signed(bytes, from, key.as_ref())).ok_or(Refusal::Key)
    }

    pub(super) fn member_at(&self, endpoint: SocketAddr) -> Option<Member> {
        self.peers.get(self.endpoints.get(&endpoint)?)?.member
    }

    fn reply(&mut self, to: SocketAddr, question: &Datagram, say: Say, key: Option<Key>) {
        let (network_id, edition) = (self.config.network_id, self.discovery.edition);
        let reply = Datagram { network_id, edition, say, ..*question };
        self.outbox.push_back((Some(to), reply.emit(self.config.local, key.as_ref())));
    }

    fn answer(
        &mut self,
        from: SocketAddr,
        question: &Datagram,
        target: Option<IpAddr>,
        key: Option<Key>,
        now: Instant,
    ) {
        let own = &self.routes.own;
        if target.is_none_or(|target| own.contains(&target)) {
            let others = own.iter().copied().filter(|&address| Some(address) != target);
            let addresses = target.into_iter().chain(others).take(MAX_LISTED).collect();
            self.reply(from, question, Say::Have(addresses), key);
        }
        if question.purpose == Purpose::Seed {
            self.list_members(from, question, key, now);
        }
        let is_news = self.member_at(from).is_none_or(|member| member.edition != question.edition);
        if is_news && question.purpose != Purpose::Return {
            self.ask(Some(from), Purpose::Return, None, now);
        }
    }

    /// A question may be a recording, so each asker gets one list a second.
    fn list_members(
        &mut self,
        to: SocketAddr,
        question: &Datagram,
        key: Option<Key>,
        now: Instant,
    ) {
        let Discovery { served, served_until, .. } = &mut self.discovery;
        if served_until.is_none_or(|end| end <= now) {
            (*served, *served_until) = (BTreeSet::new(), Some(now + Duration::from_secs(1)));
        }
        if served.len() >= MAX_PEERS || !served.insert(to) {
            return;
        }
        let members = self.peers().filter(|peer| peer.member.is_some() && peer.endpoint != to);
        let mut members: Vec<_> = members.map(|peer| peer.endpoint).collect();
        // If the list is cut short, the next one has others.
        self.random.shuffle(&mut members);
        for some in members.chunks(MAX_LISTED) {
            if self.discovery.lists.allows(now) {
                self.reply(to, question, Say::Members(some.into()), key);
            }
        }
    }

    /// Takes a member's word for its addresses.
    fn believe(&mut self, from: SocketAddr, answer: &Datagram, addresses: &[IpAddr], now: Instant) {
        let Ok(id) = self.peer_at(from) else { return };
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let (old, stamp, edition) = (peer.member, answer.nonce.stamp, answer.edition);
        let by_group = (answer.purpose == Purpose::Group).then_some(now);
        let heard_by_group = by_group.or(old.and_then(|old| old.heard_by_group));
        if let Some(old) = old.filter(|old| old.stamp >= stamp) {
            // Answers may overtake each other.
            peer.member = Some(Member { heard_by_group, ..old });
            return;
        }
        peer.member = Some(Member { edition, stamp, heard: now, heard_by_group });

        let is_news = old.is_none_or(|old| old.edition != edition);
        if is_news && addresses.len() < MAX_LISTED {
            let gone: Vec<_> =
                peer.learnt.iter().copied().filter(|it| !addresses.contains(it)).collect();
            gone.into_iter().for_each(|address| _ = self.point(address, None, now));
        }
        addresses.iter().for_each(|&address| self.claim((id, from), address, is_news, now));
    }

    /// A new claim takes an address from its holder, who is asked whether it has let go. An old
    /// one shows a duplicate.
    fn claim(
        &mut self,
        (id, from): (PeerId, SocketAddr),
        address: IpAddr,
        is_news: bool,
        now: Instant,
    ) {
        let entry =
            self.neighbours.get(&address).filter(|it| it.peer != id && it.confirmed.is_some());
        let holder = entry.and_then(|entry| self.peers.get(&entry.peer)).map(|peer| peer.endpoint);
        let own = self.routes.own.contains(&address).then_some(self.config.local);
        if let Some(other) = own.or(holder.filter(|_| !is_news)) {
            self.refusals.duplicate += 1;
            return self.blame(from, PeerError::Duplicate(address, other), now);
        }
        if holder.is_some() {
            self.ask(holder, Purpose::Direct, Some(address), now);
        }
        self.learn(address, id, now);
    }
}
