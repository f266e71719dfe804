//! Shared secrets, and the proofs that are made with them.

use std::net::{IpAddr, SocketAddr};

/// The first half of a keyed BLAKE3 hash. Zeros stand for none.
pub type Mac = [u8; 16];

/// A challenge: when it was issued, by its issuer's clock, and bits that only its issuer can tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are described above")]
pub struct Nonce {
    pub stamp: u64,
    pub check: u64,
}

impl Nonce {
    pub(super) fn emit(self) -> [u8; 16] {
        (u128::from(self.stamp) << 64 | u128::from(self.check)).to_be_bytes()
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Result<Self, crate::packet::Malformed> {
        let stamp = u64::from_be_bytes(super::take(bytes)?);
        Ok(Self { stamp, check: u64::from_be_bytes(super::take(bytes)?) })
    }
}

/// A key. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key([u8; 32]);

impl Key {
    /// The key for a secret of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ibtun 2026-12-25 membership key", secret))
    }

    /// Signs parts whose lengths, but for the last, follow from the first.
    pub fn sign(&self, parts: &[&[u8]]) -> Mac {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        parts.iter().for_each(|part| _ = hasher.update(part));
        let mut mac = Mac::default();
        hasher.finalize_xof().fill(&mut mac);
        mac
    }

    /// Whether it made this MAC. The time taken tells nothing about the right one.
    pub fn verifies(&self, parts: &[&[u8]], mac: &Mac) -> bool {
        constant_time_eq::constant_time_eq_16(&self.sign(parts), mac)
    }
}

impl std::fmt::Debug for Key {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Key")
    }
}

/// An address on the wire. IPv4 is mapped into IPv6.
pub(super) fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// An endpoint on the wire: its address, and then its port.
pub(super) fn endpoint_bytes(endpoint: SocketAddr) -> Vec<u8> {
    [&address_bytes(endpoint.ip())[..], &endpoint.port().to_be_bytes()].concat()
}
