//! Verifies a chain of certificates against the authorities and the revocation lists.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use rustls::pki_types::{TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::certificate::{Certificate, CertificateFields, Chain, Defect};
use super::config::signature_algorithms;
use super::revocation::RevocationLists;
use super::{Expiry, pem};
use crate::wire::CertificateFault;

/// How many bytes of verified chains are remembered. That is about 1,000 RSA chains.
const CACHE_SIZE: usize = 4 << 20;

/// The contents of `tls-ca` and `tls-crl`.
#[derive(Default)]
pub(super) struct Trust {
    /// With the latest expiry first, so that a renewed authority takes precedence.
    authorities: Vec<CertificateFields>,
    /// The same certificates in the same order, for `webpki`.
    anchors: Vec<TrustAnchor<'static>>,
    lists: RevocationLists,
    cache: Mutex<Cache>,
}

/// The chains that have been verified. A peer presents the same chain on each of its connections,
/// and with the same files only the time can change the verdict.
#[derive(Default)]
struct Cache {
    certificates: HashMap<blake3::Hash, Arc<Certificate>>,
    size: usize,
}

/// The time during which a whole path is valid.
#[derive(Clone, Copy)]
struct Validity {
    not_before: SystemTime,
    not_after: SystemTime,
}

impl Trust {
    /// Reads the authorities from a PEM file. An error completes the words "the file".
    pub(super) fn read(file: &[u8]) -> Result<Self, String> {
        let mut entries = Vec::new();
        for der in pem::certificates(file)? {
            let fields = CertificateFields::parse(&der).ok();
            let (fields, anchor) = fields
                .zip(webpki::anchor_from_trusted_cert(&der).ok())
                .ok_or("has a malformed certificate; copy the file again")?;
            // Old roots have no basic constraints.
            if !fields.is_authority.unwrap_or(fields.is_self_issued()) {
                return Err(format!(
                    "has the certificate of {:?}, which is not an authority; \
                     use the certificate that signed it",
                    fields.subject_name
                ));
            }
            entries.push((fields, anchor.to_owned()));
        }
        entries.sort_by_key(|(fields, _)| Reverse(fields.not_after));
        let (authorities, anchors) = entries.into_iter().unzip();
        Ok(Self { authorities, anchors, ..Self::default() })
    }

    /// Adds the revocation lists of a PEM file. `intermediates` are those of this host's own chain.
    pub(super) fn with_lists(
        self,
        file: &[u8],
        intermediates: &[CertificateFields],
    ) -> Result<Self, String> {
        let lists = RevocationLists::read(file)?;
        lists.check_signatures(&self.authorities, intermediates)?;
        Ok(Self { lists, cache: Mutex::default(), ..self })
    }

    pub(super) fn has_authority(&self) -> bool {
        !self.authorities.is_empty()
    }

    pub(super) fn authority_expiries(&self) -> Vec<Expiry> {
        let expiry = |it: &CertificateFields| Expiry {
            name: it.subject_name.clone(),
            not_before: it.not_before,
            not_after: it.not_after,
        };
        self.authorities.iter().map(expiry).collect()
    }

    pub(super) fn list_expiries(&self) -> Vec<Expiry> {
        self.lists.expiries()
    }

    /// Verifies a host's chain. Every decision about a certificate is made here, whether it is a
    /// peer's or this host's own.
    pub(super) fn verify(
        &self,
        chain: &Chain,
        now: SystemTime,
    ) -> Result<Arc<Certificate>, Defect> {
        let digest = digest(chain);
        let known = self.cache().certificates.get(&digest).cloned();
        if let Some(certificate) = known.filter(|it| it.check_dates(now).is_ok()) {
            return Ok(certificate);
        }

        let leaf = Certificate::parse(chain.clone())?;
        let Validity { not_before, not_after } = self.find_path(chain, now)?;
        let certificate = Arc::new(Certificate { not_before, not_after, ..leaf });

        let mut cache = self.cache();
        if cache.size > CACHE_SIZE {
            *cache = Cache::default();
        }
        cache.size += chain.size();
        cache.certificates.insert(digest, Arc::clone(&certificate));
        Ok(certificate)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find_path(&self, chain: &Chain, now: SystemTime) -> Result<Validity, Defect> {
        let (leaf, intermediates) = chain.0.split_first().ok_or(CertificateFault::Missing)?;
        let leaf = EndEntityCert::try_from(leaf)?;
        // `webpki` offers each path that it has verified, and goes on to the next after an error.
        // The verdict on the last path says more than the errors of paths that led nowhere.
        let verdict = Cell::new(None);
        let judge = |path: &VerifiedPath<'_>| {
            let result = self.check_path(path, now);
            verdict.set(Some(result));
            result.map(drop).map_err(|_| webpki::Error::UnknownIssuer)
        };
        let outcome = leaf.verify_for_usage(
            signature_algorithms().all,
            &self.anchors,
            intermediates,
            unix_time(now),
            KeyUsage::server_auth(),
            None,
            Some(&judge),
        );
        match (outcome, verdict.get()) {
            (Ok(_), Some(Ok(validity))) => Ok(validity),
            (_, Some(Err(fault))) => Err(fault.into()),
            (Err(error), _) => Err(error.into()),
            (Ok(_), None) => Err(CertificateFault::Invalid.into()),
        }
    }

    /// Checks what `webpki` leaves: revocation, client use and the authority's own expiry.
    fn check_path(
        &self,
        path: &VerifiedPath<'_>,
        now: SystemTime,
    ) -> Result<Validity, CertificateFault> {
        let (_, authority) = (self.anchors.iter().zip(&self.authorities))
            .find(|(anchor, _)| *anchor == path.anchor())
            .ok_or(CertificateFault::UnknownAuthority)?;
        self.check_authority(authority)?;

        let mut validity = Validity { not_before: UNIX_EPOCH, not_after: authority.not_after };
        let mut issuer_key = authority.public_key.clone();
        let intermediates = path.intermediate_certificates().rev().map(webpki::Cert::der);
        for der in intermediates.chain([path.end_entity().der()]) {
            let fields = CertificateFields::parse(&der)?;
            if !fields.allows_both_sides {
                return Err(CertificateFault::Usage);
            }
            self.lists.check(&fields, &issuer_key)?;
            validity.not_before = validity.not_before.max(fields.not_before);
            validity.not_after = validity.not_after.min(fields.not_after);
            issuer_key = fields.public_key;
        }
        if now >= validity.not_after { Err(CertificateFault::Expired) } else { Ok(validity) }
    }

    /// `tls-ca` often holds an intermediate beside its root. A path then ends at the intermediate,
    /// but the root must still be able to revoke it.
    fn check_authority(&self, authority: &CertificateFields) -> Result<(), CertificateFault> {
        let mut child = authority;
        // The bound ends a cycle of authorities that have signed each other.
        for _ in &self.authorities {
            let is_parent = |it: &&CertificateFields| {
                let key_ids = it.key_id.as_ref().zip(child.issuer_key_id.as_ref());
                it.subject == child.issuer && key_ids.is_none_or(|(id, named)| id == named)
            };
            match self.authorities.iter().find(is_parent) {
                Some(parent) if !child.is_self_issued() => {
                    self.lists.check(child, &parent.public_key)?;
                    child = parent;
                }
                _ => break,
            }
        }
        Ok(())
    }
}

fn digest(chain: &Chain) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for der in &chain.0 {
        hasher.update(&der.len().to_be_bytes()).update(der);
    }
    hasher.finalize()
}

pub(super) fn unix_time(time: SystemTime) -> UnixTime {
    UnixTime::since_unix_epoch(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
