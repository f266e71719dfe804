//! Shared secrets, and the keys that sign discovery's datagrams.

use argon2::{Algorithm, Argon2, Block, Params, Version};
use zeroize::Zeroizing;

use super::field::take;
use crate::packet::Malformed;

/// The first half of a keyed BLAKE3 hash. Zeros stand for none.
pub type Mac = [u8; 16];

/// A challenge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nonce {
    /// When it was issued, by its issuer's clock.
    pub stamp: u64,
    /// Bits that only its issuer can tell.
    pub check: u64,
}

impl Nonce {
    pub(super) fn emit(self) -> [u8; 16] {
        (u128::from(self.stamp) << 64 | u128::from(self.check)).to_be_bytes()
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let stamp = u64::from_be_bytes(take(bytes)?);
        let check = u64::from_be_bytes(take(bytes)?);
        Ok(Self { stamp, check })
    }
}

/// The keys that a link accepts from its peers. It presents the first. `None` stands for no key at
/// all, and so does an empty list.
pub type Keys = Vec<Option<SharedKey>>;

/// Argon2's cost: 19 MiB, two passes and one lane. These numbers are part of the protocol.
const COST: Params = match Params::new(19 * 1024, 2, 1, None) {
    Ok(cost) => cost,
    Err(_) => panic!("the cost is out of range"),
};
/// The salt is fixed, because all members must derive the same key without talking to each other.
const SALT: &[u8] = b"ibtun protocol 3 shared key";

/// The key that comes from one line of a key file. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SharedKey([u8; 32]);

impl SharedKey {
    /// Derives the key for a secret of any length.
    ///
    /// A stranger can test guesses against the public key or a datagram's MAC, so this is slow on
    /// purpose. Do not call it on the control thread.
    pub fn derive(secret: &[u8]) -> Self {
        let hashed = Zeroizing::new(Key::new(secret).0);
        let mut memory = Zeroizing::new(vec![Block::default(); COST.block_count()]);
        let mut key = *hashed;
        // Argon2 fails only for lengths that are out of range, and all lengths here are constant.
        let _ = Argon2::new(Algorithm::Argon2id, Version::V0x13, COST)
            .hash_password_into_with_memory(&*hashed, SALT, &mut key, memory.as_mut_slice());
        Self(key)
    }

    /// The key with these bytes, without the slow derivation.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The key's bytes, for the next daemon in this process.
    pub fn to_bytes(self) -> [u8; 32] {
        self.0
    }

    /// The key that signs discovery's datagrams.
    pub fn discovery_key(&self) -> Key {
        Key(blake3::derive_key("ibtun protocol 3 discovery key", &self.0))
    }

    /// The seed of the Ed25519 key that signs the handshake.
    pub(super) fn signing_seed(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(blake3::derive_key("ibtun protocol 3 signing key", &self.0))
    }
}

impl std::fmt::Debug for SharedKey {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("SharedKey")
    }
}

/// A key for MACs. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key([u8; 32]);

impl Key {
    /// The key for a secret of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ibtun 2026-12-25 membership key", secret))
    }

    /// Its bytes, for the next daemon in this process.
    pub fn to_bytes(self) -> [u8; 32] {
        self.0
    }

    /// The key with these bytes.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// Signs parts whose lengths, but for the last, follow from the first.
    pub fn sign(&self, parts: &[&[u8]]) -> Mac {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in parts {
            hasher.update(part);
        }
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
