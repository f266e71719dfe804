//! What a certificate says, and what a host's certificate must say. Nothing is verified here.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::pki_types::{CertificateDer, DnsName};
use x509_parser::prelude::{
    ASN1Time, GeneralName, ParsedExtension, X509Certificate, X509Extension, X509Name, X509Version,
};

use super::pem;
use crate::wire::CertificateFault;

/// The length of the longest DNS name.
const MAX_NAME: usize = 253;

/// A host's certificate.
#[derive(Debug, PartialEq, Eq)]
pub struct Certificate {
    /// The host's identity: its first DNS name, or else its common name. A DNS name is in lower
    /// case.
    pub name: Arc<str>,
    /// The addresses that the host may own, sorted.
    pub addresses: Arc<[IpAddr]>,
    /// The latest start of validity in the chain.
    pub not_before: SystemTime,
    /// The earliest expiry in the chain, including that of the authority.
    pub not_after: SystemTime,
    /// The certificates as the host presents them, with its own first.
    pub(super) chain: Chain,
}

/// Certificates in DER. `Debug` leaves out their bytes.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Chain(pub(super) Vec<CertificateDer<'static>>);

impl Chain {
    /// The total size in bytes.
    pub(super) fn size(&self) -> usize {
        self.0.iter().map(|der| der.len()).sum()
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Chain({})", self.0.len())
    }
}

impl Certificate {
    /// The host's own certificate in DER.
    pub fn der(&self) -> &[u8] {
        self.chain.0.first().map_or(&[], |leaf| leaf)
    }

    /// Reads the first certificate of a chain, and checks that it is fit for a host. The dates are
    /// that certificate's own.
    pub(super) fn parse(chain: Chain) -> Result<Self, Defect> {
        let leaf = CertificateFields::parse(chain.0.first().ok_or(CertificateFault::Missing)?)?;
        if leaf.is_version_1 {
            return Err(CertificateFault::Version1.into());
        }
        if leaf.is_authority == Some(true) {
            return Err(Defect::IsAuthority);
        }
        if !leaf.allows_both_sides {
            return Err(CertificateFault::Usage.into());
        }
        let name = leaf.name.ok_or(CertificateFault::NoName)?;
        if name.len() > MAX_NAME || !name.chars().all(is_printable) {
            return Err(Defect::BadName);
        }
        Ok(Self {
            name: name.into(),
            addresses: leaf.addresses.into(),
            not_before: leaf.not_before,
            not_after: leaf.not_after,
            chain,
        })
    }

    /// Checks the dates alone.
    pub(super) fn check_dates(&self, now: SystemTime) -> Result<(), CertificateFault> {
        if now >= self.not_after {
            Err(CertificateFault::Expired)
        } else if now < self.not_before {
            Err(CertificateFault::NotYetValid)
        } else {
            Ok(())
        }
    }
}

/// Names appear in logs and on terminals, so control and formatting characters are refused.
fn is_printable(character: char) -> bool {
    character.is_ascii_graphic() || character.escape_debug().len() == 1
}

/// Why a certificate is refused, in more detail than a peer is told.
#[derive(Debug)]
pub(super) enum Defect {
    Fault(CertificateFault),
    IsAuthority,
    BadName,
    /// An error of `webpki` that has no fault of its own.
    Other(webpki::Error),
}

impl From<CertificateFault> for Defect {
    fn from(fault: CertificateFault) -> Self {
        Self::Fault(fault)
    }
}

impl From<webpki::Error> for Defect {
    fn from(error: webpki::Error) -> Self {
        use webpki::Error;
        Self::Fault(match error {
            Error::CertExpired { .. } => CertificateFault::Expired,
            Error::CertNotValidYet { .. } => CertificateFault::NotYetValid,
            Error::CertRevoked => CertificateFault::Revoked,
            // A wrong signature usually comes from another authority that has the same name.
            Error::UnknownIssuer
            | Error::InvalidSignatureForPublicKey
            | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                CertificateFault::UnknownAuthority
            }
            Error::UnsupportedCertVersion => CertificateFault::Version1,
            Error::RequiredEkuNotFoundContext(_) => CertificateFault::Usage,
            Error::BadDer | Error::BadDerTime | Error::TrailingData(_) => {
                CertificateFault::Malformed
            }
            other => return Self::Other(other),
        })
    }
}

impl Defect {
    pub(super) fn fault(&self) -> CertificateFault {
        match self {
            Self::Fault(fault) => *fault,
            Self::IsAuthority | Self::BadName | Self::Other(_) => CertificateFault::Invalid,
        }
    }

    /// The cause and the advice, to follow the words "the file".
    pub(super) fn message(&self) -> String {
        match self {
            Self::Fault(CertificateFault::UnknownAuthority) => {
                "has a certificate that no authority in `tls-ca` signed; add its authority to \
                 `tls-ca`, and put any intermediates after the certificate"
                    .into()
            }
            Self::Fault(CertificateFault::Version1) => {
                "has a certificate of X.509 version 1; issue one of version 3, which `openssl \
                 x509` does if `-extfile` gives it a `subjectAltName`"
                    .into()
            }
            Self::Fault(fault) => format!("has a certificate that {fault}; {}", fault.advice()),
            Self::IsAuthority => {
                "begins with the certificate of an authority (`CA:TRUE`); put the \
                 host's own certificate first, and issue it with `basicConstraints=CA:FALSE`"
                    .into()
            }
            Self::BadName => format!(
                "has a certificate whose name is not printable or is longer than {MAX_NAME} \
                 bytes; issue one with a plain DNS name"
            ),
            Self::Other(webpki::Error::UnsupportedSignatureAlgorithmContext(_)) => {
                "has a certificate with an unsupported signature algorithm, such as SHA-1; \
                 sign it with SHA-256, and with an RSA, ECDSA or Ed25519 key"
                    .into()
            }
            Self::Other(error) => format!(
                "has a certificate that fails verification ({error}); \
                 check the extensions and constraints of its chain with `openssl verify`"
            ),
        }
    }
}

/// The fields of any certificate, which may be an authority's or unfit for use.
#[derive(Clone, Debug)]
pub struct CertificateFields {
    /// The first DNS name, or else the common name. It may hold any character.
    pub name: Option<String>,
    /// The IP addresses among the subject alternative names, sorted.
    pub addresses: Vec<IpAddr>,
    /// When the certificate becomes valid.
    pub not_before: SystemTime,
    /// When the certificate expires.
    pub not_after: SystemTime,
    /// The issuer's common name, or else its whole name.
    pub issuer_name: String,
    /// The serial number, as it is encoded.
    pub serial: Vec<u8>,
    /// What the basic constraints say, if there are any.
    pub is_authority: Option<bool>,
    /// The `SubjectPublicKeyInfo`, in DER.
    pub public_key: Vec<u8>,
    pub(super) subject_name: String,
    pub(super) subject: Vec<u8>,
    pub(super) issuer: Vec<u8>,
    pub(super) key_id: Option<Vec<u8>>,
    pub(super) issuer_key_id: Option<Vec<u8>>,
    pub(super) allows_both_sides: bool,
    is_version_1: bool,
}

impl CertificateFields {
    /// Reads all certificates of a PEM file. An error completes the words "the file".
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>, String> {
        let parse = |der| Self::parse(der).map_err(|fault| Defect::from(fault).message());
        pem::certificates(file)?.iter().map(parse).collect()
    }

    pub(super) fn parse(der: &CertificateDer<'_>) -> Result<Self, CertificateFault> {
        let (_, parsed) =
            x509_parser::parse_x509_certificate(der).map_err(|_| CertificateFault::Malformed)?;
        Self::from_parsed(&parsed).ok_or(CertificateFault::Malformed)
    }

    fn from_parsed(parsed: &X509Certificate<'_>) -> Option<Self> {
        let mut dns_name = None;
        let mut addresses = Vec::new();
        let alternatives = parsed.subject_alternative_name().ok()?;
        for alternative in alternatives.iter().flat_map(|it| &it.value.general_names) {
            match *alternative {
                GeneralName::DNSName(name) => {
                    dns_name.get_or_insert_with(|| name.to_ascii_lowercase());
                }
                GeneralName::IPAddress(bytes) => addresses.push(address(bytes)?),
                _ => {}
            }
        }
        addresses.sort_unstable();
        addresses.dedup();

        let common_name = common_name(parsed.subject()).map(|name| match DnsName::try_from(name) {
            Ok(_) => name.to_ascii_lowercase(),
            Err(_) => name.into(),
        });
        let key_id = parsed.extensions().iter().find_map(|it| match it.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        let usage = parsed.extended_key_usage().ok()?;
        Some(Self {
            name: dns_name.or(common_name).filter(|name| !name.is_empty()),
            addresses,
            not_before: system_time(parsed.validity().not_before),
            not_after: system_time(parsed.validity().not_after),
            issuer_name: display_name(parsed.issuer()),
            serial: parsed.raw_serial().into(),
            is_authority: parsed.basic_constraints().ok()?.map(|it| it.value.ca),
            public_key: parsed.public_key().raw.into(),
            subject_name: display_name(parsed.subject()),
            subject: parsed.subject().as_raw().into(),
            issuer: parsed.issuer().as_raw().into(),
            key_id,
            issuer_key_id: issuer_key_id(parsed.extensions()),
            allows_both_sides: usage.is_none_or(|it| it.value.client_auth && it.value.server_auth),
            is_version_1: parsed.version() == X509Version::V1,
        })
    }

    /// Whether the certificate names itself as its issuer, as a root does.
    pub(super) fn is_self_issued(&self) -> bool {
        self.subject == self.issuer
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn common_name<'a>(name: &'a X509Name<'_>) -> Option<&'a str> {
    name.iter_common_name().next()?.as_str().ok()
}

/// The common name, or else the whole distinguished name.
pub(super) fn display_name(name: &X509Name<'_>) -> String {
    common_name(name).map_or_else(|| name.to_string(), String::from)
}

/// The authority key identifier of a certificate or a revocation list.
pub(super) fn issuer_key_id(extensions: &[X509Extension<'_>]) -> Option<Vec<u8>> {
    extensions.iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(it) => Some(it.key_identifier.as_ref()?.0.to_vec()),
        _ => None,
    })
}

/// Converts a date. Dates before 1970 become 1970.
pub(super) fn system_time(time: ASN1Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
