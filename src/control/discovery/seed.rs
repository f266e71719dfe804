//! The role of a seed: sending the list of members to each link that asks for it.

use std::collections::VecDeque;
use std::time::Instant;

use super::EndpointRateLimit;
use super::member_table::MemberTable;
use super::send::{DatagramSender, DiscoveryRequest};
use crate::control::context::Context;
use crate::control::peer::MAX_PEERS;
use crate::util::timers::Throttle;
use crate::wire::{DatagramBody, MAX_LISTED};

/// A list of members that is being sent, one datagram at a time.
struct PendingList {
    request: DiscoveryRequest,
    asked: Instant,
    /// The index of the first member in the list. It is random, so that if one list is cut short,
    /// the next has different members.
    start: usize,
    /// The number of members that have been visited.
    done: usize,
}

#[derive(Default)]
pub struct MemberLists {
    /// Limits how often one endpoint gets a list, since a recorded request can be replayed.
    served: EndpointRateLimit,
    unfinished: VecDeque<PendingList>,
    datagrams: Throttle<32768, 1>,
}

impl MemberLists {
    /// Sends the first datagram of a list, and leaves any others to [`Self::advance`].
    pub fn begin(
        &mut self,
        request: DiscoveryRequest,
        members: &MemberTable,
        sender: &DatagramSender,
        cx: &mut Context,
    ) {
        if self.unfinished.len() >= MAX_PEERS || !self.served.allows(request.from, cx.now) {
            return;
        }
        let start = cx.random.usize(..members.member_endpoints().len().max(1));
        self.send_next(PendingList { request, asked: cx.now, start, done: 0 }, members, sender, cx);
    }

    fn send_next(
        &mut self,
        mut list: PendingList,
        members: &MemberTable,
        sender: &DatagramSender,
        cx: &mut Context,
    ) {
        // If a member joins or leaves in the meantime, this list may miss a member. The next list
        // has it.
        let all = members.member_endpoints();
        let mut listed = Vec::new();
        while list.done < all.len() && listed.len() < MAX_LISTED {
            let member = all.get((list.start + list.done) % all.len());
            listed.extend(member.filter(|&&member| member != list.request.from));
            list.done += 1;
        }
        if listed.is_empty() || !self.datagrams.allows(cx.now) {
            return;
        }
        sender.reply(&list.request, DatagramBody::Members(listed), cx);
        if list.done < all.len() {
            self.unfinished.push_back(list);
        }
    }

    /// Sends one slice of the unfinished lists, serving the requesters in turn.
    pub fn advance(&mut self, members: &MemberTable, sender: &DatagramSender, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice)
            && let Some(list) = self.unfinished.pop_front()
        {
            self.send_next(list, members, sender, cx);
        }
    }

    /// Drops the unfinished lists, because their requesters may have lost the right to them.
    pub fn cancel(&mut self) {
        self.unfinished = VecDeque::new();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.unfinished.front().map(|list| list.asked)
    }
}
