//! The sender's side of a connection's protocol: its flights, its credits and its trailers.
//!
//! Neither end ever sends a message for which the other has no buffer, because iWARP would end the
//! connection. So the receiver replies only on *request*, which is a flag in the trailer, and the
//! sender keeps a buffer posted for each request that is unanswered. One reply may answer several
//! requests. The message that spends the last credit must be a request, or no more would come.

use super::cipher::Ciphers;
use super::message::{MAX_FLIGHT, MESSAGE_HEADER, RECORDS_FOLLOW, Trailer};
use super::record::{Acknowledgement, Goodbye, Record};
use crate::pool::Buffer;

/// How many credits a sender keeps while it is idle.
pub const IDLE_CREDITS: u16 = 2;
/// How many requests for a reply may be unanswered on one connection.
pub const MAX_REQUESTS: u16 = 4;

/// The protocol state of the sending end of one connection.
pub struct SenderProtocol {
    /// The parts of the receiver's next flight that have arrived.
    flight: Vec<u8>,
    /// The keys, once the handshake of an encrypted connection has succeeded.
    ciphers: Option<Box<Ciphers>>,
    /// How many more messages may be sent. `None` if the receiver does not use credits.
    credits: Option<u16>,
    /// Whether a message has had to wait for a credit since the last trailer.
    has_waited: bool,
    /// How many credits were spent on non-empty messages since [`Self::take_unused_credits`].
    used: u16,
    /// How many messages have been sent since the handshake.
    count: u64,
}

impl SenderProtocol {
    /// A connection whose handshake is about to begin. The first message needs no credit.
    #[expect(clippy::new_without_default, reason = "a connection has no default state")]
    pub fn new() -> Self {
        Self {
            flight: Vec::new(),
            ciphers: None,
            credits: Some(1),
            has_waited: false,
            used: 0,
            count: 0,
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
        // A receiver that needs credits has a credit record in every reply.
        self.credits = credit.map(|more| self.credits.unwrap_or(0).saturating_add(more));
        Ok(is_complete.then(|| std::mem::take(&mut self.flight)))
    }

    /// Ends the handshake.
    pub fn open(&mut self, ciphers: Option<Box<Ciphers>>) {
        self.ciphers = ciphers;
        self.count = 0;
    }

    /// How many more messages may be sent. `None` if the receiver does not use credits.
    #[inline]
    pub fn credits(&self) -> Option<u16> {
        self.credits
    }

    /// Records that a message must wait for a credit, so that the receiver gives more in future.
    #[inline]
    pub fn note_wait(&mut self) {
        self.has_waited = true;
    }

    /// How many messages have been sent since the handshake.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Counts the next message, and spends a credit on it. Returns false if there is none.
    #[inline]
    pub fn spend_credit(&mut self, is_empty: bool) -> bool {
        if let Some(credits) = &mut self.credits {
            let Some(left) = credits.checked_sub(1) else { return false };
            *credits = left;
            self.used = self.used.saturating_add((!is_empty).into());
        }
        self.count += 1;
        true
    }

    /// Spends a credit and returns the trailer for a message that has no frames and asks for a reply, as
    /// each message of the handshake does. Returns `None` if there is no credit.
    pub fn request(&mut self, sequence: u64) -> Option<Trailer> {
        self.spend_credit(true).then(|| Trailer {
            sequence,
            wants_reply: true,
            ..Trailer::default()
        })
    }

    /// Appends the trailer to a message, and encrypts the message if the connection is encrypted.
    /// The message must then be sent, because it has used up a nonce.
    #[inline]
    pub fn seal(&mut self, message: &mut Buffer, trailer: Trailer) {
        let has_waited = std::mem::take(&mut self.has_waited);
        message.extend(&Trailer { has_waited, ..trailer }.emit());
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(message.get_mut(MESSAGE_HEADER..).unwrap_or_default());
            message.extend(&end);
        }
    }

    /// Whether the messages after the handshake are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.ciphers.is_some()
    }

    /// Turns a copy of the body of a message that was sealed here back into its frames.
    pub fn unseal<'a>(&self, mut body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        if let Some(ciphers) = &self.ciphers {
            body = ciphers.sealer.decrypt_own(body)?;
        }
        Trailer::take(&mut body).ok().map(|_| body)
    }

    /// Handles a reply after the handshake, and returns the acknowledgement in it.
    pub fn handle_reply(&mut self, reply: &mut [u8]) -> Result<Acknowledgement, Goodbye> {
        let mut records: &[u8] = match &mut self.ciphers {
            Some(ciphers) => ciphers.opener.open(reply).map_err(|_| Goodbye::Forged)?,
            None => reply,
        };
        let mut acknowledgement = None;
        while !records.is_empty() {
            match Record::take(&mut records)? {
                Record::Credit(more) => {
                    self.credits = self.credits.map(|left| left.saturating_add(more));
                }
                Record::Acknowledgement(it) => acknowledgement = Some(it),
                Record::Goodbye(goodbye) => return Err(goodbye),
                _ => {}
            }
        }
        acknowledgement.filter(|it| it.count <= self.count).ok_or(Goodbye::Protocol)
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
    fn a_reply_must_acknowledge_and_only_what_was_sent() {
        let mut sender = SenderProtocol::new();
        sender.request(0).unwrap();
        let mut outcome_of = |record: Record<'_>| {
            let mut reply = Vec::new();
            record.emit(&mut reply);
            sender.handle_reply(&mut reply).map(|it| it.count)
        };
        let of = |count| Record::Acknowledgement(Acknowledgement { count, ..Default::default() });
        assert_eq!(outcome_of(of(1)), Ok(1));
        assert_eq!(outcome_of(of(2)), Err(Goodbye::Protocol));
        assert_eq!(outcome_of(Record::Credit(1)), Err(Goodbye::Protocol));
    }
}
