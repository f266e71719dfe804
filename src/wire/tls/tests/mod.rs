//! Tests of the handshake and of the credentials.

mod certificates;
mod openssl;
mod sessions;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::*;
use crate::wire::{CertificateFault, Goodbye, Keys, Refusal, SharedKey};

const DAY: Duration = Duration::from_hours(24);

/// A time far from the real one, so that a test fails if anything reads the clock.
fn start() -> SystemTime {
    UNIX_EPOCH + 5000 * DAY
}

/// Credentials with the keys that have these numbers. Zero stands for the line `none`.
fn keyed(numbers: &[u8]) -> Credentials {
    Credentials::from_keys(keys(numbers))
}

fn keys(numbers: &[u8]) -> Keys {
    numbers.iter().map(|&it| (it != 0).then(|| SharedKey::from_bytes([it; 32]))).collect()
}

fn issue(authority: &Authority, name: &str) -> Issued {
    authority.issue(name, &[], start(), 10 * DAY).unwrap()
}

fn files(ca: &str, issued: &Issued) -> TlsFiles {
    TlsFiles {
        ca: Some(ca.into()),
        crl: None,
        cert: Some(issued.cert_pem.clone().into()),
        key: Some(issued.key_pem.clone().into()),
    }
}

fn load(files: TlsFiles) -> Credentials {
    Credentials::new(Keys::new(), files).unwrap()
}

fn member(authority: &Authority, name: &str) -> Credentials {
    load(files(&authority.certificate_pem(), &issue(authority, name)))
}

#[track_caller]
fn assert_unusable(files: TlsFiles, file: TlsFile, cause: &str) {
    let error = Credentials::new(Keys::new(), files).unwrap_err();
    assert!(error.file == file && error.message.contains(cause), "{error}");
    assert!(error.message.contains("; "), "there is no advice in: {error}");
}

#[derive(Debug)]
struct Pair {
    sender: TlsSession,
    receiver: TlsSession,
}

/// Which end gave up, and why.
#[derive(Debug, PartialEq, Eq)]
struct Ended(Side, Goodbye);

impl Pair {
    fn new(sender: &Credentials, receiver: &Credentials, now: SystemTime) -> Self {
        Self {
            sender: TlsSession::new(sender, Side::Sender, now).unwrap(),
            receiver: TlsSession::new(receiver, Side::Receiver, now).unwrap(),
        }
    }

    /// Delivers the other end's flight to this side.
    fn deliver(&mut self, side: Side) -> Result<Vec<u8>, Ended> {
        let result = match side {
            Side::Sender => self.sender.receive(&self.receiver.take_flight()),
            Side::Receiver => self.receiver.receive(&self.sender.take_flight()),
        };
        result.map_err(|goodbye| Ended(side, goodbye))
    }

    fn complete(mut self) -> Result<Self, Ended> {
        for side in [Side::Receiver, Side::Sender, Side::Receiver] {
            self.deliver(side)?;
        }
        Ok(self)
    }
}

/// What `judge` makes of `peer`. Both sides of the handshake and `check` must agree on that.
#[track_caller]
fn verdict(judge: &Credentials, peer: &Credentials, now: SystemTime) -> Result<Proof, Refusal> {
    let as_sender = Pair::new(judge, peer, now).complete().map(|it| it.sender.proof().unwrap());
    let as_receiver = Pair::new(peer, judge, now).complete().map(|it| it.receiver.proof().unwrap());
    let checked = judge.check(&peer.own_proof(), now);
    let ended = |side| checked.err().map(|refusal| Ended(side, Goodbye::Refused(refusal)));
    assert_eq!(as_sender.as_ref().err(), ended(Side::Sender).as_ref());
    // The sender judges first, so the receiver is not asked if the peer refuses it.
    if !matches!(as_receiver, Err(Ended(Side::Sender, _))) {
        assert_eq!(as_receiver.err(), ended(Side::Receiver));
    }
    checked.map(|()| as_sender.unwrap())
}

#[track_caller]
fn fault(judge: &Credentials, peer: &Credentials, now: SystemTime) -> Option<CertificateFault> {
    verdict(judge, peer, now).err().map(|refusal| match refusal {
        Refusal::Certificate(fault) => fault,
        other => panic!("{other:?}"),
    })
}
