//! The receiver's side of a connection's protocol: what it has received, and which reply is due.

use super::cipher::Ciphers;
use super::greeting::{Greeted, Introduction};
use super::message::Trailer;
use super::record::{Goodbye, Record};
use crate::packet::Malformed;

enum Stage {
    /// The first message must be the sender's greeting.
    Ungreeted(Box<Introduction>),
    /// The sender's greeting has arrived, and ours has not been sent yet.
    Greeted(Box<Introduction>),
    /// Both ends have greeted, so frames are delivered.
    Open,
    /// We are closing the connection, and have not sent the reason yet.
    Closing(Goodbye),
    /// The connection is over, and nothing more will be sent.
    Closed(Goodbye),
}

/// The protocol state of the receiving end of one connection.
pub struct ReceiverProtocol {
    stage: Stage,
    /// Present if the greetings have made the connection encrypted.
    ciphers: Option<Box<Ciphers>>,
    /// Whether the sender has a buffer for a reply.
    may_reply: bool,
    /// The newest probe that has not been answered.
    probe: Option<u64>,
}

impl ReceiverProtocol {
    /// The state of a connection that has just been accepted.
    pub fn new(introduction: Box<Introduction>) -> Self {
        let stage = Stage::Ungreeted(introduction);
        Self { stage, ciphers: None, may_reply: false, probe: None }
    }

    /// Decrypts a message's body, if the connection is encrypted. A message that fails
    /// authentication ends the connection.
    #[inline]
    pub fn decrypt<'a>(&mut self, body: &'a mut [u8]) -> Result<&'a mut [u8], Malformed> {
        let Some(ciphers) = &mut self.ciphers else { return Ok(body) };
        ciphers.opener.open(body).inspect_err(|_| match self.stage {
            Stage::Open if self.may_reply => self.stage = Stage::Closing(Goodbye::Forged),
            Stage::Closing(_) | Stage::Closed(_) => {}
            _ => self.stage = Stage::Closed(Goodbye::Forged),
        })
    }

    /// Removes the trailer from a message's body, and notes whether it permits a reply.
    #[inline]
    #[expect(clippy::mut_mut, reason = "the slice is a cursor that loses the trailer")]
    pub fn take_trailer(&mut self, body: &mut &mut [u8]) -> Result<Trailer, Malformed> {
        let trailer = Trailer::take(body)?;
        self.may_reply |= trailer.is_listening;
        Ok(trailer)
    }

    /// Whether both ends have greeted, so that frames are delivered.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Handles the records of a message, and returns the greeting if they are a valid one. Before
    /// the connection is open, a message without records is a protocol error.
    pub fn handle_records(&mut self, records: &[u8]) -> Option<Greeted> {
        let mut greeted = None;
        let outcome = match std::mem::replace(&mut self.stage, Stage::Open) {
            Stage::Ungreeted(mut introduction) => introduction.check(records).and_then(|checked| {
                self.ciphers = introduction.answer()?;
                greeted = Some(checked);
                Ok(Stage::Greeted(introduction))
            }),
            Stage::Greeted(_) => Err(Goodbye::Protocol),
            Stage::Open => self.handle_records_while_open(records),
            ended @ (Stage::Closing(_) | Stage::Closed(_)) => Ok(ended),
        };
        self.stage = match outcome {
            Ok(stage) => stage,
            Err(goodbye) if self.may_reply => Stage::Closing(goodbye),
            Err(goodbye) => Stage::Closed(goodbye),
        };
        greeted
    }

    fn handle_records_while_open(&mut self, mut records: &[u8]) -> Result<Stage, Goodbye> {
        while !records.is_empty() {
            match Record::take(&mut records)? {
                Record::Probe(number, _) => self.probe = Some(number),
                Record::Goodbye(goodbye) => return Ok(Stage::Closed(goodbye)),
                _ => {}
            }
        }
        Ok(Stage::Open)
    }

    /// Whether a reply is due.
    ///
    /// `credit` is the number of credits that a reply could grant, or `None` if the connection does
    /// not use credits. `are_enough` says that those credits alone justify a reply.
    pub fn has_reply(&self, credit: Option<u16>, are_enough: bool) -> bool {
        let has_content = match self.stage {
            Stage::Ungreeted(_) | Stage::Closed(_) => return false,
            Stage::Closing(_) => return self.may_reply,
            Stage::Greeted(_) => true,
            Stage::Open => are_enough || self.probe.is_some(),
        };
        // Without a new credit, the sender might be left with no way to ask for the next reply.
        self.may_reply && has_content && credit != Some(0)
    }

    /// Writes the reply that is due into `out`, which must be empty.
    pub fn reply(&mut self, credit: Option<u16>, out: &mut Vec<u8>) {
        self.may_reply = false;
        match &mut self.stage {
            Stage::Greeted(introduction) => {
                introduction.greet(credit, out);
                self.stage = Stage::Open;
                return;
            }
            Stage::Closing(goodbye) => {
                Record::Goodbye(*goodbye).emit(out);
                self.stage = Stage::Closed(*goodbye);
            }
            Stage::Open => {
                let records = [credit.map(Record::Credit), self.probe.take().map(Record::Echo)];
                for record in records.into_iter().flatten() {
                    record.emit(out);
                }
            }
            Stage::Ungreeted(_) | Stage::Closed(_) => {}
        }
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(out);
            out.extend(end);
        }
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
