//! The handshake, which follows the request and the reply. The two ends take turns to send *flights*.
//!
//! | Flight | From | With TLS 1.3 | Without |
//! |---|---|---|---|
//! | 1 | Sender | `ClientHello` | Greeting |
//! | 2 | Receiver | `ServerHello`, certificate, `Finished` | Greeting |
//! | 3 | Sender | Certificate, `Finished`, greeting | |
//! | 4 | Receiver | Greeting | |
//!
//! TLS proves who each end is, and makes the keys. This file adds the binding: each greeting holds a
//! hash of the request, the reply and both endpoints. So nobody on the way can alter the terms of a
//! connection, or pass it on to another member.

use std::net::SocketAddr;
use std::time::SystemTime;

use super::field::endpoint_bytes;
use super::greeting::Binding;
use super::{Ciphers, Credentials, Goodbye, Greeting, Hello, Proof, Reply, Side, TlsSession};

/// How much of the request and of the reply is bound. An RDMA request has room for no more.
const BOUND_BYTES: usize = 56;

/// How a connection was opened, as one of its ends has seen it.
#[derive(Clone, Copy)]
pub struct Opening<'a> {
    /// The request, including any fields that this release does not know.
    pub request: &'a [u8],
    /// The reply that accepted the request.
    pub reply: &'a [u8],
    /// The sender's address, with the port number in its request.
    pub sender: SocketAddr,
    /// The endpoint that the sender connected to.
    pub receiver: SocketAddr,
}

impl Opening<'_> {
    fn binding(&self) -> Binding {
        let mut hasher = blake3::Hasher::new();
        for bytes in [self.request, self.reply] {
            // Each fabric pads the private data to a length of its own.
            let padded: [u8; BOUND_BYTES] =
                std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
            hasher.update(&padded);
        }
        hasher.update(&endpoint_bytes(self.sender)).update(&endpoint_bytes(self.receiver));
        hasher.finalize().into()
    }
}

/// What a successful handshake has shown about the other end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeted {
    /// What the other end says about its link.
    pub greeting: Greeting,
    /// What the other end has proved.
    pub proof: Proof,
    /// Whether all further messages and replies are encrypted.
    pub is_encrypted: bool,
}

/// One end of a handshake.
pub struct Handshake {
    side: Side,
    /// `None` if the sender has neither a key nor a certificate.
    tls: Option<TlsSession>,
    binding: Binding,
    is_encrypted: bool,
    /// How many flights have arrived.
    received: u8,
}

impl Handshake {
    /// Begins a handshake. The request decides whether it uses TLS, so the receiver must already have
    /// checked that it accepts that choice.
    pub fn new(
        side: Side,
        credentials: &Credentials,
        opening: &Opening,
        now: SystemTime,
    ) -> Result<Self, Goodbye> {
        let hello = Hello::parse(opening.request)?;
        let welcome = Reply::parse(opening.reply)?.0.map_err(|_| Goodbye::Protocol)?;
        let tls = hello.uses_tls.then(|| TlsSession::new(credentials, side, now)).transpose()?;
        let is_encrypted = hello.uses_tls && (hello.encrypts || welcome.encrypts);
        Ok(Self { side, tls, binding: opening.binding(), is_encrypted, received: 0 })
    }

    /// What the other end has proved, once TLS has established that.
    pub fn proof(&self) -> Option<Proof> {
        self.tls.as_ref().map_or(Some(Proof::None), TlsSession::proof)
    }

    /// The flight to send next. With TLS, `greeting` is left out until the other end is authenticated.
    pub fn next_flight(&mut self, greeting: &Greeting) -> Vec<u8> {
        let Some(tls) = &mut self.tls else { return greeting.emit(None) };
        if tls.proof().is_some() {
            tls.write(&greeting.emit(Some(&self.binding)));
        }
        tls.take_flight()
    }

    /// Handles a flight from the other end. An error is this end's reason for giving up.
    pub fn receive(&mut self, flight: &[u8]) -> Result<Option<Greeted>, Goodbye> {
        self.received = self.received.saturating_add(1);
        let records = match &mut self.tls {
            Some(tls) => tls.receive(flight)?,
            None => flight.to_vec(),
        };
        if self.tls.is_some() && self.received == 1 {
            // Both ends offer the same key exchange, so TLS never needs an extra round trip.
            let is_on_track = self.proof().is_some() == (self.side == Side::Sender);
            let is_valid = is_on_track && records.is_empty();
            return if is_valid { Ok(None) } else { Err(Goodbye::Handshake) };
        }
        let proof = self.proof().ok_or(Goodbye::Handshake)?;
        let (greeting, binding) = Greeting::parse(&records)?;
        if self.tls.is_some() && binding != Some(self.binding) {
            return Err(Goodbye::Handshake);
        }
        Ok(Some(Greeted { greeting, proof, is_encrypted: self.is_encrypted }))
    }

    /// The keys of an encrypted connection. Call this only once, when the handshake has succeeded,
    /// because two sealers with one key would repeat its nonces.
    pub fn ciphers(&self) -> Option<Box<Ciphers>> {
        self.tls.as_ref().filter(|_| self.is_encrypted)?.ciphers()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Refusal, SharedKey, Tag, VERSION, Welcome};

    fn with_key(byte: u8) -> Credentials {
        Credentials::from_keys(vec![Some(SharedKey::from_bytes([byte; 32]))])
    }

    /// Runs a handshake in which `change` alters the receiver's view of the request, the reply and the
    /// endpoints. Returns whether the connection is encrypted.
    fn shake(
        [ours, theirs]: [Credentials; 2],
        encrypts: [bool; 2],
        change: impl FnOnce(&mut Vec<u8>, &mut Vec<u8>, &mut [SocketAddr; 2]),
    ) -> Result<bool, Goodbye> {
        let uses_tls = ours.own_proof() != Proof::None;
        let mut request =
            Hello { uses_tls, encrypts: encrypts[0], ..Hello::new(1, 0, 1500, 0) }.emit();
        let welcome = Welcome { version: VERSION, tag: Tag(1), mtu: 1500, encrypts: encrypts[1] };
        let mut reply = Reply(Ok(welcome)).emit();
        let mut ends = ["192.0.2.1:1", "192.0.2.2:1"].map(|it| it.parse().unwrap());
        let begin = |side, credentials, request: &[u8], reply: &[u8], ends: [SocketAddr; 2]| {
            let opening = Opening { request, reply, sender: ends[0], receiver: ends[1] };
            Handshake::new(side, credentials, &opening, SystemTime::now())
        };
        let mut sender = begin(Side::Sender, &ours, &request, &reply, ends)?;
        request.resize(64, 0);
        change(&mut request, &mut reply, &mut ends);
        let mut receiver = begin(Side::Receiver, &theirs, &request, &reply, ends)?;
        for _ in 0..2 {
            let heard = receiver.receive(&sender.next_flight(&Greeting::new(1, 5)))?;
            let Some(answer) = sender.receive(&receiver.next_flight(&Greeting::new(2, 0)))? else {
                continue;
            };
            assert_eq!((heard.unwrap().greeting.node, answer.greeting.node), (1, 2));
            assert_eq!(answer.proof, theirs.own_proof());
            let Some((mut ours, mut theirs)) = sender.ciphers().zip(receiver.ciphers()) else {
                return Ok(false);
            };
            let mut body = b"text".to_vec();
            let seal = ours.sealer.seal(&mut body);
            body.extend(seal);
            assert_eq!(theirs.opener.open(&mut body).unwrap(), b"text");
            return Ok(true);
        }
        panic!("the handshake needs more than two flights from each end");
    }

    #[test]
    fn a_connection_is_encrypted_if_it_uses_tls_and_either_end_asks() {
        for encrypts in [[false, false], [true, false], [false, true], [true, true]] {
            let outcome = shake([with_key(1), with_key(1)], encrypts, |_, _, _| {});
            assert_eq!(outcome, Ok(encrypts.contains(&true)));
            assert_eq!(shake(Default::default(), encrypts, |_, _, _| {}), Ok(false));
        }
    }

    #[test]
    fn another_key_is_refused() {
        let outcome = shake([with_key(1), with_key(2)], [true; 2], |_, _, _| {});
        assert_eq!(outcome, Err(Goodbye::Refused(Refusal::Key)));
    }

    #[test]
    fn a_changed_request_reply_or_endpoint_fails_the_handshake() {
        for case in 0..5 {
            let outcome =
                shake([with_key(1), with_key(1)], [true; 2], |request, reply, ends| match case {
                    0 => request[18] ^= 4,
                    1 => request[55] = 1,
                    2 => reply[6] ^= 4,
                    _ => ends[case - 3].set_port(2),
                });
            assert_eq!(outcome, Err(Goodbye::Handshake), "case {case}");
        }
    }
}
