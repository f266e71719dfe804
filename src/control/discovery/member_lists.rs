//! What a seed does: it sends the list of members to whoever asks for it.

use std::collections::VecDeque;
use std::time::Instant;

use super::once_a_second::OnceASecond;
use super::roster::Roster;
use super::sender::{Question, Sender};
use crate::control::context::Context;
use crate::control::peers::MAX_PEERS;
use crate::util::throttle::Throttle;
use crate::wire::{MAX_LISTED, Say};

/// A list that is being sent, a datagram at a time.
struct List {
    question: Question,
    asked: Instant,
    /// The index of its first member. It is random, so that if one list is cut short, the next has
    /// other members.
    start: usize,
    /// How many members it has been through.
    done: usize,
}

#[derive(Default)]
pub struct MemberLists {
    /// Who has had a list. A question may be a recording, and come again and again.
    served: OnceASecond,
    unfinished: VecDeque<List>,
    datagrams: Throttle<32768, 1>,
}

impl MemberLists {
    /// Sends the first datagram of a list, and leaves any others to [`Self::advance`].
    pub fn begin(
        &mut self,
        question: Question,
        roster: &Roster,
        sender: &Sender,
        cx: &mut Context,
        now: Instant,
    ) {
        if self.unfinished.len() >= MAX_PEERS || !self.served.allows(question.from, now) {
            return;
        }
        let start = cx.random.usize(..roster.member_endpoints().len().max(1));
        self.send_next(List { question, asked: now, start, done: 0 }, roster, sender, cx, now);
    }

    fn send_next(
        &mut self,
        mut list: List,
        roster: &Roster,
        sender: &Sender,
        cx: &mut Context,
        now: Instant,
    ) {
        // A member that comes or goes meanwhile may make the list miss one, which the next has.
        let all = roster.member_endpoints();
        let mut members = Vec::new();
        while list.done < all.len() && members.len() < MAX_LISTED {
            let member = all.get((list.start + list.done) % all.len());
            members.extend(member.filter(|&&member| member != list.question.from));
            list.done += 1;
        }
        if members.is_empty() || !self.datagrams.allows(now) {
            return;
        }
        sender.reply(&list.question, Say::Members(members), cx);
        if list.done < all.len() {
            self.unfinished.push_back(list);
        }
    }

    /// Sends a slice of what is left, to the askers in turn.
    pub fn advance(&mut self, roster: &Roster, sender: &Sender, cx: &mut Context, now: Instant) {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice)
            && let Some(list) = self.unfinished.pop_front()
        {
            self.send_next(list, roster, sender, cx, now);
        }
    }

    /// Drops the unfinished lists, whose askers may no longer have a right to them.
    pub fn cancel(&mut self) {
        self.unfinished = VecDeque::new();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.unfinished.front().map(|list| list.asked)
    }
}
