//! Reads PEM files, and explains what a file holds if it is not what was expected.
//!
//! Each error completes the words "the file".

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

const BEGIN: &str = "-----BEGIN ";
/// The first byte of every DER certificate, key and revocation list.
const DER_SEQUENCE: u8 = 0x30;

/// The ends of the labels that can be recognised, each with what such a block holds.
const LABELS: [(&str, &str); 7] = [
    ("OPENSSH PRIVATE KEY-----", "an OpenSSH key"),
    ("PRIVATE KEY-----", "a private key"),
    ("PUBLIC KEY-----", "a public key"),
    ("CERTIFICATE REQUEST-----", "a certificate request"),
    ("TRUSTED CERTIFICATE-----", "OpenSSL's own `TRUSTED CERTIFICATE` format"),
    ("CERTIFICATE-----", "a certificate"),
    ("X509 CRL-----", "a revocation list"),
];

/// Returns all certificates in a file. There is at least one.
pub(super) fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    blocks(file, "certificate", "x509")
}

/// Returns all revocation lists in a file. There is at least one.
pub(super) fn revocation_lists(
    file: &[u8],
) -> Result<Vec<CertificateRevocationListDer<'static>>, String> {
    blocks(file, "revocation list", "crl")
}

/// Returns the only private key in a file.
pub(super) fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    let text = String::from_utf8_lossy(file);
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err("has a key that is encrypted with a passphrase; \
                    decrypt it with `openssl pkey -in FILE -out NEW`"
            .into());
    }
    let keys = blocks(file, "private key", "pkey")?;
    let [key] = keys.try_into().map_err(|_| "has several private keys; keep only one of them")?;
    Ok(key)
}

/// Returns the blocks of one kind. `tool` is the OpenSSL command that converts that kind.
fn blocks<T: PemObject>(file: &[u8], kind: &str, tool: &str) -> Result<Vec<T>, String> {
    // The parser silently skips a block that does not begin its line. That happens after a byte
    // order mark, and where `cat` has joined a file that lacks its last newline.
    let text = String::from_utf8_lossy(file).replace(BEGIN, &format!("\n{BEGIN}"));
    let blocks = T::pem_slice_iter(text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| "has a PEM block that is malformed or cut short; copy the file again")?;
    if !blocks.is_empty() {
        return Ok(blocks);
    }

    Err(if let Some((_, found)) = LABELS.iter().find(|(label, _)| text.contains(label)) {
        format!("has no {kind}, but {found}; check that the files are not swapped")
    } else if file.first() == Some(&DER_SEQUENCE) && str::from_utf8(file).is_err() {
        format!(
            "is in DER format, not PEM; \
             convert it with `openssl {tool} -inform DER -in FILE -out NEW`"
        )
    } else {
        format!("has no {kind}; use a PEM file, which has a line that starts with `-----BEGIN`")
    })
}
