//! Revocation lists.
//!
//! `webpki` parses the lists, but does not apply them. It would take the first list that has the
//! issuer's name, even an older one or that of another authority with the same name, and it would
//! verify the list's signature again in every handshake.

use std::sync::OnceLock;

use rustls::pki_types::SubjectPublicKeyInfoDer;
use webpki::{CertRevocationList, OwnedCertRevocationList, RawPublicKeyEntity};
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::X509Version;

use super::certificate::{CertificateFields, display_name, issuer_key_id, system_time};
use super::config::signature_algorithms;
use super::{Expiry, pem};
use crate::wire::CertificateFault;

/// The lists of one file, with the newest first.
#[derive(Default)]
pub(super) struct RevocationLists(Vec<List>);

struct List {
    entries: CertRevocationList<'static>,
    issuer: Vec<u8>,
    issuer_key_id: Option<Vec<u8>>,
    number: Option<BigUint>,
    expiry: Expiry,
    signed_part: Vec<u8>,
    signature: Vec<u8>,
    /// The public key that signed the list. An intermediate's key may be unknown until a peer
    /// presents it.
    signer: OnceLock<Vec<u8>>,
}

impl RevocationLists {
    /// Reads a PEM file. An error completes the words "the file".
    pub(super) fn read(file: &[u8]) -> Result<Self, String> {
        let ders = pem::revocation_lists(file)?;
        // The sort is stable, so of two lists that are equally new, the later in the file counts.
        let mut lists: Vec<_> =
            ders.iter().rev().map(|der| List::parse(der)).collect::<Result<_, _>>()?;
        lists.sort_by(|a, b| {
            (b.expiry.not_before, &b.number).cmp(&(a.expiry.not_before, &a.number))
        });
        Ok(Self(lists))
    }

    /// Verifies each list whose issuer is one of these certificates.
    pub(super) fn check_signatures(
        &self,
        authorities: &[CertificateFields],
        intermediates: &[CertificateFields],
    ) -> Result<(), String> {
        let known = || authorities.iter().chain(intermediates);
        let is_verified = |list: &List| {
            known().any(|it| it.subject == list.issuer && list.is_signed_by(&it.public_key))
        };
        for list in self.0.iter().filter(|list| !is_verified(list)) {
            let is_damaged = known()
                .any(|it| it.subject == list.issuer && !list.names_other_key(it.key_id.as_deref()));
            // A list from another key with the same name is harmless beside the authority's own
            // list. Alone, it is the wrong file, and the operator would believe that it applies.
            let is_wrong_file = authorities.iter().any(|it| it.subject == list.issuer)
                && !self.0.iter().any(|other| other.issuer == list.issuer && is_verified(other));
            if is_damaged || is_wrong_file {
                return Err(format!(
                    "has a revocation list that its issuer {:?} did not sign; \
                     get the list again from that authority",
                    list.expiry.name
                ));
            }
        }
        Ok(())
    }

    /// Checks a certificate against the lists of the issuer that has this public key. An issuer
    /// without a list has revoked nothing, and an expired list still counts.
    pub(super) fn check(
        &self,
        certificate: &CertificateFields,
        issuer_key: &[u8],
    ) -> Result<(), CertificateFault> {
        // An issuer may divide its list by distribution point. The newest list of each part counts.
        let mut parts = Vec::new();
        for list in self.0.iter().filter(|list| list.issuer == certificate.issuer) {
            if !list.is_signed_by(issuer_key) {
                // A damaged list must not readmit the hosts that it revokes.
                let is_damaged = list.signer.get().is_none()
                    && list.issuer_key_id.is_some()
                    && list.issuer_key_id == certificate.issuer_key_id;
                if is_damaged {
                    return Err(CertificateFault::Invalid);
                }
                continue;
            }
            let part = list.entries.issuing_distribution_point();
            if parts.contains(&part) {
                continue;
            }
            parts.push(part);
            if !matches!(list.entries.find_serial(&certificate.serial), Ok(None)) {
                return Err(CertificateFault::Revoked);
            }
        }
        Ok(())
    }

    /// When each list expires, apart from those that a newer list replaces.
    pub(super) fn expiries(&self) -> Vec<Expiry> {
        let mut current: Vec<&List> = Vec::new();
        for list in &self.0 {
            if !current.iter().any(|newer| newer.has_same_scope(list)) {
                current.push(list);
            }
        }
        current.into_iter().map(|list| list.expiry.clone()).collect()
    }
}

/// Returns the serial numbers in the lists of a PEM file, all of which `authority` must have
/// signed.
pub(super) fn revoked_serials(
    file: &[u8],
    authority: &CertificateFields,
) -> Result<Vec<Vec<u8>>, String> {
    let mut serials = Vec::new();
    for der in pem::revocation_lists(file)? {
        if !List::parse(&der)?.is_signed_by(&authority.public_key) {
            return Err("has a revocation list that this authority did not sign; \
                        move the file away"
                .into());
        }
        let (_, list) = x509_parser::parse_x509_crl(&der).map_err(|_| MALFORMED)?;
        serials.extend(list.iter_revoked_certificates().map(|it| it.raw_serial().to_vec()));
    }
    Ok(serials)
}

const MALFORMED: &str = "has a malformed revocation list; get the list again from its authority";

impl List {
    fn parse(der: &[u8]) -> Result<Self, String> {
        let (_, list) = x509_parser::parse_x509_crl(der).map_err(|_| MALFORMED)?;
        if list.version().is_none_or(|version| version == X509Version::V1) {
            return Err("has a revocation list of version 1; make one of version 2, which \
                        `openssl ca` does if its configuration sets `crlnumber`"
                .into());
        }
        let unusable = |cause: &dyn std::fmt::Display| {
            format!(
                "has a revocation list that cannot be used ({cause}); make a complete and direct \
                 list, with a `crlnumber` and a date for the next update"
            )
        };
        let next_update = list.next_update().ok_or_else(|| unusable(&"no next update"))?;
        let entries = OwnedCertRevocationList::from_der(der).map_err(|error| unusable(&error))?;
        Ok(Self {
            entries: entries.into(),
            issuer: list.issuer().as_raw().into(),
            issuer_key_id: issuer_key_id(list.extensions()),
            number: list.crl_number().cloned(),
            expiry: Expiry {
                name: display_name(list.issuer()),
                not_before: system_time(list.last_update()),
                not_after: system_time(next_update),
            },
            signed_part: list.tbs_cert_list.as_ref().into(),
            signature: list.signature_value.data.to_vec(),
            signer: OnceLock::new(),
        })
    }

    fn is_signed_by(&self, public_key: &[u8]) -> bool {
        if let Some(signer) = self.signer.get() {
            return signer == public_key;
        }
        let der = SubjectPublicKeyInfoDer::from(public_key);
        let is_signed = RawPublicKeyEntity::try_from(&der).is_ok_and(|key| {
            let mut algorithms = signature_algorithms().all.iter();
            algorithms
                .any(|it| key.verify_signature(*it, &self.signed_part, &self.signature).is_ok())
        });
        if is_signed {
            self.signer.get_or_init(|| public_key.into());
        }
        is_signed
    }

    /// Whether the list says that a key other than this one signed it.
    fn names_other_key(&self, key_id: Option<&[u8]>) -> bool {
        self.issuer_key_id.as_deref().zip(key_id).is_some_and(|(named, id)| named != id)
    }

    fn has_same_scope(&self, other: &Self) -> bool {
        self.issuer == other.issuer
            && self.signer.get() == other.signer.get()
            && !self.names_other_key(other.issuer_key_id.as_deref())
            && self.entries.issuing_distribution_point()
                == other.entries.issuing_distribution_point()
    }
}
