//! Decides which proofs a link accepts, both for `rustls` and for connections that already exist.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, SignatureScheme,
};

use super::Proof;
use super::certificate::{CertificateFields, Chain};
use super::config::signature_algorithms;
use super::identity::{SigningKey, is_for_shared_key};
use super::trust::Trust;
use crate::wire::{CertificateFault, Keys, Refusal, SharedKey};

/// The keys and the authorities that a link accepts.
#[derive(Default)]
pub(super) struct Verifier {
    pub(super) keys: Keys,
    pub(super) trust: Trust,
    public_keys: Vec<PublicKey>,
}

struct PublicKey {
    der: Vec<u8>,
    shared: SharedKey,
}

impl Verifier {
    pub(super) fn new(keys: Keys, trust: Trust) -> Self {
        let public_key = |&shared: &SharedKey| {
            Some(PublicKey { der: SigningKey::derive(&shared)?.public_key(), shared })
        };
        let public_keys = keys.iter().flatten().filter_map(public_key).collect();
        Self { keys, trust, public_keys }
    }

    /// Returns what a chain proves, provided that the peer holds its private key.
    pub(super) fn identify<'a>(
        &self,
        chain: impl IntoIterator<Item = &'a CertificateDer<'a>>,
        now: SystemTime,
    ) -> Result<Proof, Refusal> {
        let chain = Chain(chain.into_iter().map(|der| der.clone().into_owned()).collect());
        let leaf = chain.0.first().ok_or(self.refusal_without_certificate())?;
        let leaf = CertificateFields::parse(leaf).map_err(Refusal::Certificate)?;
        if is_for_shared_key(&leaf) {
            let known = self.public_keys.iter().find(|it| it.der == leaf.public_key);
            return known.map(|it| Proof::Key(it.shared)).ok_or(self.refusal_without_certificate());
        }
        self.verify(&chain, now)
    }

    /// Checks a proof from an earlier handshake, or the lack of one.
    pub(super) fn check(&self, proof: &Proof, now: SystemTime) -> Result<(), Refusal> {
        let is_accepted = match proof {
            Proof::None if self.keys.is_empty() => !self.trust.has_authority(),
            Proof::None => self.keys.contains(&None),
            Proof::Key(key) => self.keys.contains(&Some(*key)),
            Proof::Certificate(certificate) => {
                return self.verify(&certificate.chain, now).map(drop);
            }
        };
        if is_accepted { Ok(()) } else { Err(self.refusal_without_certificate()) }
    }

    fn verify(&self, chain: &Chain, now: SystemTime) -> Result<Proof, Refusal> {
        if !self.trust.has_authority() {
            return Err(Refusal::Certificate(CertificateFault::UnknownAuthority));
        }
        let certificate = self.trust.verify(chain, now);
        certificate.map(Proof::Certificate).map_err(|defect| Refusal::Certificate(defect.fault()))
    }

    /// The refusal for a peer that has neither a certificate nor an accepted key.
    pub(super) fn refusal_without_certificate(&self) -> Refusal {
        if self.keys.is_empty() && self.trust.has_authority() {
            Refusal::Certificate(CertificateFault::Missing)
        } else {
            Refusal::Key
        }
    }

    /// Verifies a chain for `rustls`, which hands the refusal back inside its error.
    fn verify_presented(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let now = UNIX_EPOCH + Duration::from_secs(now.as_secs());
        match self.identify([leaf].into_iter().chain(intermediates), now) {
            Ok(_) => Ok(()),
            Err(refusal) => Err(CertificateError::Other(OtherError(Arc::new(refusal))).into()),
        }
    }
}

impl std::fmt::Debug for Verifier {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Verifier")
    }
}

impl ServerCertVerifier for Verifier {
    /// The server name is ignored. A sender knows only an endpoint, and learns from the certificate
    /// which member is there.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify_presented(leaf, intermediates, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _leaf: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, leaf, signature, signature_algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature_algorithms().supported_schemes()
    }
}

impl ClientCertVerifier for Verifier {
    /// A sender has only one certificate, so hints would only lengthen the flight.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify_presented(leaf, intermediates, now).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        ServerCertVerifier::verify_tls12_signature(self, message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        ServerCertVerifier::verify_tls13_signature(self, message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ServerCertVerifier::supported_verify_schemes(self)
    }
}
