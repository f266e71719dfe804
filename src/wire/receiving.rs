//! The receiver's side of a connection's protocol: what it has received, and which reply is due.

use super::cipher::Ciphers;
use super::message::{MAX_FLIGHT, MAX_REPLY, Trailer};
use super::record::{Acknowledgement, Goodbye, RECORD_HEADER, Record};
use crate::packet::Malformed;

/// The most bytes of a flight in one reply, which also has room for a credit.
const FLIGHT_PART: usize = MAX_REPLY - 2 * RECORD_HEADER - size_of::<u16>();

/// A flight that is being sent, one part in each reply.
struct OutgoingFlight {
    bytes: Vec<u8>,
    sent: usize,
    /// Whether this is the last flight of a handshake that has succeeded.
    is_last: bool,
    /// The keys that apply once the last flight has been sent.
    ciphers: Option<Box<Ciphers>>,
}

enum Stage {
    /// The next message must hold the sender's flight.
    AwaitingFlight,
    /// The control thread has the sender's flight, and the sender must wait.
    Deciding,
    Answering(Box<OutgoingFlight>),
    Open,
    /// We are giving the connection up, and have yet to say why.
    Closing(Goodbye),
    Closed(Goodbye),
}

/// What a receiver knows about one connection.
pub struct ReceiverProtocol {
    stage: Stage,
    /// The keys, once the handshake of an encrypted connection has succeeded.
    ciphers: Option<Box<Ciphers>>,
    /// Whether the sender has asked for a reply since the last one.
    may_reply: bool,
    /// How many messages have arrived since the handshake.
    count: u64,
}

impl ReceiverProtocol {
    /// A connection that has just been accepted.
    #[expect(clippy::new_without_default, reason = "a connection has no default state")]
    pub fn new() -> Self {
        Self { stage: Stage::AwaitingFlight, ciphers: None, may_reply: false, count: 0 }
    }

    /// Decrypts what follows a message's tag, if the connection is encrypted. A failure ends the
    /// connection.
    #[inline]
    pub fn decrypt<'a>(&mut self, body: &'a mut [u8]) -> Result<&'a mut [u8], Malformed> {
        let Some(ciphers) = &mut self.ciphers else { return Ok(body) };
        ciphers.opener.open(body).inspect_err(|_| self.refuse(Goodbye::Forged))
    }

    /// Removes the trailer from a message's body, and notes whether it asks for a reply.
    #[inline]
    #[expect(clippy::mut_mut, reason = "the slice is a cursor that loses the trailer")]
    pub fn take_trailer(&mut self, body: &mut &mut [u8]) -> Result<Trailer, Malformed> {
        self.count += u64::from(self.is_open());
        let trailer = Trailer::take(body)?;
        self.may_reply |= trailer.wants_reply;
        Ok(trailer)
    }

    /// Whether the handshake is over, so that frames are delivered.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Handles the records of a message, and returns the flight in them if one was due. During the
    /// handshake, a message without a flight breaks the protocol.
    pub fn handle_records(&mut self, records: &[u8]) -> Option<Vec<u8>> {
        if self.is_ending() {
            return None;
        }
        self.read_records(records).unwrap_or_else(|goodbye| {
            self.refuse(goodbye);
            None
        })
    }

    fn read_records(&mut self, mut records: &[u8]) -> Result<Option<Vec<u8>>, Goodbye> {
        let mut flight = None;
        while !records.is_empty() {
            match Record::take(&mut records)? {
                Record::Flight(bytes) => flight = Some(bytes),
                Record::Goodbye(goodbye) => {
                    self.stage = Stage::Closed(goodbye);
                    return Ok(None);
                }
                _ => {}
            }
        }
        match (&self.stage, flight) {
            (Stage::Open, _) | (Stage::Answering(_), Some([])) => Ok(None),
            (Stage::AwaitingFlight, Some(flight @ [_, ..])) if flight.len() <= MAX_FLIGHT => {
                self.stage = Stage::Deciding;
                Ok(Some(flight.to_vec()))
            }
            _ => Err(Goodbye::Protocol),
        }
    }

    /// Answers the sender's flight with one of ours.
    pub fn answer(&mut self, flight: Vec<u8>) {
        self.begin_flight(OutgoingFlight { bytes: flight, sent: 0, is_last: false, ciphers: None });
    }

    /// Answers with the last flight. The connection is open once that has been sent.
    pub fn open(&mut self, flight: Vec<u8>, ciphers: Option<Box<Ciphers>>) {
        self.begin_flight(OutgoingFlight { bytes: flight, sent: 0, is_last: true, ciphers });
    }

    fn begin_flight(&mut self, flight: OutgoingFlight) {
        if let Stage::Deciding = self.stage {
            self.stage = Stage::Answering(Box::new(flight));
        }
    }

    /// Gives the connection up. The sender is told why, if it has a buffer for a reply.
    pub fn refuse(&mut self, goodbye: Goodbye) {
        if !self.is_ending() {
            self.stage =
                if self.may_reply { Stage::Closing(goodbye) } else { Stage::Closed(goodbye) };
        }
    }

    /// Whether a reply is due. `has_buffers` is false while the connection's own receive queue is
    /// empty. A reply would then leave the sender with no credit to ask for the next one.
    pub fn has_reply(&self, has_buffers: bool) -> bool {
        match self.stage {
            Stage::AwaitingFlight | Stage::Deciding | Stage::Closed(_) => false,
            Stage::Closing(_) => self.may_reply,
            Stage::Answering(_) | Stage::Open => self.may_reply && has_buffers,
        }
    }

    /// Writes the reply that is due into `out`, which must be empty. `credit` is `None` if the sender
    /// needs no credits. The count in `stream` is replaced with this connection's.
    pub fn reply(&mut self, credit: Option<u16>, stream: Acknowledgement, out: &mut Vec<u8>) {
        self.may_reply = false;
        match &mut self.stage {
            Stage::Answering(_) => return self.reply_with_flight(credit, out),
            Stage::Closing(goodbye) => {
                Record::Goodbye(*goodbye).emit(out);
                self.stage = Stage::Closed(*goodbye);
            }
            Stage::Open => {
                if let Some(count) = credit {
                    Record::Credit(count).emit(out);
                }
                Record::Acknowledgement(Acknowledgement { count: self.count, ..stream }).emit(out);
            }
            Stage::AwaitingFlight | Stage::Deciding | Stage::Closed(_) => {}
        }
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(out);
            out.extend(end);
        }
    }

    #[cold]
    fn reply_with_flight(&mut self, credit: Option<u16>, out: &mut Vec<u8>) {
        let Stage::Answering(flight) = &mut self.stage else { return };
        if let Some(count) = credit {
            Record::Credit(count).emit(out);
        }
        let rest = flight.bytes.get(flight.sent..).unwrap_or_default();
        if let Some((part, [_, ..])) = rest.split_at_checked(FLIGHT_PART) {
            Record::FlightPart(part).emit(out);
            flight.sent += FLIGHT_PART;
            return;
        }
        Record::Flight(rest).emit(out);
        self.ciphers = flight.ciphers.take();
        self.stage = if flight.is_last { Stage::Open } else { Stage::AwaitingFlight };
    }

    /// Whether the connection has stopped delivering frames.
    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Closing(_) | Stage::Closed(_))
    }

    /// Ends a connection that is closing, without sending the goodbye.
    pub fn skip_goodbye(&mut self) {
        if let Stage::Closing(goodbye) = self.stage {
            self.stage = Stage::Closed(goodbye);
        }
    }

    /// The reason why the connection is over, once no reply remains to be sent.
    pub fn goodbye(&self) -> Option<Goodbye> {
        if let Stage::Closed(goodbye) = self.stage { Some(goodbye) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{RECORDS_FOLLOW, SenderProtocol};

    /// Sends a flight, and returns what the receiver makes of it.
    fn send(
        sender: &mut SenderProtocol,
        receiver: &mut ReceiverProtocol,
        flight: &[u8],
    ) -> Option<Vec<u8>> {
        let trailer = sender.request(0).expect("a credit").emit();
        let mut message = [&SenderProtocol::flight_message(flight)[..], &trailer].concat();
        let mut body = &mut message[..];
        receiver.take_trailer(&mut body).unwrap();
        receiver.handle_records(body.strip_prefix(&RECORDS_FOLLOW).unwrap())
    }

    #[test]
    fn a_flight_of_any_length_crosses_in_replies_that_the_sender_has_asked_for() {
        for credit in [None, Some(1)] {
            for len in [1, FLIGHT_PART, FLIGHT_PART + 1, 3 * FLIGHT_PART, MAX_FLIGHT] {
                let (mut sender, mut receiver) = (SenderProtocol::new(), ReceiverProtocol::new());
                let flight: Vec<u8> = (0..=250).cycle().take(len).collect();
                assert_eq!(send(&mut sender, &mut receiver, b"first").unwrap(), b"first");
                assert!(!receiver.has_reply(true));
                receiver.open(flight.clone(), None);
                let arrived = loop {
                    assert!(receiver.has_reply(true) && !receiver.is_open());
                    let mut reply = Vec::new();
                    receiver.reply(credit, Acknowledgement::default(), &mut reply);
                    assert!(reply.len() <= MAX_REPLY && !receiver.has_reply(true));
                    match sender.handle_handshake_reply(&reply).unwrap() {
                        Some(arrived) => break arrived,
                        None => assert_eq!(send(&mut sender, &mut receiver, &[]), None),
                    }
                };
                sender.open(None);
                assert!(arrived == flight && receiver.is_open());
                assert_eq!(sender.credits().is_some(), credit.is_some());
            }
        }
    }

    #[test]
    fn a_flight_out_of_turn_ends_the_connection() {
        let mut receiver = ReceiverProtocol::new();
        assert!(send(&mut SenderProtocol::new(), &mut receiver, b"first").is_some());
        assert!(send(&mut SenderProtocol::new(), &mut receiver, b"second").is_none());
        receiver.open(b"last".into(), None);
        assert!(receiver.is_ending());
    }
}
