//! The sender's side of a connection's protocol: its flights, credits, probes and trailers.
//!
//! Neither end ever sends a message for which the other has no buffer, because iWARP would end the
//! connection. The receiver may send one reply for each trailer that has the flag "listening".
//! Every reply that leaves the connection open carries a credit, so the sender can always set that
//! flag again.

use super::cipher::Ciphers;
use super::message::{MAX_FLIGHT, MESSAGE_HEADER, RECORDS_FOLLOW, Trailer};
use super::record::{Goodbye, Record};
use crate::pool::Buffer;

/// How many credits a sender keeps while it is idle.
pub const IDLE_CREDITS: u16 = 2;

/// The protocol state of the sending end of one connection.
pub struct SenderProtocol {
    /// The parts of the receiver's next flight that have arrived.
    flight: Vec<u8>,
    /// The keys, once the handshake of an encrypted connection has succeeded.
    ciphers: Option<Box<Ciphers>>,
    /// How many more messages may be sent. `None` if the receiver does not use credits.
    credits: Option<u16>,
    /// The flags of the next trailer.
    is_listening: bool,
    has_waited: bool,
    /// How many credits were spent on non-empty messages since [`Self::take_unused_credits`].
    used: u16,
    /// The number of the last probe sent, and the number of the last probe that was answered.
    probe: u64,
    echo: u64,
    /// Whether the handshake has ended or an echo has arrived since [`Self::take_answered`].
    was_answered: bool,
}

impl SenderProtocol {
    /// A connection whose handshake is about to begin. The first message needs no credit.
    #[expect(clippy::new_without_default, reason = "a connection has no default state")]
    pub fn new() -> Self {
        Self {
            flight: Vec::new(),
            ciphers: None,
            credits: Some(1),
            is_listening: true,
            has_waited: false,
            used: 0,
            probe: 0,
            echo: 0,
            was_answered: false,
        }
    }

    /// The message that carries a flight, without its tag and trailer. A buffer for the reply must be
    /// posted before it. An empty flight asks for the next part of the receiver's flight.
    pub fn flight_message(flight: &[u8]) -> Vec<u8> {
        let mut body = RECORDS_FOLLOW.to_vec();
        Record::Flight(flight).emit(&mut body);
        body
    }

    /// The message that ends a handshake with a goodbye, without its tag and trailer.
    pub fn goodbye_message(goodbye: Goodbye) -> Vec<u8> {
        let mut body = RECORDS_FOLLOW.to_vec();
        Record::Goodbye(goodbye).emit(&mut body);
        body
    }

    /// Handles a reply during the handshake. Returns the receiver's flight once it is complete.
    pub fn handle_handshake_reply(&mut self, mut reply: &[u8]) -> Result<Option<Vec<u8>>, Goodbye> {
        let before = self.flight.len();
        let mut credit = None;
        let mut is_complete = false;
        while !reply.is_empty() {
            match Record::take(&mut reply)? {
                Record::Credit(more) => credit = Some(more),
                Record::FlightPart(part) => self.flight.extend_from_slice(part),
                Record::Flight(part) => {
                    self.flight.extend_from_slice(part);
                    is_complete = true;
                }
                Record::Goodbye(goodbye) => return Err(goodbye),
                _ => {}
            }
        }
        if self.flight.len() == before || self.flight.len() > MAX_FLIGHT {
            return Err(Goodbye::Protocol);
        }
        // A receiver that needs credits gives some in every reply.
        self.credits = credit.map(|more| self.credits.unwrap_or(0).saturating_add(more));
        self.is_listening = true;
        Ok(is_complete.then(|| std::mem::take(&mut self.flight)))
    }

    /// Ends the handshake. If the sender [always listens](Self::always_listens), a buffer for the
    /// next reply must be posted before the next message.
    pub fn open(&mut self, ciphers: Option<Box<Ciphers>>) {
        self.ciphers = ciphers;
        self.is_listening = self.always_listens();
        self.was_answered = true;
    }

    /// Spends a credit and returns the trailer for the next message. Returns `None` if the message
    /// must wait for a credit.
    #[inline]
    pub fn trailer(&mut self, sequence: u64, is_empty: bool) -> Option<Trailer> {
        if let Some(credits) = &mut self.credits {
            let Some(left) = credits.checked_sub(1) else {
                self.has_waited = true;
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

    /// Appends the trailer to a message, and encrypts the message if the connection is encrypted.
    /// The message must then be sent, because it has used up a nonce.
    #[inline]
    pub fn seal(&mut self, message: &mut Buffer, trailer: Trailer) {
        message.extend(&trailer.emit());
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(message.get_mut(MESSAGE_HEADER..).unwrap_or_default());
            message.extend(&end);
        }
    }

    /// Whether the messages after the handshake are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.ciphers.is_some()
    }

    /// The keys, for decrypting unconfirmed messages after the connection has ended. They stay
    /// boxed, because moving them would leave a copy in memory.
    pub fn into_ciphers(self) -> Option<Box<Ciphers>> {
        self.ciphers
    }

    /// Handles a reply after the handshake. If the sender [always listens](Self::always_listens), a
    /// buffer must then be posted for the next reply.
    pub fn handle_reply(&mut self, reply: &mut [u8]) -> Result<(), Goodbye> {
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
                    self.was_answered = true;
                    self.echo = number;
                }
                Record::Goodbye(goodbye) => return Err(goodbye),
                _ => {}
            }
        }
        self.is_listening = self.always_listens();
        Ok(())
    }

    /// Whether the sender is waiting for the echo of a probe.
    pub fn awaits_answer(&self) -> bool {
        self.echo != self.probe
    }

    /// Whether the sender has no credit. It is then waiting for a reply, and cannot send a probe.
    pub fn lacks_credit(&self) -> bool {
        self.credits == Some(0)
    }

    /// Whether the handshake has ended or an echo has arrived since the last call.
    pub fn take_answered(&mut self) -> bool {
        std::mem::take(&mut self.was_answered)
    }

    /// Whether the sender keeps a reply buffer posted at all times. If not, one must be posted for
    /// each probe.
    pub fn always_listens(&self) -> bool {
        self.credits.is_some()
    }

    /// Whether another reply has used up the buffer that the echo needed. The receiver can then
    /// send the echo only after it gets another message.
    pub fn is_probe_stranded(&self) -> bool {
        self.echo != self.probe && self.is_listening
    }

    /// The next probe, without its tag and trailer. Returns `None` if there is no credit, or if an
    /// answer can still arrive without another probe.
    pub fn next_probe(&self) -> Option<Vec<u8>> {
        let is_due = !self.awaits_answer() || self.is_probe_stranded();
        (is_due && !self.lacks_credit()).then(|| {
            let mut body = RECORDS_FOLLOW.to_vec();
            Record::Probe(self.probe + 1, 0).emit(&mut body);
            body
        })
    }

    /// Records that the probe from [`Self::next_probe`] will be the next message.
    pub fn note_probe(&mut self) {
        self.probe += 1;
        self.is_listening |= !self.always_listens();
    }

    /// Whether the sender has more credits than an idle sender keeps.
    pub fn has_spare_credits(&self) -> bool {
        self.credits.is_some_and(|credits| credits > IDLE_CREDITS)
    }

    /// How many more credits the sender has than it has used since the last call. Each of them ties
    /// up one of the receiver's buffers, which only an empty message can release.
    pub fn take_unused_credits(&mut self) -> u16 {
        let needed = std::mem::take(&mut self.used).max(IDLE_CREDITS);
        self.credits.unwrap_or(0).saturating_sub(needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_is_repeated_only_if_another_reply_has_used_the_echos_buffer() {
        let (mut sending, mut credit) = (SenderProtocol::new(), Vec::new());
        Record::Credit(8).emit(&mut credit);
        let mut last_reply = credit.clone();
        Record::Flight(b"a greeting").emit(&mut last_reply);
        sending.trailer(0, true).unwrap();
        sending.handle_handshake_reply(&last_reply).unwrap();
        sending.open(None);

        sending.note_probe();
        sending.trailer(0, true).unwrap();
        assert_eq!(sending.next_probe(), None);
        // This reply uses up the buffer that the echo needs.
        sending.handle_reply(&mut credit).unwrap();
        assert!(sending.next_probe().is_some());
    }
}
