//! A small certificate authority, in memory. `ibtun cert` keeps one in a directory.

use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData,
    RevokedCertParams, SanType, SerialNumber,
};
use rustls::pki_types::DnsName;
use time::OffsetDateTime;

use super::{CertificateFields, pem, revocation};

/// How long an authority lasts: 30 years. Its revocation lists last as long, because nothing would
/// renew them on a schedule.
const AUTHORITY_LIFETIME: Duration = Duration::from_hours(30 * 365 * 24);
/// How far validity is backdated, for hosts whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_hours(1);

/// Why an authority cannot do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    /// A host's name is not valid.
    #[error("{0:?} is not a DNS name; use letters, digits, hyphens and dots, as in `node1`")]
    Name(String),
    /// A date cannot be written in a certificate.
    #[error("the validity would end after the year 9999; use fewer `days`, or check the clock")]
    Date,
    /// The authority's certificate cannot be used. The text completes the words "the file".
    #[error("the certificate file {0}")]
    CertificateFile(String),
    /// The authority's key cannot be used. The text completes the words "the file".
    #[error("the key file {0}")]
    KeyFile(String),
    /// The library failed.
    #[error("cannot make a key or a signature: {0}")]
    Library(#[from] rcgen::Error),
}

/// A host's private key.
pub struct HostKey(KeyPair);

impl HostKey {
    /// Makes a new Ed25519 key.
    pub fn generate() -> Result<Self, AuthorityError> {
        // `rcgen` would use version 2 of PKCS #8, which OpenSSL 3.0 cannot read.
        let document = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
        let document = document.map_err(|_| rcgen::Error::RingUnspecified)?;
        Ok(Self(KeyPair::try_from(document.as_ref())?))
    }

    /// Reads a PEM file. An error completes the words "the file".
    pub fn read(file: &[u8]) -> Result<Self, String> {
        KeyPair::try_from(&pem::private_key(file)?).map(Self).map_err(|_| {
            "has a key that is malformed or of an unsupported kind; use RSA, ECDSA or Ed25519"
                .into()
        })
    }

    /// The `SubjectPublicKeyInfo`, in DER.
    pub fn public_key(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }
}

/// A host's new certificate.
#[derive(Clone)]
pub struct Issued {
    /// The certificate, for `tls-cert`.
    pub cert_pem: String,
    /// The private key, for `tls-key`.
    pub key_pem: String,
    /// The serial number, by which the certificate can be revoked.
    pub serial: Vec<u8>,
}

/// A certificate authority with its private key.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate_pem: String,
    fields: CertificateFields,
}

impl Authority {
    /// Makes an authority with a new Ed25519 key. Its name is random, so that a cluster can trust
    /// two authorities while it moves from one to the other.
    pub fn new(now: SystemTime) -> Result<Self, AuthorityError> {
        let HostKey(key) = HostKey::generate()?;
        let name = format!("ibtun authority {:016x}", u64::from_be_bytes(random()?));
        let mut params = common_params(&name, &new_serial()?, now, AUTHORITY_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Self::read(params.self_signed(&key)?.pem().as_bytes(), key.serialize_pem().as_bytes())
    }

    /// Reads an authority from its two PEM files.
    pub fn read(certificate: &[u8], key: &[u8]) -> Result<Self, AuthorityError> {
        let unfit = |message: &str| AuthorityError::CertificateFile(message.into());
        let malformed = || unfit("has a malformed certificate; restore it from a backup");
        let ders = pem::certificates(certificate).map_err(AuthorityError::CertificateFile)?;
        let der = ders.first().ok_or_else(malformed)?;
        let fields = CertificateFields::parse(der).map_err(|_| malformed())?;
        if fields.is_authority != Some(true) {
            return Err(unfit("is not that of an authority; make one with `ibtun cert init`"));
        }
        let key = HostKey::read(key).map_err(AuthorityError::KeyFile)?;
        if key.public_key() != fields.public_key {
            let message = "does not match the authority's certificate; restore both from a backup";
            return Err(AuthorityError::KeyFile(message.into()));
        }
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(der, key.0).map_err(|_| malformed())?,
            certificate_pem: String::from_utf8_lossy(certificate).into(),
            fields,
        })
    }

    /// The authority's certificate, for `tls-ca`.
    pub fn certificate_pem(&self) -> String {
        self.certificate_pem.clone()
    }

    /// The authority's private key.
    pub fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// When the authority expires, and with it all of its certificates.
    pub fn not_after(&self) -> SystemTime {
        self.fields.not_after
    }

    /// Whether a certificate names this authority as its issuer. Its signature is not verified.
    pub fn is_named_by(&self, certificate: &CertificateFields) -> bool {
        certificate.issuer == self.fields.subject
    }

    /// Checks that a host's name is a DNS name. Such a name is also safe as a file name.
    pub fn check_name(name: &str) -> Result<(), AuthorityError> {
        if DnsName::try_from(name).is_err() || name.ends_with('.') {
            return Err(AuthorityError::Name(name.into()));
        }
        Ok(())
    }

    /// Issues a certificate with a new key. It is valid from an hour before `now` until `lifetime`
    /// after `now`.
    pub fn issue(
        &self,
        name: &str,
        addresses: &[IpAddr],
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Issued, AuthorityError> {
        self.issue_for(&HostKey::generate()?, name, addresses, now, lifetime)
    }

    /// Issues a certificate for an existing key, as [`Self::issue`] does for a new key.
    pub fn issue_for(
        &self,
        key: &HostKey,
        name: &str,
        addresses: &[IpAddr],
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Issued, AuthorityError> {
        Self::check_name(name)?;
        let serial = new_serial()?;
        let mut params = common_params(name, &serial, now, lifetime)?;
        params.subject_alt_names.push(SanType::DnsName(name.try_into()?));
        params.subject_alt_names.extend(addresses.iter().copied().map(SanType::IpAddress));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let cert_pem = params.signed_by(&key.0, &self.issuer)?.pem();
        Ok(Issued { cert_pem, key_pem: key.0.serialize_pem(), serial })
    }

    /// Makes a revocation list with these serial numbers, in PEM.
    pub fn revocation_list(
        &self,
        serials: &[Vec<u8>],
        now: SystemTime,
    ) -> Result<String, AuthorityError> {
        let this_update = date(now.checked_sub(CLOCK_SKEW))?;
        let revoked = |serial: &Vec<u8>| RevokedCertParams {
            serial_number: SerialNumber::from_slice(serial),
            revocation_time: this_update,
            reason_code: None,
            invalidity_date: None,
        };
        // A list's number must only ever rise, and the time does so without any stored counter.
        let number = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let key_id = self.fields.key_id.clone();
        let params = CertificateRevocationListParams {
            this_update,
            next_update: date(now.checked_add(AUTHORITY_LIFETIME))?,
            crl_number: SerialNumber::from_slice(&number.to_be_bytes()),
            issuing_distribution_point: None,
            revoked_certs: serials.iter().map(revoked).collect(),
            key_identifier_method: key_id.map_or(KeyIdMethod::Sha256, KeyIdMethod::PreSpecified),
        };
        Ok(params.signed_by(&self.issuer)?.pem()?)
    }

    /// Reads the serial numbers from one of this authority's revocation lists. An error completes
    /// the words "the file".
    pub fn revoked_serials(&self, file: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        revocation::revoked_serials(file, &self.fields)
    }
}

fn common_params(
    name: &str,
    serial: &[u8],
    now: SystemTime,
    lifetime: Duration,
) -> Result<CertificateParams, AuthorityError> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(serial));
    params.not_before = date(now.checked_sub(CLOCK_SKEW))?;
    params.not_after = date(now.checked_add(lifetime))?;
    Ok(params)
}

/// Converts a time without the panic that `From` has for distant years.
fn date(time: Option<SystemTime>) -> Result<OffsetDateTime, AuthorityError> {
    let since_1970 = time.ok_or(AuthorityError::Date)?.duration_since(UNIX_EPOCH);
    let seconds = i64::try_from(since_1970.unwrap_or_default().as_secs()).ok();
    seconds.and_then(|it| OffsetDateTime::from_unix_timestamp(it).ok()).ok_or(AuthorityError::Date)
}

/// A random serial number. Its first two bits are fixed, so that DER neither pads nor shortens it.
fn new_serial() -> Result<Vec<u8>, AuthorityError> {
    let number = (u128::from_be_bytes(random()?) >> 2) | (1 << 126);
    Ok(number.to_be_bytes().into())
}

fn random<const N: usize>() -> Result<[u8; N], AuthorityError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| rcgen::Error::RingUnspecified)?;
    Ok(bytes)
}
