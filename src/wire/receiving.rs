//! The receiver's side of a connection: what it has heard, and what it has to reply.

use super::cipher::Ciphers;
use super::greeting::{Greeted, Introduction};
use super::message::Trailer;
use super::record::{Goodbye, Record};
use crate::packet::Malformed;

enum Stage {
    /// The first message must be the sender's greeting.
    Ungreeted(Box<Introduction>),
    /// Ours has yet to be sent.
    Greeted(Box<Introduction>),
    Open,
    /// We give the connection up, and have yet to say why.
    Refusing(Goodbye),
    Over(Goodbye),
}

/// What a receiver knows about one connection.
pub struct Receiving {
    stage: Stage,
    /// If the sender's greeting has made the connection an encrypted one.
    ciphers: Option<Box<Ciphers>>,
    /// Whether the sender has a buffer for a reply.
    may_reply: bool,
    /// The newest probe that has not been answered.
    probe: Option<u64>,
}

impl Receiving {
    /// A connection that has just been accepted.
    pub fn new(introduction: Box<Introduction>) -> Self {
        let stage = Stage::Ungreeted(introduction);
        Self { stage, ciphers: None, may_reply: false, probe: None }
    }

    /// Decrypts what follows a message's tag, if the connection is encrypted. A failure ends that.
    #[inline]
    pub fn open<'a>(&mut self, body: &'a mut [u8]) -> Result<&'a mut [u8], Malformed> {
        let Some(ciphers) = &mut self.ciphers else { return Ok(body) };
        ciphers.opener.open(body).inspect_err(|_| match self.stage {
            Stage::Open if self.may_reply => self.stage = Stage::Refusing(Goodbye::Forged),
            Stage::Refusing(_) | Stage::Over(_) => {}
            _ => self.stage = Stage::Over(Goodbye::Forged),
        })
    }

    /// Takes the trailer off a message.
    #[inline]
    #[expect(clippy::mut_mut, reason = "the slice is a cursor that loses the trailer")]
    pub fn take_trailer(&mut self, body: &mut &mut [u8]) -> Result<Trailer, Malformed> {
        let trailer = Trailer::take(body)?;
        self.may_reply |= trailer.is_listening;
        Ok(trailer)
    }

    /// Whether both have greeted, so that frames are delivered.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Takes the records of a message. Before the connection is open, none at all are a fault too.
    /// If they are a good greeting, it is returned.
    pub fn hear(&mut self, records: &[u8]) -> Option<Greeted> {
        let mut greeted = None;
        let outcome = match std::mem::replace(&mut self.stage, Stage::Open) {
            Stage::Ungreeted(mut introduction) => introduction.check(records).and_then(|heard| {
                self.ciphers = introduction.answer()?;
                greeted = Some(heard);
                Ok(Stage::Greeted(introduction))
            }),
            Stage::Greeted(_) => Err(Goodbye::Protocol),
            Stage::Open => self.hear_while_open(records),
            ended @ (Stage::Refusing(_) | Stage::Over(_)) => Ok(ended),
        };
        self.stage = match outcome {
            Ok(stage) => stage,
            Err(goodbye) if self.may_reply => Stage::Refusing(goodbye),
            Err(goodbye) => Stage::Over(goodbye),
        };
        greeted
    }

    fn hear_while_open(&mut self, mut records: &[u8]) -> Result<Stage, Goodbye> {
        while !records.is_empty() {
            match Record::take(&mut records)? {
                Record::Probe(number, _) => self.probe = Some(number),
                Record::Goodbye(goodbye) => return Ok(Stage::Over(goodbye)),
                _ => {}
            }
        }
        Ok(Stage::Open)
    }

    /// Whether a reply is due. `credit` is `None` if the sender needs none, and otherwise how many
    /// there are to give. If `are_enough`, they are worth a reply of their own.
    pub fn has_reply(&self, credit: Option<u16>, are_enough: bool) -> bool {
        let has_news = match self.stage {
            Stage::Ungreeted(_) | Stage::Over(_) => return false,
            Stage::Refusing(_) => return self.may_reply,
            Stage::Greeted(_) => true,
            Stage::Open => are_enough || self.probe.is_some(),
        };
        // Without a new credit, the sender might be left with no way to ask for the next reply.
        self.may_reply && has_news && credit != Some(0)
    }

    /// Puts the reply that is due into `out`, which is empty.
    pub fn reply(&mut self, credit: Option<u16>, out: &mut Vec<u8>) {
        self.may_reply = false;
        match &mut self.stage {
            Stage::Greeted(introduction) => {
                introduction.greet(credit, out);
                self.stage = Stage::Open;
                return;
            }
            Stage::Refusing(goodbye) => {
                Record::Goodbye(*goodbye).emit(out);
                self.stage = Stage::Over(*goodbye);
            }
            Stage::Open => {
                let records = [credit.map(Record::Credit), self.probe.take().map(Record::Echo)];
                for record in records.into_iter().flatten() {
                    record.emit(out);
                }
            }
            Stage::Ungreeted(_) | Stage::Over(_) => {}
        }
        if let Some(ciphers) = &mut self.ciphers {
            let end = ciphers.sealer.seal(out);
            out.extend(end);
        }
    }

    /// Whether it delivers no more.
    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Refusing(_) | Stage::Over(_))
    }

    /// Gives up saying why.
    pub fn leave_unsaid(&mut self) {
        if let Stage::Refusing(goodbye) = self.stage {
            self.stage = Stage::Over(goodbye);
        }
    }

    /// Why the connection is over, once nothing is left to say.
    pub fn goodbye(&self) -> Option<Goodbye> {
        if let Stage::Over(goodbye) = self.stage { Some(goodbye) } else { None }
    }
}
