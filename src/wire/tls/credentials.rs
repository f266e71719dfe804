//! A link's keys and `tls-` files, parsed and checked against each other.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Certificate;
use super::config::Configs;
use super::identity::{OwnCertificate, SigningKey};
use super::trust::Trust;
use super::verifier::Verifier;
use crate::wire::{CertificateFault, Keys, Refusal, SharedKey};

/// The contents of the `tls-` files, in PEM. It has no `Debug`, because it holds the private key.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsFiles {
    /// The authorities.
    pub ca: Option<Vec<u8>>,
    /// The revocation lists.
    pub crl: Option<Vec<u8>>,
    /// This host's certificate, followed by any intermediates.
    pub cert: Option<Vec<u8>>,
    /// This host's private key.
    pub key: Option<Vec<u8>>,
}

/// One of the `tls-` files. It is displayed as the name of its setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsFile {
    /// `tls-ca`.
    Ca,
    /// `tls-crl`.
    Crl,
    /// `tls-cert`.
    Cert,
    /// `tls-key`.
    Key,
}

impl TlsFile {
    pub(super) fn error(self, message: impl Into<String>) -> CredentialError {
        CredentialError { file: self, message: message.into() }
    }
}

impl fmt::Display for TlsFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Ca => "tls-ca",
            Self::Crl => "tls-crl",
            Self::Cert => "tls-cert",
            Self::Key => "tls-key",
        })
    }
}

/// Why a `tls-` file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {file} file {message}")]
pub struct CredentialError {
    /// The file that is at fault.
    pub file: TlsFile,
    /// The cause and the advice, to follow the words "the tls-cert file PATH".
    pub message: String,
}

/// When an authority or a revocation list expires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expiry {
    /// The name of the authority, or of the list's issuer.
    pub name: String,
    /// When the authority became valid, or when the list was issued.
    pub not_before: SystemTime,
    /// The authority's expiry, or the list's next update.
    pub not_after: SystemTime,
}

/// What one end of a connection has proved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    /// Nothing, because the connection does not use TLS.
    None,
    /// That it holds this shared key.
    Key(SharedKey),
    /// That it holds the private key of this certificate.
    Certificate(Arc<Certificate>),
}

/// What a link presents to its peers and what it accepts from them. Clones share their contents.
#[derive(Clone, Default)]
pub struct Credentials(Arc<Contents>);

#[derive(Default)]
struct Contents {
    files: TlsFiles,
    verifier: Arc<Verifier>,
    certificate: Option<Arc<Certificate>>,
    /// `None` if the link has nothing to present.
    configs: Option<Configs>,
    authorities: Vec<Expiry>,
    revocation_lists: Vec<Expiry>,
}

impl Credentials {
    /// Parses the files, and fails for any defect that time cannot cure.
    ///
    /// A certificate that is expired, not yet valid or revoked is accepted here, so that the link
    /// can start and report it. See [`Self::own_fault`].
    pub fn new(keys: Keys, files: TlsFiles) -> Result<Self, CredentialError> {
        const NEEDS_CA: &str = "cannot be verified without an authority; set `tls-ca` too";
        let mut trust = match &files.ca {
            Some(ca) => Trust::read(ca).map_err(|it| TlsFile::Ca.error(it))?,
            None if files.cert.is_some() => return Err(TlsFile::Cert.error(NEEDS_CA)),
            None if files.crl.is_some() => return Err(TlsFile::Crl.error(NEEDS_CA)),
            None => Trust::default(),
        };
        let own = match (&files.cert, &files.key) {
            (Some(cert), Some(key)) => Some(OwnCertificate::read(cert, key, &trust)?),
            (Some(_), None) => {
                return Err(TlsFile::Cert.error("is of no use without its key; set `tls-key` too"));
            }
            (None, Some(_)) => {
                let message = "is of no use without its certificate; set `tls-cert` too";
                return Err(TlsFile::Key.error(message));
            }
            (None, None) => None,
        };
        if let Some(crl) = &files.crl {
            let intermediates = own.as_ref().map(|it| it.intermediates.as_slice());
            trust = (trust.with_lists(crl, intermediates.unwrap_or_default()))
                .map_err(|it| TlsFile::Crl.error(it))?;
        }
        Ok(Self::assemble(Verifier::new(keys, trust), files, own))
    }

    /// Credentials with shared keys alone.
    pub fn from_keys(keys: Keys) -> Self {
        Self::assemble(Verifier::new(keys, Trust::default()), TlsFiles::default(), None)
    }

    fn assemble(verifier: Verifier, files: TlsFiles, own: Option<OwnCertificate>) -> Self {
        let verifier = Arc::new(verifier);
        let certificate = own.as_ref().map(|it| Arc::clone(&it.certificate));
        let presented = own.map(|it| it.key).or_else(|| {
            let first_key = verifier.keys.iter().flatten().next()?;
            SigningKey::derive(first_key)?.certified()
        });
        Self(Arc::new(Contents {
            files,
            certificate,
            configs: presented.and_then(|key| Configs::new(key, &verifier).ok()),
            authorities: verifier.trust.authority_expiries(),
            revocation_lists: verifier.trust.list_expiries(),
            verifier,
        }))
    }

    /// The shared keys, in the order of the key file.
    pub fn keys(&self) -> &[Option<SharedKey>] {
        &self.0.verifier.keys
    }

    /// The files from which these credentials were made.
    pub fn files(&self) -> &TlsFiles {
        &self.0.files
    }

    /// Whether the link accepts certificates.
    pub fn has_authority(&self) -> bool {
        self.0.verifier.trust.has_authority()
    }

    /// This host's certificate.
    pub fn certificate(&self) -> Option<&Arc<Certificate>> {
        self.0.certificate.as_ref()
    }

    /// Why a peer with the same files would refuse this host's certificate. Returns `None` if the
    /// certificate is good, or if there is no certificate.
    pub fn own_fault(&self, now: SystemTime) -> Option<CertificateFault> {
        let verdict = self.0.verifier.trust.verify(&self.certificate()?.chain, now);
        verdict.err().map(|defect| defect.fault())
    }

    /// The authorities in `tls-ca`.
    pub fn authorities(&self) -> &[Expiry] {
        &self.0.authorities
    }

    /// The lists in `tls-crl`, apart from those that a newer list replaces.
    pub fn revocation_lists(&self) -> &[Expiry] {
        &self.0.revocation_lists
    }

    /// What the link proves as a sender. With [`Proof::None`] it uses no TLS.
    pub fn own_proof(&self) -> Proof {
        match (self.certificate(), self.keys().first()) {
            (Some(certificate), _) => Proof::Certificate(Arc::clone(certificate)),
            (None, Some(Some(key))) => Proof::Key(*key),
            (None, _) => Proof::None,
        }
    }

    /// Whether the link has a certificate or a key to present as a receiver.
    pub fn can_answer_tls(&self) -> bool {
        self.0.configs.is_some()
    }

    /// Checks whether a peer with this proof is accepted at the time `now`.
    pub fn check(&self, proof: &Proof, now: SystemTime) -> Result<(), Refusal> {
        self.0.verifier.check(proof, now)
    }

    pub(super) fn verifier(&self) -> &Arc<Verifier> {
        &self.0.verifier
    }

    pub(super) fn configs(&self) -> Option<&Configs> {
        self.0.configs.as_ref()
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.keys() == other.keys() && self.files() == other.files()
    }
}

impl Eq for Credentials {}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials")
            .field("keys", &self.keys())
            .field("certificate", &self.certificate())
            .field("authorities", &self.authorities())
            .finish_non_exhaustive()
    }
}
