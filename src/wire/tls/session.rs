//! One TLS handshake, fed with whole flights.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::SystemTime;

use rustls::{CertificateError, CipherSuite, Connection, Error};
use zeroize::Zeroizing;

use super::config::Configs;
use super::verifier::Verifier;
use super::{Credentials, Proof};
use crate::wire::cipher::Suite;
use crate::wire::{Ciphers, Goodbye, Opener, Refusal, Sealer};

/// The exporter's label for the secrets that seal messages.
const EXPORTER_LABEL: &[u8] = b"EXPORTER-ibtun-messages";

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that connects. It is the TLS client.
    Sender,
    /// The end that accepts. It is the TLS server.
    Receiver,
}

/// One end of a mutual TLS 1.3 handshake.
pub struct TlsSession {
    connection: Box<Connection>,
    verifier: Arc<Verifier>,
    now: SystemTime,
    proof: Option<Proof>,
}

impl TlsSession {
    /// Starts a handshake, in which certificates are judged at the time `now`. Fails if the
    /// credentials have nothing to present.
    pub fn new(credentials: &Credentials, side: Side, now: SystemTime) -> Result<Self, Goodbye> {
        let configs = credentials.configs().ok_or(Goodbye::Handshake)?;
        Self::with_configs(configs, credentials.verifier(), side, now)
    }

    pub(super) fn with_configs(
        configs: &Configs,
        verifier: &Arc<Verifier>,
        side: Side,
        now: SystemTime,
    ) -> Result<Self, Goodbye> {
        let mut connection = Box::new(configs.connect(side, now).map_err(|_| Goodbye::Handshake)?);
        connection.set_buffer_limit(None);
        Ok(Self { connection, verifier: Arc::clone(verifier), now, proof: None })
    }

    /// Takes the peer's flight, and returns the application data in it.
    ///
    /// The error is [`Goodbye::Refused`] if this end refuses the peer's proof.
    pub fn receive(&mut self, mut flight: &[u8]) -> Result<Vec<u8>, Goodbye> {
        let mut data = Vec::new();
        while !flight.is_empty() {
            // Nothing is read once the peer has closed the session.
            if !matches!(self.connection.read_tls(&mut flight), Ok(1..)) {
                return Err(Goodbye::Handshake);
            }
            let state = self.connection.process_new_packets().map_err(|it| self.goodbye(&it))?;
            let mut part = vec![0; state.plaintext_bytes_to_read()];
            self.connection.reader().read_exact(&mut part).map_err(|_| Goodbye::Handshake)?;
            data.append(&mut part);
        }
        if self.proof.is_none() && !self.connection.is_handshaking() {
            // `rustls` does not return the verifier's result, but the verifier remembers the chain.
            let chain = self.connection.peer_certificates().unwrap_or_default();
            self.proof = Some(self.verifier.identify(chain, self.now).map_err(Goodbye::Refused)?);
        }
        Ok(data)
    }

    fn goodbye(&self, error: &Error) -> Goodbye {
        let refusal = match error {
            Error::InvalidCertificate(CertificateError::Other(other)) => {
                other.0.downcast_ref::<Refusal>().copied()
            }
            Error::NoCertificatesPresented => Some(self.verifier.refusal_without_certificate()),
            _ => None,
        };
        refusal.map_or(Goodbye::Handshake, Goodbye::Refused)
    }

    /// What the peer has proved, once the handshake is complete at this end.
    pub fn proof(&self) -> Option<Proof> {
        self.proof.clone()
    }

    /// Queues application data. It is held back until the peer has been authenticated.
    pub fn write(&mut self, data: &[u8]) {
        // The buffer has no limit, so this cannot fail.
        let _ = self.connection.writer().write_all(data);
    }

    /// Returns everything that is ready to be sent.
    pub fn take_flight(&mut self) -> Vec<u8> {
        let mut flight = Vec::new();
        while matches!(self.connection.write_tls(&mut flight), Ok(1..)) {}
        flight
    }

    /// Derives the ciphers for messages, once the handshake is complete. Each call returns the same
    /// keys, so only one result may ever seal messages.
    pub fn ciphers(&self) -> Option<Box<Ciphers>> {
        self.proof.as_ref()?;
        let suite = self.suite()?;
        let export = |direction: &[u8]| {
            let mut secret = Zeroizing::new([0; 32]);
            let output = secret.as_mut_slice();
            self.connection.export_keying_material(output, EXPORTER_LABEL, Some(direction)).ok()?;
            Some(secret)
        };
        let (messages, replies) = (export(b"sender")?, export(b"receiver")?);
        let (ours, theirs) = match *self.connection {
            Connection::Client(_) => (&messages, &replies),
            Connection::Server(_) => (&replies, &messages),
        };
        let (sealer, opener) = (Sealer::new(suite, ours), Opener::new(suite, theirs));
        Some(Box::new(Ciphers { sealer, opener }))
    }

    pub(super) fn suite(&self) -> Option<Suite> {
        match self.connection.negotiated_cipher_suite()?.suite() {
            CipherSuite::TLS13_AES_256_GCM_SHA384 => Some(Suite::AesGcm),
            CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 => Some(Suite::ChaChaPoly),
            _ => None,
        }
    }
}

impl std::fmt::Debug for TlsSession {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("TlsSession").field("proof", &self.proof).finish_non_exhaustive()
    }
}
