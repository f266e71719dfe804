//! The sender's side of a connection: its greeting, its credits, its probes and its
//! trailers.
//!
//! Neither end ever sends what the other has no buffer for, since iWARP would end the connection.
//! The receiver may reply once for each trailer that says "listening". Every reply that leaves the
//! connection open brings a credit, so the sender can always say that again.

use super::cipher::Ciphers;
use super::greeting::{Greeted, Introduction};
use super::message::{MESSAGE_HEADER, RECORDS_FOLLOW, Trailer};
use super::noise::Initiator;
use super::record::{Goodbye, Record};
use crate::pool::Buffer;

/// How many credits a sender keeps while it is idle.
pub const IDLE_CREDITS: u16 = 2;

/// What a sender knows about one connection.
pub struct Sending {
    /// Until the receiver has greeted.
    introduction: Option<Box<Introduction>>,
    offer: Option<Initiator>,
    /// From then on, if the connection is encrypted. Until then there is no credit for a frame.
    ciphers: Option<Box<Ciphers>>,
    /// How many more messages it may send. `None` if the receiver needs no credits.
    credits: Option<u16>,
    /// The flags of the next trailer.
    is_listening: bool,
    has_waited: bool,
    /// How many credits it has had a use for since [`Self::take_unused_credits`].
    used: u16,
    /// The number of its last probe, and that of the last one to be answered.
    probe: u64,
    echo: u64,
    /// Whether a greeting or an echo has come since [`Self::take_heard`].
    has_heard: bool,
}

impl Sending {
    /// Also gives the first message, without tag and trailer. That needs no credit, and a buffer
    /// for the reply must be posted before it.
    pub fn new(mut introduction: Box<Introduction>) -> (Self, Vec<u8>) {
        let (offer, mut records) = (introduction.offer(), Vec::new());
        introduction.greet(None, &mut records);
        let sending = Self {
            introduction: Some(introduction),
            offer,
            ciphers: None,
            credits: Some(1),
            is_listening: true,
            has_waited: false,
            used: 0,
            probe: 0,
            echo: 0,
            has_heard: false,
        };
        (sending, [&RECORDS_FOLLOW[..], &records].concat())
    }

    /// The trailer for the next message, or `None` if that must wait for a credit.
    #[inline]
    pub fn trailer(&mut self, sequence: u64, is_empty: bool) -> Option<Trailer> {
        if let Some(credits) = &mut self.credits {
            let Some(left) = credits.checked_sub(1) else {
                self.has_waited |= self.introduction.is_none();
                return None;
            };
            *credits = left;
            self.used = self.used.saturating_add((!is_empty).into());
        }
        Some(Trailer {
            sequence,
            is_listening: std::mem::take(&mut self.is_listening),
            has_waited: std::mem::take(&mut self.has_waited),
        })
    }

    /// Ends a message with its trailer, and encrypts it if the connection does. It must then be sent.
    #[inline]
    pub fn seal(&mut self, message: &mut Buffer, trailer: Trailer) {
        message.extend(&trailer.emit());
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(message.get_mut(MESSAGE_HEADER..).unwrap_or_default());
            message.extend(&end);
        }
    }

    /// Whether the messages after the greeting are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.ciphers.is_some()
    }

    /// What can open those messages, once the connection is over. A move would leave a copy behind.
    pub fn into_ciphers(self) -> Option<Box<Ciphers>> {
        self.ciphers
    }

    /// Takes a reply, and returns it if it is the receiver's greeting. If it [always
    /// listens](Self::always_listens), a buffer must now be posted for the next.
    pub fn hear(&mut self, reply: &mut [u8]) -> Result<Option<Greeted>, Goodbye> {
        let mut greeted = None;
        if let Some(introduction) = &mut self.introduction {
            let credits = greeted.insert(introduction.check(reply)?).credit;
            self.ciphers = introduction.finish(self.offer.take())?;
            self.credits = credits;
            self.introduction = None;
            self.has_heard = true;
        } else {
            let mut records: &[u8] = match &mut self.ciphers {
                Some(ciphers) => ciphers.opener.open(reply).map_err(|_| Goodbye::Forged)?,
                None => reply,
            };
            while !records.is_empty() {
                match Record::take(&mut records)? {
                    Record::Credit(more) => {
                        self.credits = self.credits.map(|left| left.saturating_add(more));
                    }
                    Record::Echo(number) if number == self.probe => {
                        self.has_heard = true;
                        self.echo = number;
                    }
                    Record::Goodbye(goodbye) => return Err(goodbye),
                    _ => {}
                }
            }
        }
        self.is_listening = self.always_listens();
        Ok(greeted)
    }

    /// Whether the receiver has greeted.
    pub fn is_greeted(&self) -> bool {
        self.introduction.is_none()
    }

    /// Whether a greeting or an echo is due.
    pub fn awaits_answer(&self) -> bool {
        self.echo != self.probe || !self.is_greeted()
    }

    /// Whether it has no credit, so that a reply is due and no probe can ask for one.
    pub fn lacks_credit(&self) -> bool {
        self.credits == Some(0)
    }

    /// Whether a greeting or an echo has come since the last call.
    pub fn take_heard(&mut self) -> bool {
        std::mem::take(&mut self.has_heard)
    }

    /// Whether it has a buffer posted for a reply at all times. If not, a probe needs one.
    pub fn always_listens(&self) -> bool {
        self.credits.is_some()
    }

    /// Whether a reply has crossed its probe, so that the echo can come only after another message.
    pub fn is_probe_stranded(&self) -> bool {
        self.echo != self.probe && self.is_listening
    }

    /// The next probe, without tag and trailer, unless that could not be posted at once.
    pub fn next_probe(&self) -> Option<Vec<u8>> {
        let is_due = !self.awaits_answer() || self.is_probe_stranded();
        (is_due && !self.lacks_credit()).then(|| {
            let mut body = RECORDS_FOLLOW.to_vec();
            Record::Probe(self.probe + 1, 0).emit(&mut body);
            body
        })
    }

    /// Notes that this is the next message.
    pub fn note_probe(&mut self) {
        self.probe += 1;
        self.is_listening |= !self.always_listens();
    }

    /// Whether it has more credits than an idle sender keeps.
    pub fn has_spare_credits(&self) -> bool {
        self.credits.is_some_and(|credits| credits > IDLE_CREDITS)
    }

    /// How many credits it has beyond the number that it has used since the last call. Each holds
    /// one of the receiver's buffers, which only an empty message can give back.
    pub fn take_unused_credits(&mut self) -> u16 {
        let needed = std::mem::take(&mut self.used).max(IDLE_CREDITS);
        self.credits.unwrap_or(0).saturating_sub(needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Greeting;

    #[test]
    fn a_probe_is_sent_again_only_if_a_reply_has_crossed_it() {
        let introduction = || Box::new(Introduction::new(Greeting::new(1, 1), None, &[], &[]));
        let (mut sending, _) = Sending::new(introduction());
        let (mut greeting, mut credit) = (Vec::new(), Vec::new());
        introduction().greet(Some(8), &mut greeting);
        Record::Credit(1).emit(&mut credit);
        sending.trailer(0, true).unwrap();
        sending.hear(&mut greeting).unwrap();

        sending.note_probe();
        sending.trailer(0, true).unwrap();
        assert_eq!(sending.next_probe(), None);
        // This has used up the leave to reply, which the echo needs.
        sending.hear(&mut credit).unwrap();
        assert!(sending.next_probe().is_some());
    }
}
