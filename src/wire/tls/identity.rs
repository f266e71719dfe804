//! What a link presents in a handshake: its own certificate, or one made from a shared key.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{CertificateParams, DnType, KeyPair, PublicKeyData};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

use super::certificate::{Certificate, CertificateFields, Chain, Defect};
use super::trust::Trust;
use super::{CredentialError, TlsFile, pem};
use crate::wire::{CertificateFault, SharedKey};

/// The common name in a shared key's certificate. It grants nothing. It only lets a peer that lacks
/// the key report a wrong key, and not an unknown authority.
const SHARED_KEY_NAME: &str = "ibtun shared key";

/// The size of the longest chain, which leaves room for the rest of a flight.
const MAX_CHAIN: usize = 24 * 1024;

/// The Ed25519 key that every holder of a shared key derives.
pub(super) struct SigningKey(KeyPair);

impl SigningKey {
    /// Returns `None` only if the library runs out of memory.
    pub(super) fn derive(key: &SharedKey) -> Option<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&*key.signing_seed()).ok()?;
        KeyPair::try_from(pair.to_pkcs8v1().ok()?.as_ref()).ok().map(Self)
    }

    /// The `SubjectPublicKeyInfo` by which peers recognise the key.
    pub(super) fn public_key(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    /// Wraps the key in a self-signed certificate, so that one handshake serves both proofs.
    pub(super) fn certified(&self) -> Option<CertifiedKey> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, SHARED_KEY_NAME);
        let certificate = params.self_signed(&self.0).ok()?;
        let key = any_supported_type(&PrivateKeyDer::Pkcs8(self.0.serialized_der().into())).ok()?;
        Some(CertifiedKey::new(vec![certificate.into()], key))
    }
}

/// Whether a certificate claims to stand for a shared key.
pub(super) fn is_for_shared_key(fields: &CertificateFields) -> bool {
    fields.is_self_issued() && fields.subject_name == SHARED_KEY_NAME
}

/// The contents of `tls-cert` and `tls-key`.
pub(super) struct OwnCertificate {
    pub(super) certificate: Arc<Certificate>,
    pub(super) intermediates: Vec<CertificateFields>,
    pub(super) key: CertifiedKey,
}

impl OwnCertificate {
    /// Reads both files, and refuses whatever time cannot cure.
    pub(super) fn read(cert: &[u8], key: &[u8], trust: &Trust) -> Result<Self, CredentialError> {
        let chain = Chain(pem::certificates(cert).map_err(|it| TlsFile::Cert.error(it))?);
        if chain.size() > MAX_CHAIN {
            return Err(TlsFile::Cert.error(format!(
                "has a chain of {} bytes, and a handshake has room for {} KiB; keep only the \
                 host's certificate and its intermediates",
                chain.size(),
                MAX_CHAIN / 1024
            )));
        }
        let refuse = |defect: Defect| TlsFile::Cert.error(defect.message());
        let intermediates = (chain.0.iter().skip(1).map(CertificateFields::parse))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|fault| refuse(fault.into()))?;
        let certificate = verify_when_valid(&chain, &intermediates, trust).map_err(refuse)?;

        let key = pem::private_key(key).map_err(|it| TlsFile::Key.error(it))?;
        let key = any_supported_type(&key).map_err(|_| {
            TlsFile::Key.error(
                "has a key that is malformed or of an unsupported kind; use RSA with 2048 to 8192 \
                 bits, ECDSA on P-256, P-384 or P-521, or Ed25519",
            )
        })?;
        let key = CertifiedKey::new(chain.0, key);
        key.keys_match().map_err(|_| {
            TlsFile::Key.error(
                "has a key that does not match the certificate in `tls-cert`; \
                 use the key for which that certificate was issued",
            )
        })?;
        Ok(Self { certificate, intermediates, key })
    }
}

/// Verifies a chain at a time when it should be valid, so that a wrong clock hides no other defect.
fn verify_when_valid(
    chain: &Chain,
    intermediates: &[CertificateFields],
    trust: &Trust,
) -> Result<Arc<Certificate>, Defect> {
    let leaf = Certificate::parse(chain.clone())?;
    let starts = intermediates.iter().map(|it| it.not_before).filter(|it| *it < leaf.not_after);
    match trust.verify(chain, starts.fold(leaf.not_before, Ord::max)) {
        Err(Defect::Fault(CertificateFault::Expired | CertificateFault::NotYetValid)) => {
            let not_after =
                intermediates.iter().map(|it| it.not_after).fold(leaf.not_after, Ord::min);
            Ok(Arc::new(Certificate { not_after, ..leaf }))
        }
        result => result,
    }
}
