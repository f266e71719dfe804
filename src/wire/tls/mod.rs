//! Mutual TLS 1.3, and the keys and certificates that it proves.
//!
//! [`Credentials`] holds what a link presents and what it accepts. A [`TlsSession`] is one
//! handshake with them. Nothing here reads a file, a socket or a clock.

mod authority;
mod certificate;
mod config;
mod credentials;
mod identity;
mod pem;
mod revocation;
mod session;
#[cfg(test)]
mod tests;
mod trust;
mod verifier;

pub use authority::{Authority, AuthorityError, HostKey, Issued};
pub use certificate::{Certificate, CertificateFields};
pub use credentials::{CredentialError, Credentials, Expiry, Proof, TlsFile, TlsFiles};
pub use session::{Side, TlsSession};
